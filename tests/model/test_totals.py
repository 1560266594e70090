from hypothesis import given
from hypothesis import strategies as st

from exporter import Reading
from exporter import metrics as m
from exporter.demo import tree
from exporter.model.totals import Totals
from tests.support.metrics import increase
from tests.support.trees import amd_card


@given(st.lists(st.lists(st.integers(0, 2**62), min_size=1, max_size=5).map(sorted), min_size=1, max_size=5))
def test_a_total_is_the_sum_of_its_counters_lives(lives):
    totals, seen = Totals(), []
    for life in lives:
        for raw in (0, 0, *life):
            seen.append(
                totals.update([m.PCIE_ERRORS(raw, "replay")], len(seen), 10)[m.PCIE_ERRORS.series("replay")]
            )
    assert seen == sorted(seen)
    assert seen[-1] == sum(life[-1] for life in lives)


def test_gauges_are_summed_between_polls_and_not_across_a_gap():
    totals = Totals()
    joules = [totals.update([m.POWER(100)], now, 5).get(m.ENERGY.series()) for now in (0, 5, 10, 100, 105)]
    assert joules == [None, 500, 1000, None, 1500]


def test_a_summed_total_carries_on_when_the_device_starts_to_give_the_counter():
    totals = Totals()
    polls = [[m.POWER(100)]] * 2 + [[m.POWER(100), m.ENERGY(raw)] for raw in (9000, 9400, 50, 60, None)]
    joules = [totals.update(poll, 5 * n, 5).get(m.ENERGY.series()) for n, poll in enumerate(polls)]
    assert joules == [None, 500, 500, 900, 900, 960, None]


@given(
    st.sampled_from([m.ECC_ERRORS.series("uncorrected"), m.ENERGY.series()]),
    st.integers(0, 2**32 - 1),
    st.lists(st.integers(0, 2**30) | st.sampled_from(["reset", "restart"]), max_size=30),
)
def test_no_history_of_resets_wraps_and_restarts_shows_an_increase_that_did_not_happen(series, raw, history):
    totals, happened, scraped = Totals(from_zero=True), 0, []
    for step in (0, *history):
        if step == "restart":
            totals = Totals(from_zero=True)
        elif step == "reset":
            raw = 0
        else:
            raw, happened = (raw + step) % 2**32, happened + step
        # A fall is believed at the second reading.
        totals.update([Reading(series, raw)], 2 * len(scraped), 5)
        scraped.append(totals.update([Reading(series, raw)], 2 * len(scraped) + 1, 5)[series])
    assert increase(scraped) <= happened
    if scraped[0] + happened < 2**32 and series.metric is m.ECC_ERRORS:
        assert increase(scraped) == happened


def test_a_small_fall_of_an_accumulated_counter_gains_nothing():
    totals = Totals(from_zero=True)
    polls = enumerate((5_000_000, 5_000_100, 5_000_090, 5_000_095, 40, 50))
    assert [totals.update([m.ENERGY(raw)], n, 5)[m.ENERGY.series()] for n, raw in polls] == [
        0,
        100,
        100,
        105,
        105,
        155,
    ]


def test_a_restart_after_a_reset_shows_no_new_error_and_no_energy_that_was_not_used(root, daemon):
    card, scrapes = amd_card(root), []

    def device_has(errors, joules):
        table = tree.gpu_metrics((1, 7), {"energy_accumulator": joules << 16})
        tree.write(card, {"ras/umc_err_count": f"ue: {errors}\nce: 0", "gpu_metrics": table})

    device_has(2, 9_000_000)
    exporter = daemon()
    for state in ((2, 9_000_000), (2, 9_000_500), (0, 100), (1, 700)):
        device_has(*state)
        scrapes.append(exporter.after_polls(2))
    exporter.close()
    exporter = daemon()
    scrapes.append(exporter.after_polls(1))
    device_has(1, 900)
    scrapes.append(exporter.after_polls(2))
    errors = [metrics("accel_ecc_errors_total", type="uncorrected") for metrics in scrapes]
    assert (errors, increase(errors)) == ([2, 2, 0, 1, 1, 1], 1)
    assert increase([metrics("accel_energy_joules_total") for metrics in scrapes]) == 500 + 700 + 200


def test_one_odd_reading_of_energy_gives_no_energy_no_power_and_no_reset():
    for odd in (0, 5_000_000 + 200_000 * 5):
        totals = Totals(from_zero=True)
        readings = enumerate((4_999_500, 5_000_000, odd, 5_001_000, 5_001_500))
        polls = [totals.update([m.ENERGY(raw)], 5 * n, 5) for n, raw in readings]
        assert [poll[m.ENERGY.series()] for poll in polls] == [0, 500, 500, 1500, 2000]
        assert [poll.get(m.POWER.series()) for poll in polls] == [None, 100, None, None, 100]
        assert totals.reset_at < 0


def test_an_error_count_that_reads_zero_once_is_not_counted_again():
    totals, series = Totals(), m.ECC_ERRORS.series("corrected")
    seen = [totals.update([Reading(series, raw)], n, 5).get(series) for n, raw in enumerate((7, 0, 7))]
    assert seen == [7, None, 7]
