import json
import os
import re
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.running import COMMAND, Process, eventually, free_port, get, refusal, run
from tests.support.trees import amd_card, block

METER = '{"matmul_retired": 262144, "tensix_inst": 1, "noc_txns": 1, "noc_bytes": 8914816}'


def handles_signals(process):
    """Before this the interpreter itself is starting, and no Python program can take part."""
    caught = int(re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text())[1], 16)
    return caught & 1 << signal.SIGHUP - 1


@pytest.fixture
def starting(own, tmp_path):
    def start(*arguments):
        (tmp_path / "tmp").mkdir(exist_ok=True)
        started = own(
            Process(
                [COMMAND, *arguments], tmp_path / "log", env=os.environ | {"TMPDIR": str(tmp_path / "tmp")}
            )
        )
        while not handles_signals(started.process):
            time.sleep(0.001)
        return started

    return start


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_at_any_moment_of_the_start_is_clean(starting, tmp_path, how):
    for delay in (0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7):
        exporter = starting("--demo", "--web.listen-address", "127.0.0.1:0")
        time.sleep(delay)
        exporter.process.send_signal(how)
        assert exporter.process.wait(30) == 0, (delay, exporter.log())
        assert "Traceback" not in exporter.log()
        assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize("delay", [0, 0.1, 0.2, 0.3, 0.4])
def test_a_reload_at_any_moment_of_the_start_takes_effect(root, starting, config_file, delay):
    address = f"127.0.0.1:{free_port()}"
    exporter = starting(
        "--path.rootfs", root, "--config.file", config_file(), "--web.listen-address", address
    )
    time.sleep(delay)
    config_file(labels={"rack": "new"})
    exporter.process.send_signal(signal.SIGHUP)
    assert eventually(lambda: b'rack="new"' in get(f"http://{address}/metrics")[2])


@pytest.mark.parametrize(("command", "status"), [((), 0), (("once",), 143)])
def test_a_start_that_hangs_can_be_stopped(starting, config_file, command, status):
    path = config_file()
    block(path)
    exporter = starting(*command, "--config.file", path)
    time.sleep(1)
    exporter.process.terminate()
    assert (exporter.process.wait(30), exporter.log()) == (status, "")


def shell(line, folder):
    command = ["bash", "-c", f'accel() {{ {COMMAND} "$@"; }}; {line}']
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=120)


@pytest.mark.parametrize("command", ["once", "devices", "doctor", "roofline --model H100", "--help"])
@pytest.mark.parametrize(
    ("target", "cause"), [(">/dev/full", "No space left on device"), (">&-", "it is closed")]
)
def test_output_that_cannot_be_written_is_one_line(root, command, target, cause):
    amd_card(root)
    done = shell(f"accel --log.level error --path.rootfs . {command} {target}", root)
    assert (done.returncode, done.stderr) == (
        2,
        f"accel-exporter: cannot write to standard output: {cause}\n",
    )


@pytest.mark.parametrize("path", ["-", "/dev/stdout", "/dev/fd/1"])
def test_standard_output_as_a_file_is_appended_to(root, path):
    shell(f"echo first >log; accel once --path.rootfs . --output {path} >>log", root)
    assert (root / "log").read_text().startswith("first\n# HELP")
    assert [file.name for file in root.iterdir()] == ["log"]


def test_a_capture_can_be_piped(root):
    amd_card(root)
    done = shell("set -o pipefail; accel capture --path.rootfs . --output - | tar tz", root)
    assert (done.returncode, "metrics.txt" in done.stdout) == (0, True)


@pytest.mark.parametrize("source", ["/dev/stdin", "-", "<(cat)"])
def test_work_can_come_from_a_pipe(root, source):
    assert "120.4" in shell(f"echo '{METER}' | accel roofline --model n150 --work {source}", root).stdout


def test_an_empty_file_name_is_not_a_valid_configuration():
    assert "name is empty" in refusal("check-config", "")


@pytest.mark.parametrize("mebibytes", [150, 300, 500, 800, 1100])
def test_calibrate_with_little_memory_works_or_says_so_in_one_line(tmp_path, mebibytes):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (mebibytes << 20,) * 2)

    done = run("calibrate", "--duration", "0.1", "--output", tmp_path / "p.json", preexec_fn=limit)
    if done.returncode:
        assert re.fullmatch(
            r"accel-exporter: calibrating needs 192 MiB of memory; \d+ are free\n", done.stderr
        )
    else:
        assert json.loads((tmp_path / "p.json").read_text())["roofline"]["peak_gflops"] > 0
