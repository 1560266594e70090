import pytest
from hypothesis import given
from hypothesis import strategies as st

from exporter.backends.tenstorrent import backend as tenstorrent
from exporter.backends.wrapping import WrappingCounters
from exporter.demo import tree
from tests.support.trees import A, B, block, until_read

INTO_DEVICE, TO_HOST = (
    "pcie_perf_counters/mst_posted_wr_data_word_sent0",
    "pcie_perf_counters/mst_rd_data_word_received1",
)


def test_a_blackhole_gives_its_sensors_and_neither_utilization_nor_memory(root, stepper):
    tree.Tenstorrent(root, 3, A, "p150a").sense(61.5, 80)
    metrics = stepper()()
    info = metrics.labels("accel_device_info")
    assert [info[key] for key in ("name", "model", "architecture", "firmware_version")] == [
        "tenstorrent3",
        "p150a",
        "blackhole",
        "19.4.0.0",
    ]
    assert metrics.by("domain", "accel_clock_hertz") == {"core": 1350e6, "axi": 900e6, "arc": 540e6}
    names = (
        "temperature_celsius",
        "power_watts",
        "voltage_volts",
        "current_amperes",
        "fan_speed_rpm",
        "tenstorrent_thermal_trips_total",
    )
    assert [metrics(f"accel_{name}") for name in names] == [61.5, 80, 0.8, 100, 1900, 0]
    assert not {"accel_utilization_ratio", "accel_memory_used_bytes"} & metrics.readings(A)


@pytest.mark.parametrize(("model", "flit"), [("n150", 32), ("p150a", 64)])
def test_traffic_survives_a_wrap_a_failed_read_and_a_reset(root, stepper, model, flit):
    card = tree.Tenstorrent(root, 0, A, model)
    poll = stepper()

    def flits(into_device, to_host):
        # Replaced together, so that no tick sees half of a reset.
        with poll.engine._backends["tenstorrent"]._devices["tenstorrent", A]._lock:
            tree.write(card.own, {INTO_DEVICE: into_device, TO_HOST: to_host})
        return {way: total / flit for way, total in poll().by("direction", "accel_pcie_bytes_total").items()}

    tree.write(card.own, {INTO_DEVICE: 2**32 - 100, TO_HOST: 5000})
    poll()
    assert flits(50, 6000) == {"rx": 150, "tx": 1000}
    assert flits(2**32 - 1, 6000) == {"tx": 1000}
    assert flits(2**32 - 10, 7000)["tx"] == 2000
    before = poll()("accel_pcie_bytes_total", direction="rx") / flit
    # By itself the first fall could be a wrap; the second shows the reset.
    assert flits(7, 3) == {"rx": before + 7, "tx": 2003}


def test_wraps_between_two_polls_are_counted_by_the_faster_tick(root, stepper, clock):
    card = tree.Tenstorrent(root, 0, A, "n150")
    poll = stepper()
    poll()

    for beat, flits in enumerate(range(900_000_000, 5_000_000_000, 900_000_000), 2):
        tree.write(card.own, {"tt_heartbeat": beat})
        clock.seconds += 1
        until_read(card.own / INTO_DEVICE, flits % 2**32)
    assert flits > 2**32
    assert poll()("accel_pcie_bytes_total", direction="rx") == 32 * flits


@given(
    st.integers(0, 2**32 - 1),
    st.lists(st.tuples(st.floats(0.01, 1), st.floats(0, 1) | st.just(1)), max_size=60),
    st.sampled_from([1e9, 1.35e9]),
)
def test_totals_are_exact_across_wraps_up_to_full_link_speed(start, steps, fastest):
    counters = WrappingCounters(32, fastest)
    counters.gains({"a": start}, 0)
    now = true = counted = 0
    for seconds, load in steps:
        now += seconds
        true += int(seconds * load * fastest)
        counted += counters.gains({"a": (start + true) % 2**32}, now)["a"]
    assert counted == true


def test_a_heartbeat_that_stops_is_hung_until_it_beats_again(root, stepper, monkeypatch):
    monkeypatch.setattr(tenstorrent, "HEARTBEAT_SECONDS", 0.3)
    card = tree.Tenstorrent(root, 0, A, "n150")
    poll = stepper()
    assert poll().state(A) == "ok"
    assert not poll.until(lambda metrics: metrics.state(A) == "hung").readings(A)
    assert poll().state(A) == "hung"
    tree.write(card.own, {"tt_heartbeat": 2})
    assert poll().state(A) == "ok"


def test_a_tick_that_hangs_stops_only_its_own_devices_ticks(root, stepper):
    stuck, card = tree.Tenstorrent(root, 0, A, "n150"), tree.Tenstorrent(root, 1, B, "n150")
    poll = stepper(poll={"timeout": "300ms"})
    poll()
    release = block(stuck.own / "tt_heartbeat")
    # Only ticks read these values. The firmware then restarts, so they are gone by the next poll.
    for beat, flits in ((20, 500), (21, 700), (22, 1000)):
        tree.write(card.own, {"tt_heartbeat": beat})
        until_read(card.own / INTO_DEVICE, flits)
    until_read(card.own / "tt_heartbeat", 23)
    tree.write(card.own, {INTO_DEVICE: 0})
    tree.write(card.own, {"tt_heartbeat": 1})
    metrics = poll.until(lambda metrics: metrics.state(A) == "hung")
    assert (metrics.state(A), metrics("accel_pcie_bytes_total", device=B, direction="rx")) == ("hung", 32_000)
    release()


# From tt-kmd's docs/sysfs-attributes.md. What the PCIe tile sends into the NoC came from the host.
DIRECTIONS = {
    "mst_nonposted_wr_data_word_sent": "rx",
    "mst_posted_wr_data_word_sent": "rx",
    "slv_rd_data_word_sent": "rx",
    "mst_rd_data_word_received": "tx",
    "slv_nonposted_wr_data_word_received": "tx",
    "slv_posted_wr_data_word_received": "tx",
}


@pytest.mark.parametrize(
    ("model", "architecture", "flit"), [("n150", "wormhole", 32), ("p150a", "blackhole", 64)]
)
def test_every_file_of_the_driver_is_read(root, stepper, model, architecture, flit):
    card = tree.Tenstorrent(root, 2, A, model)
    tree.write(
        card.own,
        {"tt_serial": "0100014511708037", "tt_asic_id": "00AB", "tt_aiclk": 800, "tt_therm_trip_count": 4},
    )
    tree.process(root, 7, slurm_job=1)
    tree.write(root, {"proc/driver/tenstorrent/2/pids": 7})
    poll = stepper()
    poll()
    files = [(name + noc, way) for name, way in DIRECTIONS.items() for noc in "01"]
    tree.write(card.own / "pcie_perf_counters", {name: 1 << bit for bit, (name, _) in enumerate(files)})
    metrics = poll()
    assert metrics.table(
        "pcie_bytes", "clock", "temp", "voltage", "current", "tenstorrent", "allocation"
    ) == {
        "pcie_bytes_total rx": 0b000000111111 * flit,
        "pcie_bytes_total tx": 0b111111000000 * flit,
        "clock_hertz core": 800e6,
        "clock_hertz axi": 900e6,
        "clock_hertz arc": 540e6,
        "temperature_celsius chip": 45,
        "temperature_limit_celsius chip": 90,
        "voltage_volts core": 0.8,
        "current_amperes core": 50,
        "tenstorrent_thermal_trips_total": 4,
        "allocation_info 1": 1,
    }
    info, (view,) = metrics.labels("accel_device_info"), poll.snapshot.devices
    assert (info["serial"], info["uuid"], info["architecture"]) == ("0100014511708037", "00AB", architecture)
    assert view.device.aliases == ("/dev/tenstorrent/2",)
