"""A mixed node under a seeded schedule of faults, and what must hold of every scrape throughout."""

import contextlib
import gzip
import itertools
import json
import math
import os
import random
import signal
import subprocess
import threading
import time
from array import array

import psutil
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from exporter.demo import tree
from tests.support import gaudi, jetson, needs, neuron, nvml, rocm, tpu
from tests.support.kubelet import Kubelet, pod
from tests.support.running import COMMAND, eventually, free_port, get
from tests.support.trees import A, B, C, amd_card, block, job_record, remove_from_bus

HEALTHY, VICTIM, NPU, CHIP = A, B, C, "0000:0d:00.0"
TPU_FIGURES = {tpu.TOTAL: {0: 16 << 30}, tpu.USED: {0: 4 << 30}, tpu.DUTY: {0: 90.0}}


def steppable_clock(root):
    """The environment of a process whose wall clock is off by the seconds in the file `clock`."""
    tree.write(root, {"clock": 0})
    shim = needs.compile_c(
        needs.PROJECT / "tests/support/clock_shim.c", root / "clock.so", "-shared", "-fPIC"
    )
    return {"LD_PRELOAD": str(shim), "CLOCK_OFFSET": str(root / "clock")}


class Rig:
    """The cards' memory-used files hold a serial number, so a reading shows when it was last true."""

    def __init__(self, root, library, interval, seed):
        self.root, self.interval, self._dice = root, interval, random.Random(seed)
        self._cards = {HEALTHY: amd_card(root), VICTIM: amd_card(root, VICTIM, 1, pcie_replay_count=0)}
        self._npu = tree.Rngd(root, 0, NPU)
        self._npu.allocate({range(4): 1 << 30})
        self._chip = tree.Tenstorrent(root, 0, CHIP, "n150")
        self._gpus = nvml.Scenario(root, library)
        self._gpus.add()
        self._gpus.add()
        self._gaudi, self._neuron = gaudi.card(root), neuron.device(root)
        jetson.module(root)
        tpu.chip(root, "0000:00:04.0", 0)
        self._runtime = tpu.Runtime()
        self._runtime.start(TPU_FIGURES)
        (root / "rocm").mkdir()
        self._rocm = rocm.Scenario(root, rocm.build(root / "rocm"))
        self._rocm.add("0000:0e:00.0")
        self._rocm.count()
        self._jobs = itertools.count(1)
        tree.write(root, {"dev/kmsg": b""})
        self._kubelet = Kubelet(root)
        self._kubelet.pods = [pod("steady", HEALTHY)]
        self._counting_from = time.monotonic()
        self._stop, self._files = threading.Event(), threading.Lock()
        self._frozen = set()
        # For each card, when each serial number stopped being what its file holds.
        self.ended = {address: array("d") for address in self._cards}
        self._write()
        self._writer = threading.Thread(target=self._keep_writing, daemon=True)
        self._writer.start()
        self._configure(3)
        environment = {**os.environ, **self._gpus.environment, **steppable_clock(root)}
        environment["ROCPROFILER_SCENARIO"] = str(root / "rocprofiler")
        environment["LD_PRELOAD"] += ":" + gaudi.environment(root / "rocm")["LD_PRELOAD"]
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        flags = (
            f"--path.rootfs={root}",
            f"--config.file={root}/config.yaml",
            f"--web.listen-address=127.0.0.1:{self.port}",
        )
        self.process = subprocess.Popen([COMMAND, *flags], env=environment, stderr=subprocess.PIPE)
        self.ps = psutil.Process(self.process.pid)
        eventually(lambda: get(f"{self.url}/-/ready")[0] == 200)
        # The log pipe is closed for the whole run.
        self.process.stderr.close()

    def close(self):
        self._stop.set()
        self._writer.join()
        self.process.terminate()
        self.process.wait(10)
        self._kubelet.close()
        self._runtime.close()

    def _keep_writing(self):
        while not self._stop.wait(0.02):
            with self._files:
                self._write()

    def _write(self):
        now = time.monotonic()
        ticks = round((now - self._counting_from) * 0.9e9)
        for address, card in self._cards.items():
            if address not in self._frozen:
                ended = self.ended[address]
                ended.append(math.inf)
                tree.write(card, {"mem_info_vram_used": len(ended) - 1})
                tree.write(card, {"pcie_replay_count": ticks} if address == VICTIM else {})
                if len(ended) > 1:
                    ended[-2] = min(ended[-2], time.monotonic())
        self._npu.count(0, ticks, ticks // 2)
        tree.write(
            self._chip.own,
            {"tt_heartbeat": ticks >> 20, "pcie_perf_counters/slv_rd_data_word_sent0": ticks % 2**32},
        )

    def _configure(self, variant):
        """A new rate opens AMD's cards anew, and a new timeout starts a new child whatever its backoff."""
        config = {
            "poll": {"interval": self.interval, "timeout": f"{500 + variant}ms"},
            "backends": {"amd": self._rocm.options | {"sample_rate": variant}}
            | self._runtime.config["backends"],
            "health": {"kernel_log": True},
            "workloads": {"linger": 5},
        }
        tree.write(self.root, {"config.yaml": json.dumps(config)})

    @property
    def faults(self):
        """Every kind of fault. Each is a context that holds while it lasts."""
        return [
            contextlib.contextmanager(getattr(self, name)) for name in dir(self) if name.startswith("_fault_")
        ]

    def schedule(self):
        """The faults in a shuffled order, again and again."""
        while True:
            yield from self._dice.sample(self.faults, len(self.faults))

    def _spoil(self, how):
        path = self._cards[VICTIM] / "mem_info_vram_used"
        with self._files:
            self._frozen.add(VICTIM)
        undo = how(path)
        self.ended[VICTIM][-1] = time.monotonic()
        yield
        # Ending a block puts the last content back.
        self.ended[VICTIM][-1] = math.inf
        if callable(undo):
            undo()
        self._frozen.clear()

    def _fault_file_blocks(self):
        yield from self._spoil(block)

    def _fault_file_vanishes(self):
        yield from self._spoil(lambda path: path.unlink())

    def _fault_file_fails(self):
        yield from self._spoil(lambda path: (path.unlink(), path.mkdir()) and path.rmdir)

    def _fault_file_holds_garbage(self):
        yield from self._spoil(
            lambda path: tree.write(path.parent, {path.name: b"?" + self._dice.randbytes(40)})
        )

    def _fault_device_leaves(self):
        restore = remove_from_bus(self.root, self._dice.choice((VICTIM, NPU, CHIP)))
        yield
        restore()

    def _fault_counters_restart(self):
        self._counting_from = time.monotonic() - 0.001
        self._gpus.set(epoch=self._counting_from)
        yield

    def _signal_child(self, how):
        for child in self.ps.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                child.send_signal(how)
        yield

    def _fault_child_is_killed(self):
        yield from self._signal_child(signal.SIGKILL)

    def _fault_child_is_stopped(self):
        yield from self._signal_child(signal.SIGSTOP)

    def _fault_kubelet_goes(self):
        self._kubelet.close()
        yield
        self._kubelet.start()

    def _fault_tpu_runtime_ends(self):
        self._runtime.stop()
        yield
        self._runtime.start(TPU_FIGURES)

    def _fault_tpu_runtime_hangs(self):
        self._runtime.answering.clear()
        yield
        self._runtime.answering.set()

    def _fault_other_vendors_files_block(self):
        path = self._dice.choice((self._gaudi / "status", self._neuron / "stats/power/utilization"))
        release = block(path)
        yield
        release()

    def _fault_jobs_come_and_go(self):
        for gpus in ("0", "1", "0,1"):
            job_record(self.root, next(self._jobs), gpus, gres="2 /dev/nvidia[6-7]")
        tree.write(self.root, {f"run/accel-exporter/jobs/{next(self._jobs)}": self._dice.randbytes(200)})
        yield
        for record in (self.root / "run/accel-exporter/jobs").iterdir():
            record.unlink()

    def _fault_kernel_log_floods(self):
        with open(self.root / "dev/kmsg", "ab") as log:
            log.write(b"4,1,1000,-;usb 1-1: reset\n" * 2000 + self._dice.randbytes(500))
        yield

    def _step_clock(self, seconds):
        tree.write(self.root, {"clock": seconds})
        yield
        tree.write(self.root, {"clock": 0})

    def _fault_wall_clock_jumps_ahead(self):
        yield from self._step_clock(86400)

    def _fault_wall_clock_jumps_back(self):
        yield from self._step_clock(-86400)

    def _fault_good_reload(self):
        self._configure(self._dice.randint(1, 9))
        self.process.send_signal(signal.SIGHUP)
        yield

    def _fault_bad_reload(self):
        tree.write(self.root, {"config.yaml": "poll: ["})
        self.process.send_signal(signal.SIGHUP)
        yield


class Witness:
    """Scrapes, and raises as soon as a promise is broken."""

    def __init__(self, rig):
        self._rig = rig
        self._totals = {}
        self.scrapes = self.without_healthy = self.with_child = self.polls = 0
        self.states, self.vendors = set(), set()
        self.had_a_job = self.had_events = False

    def look(self):
        asked = time.monotonic()
        status, _, body = get(
            f"{self._rig.url}/metrics", {"Accept": "application/openmetrics-text", "Accept-Encoding": "gzip"}
        )
        assert status == 200
        fresh = set()
        for family in text_string_to_metric_families(gzip.decompress(body).decode()):
            for name, labels, value, *_ in family.samples:
                if family.type == "counter":
                    key = name, frozenset(labels.items())
                    assert value >= self._totals.get(key, 0), (
                        f"{name}{labels} fell from {self._totals[key]} to {value}"
                    )
                    self._totals[key] = value
                if name == "accel_memory_used_bytes" and labels["device"] in self._rig.ended:
                    age = asked - self._rig.ended[labels["device"]][int(value)]
                    assert age < 3 * self._rig.interval, f"a reading of {labels} is {age:.3f} s old"
                    fresh.add(labels["device"])
                elif name == "accel_memory_used_bytes" and labels["vendor"] == "nvidia":
                    fresh.add("nvidia")
                elif name == "accel_device_state" and value:
                    self.states.add(labels["state"])
                    assert labels["state"] == "ok" or labels["device"] != HEALTHY
                elif name in ("accel_device_finding", "accel_node_finding"):
                    assert labels.get("device") == VICTIM, f"a false alarm: {labels}"
                elif name == "accel_workload_allocated_seconds_total":
                    self.had_a_job |= "slurm_job" in labels
                elif name == "accel_utilization_ratio":
                    self.vendors.add(labels["vendor"])
                elif name == "accel_block_events_total":
                    self.had_events = True
                elif name == "accel_exporter_polls_total":
                    self.polls = value
        self.scrapes += 1
        self.without_healthy += HEALTHY not in fresh
        self.with_child += "nvidia" in fresh
        return HEALTHY in fresh

    def watch_polls(self, count):
        """Until so many polls have ended and the sound device is served, however slow the machine is."""
        self.look()
        wanted = self.polls + count
        eventually(lambda: self.look() and self.polls >= wanted)

    def watch(self, seconds, pause=0):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self.look()
            time.sleep(pause)
