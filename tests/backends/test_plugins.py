"""Backends from other packages: what they get, and what their faults cannot do."""

import json
import os

import pytest

from exporter.demo import tree
from tests.support.kubelet import pod
from tests.support.running import eventually, get
from tests.support.trees import A, amd_card

BUSY, UP = "accel_utilization_ratio", "accel_exporter_backend_up"
either_way = pytest.mark.parametrize("isolated", [False, True], ids=["in-process", "isolated"])


@pytest.mark.parametrize(
    ("discover", "message"),
    [
        ('[Device(vendor="x", id="0", aliases=["/dev/x0"])]', "Device.aliases must be a tuple, not list"),
        ('[Device(vendor="x", id="0", partitions=("a",))]', "expected a Partition, not str"),
        ('[Device(vendor="x", id="0", partitions=(Partition(id="a", cores="many"),))]', "Partition.cores"),
        ('["0"]', "expected a Device, not str"),
        ("None", "not iterable"),
        ('iter(lambda: Device(vendor="x", id="0"), None)', "limit of 10,000 devices"),
        ("sys.exit(3)", "SystemExit: 3"),
    ],
)
def test_a_bad_discovery_takes_down_its_own_backend_and_is_named(root, plugin, stepper, discover, message):
    amd_card(root)
    plugin("x", f"class Backend(Base):\n  def discover(self): return {discover}")
    poll = stepper()
    metrics = poll()
    assert (metrics(UP, backend="x"), metrics.by("device", BUSY)) == (0, {A: 0.03})
    assert message in poll.problems()


def test_the_log_names_the_backend_and_the_place_in_its_code(root, plugin, daemon):
    amd_card(root)
    plugin("x", 'class Backend(Base):\n  def discover(self): return [Device(vendor="x", id="0", aliases=[])]')
    plugin("y", "class Reader(BaseReader):\n  def read(self): return 1 / 0")
    exporter = daemon()
    assert exporter.after_polls(3)(BUSY) == 0.03
    (of_x,), (of_y,) = (
        [line for line in exporter.log().splitlines() if text in line] for text in ("aliases", "Zero")
    )
    assert "backend=x" in of_x
    assert all(text in of_y for text in ("backend=y", "device=0", "Traceback", "in read"))


@either_way
@pytest.mark.parametrize(
    "body",
    [
        "import asyncio; raise asyncio.CancelledError",
        "raise KeyboardInterrupt",
        "sys.exit()",
        "raise type('Odd', (Exception,), {'__str__': lambda self: 1 / 0})()",
        "raise DeviceError('broken')",
        "raise DeviceError(State.ERROR, OSError(5, 'I/O'), None)",
        "return [42]",
        "return [metrics.UTILIZATION('0.5')]",
        "return [metrics.TEMPERATURE(50)]",
        "return [Reading(None, 1)]",
        "return iter(lambda: metrics.POWER(1), None)",
        "self.device = None; return []",
    ],
)
def test_a_bad_reading_is_its_own_devices_error(root, plugin, stepper, body, isolated):
    amd_card(root)
    plugin("a", f"class Reader(BaseReader):\n  def read(self): {body}", isolated=isolated)
    poll = stepper()
    for metrics in (poll(), poll()):
        assert (metrics.state("0"), metrics.state(A), metrics(BUSY)) == ("error", "ok", 0.03)
    assert "reset" not in poll.problems()


@either_way
def test_numbers_labels_and_families_of_any_usual_kind_are_published(plugin, stepper, isolated):
    plugin(
        "x",
        """
        class Backend(Base):
            def discover(self):
                report("firmware", "is old", "Update it.")
                return [Device(vendor="x", id=0, numa_node=1, model=None, name="caf\\udce9")]

            def open(self, device):
                return Reader(device, None)

        class Reader(BaseReader):
            def read(self):
                import decimal, numpy
                late = Metric("accel_x_late_total", "Defined on first use.", "lane")
                yield late(numpy.uint64(7), 3)
                yield metrics.UTILIZATION(numpy.float32(0.5))
                yield metrics.POWER(decimal.Decimal("12.5"))
                yield metrics.THROTTLED(True, "power")
                yield metrics.MEMORY_TOTAL(2**70)
                yield metrics.MEMORY_USED(float("nan"))
                yield from (metrics.TEMPERATURE(n / 1000, f"sensor{n}") for n in range(20_000))
        """,
        isolated=isolated,
    )
    poll = stepper(poll={"timeout": "20s"})
    metrics = poll()
    assert metrics("accel_x_late_total", lane="3") == 7
    names = "utilization_ratio", "power_watts", "throttled", "memory_total_bytes", "memory_used_bytes"
    assert [metrics(f"accel_{name}") for name in names] == [0.5, 12.5, 1, 2**70, None]
    assert len(metrics.find("accel_temperature_celsius")) == 20_000
    info = metrics.labels("accel_device_info")
    assert (info["device"], info["numa_node"], info["name"], info.get("model")) == (
        "0",
        "1",
        "caf\\udce9",
        None,
    )
    assert "firmware: is old. Update it." in poll.problems()


def test_two_vendors_with_the_same_id_keep_their_own_holders_and_verdicts(root, plugin, kubelet, stepper):
    source = "class Reader(BaseReader):\n  def read(self):\n    yield from super().read()\n"
    source += "    yield metrics.PID_HOLDS(1, self.files.text('pid'))"
    for vendor, busy, pid in (("left", 0, 100), ("right", 90, 200)):
        tree.write(plugin(vendor, source) / "0", {"busy": busy, "pid": pid})
        tree.process(root, pid, slurm_job=pid)
    kubelet.pods = [pod("mine", "0", resource="right.example/card"), pod("unclear", "0")]
    poll = stepper()
    for metrics in (poll(), poll(), poll()):
        assert {s.labels["vendor"]: s.labels["kind"] for s in metrics.find("accel_bottleneck")} == {
            "left": "idle",
            "right": "unknown",
        }
        rows = {
            (s.labels["vendor"], s.labels.get("pod") or s.labels["slurm_job"])
            for s in metrics.find("accel_allocation_info")
        }
        assert rows == {("left", "100"), ("right", "200"), ("right", "mine")}


@either_way
def test_begin_poll_runs_once_in_each_poll_before_the_devices_are_read(root, plugin, stepper, isolated):
    source = """
        class Backend(Base):
            calls = 0

            def begin_poll(self):
                if self.root.inode("fail"):
                    raise DeviceError(State.DENIED, "no table")
                Backend.calls += 1

        class Reader(BaseReader):
            def read(self):
                yield metrics.POWER(Backend.calls)
    """
    plugin("x", source, devices="012", isolated=isolated)
    poll = stepper()
    assert [list(poll().by("device", "accel_power_watts").values()) for _ in range(2)] == [[1] * 3, [2] * 3]
    (root / "fail").touch()
    metrics = poll()
    assert [metrics.state(device) for device in "012"] == ["denied"] * 3


def test_every_released_hook_is_called_also_through_a_wrapper(root, plugin, daemon):
    source = """
        def note(what):
            with open(os.environ["NOTES"], "a") as file:
                print(VENDOR, what, file=file)

        class Wrapper:
            def __init__(self, inner): self.inner = inner
            def __getattr__(self, name): return getattr(self.inner, name)

        class Backend(Base):
            facts = "a name that a released backend may use for anything"
            def start(self): note("start")
            def check(self, device): note("check")
            def open(self, device): return Wrapper(super().open(device))

        class Reader(BaseReader):
            tick_interval = 0.01
            def tick(self): note("tick")
            def close(self): note("close")
    """
    folders = plugin("near", source), plugin("far", source, devices="01", isolated=True)
    (root / "notes").touch()
    daemon(env=os.environ | {"NOTES": str(root / "notes")}).after_polls(3)
    for folder in folders:
        (folder / "0").rename(root / folder.name)
    expected = {"near tick", "near close", "far start", "far check", "far close"}
    assert eventually(lambda: set((root / "notes").read_text().splitlines()) == expected)


@pytest.mark.parametrize(
    "members",
    [
        "tick_interval = 'soon'\n  def tick(self): pass",
        "tick_interval = property(lambda self: 1 / 0)\n  def tick(self): pass",
        "tick_interval = -1\n  def tick(self): pass",
    ],
)
def test_a_bad_tick_interval_is_its_own_devices_error(root, plugin, stepper, members):
    amd_card(root)
    plugin("x", f"class Reader(BaseReader):\n  {members}")
    metrics = stepper()()
    assert (metrics.state("0"), metrics.state(A)) == ("error", "ok")


def test_a_tick_that_raises_is_named_and_other_ticks_go_on(plugin, stepper):
    source = """
        class Reader(BaseReader):
            tick_interval, ticks = 0.01, 0

            def tick(self):
                if self.device.id == "0":
                    sys.exit("no register")
                self.ticks += 1

            def read(self):
                yield metrics.POWER(self.ticks)
    """
    plugin("x", source, devices="01")
    poll = stepper()
    poll.until(lambda metrics: metrics("accel_power_watts", device="1") > 5)
    assert "tick: SystemExit: no register" in poll.problems()


def test_bad_facts_fail_their_own_backend(root, plugin, stepper):
    amd_card(root)
    plugin(
        "x",
        "from exporter.vendor import *\nclass Backend(Base): facts = Vendor(name='x', id_forms=('card',))",
    )
    poll = stepper()
    assert (poll()(UP, backend="x"), poll()(BUSY)) == (0, 0.03)
    assert "has no group named device" in poll.problems()


def test_a_replacement_backend_gets_its_vendors_ceilings(plugin, stepper):
    plugin(
        "x",
        'class Backend(Base):\n  def discover(self): return [Device(vendor="furiosa", id="0", model="RNGD")]',
    )
    assert stepper(backends=["x"])()("accel_roofline_memory_bytes_per_second") == 1.5e12


def test_a_device_without_a_pci_address_has_none_in_the_device_list(root, plugin, daemon):
    plugin("x", devices=("soc0", "0000:01:00.0"))
    exporter = daemon()
    exporter.after_polls(1)
    on_bus, other = json.loads(get(f"{exporter.url}/devices")[2])["gpus"]
    assert (on_bus["pciBdf"], other.get("pciBdf")) == ("0000:01:00.0", None)
    assert {"key": "id", "value": "soc0"} in other["extraInfo"]


def test_the_debug_log_has_each_source_and_poll_tracebacks_and_a_childs_output(root, plugin, daemon):
    amd_card(root)
    body = "print('libfoo: no licence', file=sys.stderr); raise ValueError('bad')"
    plugin("x", f"class Reader(BaseReader):\n  def read(self): {body}", isolated=True)
    quiet, verbose = daemon(), daemon("--log.level", "debug")
    for exporter in (quiet, verbose):
        exporter.after_polls(5)
    assert "level=debug" not in quiet.log()
    assert verbose.log().count("msg=polled backend=amd") >= 5
    debug = [line for line in verbose.log().splitlines() if "level=debug" in line and "backend=x" in line]
    assert any("libfoo: no licence" in line for line in debug)
    assert any("ValueError: bad" in line and "Traceback" in line for line in debug)
