import json
import os
import re
import signal
import subprocess
import uuid

import pytest
from google.protobuf import json_format

from exporter.demo import tree
from tests.support import needs
from tests.support.metrics import Metrics
from tests.support.running import COMMAND, Process, eventually, get, once, refusal, run
from tests.support.trees import A, B, C, amd_card


@pytest.fixture
def protos():
    return needs.module("perfetto.protos.perfetto.trace.perfetto_trace_pb2")


def test_the_demo_is_marked_moves_and_shows_several_verdicts(daemon):
    exporter = daemon("--demo", interval="300ms")
    first = exporter.until(lambda metrics: metrics.find("accel_block_busy_ratio", block="CB"))
    later = exporter.after_polls(3)
    assert {s.labels["vendor"] for s in later.find("accel_device_info", simulated="true")} == {
        "amd",
        "furiosa",
        "intel",
        "nvidia",
        "tenstorrent",
    }
    assert not later.find("accel_device_info", simulated="")
    assert "simulated" in exporter.log()
    assert set(later.by("device", "accel_device_up").values()) == {1}
    for family in ("accel_pe_busy_cycles_total", "accel_block_busy_seconds_total", "accel_pcie_bytes_total"):
        assert sum(s.value for s in later.find(family)) > sum(s.value for s in first.find(family))
    kinds = {"idle", "memory", "throttled", "transfer", "unknown"}
    # The Radeon takes some seconds to get hot.
    assert exporter.until(lambda metrics: set(metrics.by("kind", "accel_bottleneck")) >= kinds)


def test_the_demo_leaves_no_files_behind(daemon, tmp_path):
    (tmp_path / "tmp").mkdir()
    exporter = daemon("--demo", env={**os.environ, "TMPDIR": str(tmp_path / "tmp")})
    assert list((tmp_path / "tmp").iterdir())
    exporter.close()
    assert not list((tmp_path / "tmp").iterdir())


def test_once_has_ratios_and_writes_a_file(tmp_path):
    assert run("once", "--demo", "--output", tmp_path / "accel.prom").stdout == ""
    assert (
        0.5
        < Metrics((tmp_path / "accel.prom").read_text())(
            "accel_pe_utilization_ratio", device="0000:27:00.0", pe="0"
        )
        < 1
    )
    assert [path.name for path in tmp_path.iterdir()] == ["accel.prom"]
    # node_exporter's textfile collector refuses a file that repeats its own families.
    assert "process_" not in (tmp_path / "accel.prom").read_text()


def test_perfetto_parses_the_device_list_and_places_are_gpu_ids(root, daemon, protos):
    npu = tree.Rngd(root, 0, A)
    amd_card(root, C, unique_id="abc123")
    tree.Tenstorrent(root, 0, B, "n150")
    exporter = daemon()
    metrics = exporter.after_polls(1)
    served = get(f"{exporter.url}/devices")[2]
    assert json.loads(served) == json.loads(run("devices", "--format", "json", "--path.rootfs", root).stdout)
    gpus = json_format.Parse(served, protos.GpuInfo()).gpus
    assert [(gpu.pci_bdf, gpu.vendor, gpu.name) for gpu in gpus] == [
        (A, "furiosa", "npu0"),
        (B, "tenstorrent", "tenstorrent0"),
        (C, "amd", "card0"),
    ]
    assert [metrics.labels("accel_device_info", gpu_id=str(place))["device"] for place in range(3)] == [
        A,
        B,
        C,
    ]
    assert uuid.UUID(bytes=gpus[0].uuid) == uuid.UUID(npu.uuid)
    assert {pair.key: pair.value for pair in gpus[2].extra_info}["uuid"] == "abc123"


def test_the_device_table_and_doctor(root):
    amd_card(root, product_name="Radeon\x1b[2J")
    assert run("doctor", "--path.rootfs", root).returncode == 0
    tree.pci_device(root, B, 0x1ED2, 1, None)
    rows = [re.split(" {2,}", line) for line in run("devices", "--path.rootfs", root).stdout.splitlines()]
    assert rows[1] == [
        "0",
        A,
        "amd",
        "card0",
        "Radeon\\x1b[2J",
        "ok",
        "3%",
        "1.0/16.0 GiB",
        "50 C",
        "100 W",
        "idle",
        "healthy",
    ]
    assert rows[2][5:] == ["no_driver", "-", "-", "-", "-", "-", "unknown"]
    report = run("doctor", "--path.rootfs", root)
    assert report.returncode == 1
    assert (
        "problem: no_driver: no driver is bound to it\n    fix: Load the vendor's kernel driver"
        in report.stdout
    )
    assert "nvidia: nothing found" in report.stdout


def read_trace(protos, path):
    packets = protos.Trace.FromString(path.read_bytes()).packet
    specs, tracks = {}, {}
    for packet in packets[1:]:
        event = packet.gpu_counter_event
        assert not specs.keys() & {spec.counter_id for spec in event.counter_descriptor.specs}
        specs |= {spec.counter_id: spec for spec in event.counter_descriptor.specs}
        for counter in event.counters:
            tracks.setdefault((event.gpu_id, specs[counter.counter_id].name), []).append(
                (packet.timestamp, counter.double_value)
            )
    return packets[0].gpu_info.gpus, {spec.name: spec for spec in specs.values()}, tracks


def test_a_trace_has_the_devices_and_values_that_metrics_had(root, tmp_path, protos):
    amd_card(root, B)
    tree.Rngd(root, 0, A)
    path = tmp_path / "run.pftrace"
    assert (
        run(
            "trace", "--path.rootfs", root, "--duration", "0.5s", "--interval", "50ms", "--output", path
        ).returncode
        == 0
    )
    gpus, specs, tracks = read_trace(protos, path)
    metrics = once(root)
    assert [gpu.pci_bdf for gpu in gpus] == [A, B]
    expected = {}
    for sample in metrics.samples:
        if "device" in sample.labels and not sample.name.startswith("accel_device_"):
            labels = ",".join(f"{k}={v}" for k, v in sample.labels.items() if k not in ("vendor", "device"))
            expected[
                [A, B].index(sample.labels["device"]), f"{sample.name}{{{labels}}}".removesuffix("{}")
            ] = sample.value
    assert tracks.keys() == expected.keys()
    for key, points in tracks.items():
        assert [at for at, _ in points] == sorted({at for at, _ in points})
        assert re.search("seconds|joules", key[1]) or {value for _, value in points} == {expected[key]}
    units = protos.GpuCounterDescriptor
    assert list(specs["accel_power_watts"].numerator_units) == [units.WATT]
    assert list(specs["accel_energy_joules_total"].numerator_units) == [units.JOULE]
    assert list(specs["accel_roofline_memory_bytes_per_second"].denominator_units) == [units.SECOND]


def test_ctrl_c_leaves_a_valid_trace(own, tmp_path, protos):
    path = tmp_path / "run.pftrace"
    tracer = own(
        Process([COMMAND, "trace", "--demo", "--duration", "1h", "--output", path], tmp_path / "log")
    )
    eventually(lambda: path.exists() and path.stat().st_size > 100_000)
    tracer.process.send_signal(signal.SIGINT)
    assert tracer.process.wait(10) == 0
    gpus, _, tracks = read_trace(protos, path)
    assert len(gpus) == 9
    assert len(tracks[0, "accel_power_watts"]) > 1


def test_a_trace_of_nothing_is_refused(root, tmp_path, protos):
    assert "No accelerator found" in refusal("trace", "--path.rootfs", root, "--output", tmp_path / "t")
    assert "--interval: interval: 0s is not between" in refusal("trace", "--interval", "0")


def test_names_that_the_terminal_cannot_spell_are_escaped(root):
    amd_card(root, product_name="Radeon™")
    assert (
        "Radeon\\u2122"
        in run("devices", "--path.rootfs", root, env={**os.environ, "PYTHONIOENCODING": "ascii"}).stdout
    )


def test_doctor_says_when_a_backend_that_is_off_has_devices(root):
    amd_card(root)
    tree.pci_device(root, B, 0x10DE, 0x2330, "nvidia", 0x030200)
    said = run("doctor", "--path.rootfs", root, "--backends.disabled=nvidia,intel,host").stdout
    assert re.findall(".*turned off.*", said) == ["nvidia: turned off, and it would find 1 device"]


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("hea", ["health"]),
        ("--poll.i", ["--poll.interval"]),
        ("report --dev", ["--devices"]),
        ("report --format h", ["html"]),
    ],
)
def test_bash_completes_commands_flags_and_choices(typed, offered):
    script = run("completion", "bash").stdout
    script += f"""
        COMP_WORDS=(accel-exporter {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        COMP_LINE="${{COMP_WORDS[*]}}"; COMP_POINT=${{#COMP_LINE}}
        $(complete -p accel-exporter | grep -o '_shtab\\w*'); echo "${{COMPREPLY[@]}}"
    """
    assert subprocess.run(["bash"], input=script, capture_output=True, text=True).stdout.split() == offered
