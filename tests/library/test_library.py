"""`exporter.snapshot()` and `exporter.measure()`, called as a notebook or a training script calls them."""

import json
import os
import subprocess
import sys
import textwrap
import threading
import time
from dataclasses import fields

import psutil
import pytest

import exporter
from exporter.demo import tree
from tests.support import needs
from tests.support.running import eventually, run
from tests.support.trees import A, B, amd_card

KWH = 3.6e6
# An energy counter, in millijoules, that gains 360 W.
STEADY = {"field83": "5000000 +360000", "max_clock1": 1980, "clock1": 1830, "gpm5": 50, "gpm10": 70}


@pytest.fixture(autouse=True)
def node(root, monkeypatch):
    """The tree's /proc is the real one, so that this process is in it."""
    (root / "proc").symlink_to("/proc")
    monkeypatch.setenv("ACCEL_EXPORTER_PATH_ROOTFS", str(root))
    monkeypatch.setenv("ACCEL_EXPORTER_HEALTH_URL", "127.0.0.1:1")


def script(text):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(text)], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_a_snapshot_has_each_vendors_devices_with_their_readings_and_health(root, gpus):
    amd_card(root, gpu_busy_percent=42)
    tree.Tenstorrent(root, 0, B, "n150")
    address = gpus.add(field4=1)
    node = exporter.snapshot()
    assert isinstance(node, exporter.Snapshot)
    amd, tenstorrent, nvidia = node.devices
    assert (amd.id, amd.utilization_ratio, amd.power_watts, amd.health.level) == (A, 0.42, 100, "healthy")
    assert (tenstorrent.vendor, tenstorrent.utilization_ratio) == ("tenstorrent", None)
    assert (nvidia.id, nvidia.temperature_celsius, nvidia.verdict.kind) == (address, 61, "compute")
    assert [one.name for one in nvidia.health.findings] == ["uncorrected_ecc"]
    assert (node.health.level, node.simulated) == ("failed", False)


def test_a_snapshot_has_the_finding_that_a_daemon_has_stored(root, stepper, monkeypatch, tmp_path):
    card = amd_card(root)
    tree.write(card, {"aer_dev_correctable": "TOTAL_ERR_COR 0", "aer_dev_fatal": "TOTAL_ERR_FATAL 0"})
    daemon = stepper(state={"directory": str(tmp_path / "state")})
    daemon.poll()
    tree.write(card, {"aer_dev_fatal": "TOTAL_ERR_FATAL 1"})
    assert daemon.findings() == {"pcie_fatal": "failed"}
    monkeypatch.setenv("ACCEL_EXPORTER_STATE_DIRECTORY", str(tmp_path / "state"))
    assert exporter.snapshot().devices[0].health.level == "failed"


def test_a_window_has_the_blocks_time_energy_memory_and_mfu(gpus):
    address = gpus.add(**STEADY, process0=f"{os.getpid()} {2 << 30} 90")
    with exporter.measure() as m:
        began = time.monotonic()
        time.sleep(2)
        took = time.monotonic() - began
    assert m.seconds == pytest.approx(took, abs=0.05)
    assert m.energy_kwh * KWH == pytest.approx(360 * took, rel=0.2)
    assert (m.peak_memory_bytes, m.idle_share, m.shared, m.gaps) == (2 << 30, pytest.approx(0.03), [], [])
    assert m.compute_delivered == pytest.approx(0.5, abs=0.1)
    assert max(m.verdict_hours, key=m.verdict_hours.get) == "memory"
    assert [(one.device, one.energy_kwh) for one in m.devices] == [(address, m.energy_kwh)]
    assert "peak memory 2 GiB, busy 97%" in str(m)


def test_a_measurement_has_the_names_of_runs_json(root):
    amd_card(root)
    said = json.loads(run("run", "--format=json", "--", "true").stderr)
    assert {one.name for one in fields(exporter.Measurement)} - said.keys() == {"summary"}
    assert {one.name for one in fields(exporter.DeviceMeasurement)} - said["devices"][0].keys() == {
        "straggler"
    }


def test_windows_nest_and_repeat_and_each_has_its_own_energy_and_peak(root):
    card = amd_card(root, gpu_busy_percent=80)
    inner = []
    with exporter.measure() as outer:
        for watts, gibibytes in ((300, 8), (100, 2)):
            tree.write(
                card, {"hwmon/hwmon0/power1_average": watts * 10**6, "mem_info_vram_used": gibibytes << 30}
            )
            with exporter.measure() as m:
                time.sleep(1.2)
            inner.append(m)
    assert [one.energy_kwh * KWH / (one.device_hours * 3600) for one in inner] == pytest.approx(
        [300, 100], rel=0.05
    )
    assert [one.peak_memory_bytes >> 30 for one in (*inner, outer)] == [8, 2, 8]
    assert outer.energy_kwh == pytest.approx(sum(one.energy_kwh for one in inner), rel=0.25)
    assert outer.energy_kwh >= sum(one.energy_kwh for one in inner)


def test_a_window_that_is_too_short_gives_no_rate(gpus):
    gpus.add(**STEADY, field4=1, process0=f"{os.getpid()} {2 << 30} 90")
    with exporter.measure() as m:
        time.sleep(0.05)
    assert (m.energy_kwh, m.busy_hours, m.idle_share, m.compute_delivered) == (None, None, None, None)
    assert (m.verdict_hours, m.advice, m.peak_memory_bytes) == ({}, [], 2 << 30)
    assert m.device_hours * 3600 == pytest.approx(m.seconds, abs=1e-4)
    assert "too short" in m.gaps[0]
    assert "uncorrected_ecc" in m.faults[0]


def test_energy_is_absent_for_a_counter_that_stands_still_and_a_device_that_is_lost(gpus):
    gpus.add(field83=5_000_000)
    gpus.add(**STEADY)
    gpus.add(**STEADY)
    with exporter.measure() as m:
        time.sleep(1.2)
        gpus.set(1, fault="lost")
    assert [one.energy_kwh is None for one in m.devices] == [True, True, False]
    assert m.gaps[0].startswith("Energy is not known for 2 of the 3 devices")
    assert m.gaps[-1].startswith("GPU 1 on ")


def test_only_the_visible_devices_are_measured_and_anothers_process_is_named(gpus, monkeypatch):
    addresses = [gpus.add(process0="1 4096 50") for _ in range(3)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    with exporter.measure() as m:
        pass
    assert ([one.device for one in m.devices], m.shared, m.peak_memory_bytes) == (
        [addresses[2]],
        [addresses[2]],
        0,
    )


@pytest.mark.parametrize("processes", [1, 2])
def test_in_a_container_a_device_that_may_be_shared_is_said_to_be(gpus, processes):
    """The driver gives the host's ids, here some that are above the kernel's highest."""
    gpus.add(**{f"process{number}": f"{5_000_000 + number} 4096 50" for number in range(processes)})
    with exporter.measure() as m:
        pass
    assert any("whose they are" in gap for gap in m.gaps) == (processes > 1)


def test_without_a_device_there_is_no_figure_and_nothing_is_simulated():
    with exporter.measure() as m:
        assert exporter.snapshot().devices == []
    assert (m.devices, m.energy_kwh, m.simulated) == ([], None, False)
    assert "No accelerator" in str(m)


def test_the_demo_is_marked(monkeypatch):
    monkeypatch.delenv("ACCEL_EXPORTER_PATH_ROOTFS")
    with exporter.measure(demo=True) as m:
        assert exporter.snapshot(demo=True).simulated
    assert m.simulated
    assert "simulated" in str(m)


def test_a_bad_setting_is_refused_by_name_before_the_block_runs(monkeypatch):
    monkeypatch.setenv("ACCEL_EXPORTER_BACKENDS", "nvida")
    before = psutil.Process().children()
    with pytest.raises(ValueError, match=r"ACCEL_EXPORTER_BACKENDS.*nvida.*nvidia"), exporter.measure():
        pytest.fail("the block ran")
    assert psutil.Process().children() == before


def test_figures_are_refused_inside_the_block_and_are_there_after_an_exception(root):
    amd_card(root)
    with pytest.raises(AttributeError, match="once the with block has ended"), exporter.measure() as m:
        print(m.energy_kwh)
    assert [one.device for one in m.devices] == [A]


def test_the_block_outlives_the_helper_and_is_told_that_nothing_was_measured(root):
    amd_card(root)
    before = set(psutil.Process().children())
    with exporter.measure() as m:
        (helper,) = set(psutil.Process().children()) - before
        helper.kill()
    assert (m.energy_kwh, m.devices) == (None, [])
    assert m.gaps[0].startswith("Nothing was measured")
    assert len(exporter.snapshot().devices) == 1


def test_threads_may_each_have_a_window(root):
    amd_card(root)
    found = []

    def work():
        with exporter.measure() as m:
            time.sleep(1.1)
        found.append(m.energy_kwh * KWH / (m.device_hours * 3600))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert found == pytest.approx([100] * 3, rel=0.05)


def test_it_leaves_nothing_behind_and_changes_neither_signals_nor_logging(gpus):
    """The program reaps orphans, as the first process of a container does, so that a grandchild would show too."""
    gpus.add()
    assert "same" in script("""
        import ctypes, logging, os, signal, sys, threading, warnings, psutil, exporter
        ctypes.CDLL(None).prctl(36, 1)
        def state():
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            logs = logging.root.handlers[:], logging.root.level, logging.root.manager.disable, warnings.filters[:]
            return handlers, signal.pthread_sigmask(0, ()), logs, threading.enumerate(), dict(os.environ)
        def held():
            return psutil.Process().children(recursive=True), sorted(os.listdir("/proc/self/fd"))
        before = state(), held()
        with exporter.measure():
            exporter.snapshot()
            assert state() == before[0] and len(held()[0]) == 3
        assert (state(), held()) == before
        assert not {"structlog", "pynvml", "yaml"} & sys.modules.keys()
        print("same")
    """)


def test_it_works_in_a_program_that_has_the_vendors_library_open_and_forks_workers(gpus):
    gpus.add(**STEADY)
    said = script("""
        import multiprocessing, os, sys, time, pynvml, exporter
        pynvml.nvmlInit()
        def in_a_worker(_):
            with exporter.measure() as own:
                pass
            return len(own.devices)
        with exporter.measure() as m:
            # This one leaves the block too.
            if (child := os.fork()) == 0:
                sys.exit(0)
            os.waitpid(child, 0)
            pool = multiprocessing.get_context("fork").Pool(2)
            print(pool.map(in_a_worker, range(2)), flush=True)
            time.sleep(1)
        print(round(m.energy_kwh * 3.6e6 / (m.device_hours * 3600) / 360, 1))
        pool.terminate()
    """)
    assert said.split("\n")[0] == "[1, 1]"
    assert float(said.split("\n")[1]) == pytest.approx(1, abs=0.11)


def test_the_helper_ends_with_a_program_that_is_killed(gpus):
    gpus.add()
    code = "import exporter\nwith exporter.measure(): print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as program:
        program.stdout.readline()
        helpers = psutil.Process(program.pid).children(recursive=True)
        program.kill()
    assert len(helpers) == 2
    eventually(lambda: not any(os.path.exists(f"/proc/{one.pid}/exe") for one in helpers))


def test_a_type_checker_knows_the_fields_and_the_manuals_examples_run(tmp_path, root):
    amd_card(root)
    (tmp_path / "typed.py").write_text(
        "import exporter\nwith exporter.measure() as m:\n    pass\n"
        "reveal_type(m.energy_kwh)\nreveal_type(exporter.snapshot().devices[0].model)\nm.energy\n"
    )
    command = [sys.executable, "-m", "mypy", "--cache-dir", tmp_path / "cache", tmp_path / "typed.py"]
    said = subprocess.run(command, cwd=needs.PROJECT, capture_output=True, text=True).stdout.replace(
        "builtins.", ""
    )
    assert all(text in said for text in ('is "float | None"', 'is "str"', 'has no attribute "energy"')), said
    manual = (needs.PROJECT / "docs/library.md").read_text()
    examples = [block.partition("```")[0] for block in manual.split("```python\n")[1:]]
    stand_ins = "import time, types\ndef train(*_): time.sleep(1)\n"
    stand_ins += "torch = types.SimpleNamespace(cuda=types.SimpleNamespace(synchronize=int))\n"
    assert "Test Radeon" in script(stand_ins + "\n".join(examples))
