import json
import math
import os
import re
import time
from xml.etree import ElementTree

import pytest

from exporter import Cost, Roofline
from exporter.demo import tree
from exporter.linux import cgroup
from exporter.linux.files import Files
from exporter.roofline import ceilings
from exporter.roofline.verdict import Evidence, verdict
from tests.support.running import refusal, run
from tests.support.trees import A, amd_card

# The paper's first figure: a two-socket, four-core Opteron X2.
OPTERON = Roofline(peak_gflops=17.6, mem_bw_gbs=15, single_core_gflops=4.4, core_scaling=4)


def test_the_papers_worked_example():
    assert OPTERON.bottleneck(Cost(2, 1)) == "compute"
    assert OPTERON.attainable_gflops(Cost(2, 1)) == 17.6
    assert OPTERON.bottleneck(Cost(1, 1)) == "memory"
    assert OPTERON.attainable_gflops(Cost(1, 1)) == 15
    # Its stencil does 8 operations for every 24 bytes.
    assert OPTERON.attainable_gflops(Cost(8, 24)) == pytest.approx(5)
    assert OPTERON.ridge_point() == pytest.approx(1.17, abs=0.005)


def test_one_core_and_the_least_time():
    cost = Cost(30e9, 30e9)
    assert OPTERON.least_seconds(cost) == 2
    assert OPTERON.bottleneck(cost, single_core=True) == "compute"
    assert OPTERON.least_seconds(cost, single_core=True) == pytest.approx(30 / 4.4)


@pytest.mark.parametrize(
    ("cost", "answers"),
    [
        (Cost(0, 15e9), ("memory", 0, 1)),
        (Cost(17.6e9, 0), ("compute", 17.6, 1)),
        (Cost(0, 0), ("compute", 17.6, 0)),
    ],
)
def test_zero_flop_and_zero_bytes_have_an_answer(cost, answers):
    assert (
        OPTERON.bottleneck(cost),
        OPTERON.attainable_gflops(cost),
        round(OPTERON.least_seconds(cost), 9),
    ) == answers


@pytest.mark.parametrize("bad", [-1, math.inf, math.nan, "fast", None, True, 10**400])
def test_impossible_ceilings_and_costs_are_refused(bad):
    with pytest.raises(ValueError, match="mem_bw_gbs must be"):
        Roofline(1, bad, 1, 1)
    with pytest.raises(ValueError, match="bytes must be"):
        Cost(1, bad)


def test_json_has_just_the_four_keys():
    keys = {"peak_gflops": 17.6, "mem_bw_gbs": 15, "single_core_gflops": 4.4, "core_scaling": 4}
    assert json.loads(OPTERON.to_json()) == keys
    assert Roofline.from_json("\ufeff" + json.dumps(keys)) == OPTERON
    for bad, problem in (
        (keys | {"x": 1}, "unknown key 'x'"),
        ({}, "peak_gflops is missing"),
        (keys | {"peak_gflops": 0}, "above zero"),
    ):
        with pytest.raises(ValueError, match=problem):
            Roofline.from_json(json.dumps(bad))


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100-PCIe"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA GB200", "GB200"),
        ("AMD Instinct MI300X OAM", "MI300X"),
        ("p150b", "p150"),
        *(
            (other, None)
            for other in ("NVIDIA H100 NVL", "NVIDIA H200 NVL", "NVIDIA GH200 480GB", "NVIDIA A100-SXM4-40GB")
        ),
        *(
            (other, None)
            for other in ("NVIDIA RTX A1000", "AMD Instinct MI250X / MI250", "AMD Instinct MI300A")
        ),
    ],
)
def test_a_model_gets_its_own_ceilings_and_never_a_siblings(model, name):
    peaks = ceilings.find(model, {})
    assert (peaks and peaks.name) == name


def test_every_entry_has_a_source():
    table = ceilings.built_in()
    assert {peaks.source for peaks in table.models} == table.sources.keys()


def test_an_unknown_model_has_no_ceilings_until_the_configuration_gives_them(root, stepper, tmp_path):
    amd_card(root)
    tree.Rngd(root, 0, "0000:27:00.0")
    assert stepper()().by("vendor", "accel_roofline_memory_bytes_per_second") == {"furiosa": 1.5e12}
    (tmp_path / "cpu.json").write_text(OPTERON.to_json())
    models = {"test *": {"peak_tflops": {"FP16": 40}, "mem_bw_gbs": 500}, "rngd": {"mem_bw_gbs": 1000}}
    metrics = stepper(roofline={"models": models, "profile": "cpu.json"})()
    assert metrics("accel_roofline_ridge_flop_per_byte", device=A, precision="fp16") == 80
    assert metrics("accel_roofline_ridge_flop_per_byte", vendor="furiosa", precision="bf16") == 256
    assert metrics("accel_roofline_host_memory_bytes_per_second") == 15e9


@pytest.mark.parametrize(
    ("kind", "readings"),
    [
        ("idle", {"utilization": 0, "gpm1": 0, "gpm5": 0, "gpm10": 0, "reasons": 1}),
        ("compute", {}),
        ("compute", {"gpm5": 95, "reasons": 0x4}),
        ("memory", {"gpm5": 9, "gpm10": 88}),
        ("transfer", {"gpm5": 9, "gpm21": 50_000}),
        ("transfer", {"gpm5": 9, "field91": 1, "field90": 25_000, "field138": "0 +22000000"}),
        ("throttled", {"reasons": 0x20}),
        ("throttled", {"gpm5": 20, "reasons": 0x4}),
        # As an H200 gave for matrix multiplies with pauses as long as themselves.
        ("unknown", {"utilization": 47, "gpm1": 47, "gpm5": 40.1, "gpm10": 8.7, "reasons": 0x4}),
        ("underfed", {"gpm5": 8, "gpm10": 12}),
        ("unknown", {"gpm": 0, "utilization": 100}),
    ],
)
def test_each_verdict_is_reached_through_the_nvidia_backend(gpus, stepper, kind, readings):
    gpus.add(**readings)
    poll = stepper()
    poll()
    time.sleep(0.3)
    assert poll().by("kind", "accel_bottleneck") == {kind: 1}


def test_the_verdict_holds_through_noise_and_a_blip_and_follows_a_real_change(root, stepper):
    card = amd_card(root, gpu_busy_percent=99)
    poll = stepper()

    def kinds(*steps):
        for memory_busy, throttle in steps:
            table = tree.gpu_metrics((1, 3), {"indep_throttle_status": throttle})
            tree.write(card, {"mem_busy_percent": memory_busy, "gpu_metrics": table})
            yield poll().labels("accel_bottleneck")["kind"]

    hot = 1 << 34
    assert set(kinds((65, 0), (55, 0), (63, hot), (52, 0), (40, 0), (66, 0))) == {"memory"}
    assert list(kinds(*[(60, hot)] * 3))[-1] == "throttled"
    assert list(kinds(*[(10, 0)] * 5))[-1] == "unknown"


@pytest.mark.parametrize("previous", ["unknown", "compute", "underfed"])
def test_utilization_alone_proves_nothing(previous):
    assert verdict(Evidence({"busy": 1}), previous) == "unknown"


def test_the_command_judges_a_kernel_and_draws_it(tmp_path):
    work = {"matmul_retired": 262144, "tensix_inst": 1, "noc_txns": 1, "noc_bytes": 8914816}
    (tmp_path / "w.json").write_text(json.dumps({"id": "<b>&", "work": work}))
    printed = run(
        "roofline", "--model", "N150", "--work", tmp_path / "w.json", "--plot", tmp_path / "r.svg"
    ).stdout
    assert [row.split()[:4] for row in printed.splitlines()[2:]] == [
        ["<b>&", "120.4", "all", "memory"],
        ["<b>&", "120.4", "one", "compute"],
    ]
    drawing = ElementTree.parse(tmp_path / "r.svg")
    assert "<b>&" in [text.text for text in drawing.iterfind(".//{*}text")]
    assert len(drawing.findall(".//{*}circle")) == 1
    for flops, moved, kind in (
        ("1e12", "1e9", "compute"),
        ("0", "5", "memory"),
        ("5", "0", "compute"),
        ("1e-99", "1e99", "memory"),
    ):
        done = run(
            "roofline", "--model=h100", "--flops", flops, "--bytes", moved, "--plot", tmp_path / "r.svg"
        )
        assert re.search(rf"all +{kind}", done.stdout)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model T1000", "no peak and bandwidth are known for 'T1000'"),
        ("--model H100 --precision fp3", "H100 has no 'fp3'; choose from bf16"),
        ("--model H100 --flops 1", "give both --flops and --bytes"),
        ("--model H100 --flops=-1 --bytes 1", "flops must be a finite number zero or more"),
        ("--model H100 --flops 1,5 --bytes 1", "'1,5' is not a number"),
        ("--model H100 --work /dev/null", "holds no work meter"),
        ("--profile /dev/null", "/dev/null: not JSON"),
    ],
)
def test_the_command_refuses_bad_input(arguments, message):
    assert message in refusal("roofline", *arguments.split())


def test_calibrate_honours_affinity_and_writes_a_profile_that_can_be_used(tmp_path):
    path, one_cpu = tmp_path / "cpu.json", {min(os.sched_getaffinity(0))}
    done = run(
        "calibrate",
        "--duration",
        "0.3",
        "--output",
        path,
        preexec_fn=lambda: os.sched_setaffinity(0, one_cpu),
    )
    assert done.stderr.count("/3]") == 3
    profile = json.loads(path.read_text())
    assert (profile["version"], profile["machine"]["cores"], profile["roofline"]["core_scaling"]) == (1, 1, 1)
    assert "memory" in run("roofline", "--profile", path, "--flops", 1, "--bytes", 1000).stdout
    path.write_text(json.dumps(profile | {"version": 2}))
    assert "profile version 2 is not known" in refusal("roofline", "--profile", path)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/box",
            {"pod/cpu.max": "150000 100000", "pod/box/cpu.max": "max 100000", "pod/box/memory.max": 512},
        ),
        (
            "4:cpu,cpuacct:/outside\n3:memory:/outside",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": 75000,
                "cpu,cpuacct/cpu.cfs_period_us": 50000,
                "memory/memory.limit_in_bytes": 512,
            },
        ),
    ],
)
def test_container_limits_are_read_from_both_cgroup_versions(root, membership, files):
    tree.write(root, {"proc/self/cgroup": membership})
    tree.write(root / "sys/fs/cgroup", files)
    assert (cgroup.cpu_limit(Files(root)), cgroup.memory_limit(Files(root))) == (1.5, 512)
