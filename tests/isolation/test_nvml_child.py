"""NVML's child process, through the real binding and the C stand-in."""

import signal
import subprocess
import time

import psutil
import pytest

from exporter.demo import tree
from tests.support import needs
from tests.support.running import COMMAND, eventually, get, run
from tests.support.trees import A, amd_card

ENERGY = "accel_energy_joules_total"


@pytest.fixture
def exporter(gpus, daemon):
    for _ in range(3):
        gpus.add()
    running = daemon("--poll.timeout", "400ms", interval="200ms")
    running.until(states(gpus, "ok", "ok", "ok"))
    return running


def states(gpus, *expected):
    def check(metrics):
        fresh = set(metrics.by("device", ENERGY))
        found = [metrics.state(address) for address in gpus.addresses]
        return found == list(expected) and fresh == {
            a for a, s in zip(gpus.addresses, found, strict=True) if s == "ok"
        }

    return check


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("fault", "state"),
    [("hang", "hung"), ("hang-all", "hung"), ("crash", "error"), ("lost", "lost"), ("!999", "error")],
)
def test_one_sick_gpu_is_named_the_others_go_on_and_it_recovers(gpus, exporter, fault, state):
    sick, healthy = gpus.addresses[1], gpus.addresses[2]
    before = exporter.scrape()(ENERGY, device=sick)
    gpus.set(1, fault=fault)
    exporter.until(states(gpus, "ok", state, "ok"))
    # The retries that follow must not disturb the others.
    for degrees in range(70, 76):
        gpus.set(2, temperature=degrees)
        metrics = exporter.after_polls(2)
        assert states(gpus, "ok", state, "ok")(metrics)
        assert metrics("accel_temperature_celsius", device=healthy, sensor="chip") == degrees
        assert len(exporter.children()) <= 2
    assert metrics("accel_device_up", device=sick) == 0
    assert metrics.labels("accel_device_info", device=sick)["model"] == "NVIDIA H100 80GB HBM3"
    assert get(f"{exporter.url}/-/healthy")[0] == 200
    # A reset also restarts the GPU's counter.
    gpus.set(1, fault=None, field83="1000 +1000")
    exporter.until(states(gpus, "ok", "ok", "ok"))
    exporter.until(lambda metrics: metrics(ENERGY, device=sick) > before)
    eventually(lambda: len(exporter.children()) == 1)
    assert exporter.log().count(f"problem={state}") == 2


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_stopped_child_is_replaced_and_totals_do_not_fall(gpus, exporter, how):
    gpus.set(0, xid0=31)
    before = exporter.until(
        lambda metrics: metrics("accel_nvidia_xid_errors_total", code="31", device=gpus.addresses[0])
    )
    (child,) = exporter.children()
    child.send_signal(how)
    eventually(lambda: gone(child))
    exporter.until(lambda m: states(gpus, "ok", "ok", "ok")(m) and m("accel_exporter_restarts_total"))
    exporter.after_polls(10)
    gpus.set(0, xid1=31)
    after = exporter.until(
        lambda metrics: (
            metrics("accel_nvidia_xid_errors_total", code="31", device=gpus.addresses[0]) == 2
            and states(gpus, "ok", "ok", "ok")(metrics)
        )
    )
    for family in (ENERGY, "accel_busy_seconds_total"):
        assert all(
            after.by("device", family)[device] > total
            for device, total in before.by("device", family).items()
        )


def test_a_driver_upgrade_is_followed_without_a_restart(gpus, exporter):
    gpus.set(driver="600.10", fault="!18")
    exporter.until(states(gpus, "error", "error", "error"))
    eventually(lambda: not exporter.children())
    assert "reload its kernel modules" in exporter.log()
    gpus.set(fault=None)
    metrics = exporter.until(states(gpus, "ok", "ok", "ok"))
    assert len(metrics.find("accel_device_info", driver_version="600.10")) == 3


@pytest.mark.parametrize(
    ("fault", "state"), [("!9", "no_driver"), ("!4", "denied"), ("crash", "error"), ("hang", "hung")]
)
def test_nvml_that_will_not_start_is_retried_with_backoff(gpus, daemon, fault, state):
    gpus.add()
    gpus.add()
    gpus.set(fault=fault)
    exporter = daemon("--poll.timeout", "200ms", interval="50ms")
    exporter.until(states(gpus, state, state))
    began = time.monotonic()
    restarts = exporter.after_polls(30)("accel_exporter_restarts_total")
    assert restarts <= 2 + (time.monotonic() - began)
    assert len(exporter.children()) <= 1
    gpus.set(fault=None)
    exporter.until(states(gpus, "ok", "ok"))


def test_no_child_starts_until_the_driver_shows_a_sign(root, gpus, daemon):
    amd_card(root)
    tree.pci_device(root, "0000:11:00.0", 0x10DE, 0x2330, "vfio-pci", 0x030200)
    exporter = daemon()
    assert exporter.after_polls(3).state("0000:11:00.0") == "passthrough"
    assert (exporter.children(), exporter.scrape()("accel_exporter_restarts_total")) == ([], 0)
    address = gpus.add()
    assert exporter.until(lambda metrics: metrics.state(address) == "ok").state(A) == "ok"
    assert len(exporter.children()) == 1


def test_a_missing_library_is_no_driver(root, gpus, monkeypatch):
    if run("devices", "--backends=nvidia", "--format=json").stdout.count("nvidia") > 0:
        pytest.skip("this machine has a real NVML")
    gpus.add()
    monkeypatch.delenv("LD_LIBRARY_PATH")
    report = run("doctor", "--path.rootfs", root).stdout
    assert "no_driver" in report
    assert "Install the driver's libnvidia-ml.so.1" in report


@pytest.mark.parametrize(
    ("error", "nodes", "bound", "variable", "answer"),
    [
        ("!999", "ctl 0", 1, "", "failed: "),
        ("!999", "ctl 0 refused", 1, "all", "systemd reload took the device nodes"),
        ("!6", "ctl 0", 2, "GPU-1", "In a container, pass this GPU in"),
        ("!6", "ctl 0", 2, "all", "failed: "),
    ],
)
def test_a_gpu_that_is_kept_from_the_exporter_is_told_from_a_dead_one(
    root, gpus, error, nodes, bound, variable, answer
):
    gpus.add(fault=error)
    sandbox = [
        needs.program("bwrap"),
        "--dev-bind",
        "/",
        "/",
        "--dev",
        "/dev",
        "--tmpfs",
        "/sys",
        "--cap-drop",
        "ALL",
    ]
    for node in nodes.split()[:2]:
        sandbox += "--perms", "0000" if "refused" in nodes else "0777", "--dir", f"/dev/nvidia{node}"
    for number in range(bound):
        sandbox += "--dir", f"/sys/bus/pci/drivers/nvidia/0000:0{number}:00.0"
    command = (
        *sandbox,
        "--setenv",
        "NVIDIA_VISIBLE_DEVICES",
        variable,
        COMMAND,
        "doctor",
        "--path.rootfs",
        root,
    )
    said = subprocess.run(command, capture_output=True, text=True).stdout
    assert answer in said
    assert ("health: unknown" in said) == (answer != "failed: ")


def test_an_xid_is_kept_when_the_next_call_crashes_the_child(gpus, stepper):
    gpus.add()
    poll = stepper()
    poll()
    gpus.set(0, xid0=119, fault="crash")
    assert poll.findings() == {"xid_reset": "failed"}
    gpus.set(0, fault=None)
    poll.until(lambda metrics: metrics("accel_device_up"))
    assert poll.findings() == {"xid_reset": "failed"}


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_even_a_stopped_child_does_not_outlive_the_parent(exporter, how):
    (child,) = exporter.children()
    child.suspend()
    exporter.process.send_signal(how)
    exporter.process.wait(10)
    assert eventually(lambda: gone(child))


def test_switching_the_backend_off_ends_the_child(gpus, daemon, config_file):
    gpus.add()
    exporter = daemon("--config.file", config_file())
    exporter.until(states(gpus, "ok"))
    config_file(backends=["amd"])
    exporter.process.send_signal(signal.SIGHUP)
    exporter.until(lambda metrics: not metrics.find("accel_device_up"))
    assert eventually(lambda: not exporter.children())
