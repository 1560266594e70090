import re
import shutil
import subprocess

import yaml

import exporter
from tests.support import needs
from tests.support.running import COMMAND
from tests.support.trees import amd_card

DEPLOY = needs.PROJECT / "deploy"


def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "accel-exporter.service"
    unit.write_text(
        (DEPLOY / "systemd" / unit.name)
        .read_text()
        .replace("/opt/accel-exporter/bin/accel-exporter", COMMAND)
    )
    (tmp_path / f"{unit.name}.d").mkdir()
    for drop_in in (DEPLOY / "systemd").glob("*.conf"):
        shutil.copy(drop_in, tmp_path / f"{unit.name}.d")
    done = subprocess.run([needs.program("systemd-analyze"), "verify", unit], capture_output=True, text=True)
    assert (done.returncode, [line for line in done.stderr.splitlines() if unit.name in line]) == (0, [])


def test_systemd_accepts_the_timer_and_its_command_collects(tmp_path, root, daemon):
    for name in ("accel-exporter-collect.service", "accel-exporter-collect.timer"):
        text = (DEPLOY / "systemd" / name).read_text()
        (tmp_path / name).write_text(text.replace("/opt/accel-exporter/bin/accel-exporter", COMMAND))
    done = subprocess.run(
        [needs.program("systemd-analyze"), "verify", tmp_path / name], capture_output=True, text=True
    )
    assert (done.returncode, [line for line in done.stderr.splitlines() if "accel-exporter" in line]) == (
        0,
        [],
    )
    amd_card(root)
    (tmp_path / "usage-token").write_text("secret")
    (tmp_path / "accel-exporter-ledger").mkdir()
    node = daemon("--state.directory", tmp_path / "state", "--usage.token-file", tmp_path / "usage-token")
    node.after_polls(3)
    line = re.search(
        r"(?m)^ExecStart=(.*)$", (tmp_path / "accel-exporter-collect.service").read_text().replace("\\\n", "")
    )[1]
    words = (
        re.sub("%S|/etc/accel-exporter", str(tmp_path), line)
        .replace("$ACCEL_COLLECT_ARGUMENTS", node.url)
        .split()
    )
    assert subprocess.run(words, capture_output=True, text=True).stdout.endswith("from 1 of 1 node.\n")


def test_the_compose_file_mounts_what_exists_and_its_parts_start(daemon):
    folder = DEPLOY / "compose"
    services = yaml.safe_load((folder / "compose.yaml").read_text())["services"]
    assert all(
        (folder / mount.split(":")[0]).exists()
        for service in services.values()
        for mount in service.get("volumes", ())
    )
    assert all(port.startswith("127.0.0.1:") for service in services.values() for port in service["ports"])
    subprocess.run(
        [needs.program("promtool"), "check", "config", folder / "prometheus.yml"],
        check=True,
        capture_output=True,
    )
    arguments = [word.replace("=:9455", "=127.0.0.1:0") for word in services["exporter"]["command"]]
    assert daemon(*arguments).after_polls(1).find("accel_device_info", simulated="true")


def test_the_chart_the_sidecar_the_image_and_the_role_name_this_version():
    chart = yaml.safe_load((DEPLOY / "helm/accel-exporter/Chart.yaml").read_text())
    role = yaml.safe_load((DEPLOY / "ansible/roles/accel_exporter/defaults/main.yaml").read_text())
    assert {chart["appVersion"], chart["version"], role["accel_exporter_version"]} == {exporter.__version__}
    for name in ("kubernetes/sidecar.yaml", "Dockerfile"):
        assert set(re.findall(r"accel-exporter[:-](\d+\.\d+\.\d+)", (DEPLOY / name).read_text())) == {
            exporter.__version__
        }


def test_no_unit_needs_more_than_the_systemd_of_rhel_8_to_be_safe():
    """By systemd's NEWS, credentials came in 247 and `%d` in 251. An older one ignores such a line, and starts."""
    for file in (DEPLOY / "systemd").iterdir():
        settings = re.sub(r"(?m)^#.*", "", file.read_text())
        assert "%d" not in settings, file
        assert "LoadCredential" not in settings or file.name == "tls.conf", file
