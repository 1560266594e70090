"""What a benchmark runs on: the packaged exporter, its peers, and their devices."""

import atexit
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from functools import cache
from os import environ
from pathlib import Path

from exporter.demo import tree
from tests.support import needs, nvml, packages, trees
from tests.support.running import Daemon, Process, eventually, get


@cache
def installed():
    """The tarball's command, built from the working tree."""
    if command := environ.get("BENCHMARK_COMMAND"):
        return command
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    return (
        packages.unpacked(packages.build(folder, "--format=tar", f"--arch={packages.OWN}"), folder)
        / "bin/accel-exporter"
    )


def installed_python():
    return Path(installed()).parents[1] / "python/bin/python3"


class Bench(ExitStack):
    def folder(self):
        return Path(self.enter_context(tempfile.TemporaryDirectory()))

    def memory(self):
        """A folder in ramfs, which the exporter reads as it reads sysfs: through files that it keeps open."""
        folder = self.folder()
        if subprocess.run(["mount", "-t", "ramfs", "none", folder], capture_output=True).returncode:
            print("  ramfs cannot be mounted, so every file is opened at every poll")
        else:
            self.callback(subprocess.run, ["umount", "--lazy", folder])
        return folder

    def exporter(self, root, *flags, config="{}", command=None, **options):
        folder = self.folder()
        (folder / "config.yaml").write_text(config)
        flags = (
            "--path.rootfs",
            root,
            "--config.file",
            folder / "config.yaml",
            "--state.directory",
            folder / "state",
            *flags,
        )
        daemon = Daemon(folder / "log", *flags, command=command or installed(), **options)
        self.enter_context(closing(daemon))
        eventually(lambda: get(f"{daemon.url}/-/ready")[0] == 200)
        return daemon

    def peer(self, command, port, **options):
        process = self.enter_context(closing(Process(command, self.folder() / "log", **options)))
        eventually(lambda: get(f"http://127.0.0.1:{port}/metrics")[0] == 200)
        return process

    def radeons(self, busy=None):
        """The eight-card capture. With `busy`, also this machine's /proc, as a real node has."""
        root = needs.capture("amd/eight-rx6900xt", self.memory())
        tree.write(root, {f"dev/dri/renderD{128 + number}": b"" for number in range(8)})
        if busy is not None:
            (root / "proc").symlink_to("/proc")
            for card in (root / "sys/bus/pci/devices").iterdir():
                tree.write(
                    card,
                    {
                        "gpu_busy_percent": busy,
                        "ip_discovery/die/0/GC/0/major": 10,
                        "ip_discovery/die/0/GC/0/minor": 3,
                    },
                )
        return root

    def keep_changing(self, root):
        """The sensors of its AMD cards change until the benchmark ends."""
        command = [sys.executable, "-m", "benchmarks.changing", root]
        self.enter_context(closing(Process(command, self.folder() / "log")))

    def h100s(self, count=8, tally=None, jobs=False, **keys):
        """With `jobs`, each has a process of a Slurm job of its own."""
        scenario = nvml.Scenario(self.memory(), nvml.build(self.folder()))
        scenario.set(tally=tally)
        for gpu in range(count):
            scenario.add(**nvml.NVLINK | {"field91": 18, "sleeping_call": 1} | keys)
            if jobs:
                scenario.set(gpu, process0=f"{self.job(scenario.root, gpu)} {39000 * nvml.MIB} 95")
        return scenario.root, {**environ, **scenario.environment}

    def job(self, root, gpu):
        """Returns its process, which is real but for its cgroup."""
        pid = self.enter_context(closing(Process(["sleep", "3600"], self.folder() / "log"))).ps.pid
        trees.job_record(root, gpu + 1, str(gpu), start=time.time(), name="train")
        tree.write(
            root,
            {f"proc/{pid}/cgroup": f"0::/system.slice/slurmstepd.scope/job_{gpu + 1}/step_0/user/task_0"},
        )
        for entry in Path(f"/proc/{pid}").iterdir():
            if entry.name != "cgroup":
                (root / f"proc/{pid}" / entry.name).symlink_to(entry)
        return pid
