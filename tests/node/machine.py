"""The virtual machine, and its control plane on this host. As a program, it keeps both up until interrupted."""

import json
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

from tests.support import needs
from tests.support.cluster import Cluster
from tests.support.running import Process, eventually, free_port

BUILT = needs.CACHE / "node"
RUNNING = BUILT / "running"
# Each card is an e1000e behind its own root port. guest/amdgpu.c makes it look like a Radeon.
CARDS = {"0000:01:00.0": "card1", "0000:02:00.0": "card2"}
KERNEL_FLAGS = "root=/dev/vda rw console=ttyS0 quiet pcie_ports=native mitigations=off init_on_alloc=0"
# With ERMS the kernel clears pages a byte at a time. After a reboot QEMU checks each of those writes against the code
# that the page held before, which can take minutes. Five levels of page tables only slow it down.
CPU = "max,erms=off,la57=off"
# Everything is slow under emulation. This is a backstop for a failing case.
PATIENCE = 180


class Node:
    """Calling it runs a shell command in the guest, as root, and returns what that printed."""

    def __init__(self):
        self.cluster = Cluster(RUNNING)
        self._ports = json.loads((RUNNING / "ports").read_text())
        options = (
            "StrictHostKeyChecking=no",
            "UserKnownHostsFile=/dev/null",
            "LogLevel=ERROR",
            "BatchMode=yes",
        )
        self._ssh = [
            "ssh",
            "-F",
            "none",
            "-S",
            RUNNING / "ssh",
            "-i",
            BUILT / "key",
            "-p",
            str(self._ports["ssh"]),
        ]
        self._ssh += *(f"-o{option}" for option in options), "root@127.0.0.1"

    def __call__(self, command, *, stdin=None, check=True):
        words = [*self._ssh, f"exec 2>&1; set -e; {command}"]
        done = subprocess.run(words, input=stdin or "", capture_output=True, text=True, timeout=2 * PATIENCE)
        assert not (check and done.returncode), (command, done.stdout, done.stderr)
        return done.stdout.strip()

    @property
    def ansible_host(self):
        """The words of an inventory's line by which Ansible uses the connection that is open."""
        options = f"-F none -o ControlPath={RUNNING / 'ssh'}"
        return f"ansible_host=127.0.0.1 ansible_port={self._ports['ssh']} ansible_user=root ansible_ssh_args='{options}'"

    def write(self, path, text, mode=644):
        self(f"install -D -m {mode} /dev/stdin {shlex.quote(path)}", stdin=text)

    def connect(self):
        """One connection carries every command and tunnel. Its process ends when the guest goes down."""
        kubelet = self._ports["kubelet"]
        tunnels = f"-R6443:127.0.0.1:{self._ports['api']}", f"-L127.0.0.1:{kubelet}:127.0.0.1:{kubelet}"
        command = [*self._ssh, "-fNM", "-oConnectTimeout=10", *tunnels]
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        eventually(lambda: subprocess.run(command, **quiet).returncode == 0, PATIENCE)
        self("systemctl is-system-running --wait", check=False)
        self.write("/etc/default/kubelet", f"PORT={kubelet}")

    def reach(self, host, port=9455):
        """A loopback port of this machine that leads to an address in the guest."""
        own = free_port()
        subprocess.run(
            [*self._ssh, "-Oforward", f"-L127.0.0.1:{own}:{host}:{port}"], check=True, capture_output=True
        )
        return SimpleNamespace(port=own, url=f"http://127.0.0.1:{own}")

    def reboot(self):
        self("systemctl reboot", check=False)
        eventually(lambda: not (RUNNING / "ssh").exists(), PATIENCE)
        self.connect()

    def qemu(self, command):
        with socket.socket(socket.AF_UNIX) as monitor:
            monitor.connect(str(RUNNING / "qmp"))
            stream = monitor.makefile("rw")
            request = {"execute": "human-monitor-command", "arguments": {"command-line": command}}
            print('{"execute": "qmp_capabilities"}', json.dumps(request), file=stream, flush=True)
            answers = (answer for answer in map(json.loads, stream) if answer.keys() & {"return", "error"})
            next(answers)
            return next(answers)["return"]


def is_up():
    with socket.socket(socket.AF_UNIX) as monitor:
        return monitor.connect_ex(str(RUNNING / "qmp")) == 0


def _qemu(ssh_port):
    command = f"""qemu-system-x86_64 -machine q35 -accel tcg -cpu {CPU} -smp 2 -m 3G -nodefaults -display none
        -global ICH9-LPC.acpi-pci-hotplug-with-bridge-support=off
        -kernel {BUILT}/root/vmlinuz -initrd {BUILT}/root/initrd.img -serial file:{RUNNING}/console
        -drive file={BUILT}/disk.img,format=raw,if=virtio,snapshot=on -qmp unix:{RUNNING}/qmp,server,nowait
        -netdev user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:{ssh_port}-:22 -device virtio-net-pci,netdev=net,romfile=
        -device virtio-rng-pci"""
    for number, name in enumerate(CARDS.values(), 1):
        command += f" -device pcie-root-port,id={name}-port,chassis={number}"
        command += f" -device e1000e,id={name},bus={name}-port,romfile="
    return [*command.split(), "-append", KERNEL_FLAGS]


@contextmanager
def booted():
    shutil.rmtree(RUNNING, ignore_errors=True)
    RUNNING.mkdir()
    # So that SIGTERM also ends what was started.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as stack:
        cluster, ports = Cluster(RUNNING), {"ssh": free_port(), "kubelet": free_port()}
        stack.enter_context(closing(Process(_qemu(ports["ssh"]), RUNNING / "qemu.log")))
        ports["api"] = cluster.start(stack)
        (RUNNING / "ports").write_text(json.dumps(ports))
        stack.enter_context(closing(cluster.component("kube-scheduler")))
        controllers = "--controllers=daemonset,job,garbagecollector,namespace"
        stack.enter_context(closing(cluster.component("kube-controller-manager", controllers)))
        node = Node()
        node.connect()
        yield node


if __name__ == "__main__":
    if is_up():
        sys.exit("the guest is up already")
    with booted():
        print(
            "The guest is up. Run cases with scripts/test-node in another terminal; Ctrl-C ends it.",
            flush=True,
        )
        signal.pause()
