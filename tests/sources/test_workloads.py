import gc
import os
import re
import shutil
import sys
import time

import psutil
import pytest

from exporter.demo import tree
from exporter.linux.files import Files
from exporter.sources.open_files import OpenFiles
from tests.support import nvml
from tests.support.kubelet import pod
from tests.support.running import run
from tests.support.trees import A, B, C, amd_card, kfd_partitions, remove_from_bus, run_in

ALLOCATION, MEMORY, BUSY = (
    "accel_allocation_info",
    "accel_workload_memory_used_bytes",
    "accel_workload_busy_seconds_total",
)
GPU0, RENDER = "GPU-00000000-1111-2222-3333-444444444444", "/dev/dri/renderD128"


def places(metrics):
    return {
        s.labels["pod"]: (s.labels["device"], s.labels.get("partition", "")) for s in metrics.find(ALLOCATION)
    }


def test_every_id_form_reaches_the_right_device(root, gpus, kubelet, stepper):
    whole = gpus.add()
    split = gpus.add(
        **nvml.mig(0, 1, uuid="MIG-one") | nvml.mig(1, 1, uuid="MIG-two") | nvml.mig(2, 5, uuid="MIG-three")
    )
    amd_card(root)
    amd_card(root, B, 8)
    kfd_partitions(root, A, 4)
    npu = tree.Rngd(root, 0, C)
    ids = {
        GPU0: (whole, ""),
        f"{GPU0}::3": (whole, ""),
        "MIG-two": (split, "1"),
        "MIG-three::0": (split, "5"),
        "nvidia7": (whole, ""),
        "nvidia7/vgpu2": (whole, ""),
        "nvidia6/gi5": (split, "5"),
        "nvidia6/gi1/vgpu0": (split, "1"),
        B: (B, ""),
        "card8-1": (B, ""),
        A: (A, "0"),
        "amdgpu_xcp_2": (A, "3"),
        npu.uuid: (C, ""),
        f"{npu.uuid.lower()}_cores_0-3": (C, "0-3"),
        f"{npu.uuid}_cores_5": (C, "5"),
    }
    claims = {
        "by-cdi": (
            {"cdi_devices": [{"name": "k8s.gpu/claim=x"}, {"name": f"nvidia.com/gpu={GPU0}"}]},
            (whole, ""),
        ),
        "by-name": ({"driver_name": "gpu.nvidia.com", "device_name": "gpu-7"}, (whole, "")),
        "dra-mig": (
            {"driver_name": "gpu.nvidia.com", "device_name": "gpu-6-mig-1g10gb-19-0"},
            (split, "mig-1g10gb-19-0"),
        ),
    }
    kubelet.pods = [pod(name, name, resource="nvidia.com/gpu.shared") for name in ids]
    kubelet.pods += [pod(name, claim=claim) for name, (claim, _) in claims.items()]
    kubelet.pods += [
        pod("nic", "0000:99:00.1", "7"),
        pod("other-driver", claim={"driver_name": "x.example", "device_name": "gpu-7"}),
    ]
    metrics = stepper()()
    assert places(metrics) == ids | {name: place for name, (_, place) in claims.items()}
    assert metrics.labels(ALLOCATION, pod=B) == {
        "vendor": "amd",
        "device": B,
        "namespace": "team",
        "pod": B,
        "container": "main",
    }


def test_the_dra_drivers_of_amd_and_intel(root, kubelet, stepper):
    amd_card(root, B, 1)
    amd_card(root, A, 0)
    tree.pci_device(root, "0000:03:00.0", 0x8086, 0x56A0, "i915", 0x030000)
    kubelet.pods = [
        pod("amd", claim={"driver_name": "gpu.amd.com", "device_name": "gpu-1-129"}),
        pod("intel", claim={"cdi_devices": [{"name": "intel.com/gpu=0000-03-00-0-0x56a0"}]}),
    ]
    assert places(stepper()()) == {"amd": (B, ""), "intel": ("0000:03:00.0", "")}


def test_an_accelerators_id_that_matches_nothing_is_reported(root, gpus, kubelet, stepper):
    gpus.add()
    kubelet.pods = [pod("odd", f"{GPU0}/3", resource="nvidia.com/gpu"), pod("nic", "0000:99:00.1")]
    poll = stepper()
    assert places(poll()) == {}
    assert f"the id '{GPU0}/3' of team/odd matches no device" in poll.problems()
    assert "team/nic" not in poll.problems()


def test_pods_that_share_a_gpu_get_a_row_each_and_only_their_measured_use(
    root, gpus, kubelet, stepper, clock
):
    gpus.add(process0="501 1000 60", process1="502 500 20", process2="99999 7 1")
    tree.process(root, 501, pod="team/one")
    tree.process(root, 502, pod="team/one")
    kubelet.pods = [pod("one", f"{GPU0}::0", f"{GPU0}::1"), pod("two", f"{GPU0}::2")]
    poll = stepper()
    first, began = poll(), poll.snapshot.at
    clock.seconds += 10
    metrics = poll()
    assert metrics.by("pod", ALLOCATION) == {"one": 1, "two": 1}
    assert metrics.by("pod", MEMORY) == {"one": 1500}
    assert metrics(BUSY, pod="one") - first(BUSY) == pytest.approx(0.8 * (poll.snapshot.at - began), rel=0.1)
    assert {s.name for s in metrics.samples if "pod" in s.labels and "since" not in s.labels} == {
        ALLOCATION,
        MEMORY,
        BUSY,
        "accel_job_state_since_timestamp_seconds",
    }
    assert metrics.by("pod", BUSY).keys() == {"one"}
    assert "501" not in [value for s in metrics.samples for value in s.labels.values()]


def test_a_lost_device_still_shows_who_held_it(root, kubelet, stepper):
    amd_card(root)
    kubelet.pods = [pod("one", A)]
    poll = stepper()
    poll()
    remove_from_bus(root, A)
    assert {
        name for name in poll().readings(A) if not name.startswith(("accel_workload_", "accel_job_"))
    } == {ALLOCATION}


def test_a_slow_or_restarting_kubelet_delays_no_poll_and_its_answers_expire(root, kubelet, daemon):
    amd_card(root)
    kubelet.pods = [pod("one", A)]
    exporter = daemon("--poll.timeout", "1h")
    exporter.until(lambda metrics: metrics(ALLOCATION))
    kubelet.answering.clear()
    exporter.until(lambda metrics: not metrics(ALLOCATION))
    assert exporter.after_polls(5)("accel_temperature_celsius") == 50
    kubelet.close()
    exporter.until(lambda metrics: metrics("accel_exporter_backend_up", backend="kubelet") == 0)
    kubelet.pods = [pod("two", A)]
    kubelet.start()
    assert places(exporter.until(lambda metrics: metrics(ALLOCATION))) == {"two": (A, "")}


def test_the_cap_bounds_the_series_and_keeps_those_already_there(root, kubelet, stepper):
    amd_card(root)
    poll = stepper(workloads={"limit": 3})
    kubelet.pods = [pod(name, A) for name in "xy"]
    assert poll()("accel_exporter_workloads_dropped") == 0
    kubelet.pods += [pod(name, A) for name in "abc"]
    metrics = poll()
    assert (set(places(metrics)), metrics("accel_exporter_workloads_dropped")) == ({"a", "x", "y"}, 2)


def test_memory_and_series_are_flat_after_10000_pods(root, kubelet, stepper, monkeypatch):
    # These caches are bounded, and how full they happen to be would hide a small leak.
    monkeypatch.setattr("exporter.model.metric.MAX_REUSED", 16)
    amd_card(root)
    poll, sizes, counts = stepper(workloads={"limit": 100}), [], set()
    for generation in range(50):
        names = [f"pod-{generation}-{n}" for n in range(200)]
        kubelet.pods = [pod(name, A) for name in names]
        for folder in ("proc", "var/log"):
            shutil.rmtree(root / folder, ignore_errors=True)
        for pid, name in enumerate(names[:10], 1000 + 10 * generation):
            tree.drm_client(tree.process(root, pid, pod=f"team/{name}", nodes=[RENDER]), A, pid, 1, 4096)
        poll.engine.poll(wait_for_all=True)
        # Those that have left are kept too, up to the limit.
        counts.update([len(poll().samples)] if generation % 10 == 9 else [])
        if generation in (19, 49):
            gc.collect()
            sizes.append(sys.getallocatedblocks())
    assert max(counts) - min(counts) <= 20
    # 6,000 pods came and went between the two; keeping one object of every tenth would show.
    assert sizes[1] - sizes[0] < 600


def test_drm_clients_are_counted_once_and_summed_per_workload(root, stepper):
    amd_card(root)
    parent = tree.process(root, 100, slurm_job=77, nodes=[RENDER, RENDER, "/dev/null"])
    child = tree.process(root, 101, slurm_job=77, nodes=[RENDER, RENDER])
    onlooker = tree.process(root, 102, pod="team/monitor", nodes=[RENDER])
    tree.drm_client(onlooker, A, 9, 0, 0)

    def run_for(seconds):
        for folder, fd in ((parent, 3), (parent, 4), (child, 3)):
            tree.drm_client(folder, A, 1, seconds, 4096, fd)
        tree.drm_client(child, A, 2, seconds / 2, 2048, 4)

    run_for(100)
    poll = stepper()
    assert poll()(BUSY) is None
    time.sleep(0.3)
    run_for(100.1)
    metrics = poll()
    assert metrics.labels(ALLOCATION) == {"vendor": "amd", "device": A, "slurm_job": "77"}
    assert (metrics(MEMORY), metrics(BUSY)) == (6144, pytest.approx(0.15))
    shutil.rmtree(parent)
    shutil.rmtree(child)
    assert not {ALLOCATION, MEMORY} & poll().readings(A)


def test_kfd_furiosa_and_tenstorrent_holders(root, stepper):
    amd_card(root)
    kfd_partitions(root, A, 2)
    tree.drm_client(tree.process(root, 100, pod="team/rocm", nodes=["/dev/dri/renderD129"]), A, 1, 0, 4096)
    tree.write(root / "sys/class/kfd/kfd/proc/100", {"vram_7000": 0, "vram_7001": 9000})
    tree.Rngd(root, 0, B).allocate({range(2, 4): 1 << 30})
    tree.process(root, 101, pod="team/npu", nodes=["/dev/rngd/npu0pe2-3", "/dev/rngd/npu0mgmt"])
    tree.Tenstorrent(root, 0, C, "n150")
    tree.process(root, 102, pod="team/tt")
    tree.write(root, {"proc/driver/tenstorrent/0/pids": "102\n102"})
    metrics = stepper()()
    assert places(metrics) == {"rocm": (A, "1"), "npu": (B, "2-3"), "tt": (C, "")}
    assert metrics.by("pod", MEMORY) == {"rocm": 9000}


def test_names_and_users_are_opt_in_and_command_lines_never_show(root, gpus, stepper):
    (root / "proc").symlink_to("/proc")
    gpus.add(process0=f"{os.getpid()} 1000 5")
    assert not {"process", "user"} & stepper()().labels(MEMORY).keys()
    labels = stepper(workloads={"process_names": True, "users": True})().labels(MEMORY)
    if not {"pod", "slurm_job"} & labels.keys():
        assert (labels["process"], labels["user"]) == (
            psutil.Process().name()[:15],
            psutil.Process().username(),
        )


def test_the_search_of_10000_processes_is_spread_out_and_finds_a_newcomer_at_once(root):
    for pid in range(1, 10_001):
        (root / str(pid)).mkdir()
    looked = []

    class Counting(Files):
        def names(self, folder=""):
            looked.append(folder)
            return super().names(folder)

    search = OpenFiles(Counting(root))
    search.scan(("/dev/dri/",), budget=0)
    assert len(looked) == 1
    for _ in range(32):
        search.scan(("/dev/dri/",), budget=60)
    assert len(looked) <= 10_000 * 6
    (root / "20000/fd").mkdir(parents=True)
    (root / "20000/fd/5").symlink_to(RENDER)
    assert search.scan(("/dev/dri/",), budget=0) == {"20000": {"5": RENDER}}


def test_a_sidecar_reports_only_its_pods_devices(root, gpus, stepper):
    gpus.add()
    split = gpus.add(**nvml.mig(0, 1, uuid="MIG-mine") | nvml.mig(1, 2, uuid="MIG-theirs"))
    amd_card(root)
    amd_card(root, B, 1)
    tree.Rngd(root, 0, C)
    tree.write(root, {"dev/nvidia7": "", "dev/nvidia6": ""})
    tree.link(root / "proc/1/root", root)
    poll = stepper(sidecar={"pod": "team/trainer"})
    assert not poll().find("accel_device_info")
    assert "shareProcessNamespace" in poll.problems()
    (root / "proc/1/root").unlink()
    nodes = (
        "null",
        "nvidiactl",
        "nvidia6",
        "dri/card1",
        "dri/renderD129",
        *(f"rngd/npu0{n}" for n in ("mgmt", "pe2", "pe3", "pe2-3")),
    )
    tree.write(root / "proc/20/root/dev", dict.fromkeys(nodes, ""))
    tree.write(root, {"proc/20/environ": b"TOKEN=secret\0NVIDIA_VISIBLE_DEVICES=MIG-mine\0"})
    metrics = poll()
    assert {s.labels["device"]: s.labels.get("partition") for s in metrics.find(ALLOCATION)} == {
        B: None,
        C: "2-3",
        split: "1",
    }
    assert set(metrics.by("device", "accel_power_watts", namespace="team", pod="trainer")) == {B, C, split}
    assert set(metrics.by("pe", "accel_pe_occupied")) == {"2", "3"}
    assert set(metrics.by("partition", "accel_memory_used_bytes", device=split)) == {"", "1"}


def test_a_held_range_of_pes_has_its_own_utilization_and_busy_time(root, kubelet, stepper):
    npu = tree.Rngd(root, 0, A)
    npu.allocate({range(2): 1 << 30})
    kubelet.pods = [pod("one", f"{npu.uuid}_cores_0-1")]
    poll, times = stepper(), []
    for step in (1, 2, 3):
        npu.count(0, 1000 * step, 200 * step)
        npu.count(1, 1000 * step, 600 * step)
        metrics = poll()
        times.append(poll.snapshot.devices[0].read_at)
    assert metrics.by("partition", "accel_utilization_ratio") == pytest.approx({"": 0.1, "0-1": 0.4})
    assert metrics("accel_busy_seconds_total", partition="0-1") == pytest.approx(0.4 * (times[2] - times[1]))


def test_no_busy_time_is_made_up_for_an_hour_in_which_nothing_was_read(
    root, gpus, kubelet, stepper, monkeypatch
):
    gpus.add(process0="501 1000 60")
    tree.process(root, 501, pod="team/gpu")
    npu = tree.Rngd(root, 0, A)
    npu.allocate({range(1): 1 << 30})
    kubelet.pods = [pod("npu", f"{npu.uuid}_cores_0")]
    poll, clock = stepper(), time.monotonic
    for step, offset in enumerate((0, 0, 0, 3600, 3605), 1):
        monkeypatch.setattr(time, "monotonic", lambda offset=offset: clock() + offset)
        npu.count(0, 1000 * step, 400 * step)
        metrics = poll()
    assert metrics(BUSY, pod="gpu") == pytest.approx(0.6 * 5, abs=2)
    assert metrics("accel_busy_seconds_total", partition="0") == pytest.approx(0.4 * 5, abs=2)
    assert metrics("accel_busy_seconds_total", vendor="nvidia") == pytest.approx(0.97 * 5, abs=2)


@pytest.mark.parametrize(
    "sign", [{"mem_info_vram_used": 8192}, {"mem_info_gtt_used": 1}, {"gpu_busy_percent": 1}]
)
def test_processes_are_searched_again_only_when_an_idle_card_changes(root, stepper, sign):
    card = amd_card(root, gpu_busy_percent=0, mem_info_vram_used=4096, mem_info_gtt_used=0)
    tree.process(root, 100, slurm_job=1)
    poll = stepper()
    poll()
    # No real process gets memory without the card's figures moving. This one shows that nothing is searched.
    tree.drm_client(tree.process(root, 101, slurm_job=2, nodes=[RENDER]), A, 2, 0, 4096)
    assert not poll().find(ALLOCATION)
    tree.write(card, sign)
    assert poll().by("slurm_job", ALLOCATION) == {"2": 1}
    # An old process is not due at once, and the search goes on until its turn has come.
    tree.drm_client(tree.process(root, 100, slurm_job=1, nodes=[RENDER]), A, 1, 0, 4096)
    tree.write(card, {"gpu_busy_percent": 0, "mem_info_vram_used": 12288})
    assert not poll().find(ALLOCATION, slurm_job="1")
    assert poll().by("slurm_job", ALLOCATION) == {"1": 1, "2": 1}


@pytest.mark.parametrize(
    ("profile", "capabilities", "reported"),
    [
        ("cri-containerd.apparmor.d (enforce)", 1 << 19, True),
        ("unconfined", 1 << 19, False),
        ("docker (enforce)", 0, False),
    ],
)
def test_processes_that_apparmor_hides_are_reported(
    root, stepper, monkeypatch, profile, capabilities, reported
):
    amd_card(root)
    tree.process(root, 100, slurm_job=7, nodes=["/dev/dri/renderD128"])
    tree.write(root, {"proc/self/attr/current": profile, "proc/self/status": f"CapEff:\t{capabilities:016x}"})
    readlink = os.readlink

    def confined(path):
        if "/proc/100/" in str(path):
            raise PermissionError(13, "Permission denied")
        return readlink(path)

    monkeypatch.setattr("os.readlink", confined)
    poll = stepper()
    for _ in range(4):
        poll()
        assert (
            ("AppArmor: the profile cri-containerd.apparmor.d hides" in poll.problems())
            == reported
            == bool(poll.problems())
        )


def test_under_a_runtimes_profile_only_other_confined_containers_are_looked_into(root, stepper, monkeypatch):
    amd_card(root)
    own = {"attr/current": "cri-containerd.apparmor.d (enforce)", "status": "CapEff:\t0000000000080000"}
    tree.write(root / "proc/self", own)
    container = f"0::/system.slice/docker-{'a' * 64}.scope"
    processes = {1: ("0::/init.scope", "systemd", "1ffffffffff"), 2: (container, "pause", "a80425fb")}
    processes |= {3: (container, "python", "1ffffffffff"), 4: (container, "python", "a80425fb")}
    for pid, (cgroup, name, capabilities) in processes.items():
        tree.process(root, pid, nodes=["/dev/dri/renderD128"])
        tree.write(
            root / f"proc/{pid}", {"cgroup": cgroup, "status": f"Name:\t{name}\nCapBnd:\t{capabilities}"}
        )
    readlink, looked = os.readlink, set()
    monkeypatch.setattr(
        "os.readlink", lambda path: looked.update(re.findall(r"/proc/(\d+)/", str(path))) or readlink(path)
    )
    stepper()()
    assert looked == {"4"}


def test_under_a_runtimes_profile_no_file_is_read_whose_refusal_it_would_log(
    root, gpus, stepper, monkeypatch
):
    """By fs/proc of Linux 6.1, reading these checks the right to trace. NVML lists the second, which is privileged, too."""
    own = {"attr/current": "cri-containerd.apparmor.d (enforce)", "status": "CapEff:\t0000000000080000"}
    tree.write(root / "proc/self", own)
    tree.write(root / "proc/1", {"cgroup": "0::/init.scope", "status": "Name:\tsystemd\nPPid:\t0"})
    for pid, capabilities in {2: "1ffffffffff", 3: "a80425fb"}.items():
        cgroup = f"0::/kubepods/besteffort/pod0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f{pid}/{str(pid) * 64}"
        run_in(root, gpus, cgroup, pid, status=f"Name:\tpython\nPPid:\t1\nCapBnd:\t{capabilities}")
        gpus.set(pid - 2, power=100_000, utilization=20)
    open_file, looked = os.open, set()

    def noting(path, *more, **options):
        looked.update(re.findall(r"/proc/(\d+)/(?:stat|environ|io|wchan)$", str(path)))
        return open_file(path, *more, **options)

    monkeypatch.setattr("os.open", noting)
    poll = stepper()
    poll.until(lambda metrics: len(metrics.find("accel_allocation_info")) == 2)
    poll()
    assert looked == {"3"}


def test_an_init_container_that_has_the_device_is_its_holder(root, gpus, kubelet, stepper):
    uid, container = "0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f0", "c" * 64
    run_in(root, gpus, f"0::/kubepods/besteffort/pod{uid}/{container}")
    tree.write(
        root,
        {
            f"var/log/containers/trainer_team_prepare-{container}.log": "",
            f"var/log/pods/team_trainer_{uid}/prepare/0.log": "",
        },
    )
    kubelet.pods = [pod("trainer", gpus.addresses[0])]
    assert stepper()().by("container", ALLOCATION, pod="trainer") == {"prepare": 1}


def test_libraries_that_are_slow_to_load_do_not_make_the_kubelet_hung(root, tmp_path, kubelet):
    amd_card(root)
    slow = "import sys, time\nsys.addaudithook(lambda event, what: event == 'import' and what[0] == 'grpclib' and time.sleep(3))"
    tree.write(tmp_path, {"site/sitecustomize.py": slow})
    done = run("doctor", "--path.rootfs", root, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert "kubelet: ok" in done.stdout
