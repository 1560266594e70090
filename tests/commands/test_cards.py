"""`report --devices` on a week of 1,000 devices with a few bad ones, and `evidence` for one device."""

import csv
import io
import json
import random
import time
from contextlib import closing

import pytest

from exporter.demo import tree
from tests.support.history import STORES, store_of
from tests.support.month import DAY, HOUR, iso
from tests.support.running import refusal, run
from tests.support.trees import job_record

pytestmark = pytest.mark.xdist_group("cards")
END = (int(time.time()) // DAY - 1) * DAY
START, SCRAPE = END - 7 * DAY, 1200
TIMES = range(START, END + 1, SCRAPE)
# By the card's number: when it has failed, as hours into the week.
FAILED = {11: [(10, 14), (50, 52), (100, 106)], 500: [(30, 54)]}
HOT, SLOW, LEAKING, STEADY_ERRORS = 77, 333, 640, 641
# The first of those moves to another node, and another card takes its slot.
MOVED, MOVES_AT, OTHER = 11, START + 80 * HOUR, 900


def serial(number):
    return f"S{number:04}"


def slot(number, moment):
    if moment >= MOVES_AT:
        number = {MOVED: OTHER, OTHER: MOVED}.get(number, number)
    return f'instance="n{number // 8}",vendor="nvidia",device="0000:{number % 8:02}:00.0"'


def samples(number, dice):
    """Nodes differ in their load and their air, and a card's heat follows its power."""
    of_node = random.Random(number // 8)
    watts, air = of_node.uniform(400, 690) + dice.gauss(0, 8), of_node.gauss(0, 2)
    celsius = 30 + watts / 16 + air + dice.gauss(0, 2) + (24 if number == HOT else 0)
    hertz = (1.3e9 if number == SLOW else 1.85e9) + dice.gauss(0, 3e7)
    for moment in TIMES:
        place, hours = slot(number, moment), (moment - START) / HOUR
        yield (
            f'accel_device_info{{{place},serial="{serial(number)}",uuid="GPU-{number}",model="H100"}}',
            1,
            moment,
        )
        yield f"accel_device_up{{{place}}}", 1, moment
        if any(first <= hours < last for first, last in FAILED.get(number, ())):
            hit = "Slurm job 42" if number == 500 else ""
            yield (
                f'accel_device_finding{{{place},finding="xid_reset",level="failed",action="reset",hit="{hit}"}}',
                1,
                moment,
            )
        yield f"accel_utilization_ratio{{{place}}}", 0.98, moment
        yield f"accel_power_watts{{{place}}}", round(watts), moment
        yield f'accel_temperature_celsius{{{place},sensor="chip"}}', round(celsius), moment
        yield f'accel_clock_hertz{{{place},domain="core"}}', round(hertz), moment
        errors = {LEAKING: int(hours**3 / 1000), STEADY_ERRORS: int(5 * hours)}.get(number, 3)
        yield f'accel_ecc_errors_total{{{place},type="corrected"}}', errors, moment


def history():
    dice, rows = random.Random(1), {}
    for number in range(1000):
        for series, value, moment in samples(number, dice):
            rows.setdefault(series, []).append((moment, value))
    # Job 42 has had the eight devices of that node for five hours when the fault ends it.
    began = START + 25 * HOUR
    for number in range(496, 504):
        own = f'{{{slot(number, START)},slurm_job="42",since="{began}.0000000{number}"}}'
        moments = range(began, began + 5 * HOUR + 1, SCRAPE)
        rows[f"accel_workload_allocated_seconds_total{own}"] = [(at, at - began) for at in moments]
        rows[f"accel_workload_counted_until_timestamp_seconds{own}"] = [(at, at) for at in moments]
    for series in sorted(rows):
        yield from (f"{series} {value} {moment}\n" for moment, value in sorted(rows[series]))


@pytest.fixture(scope="module", params=STORES)
def report(request, tmp_path_factory):
    with closing(store_of(request.param, tmp_path_factory.mktemp("cards"), history(), SCRAPE)) as server:

        def ask(form, *flags):
            period = "--since", iso(START), "--until", iso(END)
            done = run("report", "--devices", "--prometheus", server.url, *period, "--format", form, *flags)
            assert done.returncode == 0, done.stderr
            return done.stdout

        yield ask


def test_the_bad_cards_rank_first_and_no_sound_one_is_accused(report):
    cards = json.loads(report("json"))["devices"]
    assert len(cards) == 1000
    accused = {card["serial"]: card for card in cards if card["reasons"]}
    assert list(accused) == [card["serial"] for card in cards[:5]]
    assert list(accused)[:2] == [serial(MOVED), serial(500)]
    moved, long_out = cards[:2]
    assert (moved["faults"], moved["slots"], moved["node"]) == (3, 2, f"n{OTHER // 8}")
    assert (moved["hours_out_of_service"], long_out["hours_out_of_service"]) == pytest.approx(
        (12, 24), abs=0.7
    )
    assert (long_out["jobs_hit"], long_out["device_hours_hit"]) == (1, 40)
    for number, words in (
        (HOT, "°C, its peers at"),
        (SLOW, "MHz, its peers at"),
        (LEAKING, "corrected errors grew"),
    ):
        (reason,) = accused[serial(number)]["reasons"]
        assert words in reason


@pytest.mark.parametrize("kind", STORES)
def test_faults_that_are_minutes_apart_count_each_and_a_restart_of_the_exporter_is_none(tmp_path, kind):
    """In a month, a step is 86 minutes. By card: the minutes in which it has failed, and in which nothing is known."""
    plans = {1: ([*range(60, 70), *range(85, 100), *range(130, 140)], ()), 2: (range(60, 140), range(80, 95))}
    began, rows = END - 3 * DAY, {}
    for number, (failed, unknown) in plans.items():
        place = slot(number, START)
        for minute in range(240):
            level = "unknown" if minute in unknown else "failed" if minute in failed else "healthy"
            names = [f'accel_device_info{{{place},serial="{serial(number)}"}}', f"accel_device_up{{{place}}}"]
            names.append(f'accel_device_health{{{place},level="{level}"}}')
            names += [f'accel_device_finding{{{place},finding="xid_reset",level="failed"}}'] * (
                level == "failed"
            )
            for name in names:
                rows.setdefault(name, []).append(f"{name} 1 {began + 60 * minute}\n")
    with closing(
        store_of(kind, tmp_path, [line for name in sorted(rows) for line in rows[name]], 60)
    ) as server:
        period = "--since", iso(END - 30 * DAY), "--until", iso(END)
        done = run("report", "--devices", "--prometheus", server.url, *period, "--format", "json")
    faults = {card["serial"]: card["faults"] for card in json.loads(done.stdout)["devices"]}
    assert faults == {serial(1): 3, serial(2): 1}


def test_every_format_has_the_same_cards(report):
    node = f"--match=instance=n{HOT // 8}"
    rows = list(csv.DictReader(io.StringIO(report("csv", node))))
    assert (len(rows), rows[0]["serial"], "°C" in rows[0]["reasons"]) == (8, serial(HOT), True)
    for form in ("text", "html"):
        text = report(form, node)
        assert "1 of 8 devices" in text
        assert [row["serial"] in text for row in rows] == [True] + [False] * 7


@pytest.mark.parametrize("form", ["text", "html"])
def test_the_evidence_has_the_cards_facts_counts_findings_and_log_and_names_no_job(root, gpus, form):
    gpus.add(field3=17, field4=2, process0="100 4096 50")
    other = gpus.add(serial="1659999999999")
    job_record(root, 4711, "0", user="adelaide")
    lines = (
        "(PCI:0000:da:00): 79, pid=100, name=secret-model, GPU has fallen off the bus.",
        "(PCI:0000:db:00): 119, Timeout",
    )
    tree.write(
        root, {"dev/kmsg": "".join(f"4,{n},1000000,-;NVRM: Xid {line}\n" for n, line in enumerate(lines))}
    )
    done = run("evidence", "1650000000000", "--path.rootfs", root, "--format", form)
    assert done.returncode == 0, done.stderr
    for words in (
        "1650000000000",
        "96.00.A5.00.01",
        "590.48.01",
        "uncorrected_ecc",
        "has fallen off the bus",
        "17",
    ):
        assert words in done.stdout
    for words in ("4711", "adelaide", "secret-model", "Timeout", other):
        assert words not in done.stdout


def test_the_evidence_for_a_device_that_is_not_there_lists_those_that_are(root, gpus):
    address = gpus.add()
    assert address in refusal("evidence", "nvidia9", "--path.rootfs", root)
