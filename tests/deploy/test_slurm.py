"""A real Slurm, in a network namespace of its own, runs the shipped health check and epilog."""

import os
import socket
import subprocess
from pathlib import Path

from tests.support import needs
from tests.support.running import COMMAND, Process, eventually

SCRIPTS = needs.PROJECT / "deploy/slurm"
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.2)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/d.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
MailProg=/bin/true
GresTypes=gpu
ReturnToService=1
{hook}
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.2 CPUs=1 Gres=gpu:1
PartitionName=all Nodes=n1 Default=YES
"""


class Cluster:
    """One node with the exporter on it. Slurm clears the environment, so a wrapper gives the scripts theirs."""

    def __init__(self, root, folder, own, hook, **variables):
        if os.getuid() != 0:
            needs.missing("root, for Slurm")
        self._environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
        start = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && echo ready && exec sleep 600"
        network = own(Process([needs.program("unshare"), "--net", "sh", "-c", start], folder / "network.log"))
        eventually(network.log)
        assert network.log() == "ready\n"
        self._inside = [needs.program("nsenter"), f"--net=/proc/{network.process.pid}/ns/net"]
        variables |= {"PATH": Path(COMMAND).parent, "SLURM_CONF": folder / "slurm.conf"}
        for name in ("health-check.sh", "epilog.sh"):
            exports = " ".join(f"{key}={value}" for key, value in variables.items())
            (folder / name).write_text(f"#!/bin/sh\n{exports} {SCRIPTS / name}\necho $? >> {folder}/runs\n")
            (folder / name).chmod(0o755)
        self._runs = folder / "runs"
        self._runs.touch()
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(
            CONFIGURATION.format(host=host, folder=folder, hook=hook.format(folder))
        )
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\n")
        (folder / "key").write_bytes(os.urandom(64))
        files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("pid", "seed"))
        munge = (
            "--foreground",
            "--force",
            f"--key-file={folder}/key",
            f"--socket={folder}/munge.socket",
            *files,
        )
        self._start(own, folder, needs.program("munged"), *munge)
        eventually((folder / "munge.socket").exists)
        self._start(own, folder, COMMAND, "--path.rootfs", root, "--poll.interval=200ms")
        self._start(own, folder, needs.program("slurmctld"), "-D", "-i")
        self._start(own, folder, needs.program("slurmd"), "-D", "-N", "n1")
        eventually(
            lambda: self.node() == "idle none" and self.run(COMMAND, "health").startswith("healthy"), 60
        )

    def _start(self, own, folder, *command):
        own(
            Process([*self._inside, *command], folder / f"{Path(command[0]).name}.log", env=self._environment)
        )

    def run(self, *command):
        return subprocess.run(
            [*self._inside, *command],
            env=self._environment,
            capture_output=True,
            text=True,
            timeout=60,
            cwd="/",
        ).stdout.strip()

    def node(self):
        return self.run("sinfo", "--noheader", "--format=%T %E")

    def after_runs(self, count):
        """The node's state, once the script has run this many more times and has always exited 0."""
        before = len(self._runs.read_text().split())
        eventually(lambda: len(self._runs.read_text().split()) >= before + count, 60)
        assert set(self._runs.read_text().split()) == {"0"}
        return self.node()


def test_the_health_check_drains_the_node_when_a_gpu_fails_and_not_before(root, gpus, tmp_path, own):
    gpus.add()
    hook = "HealthCheckProgram={}/health-check.sh\nHealthCheckInterval=1"
    cluster = Cluster(root, tmp_path, own, hook, ACCEL_HEALTH_RESUME="yes")
    # Degraded, and a job's own XID.
    gpus.set(0, field144=1, xid0=13)
    assert cluster.after_runs(3) == "idle none"
    gpus.set(0, field144=0, field145=1)
    reason = "drained accel-exporter failed: 0000:da:00.0 row_remap_failed (replace)"
    eventually(lambda: cluster.node() == reason)
    gpus.set(0, field145=0)
    eventually(lambda: cluster.node() == "idle none")
    cluster.run("scontrol", "update", "NodeName=n1", "State=DRAIN", "Reason=new cables")
    assert cluster.after_runs(2) == "drained new cables"
    gpus.set(0, field145=1)
    assert cluster.after_runs(3) == "drained new cables"


def test_the_epilog_drains_the_node_after_the_job_that_saw_the_gpu_fail(root, gpus, tmp_path, own):
    gpus.add()
    cluster = Cluster(root, tmp_path, own, "Epilog={}/epilog.sh")
    assert cluster.run("srun", "echo", "first") == "first"
    eventually(lambda: cluster.node() == "idle none")
    assert cluster.run("srun", "--gres=gpu:1", "echo", "second") == "second"
    gpus.set(0, xid0=119)
    eventually(lambda: cluster.node() == "drained accel-exporter failed: 0000:da:00.0 xid_reset (reset)")
