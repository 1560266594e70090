"""State that may be behind, is damaged, or is another machine's."""

import os
import resource
import signal
import sqlite3
from contextlib import closing, contextmanager

import pytest

from exporter.demo import tree
from tests.daemon.test_state import Node
from tests.support import needs, rdma
from tests.support.running import Daemon, eventually
from tests.support.trees import A, B, aer, amd_card, job_record, remove_from_bus

HELD = "accel_workload_allocated_seconds_total"


@pytest.fixture
def node(root, watch, tmp_path):
    return Node(root, watch, tmp_path / "state")


@contextmanager
def writes_failing():
    """As under `ulimit -f 0`."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def health(node):
    return node.after.poll.snapshot.health


@pytest.mark.parametrize("ending", ["clear", "reboot"])
@pytest.mark.parametrize("has_state", [True, False])
def test_a_fault_that_could_not_be_stored_leaves_the_next_daemon_unknown(root, node, ending, has_state):
    aer(card := amd_card(root), 0)
    # Less than an interval, so that it does not poll.
    node.start(5 if has_state else 1)
    aer(card, 0, 0, 1)
    with writes_failing():
        node.after(10)
        node.stop()
    aer(card, 0)
    for _ in range(2):
        assert (node.start(10), health(node).level) == ({}, "unknown")
    assert health(node).unknown_reason == "its state may lack a fault, since it could not be written"
    node.boot() if ending == "reboot" else node.command("health", "--clear", "node")
    assert (node.start(10), health(node).level) == ({}, "healthy")


def test_a_state_that_was_removed_leaves_the_node_unknown_until_that_is_cleared(root, node, tmp_path):
    aer(card := amd_card(root), 0)
    node.start(5)
    aer(card, 0, 0, 1)
    node.after(10)
    assert health(node).level == "failed"
    node.stop()
    (tmp_path / "state/state.db").unlink()
    for _ in range(2):
        node.start(10)
        assert (health(node).level, health(node).unknown_reason) == (
            "unknown",
            "its state may lack a fault, since state.db was removed",
        )
    node.command("health", "--clear", "node")
    assert (node.start(10), health(node).level) == ({}, "healthy")


def test_a_daemon_that_has_caught_up_leaves_no_doubt_and_neither_does_an_earlier_boot(root, node):
    amd_card(root)
    job_record(root, 7, "0")
    node.start(5)
    with writes_failing():
        node.after(10)
    node.after(10)
    assert (node.start(5), health(node).level) == ({}, "healthy")
    with writes_failing():
        node.after(10)
        node.stop()
    node.boot()
    assert (node.start(5), health(node).level) == ({}, "healthy")


def test_the_accounts_of_a_state_that_is_behind_are_kept_and_no_counter_falls(root, node):
    amd_card(root), amd_card(root, B, 1)
    job_record(root, 7, "0")
    end = job_record(root, 8, "1")
    node.start(50)
    end()
    node.after(50)
    with writes_failing():
        node.after(100)
        served = {
            (one.name, *one.labels.items()): one.value
            for one in node.after.poll().samples
            if "workload" in one.name
        }
        node.stop()
    for more in (20, 40):
        node.start(20)
        now = node.after.poll()
        fallen = [
            one
            for one in now.samples
            if one.name.endswith("_total")
            and "since" in one.labels
            and one.value < served.get((one.name, *one.labels.items()), 0)
        ]
        hours = {job: sum(one.value for one in now.find(HELD, slurm_job=job)) for job in "78"}
        assert (fallen, hours) == ([], {"7": pytest.approx(195 + more, abs=2), "8": pytest.approx(50, abs=2)})


@pytest.mark.parametrize("damage", ["0 bytes", "1 byte", "a changed letter", "a missing row", "no rows"])
def test_damage_that_sqlite_does_not_notice_is_noticed(root, node, damage):
    aer(card := amd_card(root), 0)
    node.start(5)
    aer(card, 0, 0, 1)
    assert node.after(10) == {"pcie_fatal": "failed"}
    node.stop()
    file = node.folder / "state.db"
    if "row" in damage:
        with closing(sqlite3.connect(file)) as database, database:
            database.execute("DELETE FROM parts" + (" WHERE name = 'health'" if "missing" in damage else ""))
    else:
        data = file.read_bytes()
        file.write_bytes(
            data.replace(b'"rules"', b'"rulez"') if "letter" in damage else data[: int(damage[0])]
        )
    assert node.command("health").returncode == 2
    assert (node.start(5), health(node).unknown_reason[:21]) == ({}, "its state was damaged")


@pytest.mark.parametrize("has_own_address", [False, True])
def test_a_folder_that_is_cloned_to_a_node_with_other_cards_is_another_machines(root, node, has_own_address):
    def card(serial):
        tree.write(root / "sys/bus/pci/devices" / A, {"serial_number": serial})

    amd_card(root, serial_number="ONE")
    port = rdma.device(root, "mlx5_0", "0000:20:00.0")
    if has_own_address:
        rdma.netdev(root, "0000:30:00.0", "eth0", address="0c:42:a1:00:00:01", addr_assign_type=0)
    end = job_record(root, 7, "0")
    node.start(20)
    node.boot()
    end()
    card("TWO")
    rdma.unregister(root, port)
    remove_from_bus(root, "0000:20:00.0")
    # With the same network card it is the same machine, in which a card was swapped and an adapter has gone.
    assert node.start(60) == node.start(60) == ({"network_down": "failed"} if has_own_address else {})
    assert bool(node.after.poll().find(HELD, slurm_job="7")) == has_own_address


@pytest.mark.parametrize(("release", "level"), [("6.8.0", "unknown"), ("6.12.0", "healthy")])
def test_another_kernel_may_give_other_readings(root, node, release, level):
    card = amd_card(root, pcie_replay_count=3)
    tree.write(root, {"proc/sys/kernel/osrelease": "6.8.0"})
    node.start(5)
    node.boot()
    (card / "pcie_replay_count").unlink()
    tree.write(root, {"proc/sys/kernel/osrelease": release})
    assert (node.start(5), health(node).level) == ({}, level)


@pytest.mark.slow
def test_a_users_state_from_before_each_machine_had_its_own_folder_is_read(own, tmp_path, node, root):
    node.folder = tmp_path / "home/.local/state/accel-exporter"
    amd_card(root, serial_number="ONE", **{"ras/umc_err_count": "ue: 1\nce: 0"})
    node.start(10)
    node.stop()
    sandbox = (
        needs.program("bwrap"),
        "--dev-bind",
        "/",
        "/",
        "--die-with-parent",
        "--unshare-user",
        "--uid",
        "1000",
    )
    for name in ("node1", "node2"):
        prefix = *sandbox, "--unshare-uts", "--hostname", name
        own(
            Daemon(
                tmp_path / name,
                prefix=prefix,
                env={"PATH": os.environ["PATH"], "HOME": str(tmp_path / "home")},
            )
        )
        file = node.folder / name / "state.db"
        eventually(lambda file=file: file.exists() and b"uncorrected_ecc" in file.read_bytes())
