import json
import os
import random
import re
import signal
import socket
import subprocess
import sys

import bcrypt
import pytest
import yaml

from exporter.commands.shared import hosts
from exporter.demo import tree
from exporter.util.errors import UserError
from tests.support.kubelet import pod
from tests.support.running import eventually, free_port, get, refusal, run
from tests.support.terminal import DOWN, END, ENTER, ESCAPE
from tests.support.trees import A, B, amd_card, job_record, remove_from_bus

HOSTILE = "\x1b]0;owned\x07\x1b[2J\x9b1m\u202e"


def ready(exporter):
    eventually(lambda: get(f"{exporter.url}/-/ready")[0] == 200)
    return exporter.url.removeprefix("http://")


@pytest.fixture(autouse=True)
def wide_pipe(monkeypatch):
    monkeypatch.setenv("COLUMNS", "160")


@pytest.fixture
def silent():
    """A host that accepts connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture
def sick(daemon):
    """What the demo, which has a failed GPU, answers."""
    exporter = daemon("--demo")
    exporter.after_polls(8)
    answer = json.loads(get(f"{exporter.url}/api/v1/snapshot?readings=0")[2])
    exporter.close()
    return answer


def models(lines):
    return [line[4:18].strip() for line in lines[3:] if line[1:3].strip().isdigit()]


def test_keys_sort_filter_and_open_at_80_by_24(sick, answering, terminal):
    top = terminal("top", answering(200, sick)[0])
    lines = top.until("H100")
    assert lines[0].startswith(" SIMULATED  Of 9 devices: 1 failed")
    assert (models(lines)[0], len(models(lines))) == ("H200", 9)
    assert "reset the" in " ".join(lines)
    (h100,) = (line for line in lines if "H100" in line)
    assert [word in h100 for word in ("healthy", "━━━", "compute", "Slurm job 48214")] == [True] * 4
    top.type("ssss")
    top.until(lambda lines: "sort: heat" in lines[-1] and models(lines)[0].startswith("Radeon"))
    top.type("/LLAMAq\x7f" + ENTER)
    top.until(lambda lines: models(lines) == ["Instinct MI30~"] and "filter: LLAMA " in lines[-1])
    top.type(DOWN + ENTER)
    top.until("Batch more")
    top.type(END)
    top.until(lambda lines: "Batch more" not in "".join(lines) and "Run list controller" in "".join(lines))
    top.type(ESCAPE)
    top.until("HEALTH")
    top.type(ESCAPE)
    top.until(lambda lines: len(models(lines)) == 9)
    top.type("a")
    top.until(lambda lines: "H200" in models(lines) and "n150" not in models(lines))
    top.resize(140, 30)
    top.until(lambda lines: "HISTORY" in lines[1] and "/140G" in "".join(lines))
    top.resize(20, 3)
    top.type(ENTER + "qq")
    assert top.ended() == (0, True)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_without_a_daemon_it_reads_the_devices_and_a_signal_restores_the_terminal(root, terminal, number):
    card = amd_card(root)
    amd_card(root, B, 1)
    top = terminal(
        "top", "--path.rootfs", root, "--poll.interval=100ms", NO_COLOR="1", PYTHONIOENCODING="ascii"
    )
    top.until("All 2 devices are healthy")
    tree.write(card, {"gpu_busy_percent": 100})
    remove_from_bus(root, B)
    lines = top.until(lambda lines: "lost" in lines[3] and "###  100%" in lines[4])
    assert lines[3].startswith("! 1 Test Radeon")
    assert top.raw.isascii()
    assert b"level=" not in top.raw
    assert {cell.fg for line in top.screen.buffer.values() for cell in line.values()} == {"default"}
    top.process.send_signal(number)
    assert top.ended() == (0, True)


def test_with_no_argument_it_asks_this_nodes_daemon(root, daemon):
    amd_card(root, product_name="Only in its root")
    variables = {**os.environ, "ACCEL_EXPORTER_WEB_LISTEN_ADDRESS": ready(daemon())}
    assert "Only in its root" in run("top", env=variables).stdout


def test_a_fleet_has_the_sick_first_and_a_silent_node_delays_no_other(
    root, daemon, sick, answering, silent, terminal
):
    card = amd_card(root)
    exporter, demo, closed = daemon(), answering(200, sick)[0][7:], f"127.0.0.1:{free_port()}"
    well = ready(exporter)
    top = terminal("top", well, silent, demo, closed, "--timeout=10m", "--interval=100ms", columns=100)

    def line_of(host, lines):
        return next((line for line in lines if line[1:].startswith(host)), "")

    lines = top.until(
        lambda lines: (
            "healthy" in line_of(well, lines)
            and "refused" in line_of(closed, lines)
            and "H200" in "".join(lines)
        )
    )
    nodes = [line[1:].split()[0] for line in lines if line[1:].startswith("127.")]
    assert ({*nodes[:2]}, nodes[2:]) == ({demo, closed}, [silent, well])
    assert "Test Radeon" not in "".join(lines)
    assert ["simulated" in line_of(host, lines) for host in (demo, well)] == [True, False]
    tree.hwmon(card, temp1_input=77_000)
    top.until(lambda lines: "77C" in line_of(well, lines) and "asking" in line_of(silent, lines))
    exporter.close()
    lines = top.until(lambda lines: "last seen" in line_of(well, lines))
    assert "77C" not in line_of(well, lines)
    top.type("\x03")
    assert top.ended() == (0, True)


def test_once_gives_each_failure_a_row_and_fails(sick, answering, silent):
    causes = {
        silent: "no answer in 1 s",
        answering(401, b"")[0]: "HTTP status 401; see --basic-auth-file",
        answering(404, b"")[0]: "HTTP status 404; it may be an older exporter",
        answering(302, b"")[0]: "HTTP status 302",
        answering(200, b"<html>")[0]: "this is not an accel-exporter's snapshot",
        answering(200, sick | {"devices": [{"id": 1}]})[0]: "this is not an accel-exporter's snapshot",
        answering(200, b" " * (17 << 20))[0]: "the answer is over the limit of 16 MiB",
    }
    good = answering(200, sick)[0]
    done = run("top", "--once", "--timeout=1s", good, *causes)
    rows = {line[1:].split()[0]: line for line in done.stdout.splitlines() if line.startswith("!127.")}
    for host, cause in causes.items():
        assert rows[host.removeprefix("http://")].endswith(f"no answer {cause}")
    assert (done.returncode, done.stderr, "\x1b" in done.stdout) == (1, "", False)
    assert "Distrust the job" in done.stdout
    assert run("top", good, "--filter", "h100").returncode == 0


def test_text_from_devices_and_pods_cannot_drive_the_terminal(root, kubelet, daemon, terminal):
    amd_card(root, product_name=f"R{HOSTILE}")
    amd_card(root, B, 1, product_name="加速器加速器加速器加速器")
    kubelet.pods = [pod(HOSTILE, A)]
    top = terminal("top", ready(daemon()), columns=100)
    lines = top.until(r"team/\x1b]0;")
    assert top.screen.buffer[3][22].data == top.screen.buffer[4][22].data == "h", lines
    top.type(DOWN + ENTER)
    top.until(r"held by      team/\x1b]0;owned\x07\x1b[2J\x9b1m\u202e")
    assert top.screen.title == ""
    assert b"owned\x07" not in top.raw
    assert "\u202e".encode() not in top.raw


def test_no_value_from_a_host_breaks_a_frame(sick, answering, terminal):
    chance = random.Random(17)

    def spoiled(value, key=""):
        if isinstance(value, dict):
            return {name: spoiled(inner, name) for name, inner in value.items()}
        if isinstance(value, list):
            return [spoiled(inner, key) for inner in value]
        if key in ("since", "level"):
            return value
        choices = {str: ["", HOSTILE, "x" * 500], float: [0, -1e308, 1e308, 5e-324]}.get(type(value))
        return chance.choice([value, *choices]) if choices else value

    top = terminal("top", *(answering(200, spoiled(sick))[0] for _ in range(2)), columns=140)
    top.until("18 devices")
    for _ in range(20):
        top.type(ENTER)
        top.until("esc back")
        top.type(ENTER + DOWN)
        top.until("enter open")
    top.type("sssssq")
    assert top.ended() == (0, True)
    assert b"Traceback" not in top.raw
    assert b"owned\x07" not in top.raw


def test_over_tls_with_a_client_certificate_and_a_password(root, daemon, certificate, tmp_path):
    amd_card(root)
    context = certificate("client")
    server = {"cert_file": "server.crt", "key_file": "server.key", "client_ca_file": "ca.crt"}
    config = {
        "tls_server_config": server | {"client_auth_type": "RequireAndVerifyClientCert"},
        "basic_auth_users": {"ops": bcrypt.hashpw("pä ss@1".encode(), bcrypt.gensalt(4)).decode()},
    }
    tree.write(
        tmp_path, {"web.yaml": yaml.safe_dump(config), "secret": "\ufeffops:pä ss@1\r\n  \r\n".encode()}
    )
    exporter = daemon("--web.config.file", tmp_path / "web.yaml")
    eventually(lambda: get(f"{exporter.url}/-/ready", context=context)[0] == 401)
    host, mutual = exporter.url.removeprefix("https://"), ("--cert-file=client.crt", "--key-file=client.key")

    def top(*arguments):
        return run("top", *arguments, cwd=tmp_path).stdout

    eventually(lambda: "Test Radeon" in top(host, "--ca-file=ca.crt", *mutual, "--basic-auth-file=secret"))
    in_address = top(f"https://ops:p%C3%A4%20ss%401@{host}/metrics", "--insecure-skip-verify", *mutual)
    assert "Test Radeon" in in_address
    assert "ops" not in in_address
    assert "401" in top(host, "--ca-file=ca.crt", *mutual)
    assert "see --ca-file" in top(host, "--tls")
    tree.write(tmp_path, {"secret": b"ops:password \n"})
    assert "ends with a space" in refusal("top", host, "--basic-auth-file=secret", cwd=tmp_path)
    assert "does it want --tls" in top(host)


def test_hosts_as_people_write_them(tmp_path, answering, sick):
    text = "# rack 1\r\ngpu[08-10,7], a;b\tc # spare\r\n\r\nr[1-2]n[1-2]:80 '[::1]:9' \"d\""
    assert (
        " ".join(hosts.names(text))
        == "gpu08 gpu09 gpu10 gpu7 a b c r1n1:80 r1n2:80 r2n1:80 r2n2:80 [::1]:9 d"
    )
    for wrong in ("n[3-1]", "n[]", "n[1-]", "n[0-999999999][0-999999999]", "n" + "[1]" * 2000):
        with pytest.raises(UserError, match=r"not a range|the limit"):
            hosts.names(wrong)
    url, requests = answering(200, sick)
    tree.write(
        tmp_path,
        {
            "hosts": f"\ufeff{url}\r\n{url.upper()}/\r\n".encode(),
            "empty": "# none\n",
            "wide": "a".encode("utf-16"),
        },
    )
    assert "H200" in run("top", "--hosts", tmp_path / "hosts").stdout
    assert len(requests) == 1
    assert "no host is named" in refusal("top", "--hosts", tmp_path / "empty")
    assert "UTF-8" in refusal("top", "--hosts", tmp_path / "wide")
    assert "host 2: slots=8" in refusal("top", "127.0.0.1 slots=8")


def test_without_the_extra_once_works_and_the_screen_says_what_to_install(root, tmp_path, terminal):
    amd_card(root)
    tree.write(tmp_path, {"prompt_toolkit.py": "raise ModuleNotFoundError(name='prompt_toolkit')"})
    assert (
        "Test Radeon"
        in run("top", "--path.rootfs", root, env={**os.environ, "PYTHONPATH": str(tmp_path)}).stdout
    )
    terminal("top", "--path.rootfs", root, columns=120, PYTHONPATH=str(tmp_path)).until(
        "needs the top extra; to add it, run: "
    )
    code = "import sys, exporter.commands.serve; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "exporter.daemon" in loaded
    assert not {"prompt_toolkit", "exporter.commands.top", "exporter.outputs.api.describe"} & {*loaded}


def test_a_filter_for_one_job_matches_neither_a_longer_number_nor_a_model(root, gpus, daemon):
    for number, job in enumerate((100, 1001, 7)):
        gpus.add(minor=number)
        job_record(root, job, str(number))
    exporter = daemon()
    exporter.after_polls(2)
    shown = run(
        "top", "--once", exporter.url, "--filter", "job 100", env=os.environ | {"COLUMNS": "160"}
    ).stdout
    assert re.findall(r"(?m)H100.* job (\d+)", shown) == ["100"]
