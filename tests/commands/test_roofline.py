import json
import os
import re
from xml.etree import ElementTree

import pytest

from exporter import Roofline
from tests.support.running import free_port, refusal, run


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
        ("--model H100 --seconds 1", "--seconds is the time of one kernel, and 0 are given"),
        ("--model H100 --flops 1 --bytes 1 --seconds 0", "not a time above zero"),
        ("--model H100 --flops 1 --bytes 1 --seconds nan", "not a time above zero"),
        ("--model H100 --flops 1 --bytes 1 --seconds soon", "--seconds"),
        ("--url localhost:1 --flops 1", "leave out the kernel"),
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


def heights(path):
    return [float(point.get("cy")) for point in ElementTree.parse(path).iterfind(".//{*}circle")]


def test_with_its_time_a_plain_meter_is_compared_with_the_roofline_and_drawn_below_it(tmp_path):
    (tmp_path / "w.json").write_text('{"id": "train", "flop": 4.945e23, "bytes": 1e19}')
    flags = "roofline", "--model=H100", "--work", tmp_path / "w.json", "--plot", tmp_path / "r.svg"
    run(*flags)
    on_the_roof = heights(tmp_path / "r.svg")
    assert "494,500 GFLOP/s and 10 GB/s: 50.0% of what" in run(*flags, "--seconds=1e9").stdout
    assert heights(tmp_path / "r.svg") > on_the_roof
    assert "above the roofline" in run(*flags, "--seconds=5ms").stdout


def test_a_models_roofline_can_be_looked_up():
    assert Roofline.for_model("NVIDIA H100 80GB HBM3").ridge_point() == pytest.approx(989_000 / 3350)
    assert Roofline.for_model("mi300x", "FP64").peak_gflops == 81_700
    with pytest.raises(ValueError, match="choose from"):
        Roofline.for_model("T1000")


def test_a_running_exporters_devices_are_listed_and_drawn(daemon, tmp_path):
    demo = daemon("--demo")
    demo.until(lambda metrics: len(metrics.find("accel_compute_delivered_ratio", partition="")) == 2)
    for where in (("--url", f"{demo.url}/metrics"), ("--web.listen-address", f":{demo.port}")):
        printed = run("roofline", *where, "--plot", tmp_path / "r.svg").stdout
        assert re.search(r"MI300X +\d+\.\d% +\d+\.\d% +memory", printed)
        assert "simulated" in printed
        decoding, training = heights(tmp_path / "r.svg")
        assert decoding > training
    empty = daemon()
    empty.after_polls(1)
    assert "nothing to draw" in refusal("roofline", "--url", empty.url, "--plot", tmp_path / "r.svg")
    assert "the server said 404" in refusal("roofline", "--url", f"{demo.url}/other")
    assert "Connection refused" in refusal("roofline", "--url", f"127.0.0.1:{free_port()}")
