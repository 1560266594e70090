"""Why a process waits, from /proc and from cgroup trees as the kernel's Documentation/admin-guide describes them."""

import time
from collections import Counter, defaultdict

import pytest

from exporter.demo import tree
from exporter.linux.files import Files
from exporter.linux.pressure import Watcher, what_cannot_be_told
from exporter.model.problems import ProblemCollector
from tests.support.running import run
from tests.support.trees import amd_card

JOB = "slurm/job_1"


class Host:
    def __init__(self, root, monkeypatch):
        self.root, self.now, self.watcher = root, 1000, Watcher(Files(root))
        self._totals = defaultdict(Counter)
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        tree.write(root, {"sys/devices/system/node/node1/cpulist": "8-15,24"})
        self.process(100, f"0::/{JOB}")

    def process(self, pid, cgroup, cpus=None):
        tree.write(
            self.root / f"proc/{pid}",
            {"cgroup": cgroup, "status": f"Cpus_allowed_list:\t{cpus}" if cpus else ""},
        )

    def work(self, *processes, polls=4):
        """Each process is its id, the CPUs that it uses, and what else it has. Returns what the last poll finds."""
        for poll in range(polls):
            for pid, used, more in processes:
                self.set_totals(pid, used * 5 * poll, **more | {"waited": more.get("waited", 0) * 5 * poll})
            found = self.waits()
        return found

    def set_totals(self, pid, seconds, waited=0, parent=1, cpus=None, **files):
        user, system = round(seconds * 60), round(seconds * 40)
        files |= {"stat": f"{pid} (a) b (c) R {parent} 1 1 0 -1 0 0 0 0 0 {user} {system} 0 0 20 0 1 0 5"}
        files |= {"schedstat": f"1 {round(waited * 1e9)} 1"}
        files |= {"status": f"Name:\ta\nPPid:\t{parent}" + (f"\nCpus_allowed_list:\t{cpus}" if cpus else "")}
        tree.write(self.root / f"proc/{pid}", files)

    def write(self, cgroup=JOB, **files):
        tree.write(
            self.root / "sys/fs/cgroup" / cgroup,
            {name.replace("_", "."): text for name, text in files.items()},
        )

    def spend(self, cgroup=JOB, *, seconds=5, cpus=None, periods=100, throttled=0, used=0, **pressure):
        """The cgroup's totals gain what these shares of `seconds` come to. `cpus` is its quota."""
        totals = self._totals[cgroup]
        totals.update(
            {name: round(1e6 * seconds * share) for name, share in (pressure | {"used": used}).items()}
        )
        totals.update(periods=periods, throttled=throttled)
        self.write(
            cgroup,
            cpu_max=f"{round(cpus * 100_000) if cpus else 'max'} 100000",
            cpu_stat=f"usage_usec {totals['used']}\nnr_periods {totals['periods']}\nnr_throttled {totals['throttled']}",
            **{
                f"{name}_pressure": f"some avg10=0.00 total={totals[name]}\nfull avg10=0.00 total=0"
                for name in ("cpu", "io", "memory")
            },
        )

    def waits(self, seconds=5, pid="100", numa_node=""):
        self.now += seconds
        with ProblemCollector() as problems:
            found = self.watcher.waits([pid], numa_node)
        self.watcher.end_poll()
        assert problems == {}
        return [(wait.reason, wait.evidence) for wait in found]

    def after(self, cgroup=JOB, **rates):
        """What is found in the second of two polls with these rates."""
        for _ in range(2):
            self.spend(cgroup, **rates)
            found = self.waits()
        return found


@pytest.fixture
def host(root, monkeypatch):
    return Host(root, monkeypatch)


def quota(percent, limit):
    return "cpu_quota", f"throttled in {percent}% of periods by a limit of {limit}"


def waited(reason, percent):
    what = {"host_memory": "the host's memory", "storage": "a disk", "cpu": "a CPU"}[reason]
    return reason, f"its processes waited for {what} {percent}% of the time"


@pytest.mark.parametrize(
    ("rates", "found"),
    [
        ({"cpus": 1, "throttled": 25}, [quota(25, "1 CPU")]),
        ({"cpus": 1.2345, "throttled": 1, "periods": 1}, [quota(100, "1.23 CPUs")]),
        ({"cpus": 1, "throttled": 24}, []),
        ({"cpus": 1, "periods": 0}, []),
        ({"throttled": 90}, []),
        ({"io": 0.2}, [waited("storage", 20)]),
        ({"io": 0.19, "cpu": 0.19, "memory": 0.19}, []),
        (
            {"io": 1.1, "cpu": 0.3, "memory": 0.4},
            [waited("host_memory", 40), waited("storage", 100), waited("cpu", 30)],
        ),
        # A throttled task waits for a CPU, and may fill its CPUs, because of the quota.
        ({"cpus": 2, "throttled": 25, "cpu": 0.9, "io": 0.5}, [quota(25, "2 CPUs"), waited("storage", 50)]),
        ({"cpus": 4, "throttled": 25, "used": 4}, [quota(25, "4 CPUs")]),
        ({"cpus": 2, "throttled": 24, "cpu": 0.9}, [waited("cpu", 90)]),
        ({"used": 3.6}, [("cpu", "its processes used 90% of their 4 CPUs")]),
        ({"used": 4.2, "cpu": 0.1}, [("cpu", "its processes used 100% of their 4 CPUs")]),
        ({"used": 3.5}, []),
        ({"used": 4, "cpu": 0.2}, [waited("cpu", 20)]),
    ],
)
def test_each_cause_on_both_sides_of_its_threshold(host, rates, found):
    host.write("slurm", cpuset_cpus_effective="0-2,7")
    assert host.after(**rates) == found


def test_a_cgroup_without_a_list_of_cpus_or_without_pressure_files_is_judged_by_what_it_has(host):
    assert host.after(used=4) == []
    host.write(
        cpuset_cpus_effective="3",
        cpu_pressure="",
        io_pressure="",
        memory_pressure="",
        cpu_stat="usage_usec 0",
    )
    host.waits(100)
    host.write(cpu_stat="usage_usec 5000000")
    assert host.waits() == [("cpu", "its processes used 100% of their 1 CPU")]
    host.write(cpu_stat="nr_periods 5")
    assert host.waits(100) == []


def test_a_total_that_appears_late_or_a_count_that_is_missing_blames_nothing(host):
    host.write(cpu_max="100000 100000", cpu_stat="nr_periods 0")
    host.waits()
    host.write(cpu_stat="nr_periods 2", io_pressure="some total=900000000")
    assert host.waits() == []


def test_the_quota_that_throttles_most_is_named_also_above_the_cgroup(host):
    for _ in range(2):
        host.spend(cpus=8, throttled=30)
        host.spend("slurm", cpus=2, throttled=60, io=1)
        found = host.waits()
    assert found == [quota(60, "2 CPUs")]


def test_a_quota_that_was_just_set_is_not_compared(host):
    host.after()
    host.spend(cpus=1, throttled=100)
    assert host.waits() == []


def test_shares_are_of_the_last_15_seconds_or_of_the_time_since_the_last_poll(host):
    host.after()
    host.spend(io=0.9)
    assert [host.waits() for _ in range(4)] == [*([waited("storage", n)] for n in (45, 30, 30)), []]
    host.spend(seconds=60, io=0.5)
    assert host.waits(60) == [waited("storage", 50)]


def test_a_cgroup_is_read_once_in_a_poll_and_is_forgotten_when_nobody_asks(host):
    host.process(101, f"0::/{JOB}")
    host.after(io=0.5)
    host.spend(io=0.5)
    host.now += 5
    first = host.watcher.waits(["100"], "")
    host.spend(io=1)
    assert host.watcher.waits(["101"], "") == first != ()
    host.watcher.end_poll()
    host.watcher.end_poll()
    assert host.waits() == []


def test_the_machines_own_root_is_nobodys_and_a_containers_root_is_its_own(host):
    host.process(100, "0::/")
    for total in (0, 5_000_000):
        host.write("", io_pressure=f"some total={total}")
        assert host.waits() == []
    host.watcher.end_poll()
    assert host.after("", io=0.5) == [waited("storage", 50)]


def test_a_containers_own_quota_counts_for_a_cgroup_in_it(host):
    host.spend()
    assert host.after("", cpus=1, throttled=50) == [quota(50, "1 CPU")]


@pytest.mark.parametrize(("above", "is_found"), [("", True), ("a/b/c/", True), ("a/b/c/d/", False)])
def test_a_path_from_another_cgroup_namespace_is_looked_for_below_the_mount(host, above, is_found):
    host.process(100, "0::/../../pod[1]/box")
    assert host.after(f"{above}pod[1]/box", io=0.5) == [waited("storage", 50)] * is_found


@pytest.mark.parametrize("cgroup", ["", "4:cpu,cpuacct:/slurm/job_1"])
def test_a_process_that_has_gone_or_is_in_another_hierarchy_has_no_cause(host, cgroup):
    host.process(100, cgroup)
    assert host.after(io=1) == host.waits(numa_node="1") == []


def test_a_long_list_of_cgroups_is_read_to_its_end(host):
    host.process(100, "1:name=x:/" + "y" * 5000 + f"\n0::/{JOB}")
    assert host.after(io=0.5) == [waited("storage", 50)]


@pytest.mark.parametrize(
    ("cpus", "numa_node", "is_far"),
    [
        ("0-7,16-23", "1", True),
        ("25", "1", True),
        ("4-8", "1", False),
        ("15-20", "1", False),
        ("0,24", "1", False),
        ("0-7", "", False),
        ("0-7", "2", False),
        (None, "1", False),
    ],
)
def test_the_numa_node_is_blamed_only_if_no_cpu_of_the_process_is_near_the_device(
    host, cpus, numa_node, is_far
):
    host.process(100, f"0::/{JOB}", cpus)
    assert (
        host.waits(numa_node=numa_node)
        == [("numa", f"its CPUs, {cpus}, are not on the device's NUMA node 1")] * is_far
    )


def test_the_cgroups_cpus_stand_in_for_the_processs_and_another_cause_comes_before_numa(host):
    host.write(cpuset_cpus_effective="0-3")
    host.write("slurm", cpuset_cpus_effective="0-31")
    host.spend()
    assert host.waits(numa_node="1") == [("numa", "its CPUs, 0-3, are not on the device's NUMA node 1")]
    host.spend(io=0.5)
    assert host.waits(numa_node="1") == [waited("storage", 50)]


def test_throttling_is_that_of_the_last_periods_and_not_of_the_cgroups_life(host):
    host.spend(cpus=2, periods=10_000, throttled=9000)
    assert host.after(cpus=2, throttled=0) == []


def test_a_quota_whose_counts_begin_at_0_is_throttled_in_its_first_period(host):
    host.spend(cpus=2, periods=0)
    host.waits()
    host.spend(cpus=2, periods=2, throttled=1)
    assert host.waits() == [("cpu_quota", "throttled in 50% of periods by a limit of 2 CPUs")]


def reasons(found):
    return [reason for reason, _ in found]


@pytest.mark.parametrize(
    ("processes", "found"),
    [
        # huggingface/accelerate 3911: all on one of eight CPUs. The launcher, which only waits, has them all.
        ([(100, 0.25, {"cpus": "3", "waited": 0.75}), (101, 0.7, {"cpus": "3", "parent": 100})], ["pinned"]),
        ([(100, 0, {"cpus": "0-7"}), (101, 0.9, {"cpus": "3", "parent": 100})], ["pinned"]),
        ([(100, 0.25, {"cpus": "3", "waited": 0.2})], ["pinned"]),
        ([(100, 0.89, {"cpus": "3", "waited": 0.1})], []),
        ([(100, 3.8, {"cpus": "0-3"})], ["pinned"]),
        ([(100, 4.8, {"cpus": "0-4"})], ["cpu"]),
        # OpenMP has bound only the first thread there.
        ([(100, 4, {"cpus": "0"})], []),
        ([(100, 0.5, {"cpus": "0-7", "waited": 0.2})], ["cpu"]),
        # NVlabs/GCVit 14: one CPU full, and seven free.
        ([(100, 0.9, {"cpus": "0-7"})], ["single_thread"]),
        ([(100, 0.3, {"cpus": "0-7"}), (101, 1, {"cpus": "0-7", "parent": 100})], ["single_thread"]),
        ([(100, 0.89, {"cpus": "0-7"})], []),
        ([(100, 1.3, {"cpus": "0-7"})], []),
        ([(100, 1, {"cpus": "0-7"}), (101, 0.6, {"cpus": "0-7", "parent": 100})], []),
        ([(100, 0.1, {"cpus": "0-7"}), (101, 1, {"cpus": "0-7"})], []),
    ],
)
def test_the_use_of_a_process_and_its_workers_is_held_against_their_own_cpus(host, processes, found):
    host.write(cpuset_cpus_effective="0-7")
    assert reasons(host.work(*processes)) == found


@pytest.mark.parametrize(
    ("tasks", "found"), [(8, ("cpu", "its processes used 100% of their 4 CPUs")), (4, "pinned")]
)
def test_a_slurm_task_that_fills_its_part_of_a_step_needs_more_cpus(host, tasks, found):
    step = f"{JOB}/step_0"
    host.write(step, cpuset_cpus_effective="0-31")
    for task in range(tasks):
        host.process(100 + task, f"0::/{step}/user/task_{task}", f"{4 * task}-{4 * task + 3}")
        host.write(f"{step}/user/task_{task}", cgroup_procs=100 + task)
    (wait,) = host.after(f"{step}/user/task_0", used=4)
    assert found in (wait, wait[0])


@pytest.mark.parametrize(("cgroup", "found"), [(JOB, "cpu"), ("user.slice", "pinned")])
def test_a_scheduler_without_cpusets_gives_a_job_its_cpus_by_binding_it(host, cgroup, found):
    tree.write(host.root, {"sys/devices/system/cpu/online": "0-63"})
    host.process(100, f"0::/{cgroup}")
    assert reasons(host.work((100, 4, {"cpus": "0-3"}))) == [found]


def test_one_thread_is_not_blamed_where_the_quota_is_one_cpu(host):
    host.write(cpuset_cpus_effective="0-7", cpu_max="100000 100000")
    assert host.work((100, 0.95, {"cpus": "0-7"})) == []


MOUNTS = "25 1 8:1 / / rw - ext4 /dev/sda1 rw\n90 25 0:50 / /data rw shared:1 - nfs4 filer:/data rw"


@pytest.mark.parametrize(
    ("files", "found"),
    [
        ({"wchan": "rpc_wait_bit_killable"}, "NFS"),
        ({"wchan": "ptlrpc_set_wait"}, "Lustre"),
        ({"wchan": "futex_wait_queue", "task/105/wchan": "cxiWaitEventWait"}, "GPFS"),
        (
            {
                "wchan": "folio_wait_bit_common",
                "mountinfo": MOUNTS,
                "fdinfo/3": "flags:\t02100000\nmnt_id:\t90",
            },
            "nfs4",
        ),
        (
            {"wchan": "wait_on_page_bit", "mountinfo": MOUNTS, "fdinfo/1": "flags:\t0102001\nmnt_id:\t90"},
            "a disk",
        ),
        ({"wchan": "io_schedule", "mountinfo": MOUNTS, "fdinfo/3": "flags:\t0100000\nmnt_id:\t25"}, "a disk"),
        ({"wchan": "do_poll", "mountinfo": MOUNTS, "fdinfo/3": "flags:\t0100000\nmnt_id:\t90"}, None),
    ],
)
def test_a_wait_for_a_file_is_told_by_where_a_worker_sleeps(host, files, found):
    reason = "storage" if found == "a disk" else "network_storage"
    processes = (100, 0.1, {}), (101, 0.1, {"parent": 100, **files})
    assert host.work(*processes, polls=2) == []
    assert host.work(*processes) == [
        (reason, f"its processes waited for {found} at 100% of the polls")
    ] * bool(found)


def test_a_network_file_system_takes_half_of_the_polls_and_then_explains_the_pressure(host):
    found = []
    for function in ("0", "0", "0", "nfs_wait_on_request", "nfs_wait_on_request"):
        host.set_totals(100, 0, wchan=function)
        host.spend(io=0.5)
        found.append(reasons(host.waits()))
    assert found[-2:] == [["storage"], ["network_storage"]]


V1 = "5:cpuset:/slurm/uid_1/job_1\n4:cpu,cpuacct:/slurm/uid_1/job_1\n1:name=systemd:/system.slice/slurmd.service"


@pytest.mark.parametrize(
    ("throttled", "used", "found"),
    [
        (50, 2, [quota(50, "2 CPUs")]),
        (0, 3.8, [("cpu", "its processes used 95% of their 4 CPUs")]),
        (0, 1, []),
    ],
)
def test_cgroup_v1_gives_the_quota_and_the_cpus(host, throttled, used, found):
    host.process(100, V1)
    for poll in range(2):
        files = {"cpu.cfs_quota_us": 200_000 if throttled else -1, "cpu.cfs_period_us": 100_000}
        files |= {
            "cpu.stat": f"nr_periods {100 * poll}\nnr_throttled {throttled * poll}",
            "cpuacct.usage": round(5e9 * used * poll),
        }
        tree.write(host.root / "sys/fs/cgroup/cpu,cpuacct/slurm/uid_1/job_1", files)
        tree.write(host.root / "sys/fs/cgroup/cpuset/slurm/uid_1/job_1", {"cpuset.effective_cpus": "0-3"})
        waits = host.waits()
    assert waits == found


def test_beside_cgroup_v1_the_pressure_is_in_the_unified_hierarchy(host):
    host.process(100, f"{V1}\n0::/{JOB}")
    host.spend(f"unified/{JOB}")
    assert host.after(f"unified/{JOB}", memory=0.5) == [waited("host_memory", 50)]


@pytest.mark.parametrize(
    ("files", "fix"),
    [
        (["sys/fs/cgroup/cgroup.controllers", "proc/pressure/io"], None),
        (["sys/fs/cgroup/cgroup.controllers"], "Boot with psi=1."),
        (["sys/fs/cgroup/cpu/tasks"], "Boot with systemd.unified_cgroup_hierarchy=1 and psi=1."),
        (["sys/fs/cgroup/unified/cgroup.procs", "proc/pressure/io"], None),
    ],
)
def test_doctor_names_the_causes_that_the_kernel_hides(root, files, fix):
    tree.write(root, dict.fromkeys([*files, "proc/self/schedstat"], "1"))
    assert [(what.split(",")[0], how) for what, how in what_cannot_be_told(Files(root))] == [
        ("host_memory", fix)
    ] * bool(fix)
    amd_card(root)
    assert (f"fix: {fix}" in run("doctor", "--path.rootfs", root).stdout) == bool(fix)
