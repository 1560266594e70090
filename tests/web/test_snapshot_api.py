import json
import re

import msgspec
import pytest

from exporter.demo import tree
from exporter.outputs.api import describe, schema
from exporter.outputs.api.history import Recorder
from tests.support import needs, nvml, trees
from tests.support.running import eventually, get, run
from tests.support.trees import A, B, amd_card


def ask(exporter, query=""):
    status, headers, body = get(f"{exporter.url}/api/v1/snapshot{query}")
    assert (status, headers["Content-Type"]) == (200, "application/json; charset=utf-8")
    return json.loads(body)


def described(poll):
    poll()
    return describe.node(poll.snapshot, "/")


def test_every_reading_is_the_one_that_is_scraped_and_what_is_not_given_is_null(root, daemon):
    amd_card(root)
    tree.pci_device(root, B, 0x1ED2, 1, None)
    exporter = daemon()
    metrics, node = exporter.after_polls(2), ask(exporter)
    card, unbound = node["devices"]
    gauges = [one for one in card["readings"] if not one["name"].endswith("_total")]
    assert len(gauges) > 4
    for one in gauges:
        assert metrics(one["name"], device=A, **one["labels"]) == one["value"]
    assert (node["api_version"], card["gpu_id"], card["status"], card["power_watts"]) == (
        1,
        0,
        "healthy",
        100,
    )
    assert 0 <= card["age_seconds"] <= 0.4
    assert [unbound[key] for key in ("status", "attention", "power_watts", "age_seconds")] == [
        "no_driver",
        "unknown",
        None,
        None,
    ]
    assert node["totals"] == {
        "utilization_ratio": 0.03,
        "utilization_is_upper_bound": False,
        "utilization_devices": 1,
        "power_watts": 100,
        "power_devices": 1,
    }
    short = ask(exporter, "?Readings=false&points=0")["devices"][0]
    assert (short["readings"], short["history"]["power_watts"], card["history"]["power_watts"][-1]) == (
        None,
        [],
        100,
    )
    for query in ("points=-1", "points=1e3", "reading=0"):
        assert get(f"{exporter.url}/api/v1/snapshot?{query}")[::2] == (
            400,
            b"The parameters are readings=0 and points=N\n",
        )


def test_the_sensor_nearest_to_its_limit_is_shown_everywhere(root, stepper):
    limits = {"temp1_crit": 100_000, "temp2_crit": 110_000}
    tree.hwmon(amd_card(root), temp1_input=88_000, temp2_label="junction", temp2_input=110_000, **limits)
    (card,) = described(stepper()).devices
    assert (card.temperature_sensor, card.temperature_celsius, card.temperature_limit_celsius) == (
        "hotspot",
        110,
        110,
    )
    assert "110 C hotspot" in run("devices", "--path.rootfs", root).stdout
    assert "110C" in run("top", "--once", "--path.rootfs", root).stdout


def test_what_devices_share_is_said_once_and_the_worst_comes_first(gpus, stepper):
    for _ in range(6):
        # GPM's first figures come 120 ms after its first sample, so each GPU could get them at another poll.
        gpus.add(gpm=0)
    poll = stepper()
    poll()
    for gpu in (0, 1, 2, 4):
        gpus.set(gpu, reasons=0x20)
    poll()
    gpus.set(5, fault="!999")
    poll()
    node = described(poll)
    assert node.summary == "Of 6 devices: 1 not judged, 4 slow"
    broken, slow = node.attention
    assert (broken.level, broken.gpu_ids, broken.text[:6]) == ("unknown", [5], "error:")
    assert (slow.subject, slow.text[:32]) == ("Devices 0 to 2, 4", "throttled: held down by thermal,")
    assert "cooling" in slow.advice


def test_a_healthy_node_needs_no_attention_and_a_device_in_a_virtual_machine_none_either(root, stepper):
    amd_card(root)
    poll = stepper()
    assert ((node := described(poll)).summary, node.attention) == ("The device is healthy", [])
    tree.pci_device(root, B, 0x1002, 0x73BF, "vfio-pci", 0x030000)
    assert ((node := described(poll)).summary, node.attention) == (
        "Of 2 devices: 1 healthy, 1 passthrough",
        [],
    )


def test_a_missing_device_comes_before_a_slow_one(gpus, stepper):
    gpus.add(utilization=20, gpm=0)
    node = described(stepper(health={"expect": 2}))
    assert [note.level for note in node.attention] == ["failed", "slow"]
    assert node.summary.startswith("This node: missing: 1 of the expected 2")


def test_a_permission_error_of_any_backend_has_a_fix(plugin, stepper):
    plugin(
        "acme", "def refuse(*_): raise PermissionError(13, 'Permission denied', '/dev/a')\nBase.open = refuse"
    )
    (note,) = described(stepper()).attention
    assert (note.text, note.advice) == (
        "denied: /dev/a: Permission denied",
        "Let the exporter's user read this file.",
    )


def test_a_partition_has_memory_and_ceilings_and_its_waste_counts(gpus, stepper):
    gpus.add(power=150_000, **nvml.mig(0, 3) | {"gi3.gpm1": 90, "gi3.gpm5": 4, "gi3.gpm10": 5})
    poll = stepper()
    poll.until(lambda metrics: metrics("accel_bottleneck", partition="3", kind="underfed"))
    node = described(poll)
    (part,) = node.devices[0].partitions
    assert (part.title, part.memory_used_bytes, part.memory_total_bytes) == (
        "partition 3 (1g.10gb)",
        13 << 20,
        9984 << 20,
    )
    assert part.roofline.peak_flops == pytest.approx(node.devices[0].roofline.peak_flops * 16 / 132)
    assert node.attention[0].text.startswith("partition 3 (1g.10gb): underfed: 90% busy")
    assert node.summary == "Of 1 device: 1 slow"


def test_the_demo_explains_ranges_and_phases_and_sorts_its_blocks(daemon):
    exporter = daemon("--demo")
    exporter.after_polls(8)
    devices = {device["name"]: device for device in ask(exporter)["devices"]}
    assert [holder["holds"] for holder in devices["npu0"]["holders"]] == ["PEs 0 to 3", "PEs 4 to 5"]
    assert "fidelity phases" in devices["tenstorrent0"]["roofline"]["precision_note"]
    shares = [block["busy_ratio"] for block in devices["card1"]["blocks"]]
    assert shares == sorted(shares, reverse=True) != sorted(shares)


def test_the_history_is_bounded_has_gaps_and_forgets_a_device_that_went(root, stepper):
    amd_card(root)
    poll, recorder = stepper(), Recorder()
    poll()
    first = poll.snapshot
    trees.remove_from_bus(root, A)
    poll()
    for second in range(1000):
        snapshot = poll.snapshot if 990 <= second < 996 else first
        recorder.record(msgspec.structs.replace(snapshot, at=second))
    times, (busy, *_) = recorder.latest(("amd", A), 1000)
    assert (len(times), times[-4:], busy[-5:]) == (120, [990, 993, 996, 999], [0.03, None, None, 0.03, 0.03])
    recorder.record(msgspec.structs.replace(first, at=2000, devices=()))
    assert recorder.latest(("amd", A), 5) == ([], [[], [], [], []])


def test_an_exporter_that_stopped_polling_says_so_and_judges_nothing(root, stepper):
    amd_card(root)
    poll = stepper()
    poll()
    node = describe.node(poll.snapshot.as_of(poll.snapshot.at + 60), "/")
    assert node.stalled
    assert node.summary == "The exporter: it has stopped polling, and its readings have expired"
    assert [(card.status, card.power_watts, card.age_seconds) for card in node.devices] == [
        ("unknown", None, None)
    ]


def test_gpus_that_have_yet_to_answer_are_awaited_and_not_missing(gpus, daemon):
    for _ in range(8):
        gpus.add()
    gpus.set(fault="hang")
    exporter = daemon("--poll.timeout=60s")
    assert "No accelerator" not in ask(exporter)["summary"]
    eventually(lambda: ask(exporter)["summary"] == "Starting: waiting for 8 devices of nvidia")


def test_the_manual_names_every_field():
    manual = set(
        re.findall(
            r"\w+", " ".join(re.findall("`([^`\n]+)`", (needs.PROJECT / "docs/reference/api.md").read_text()))
        )
    )
    kinds = [
        kind for kind in vars(schema).values() if isinstance(kind, type) and issubclass(kind, msgspec.Struct)
    ]
    assert {field for kind in kinds for field in kind.__struct_encode_fields__} - manual == set()
