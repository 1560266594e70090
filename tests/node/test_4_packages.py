"""The packages and the Ansible role, on a guest without a network whose own Python cannot run.

These cases go on from one another. The last leaves the deb installed, as the first found it.
"""

import json
import os
import subprocess
from contextlib import contextmanager

import pytest
import yaml

import exporter
from tests.node.conftest import (
    DATA_LINK_PROTOCOL,
    DEPLOY,
    A,
    B,
    configure,
    findings,
    inject,
    patiently,
    scraped,
)
from tests.support import needs
from tests.support.running import get

UNIT = "/etc/systemd/system/accel-exporter.service"
STATE = "/var/lib/private/accel-exporter"
JOBS = "/run/accel-exporter/jobs"
JOB = f"mkdir -p {JOBS}; printf 'account=physics\\nvisible={B}\\nstart=%s\\n' $(date +%s) > {JOBS}/7"
HELD = "accel_workload_allocated_seconds_total"


@pytest.fixture(scope="module", autouse=True)
def _bare(node):
    node("systemctl stop kubelet; dpkg --purge accel-exporter; chmod a-x /usr/bin/python3.11")
    yield
    node("chmod a+x /usr/bin/python3.11; rm -rf /run/accel-exporter")


@contextmanager
def its_python(node):
    """For release 0.3.0, which runs on it."""
    node("chmod a+x /usr/bin/python3.11")
    yield
    node("chmod a-x /usr/bin/python3.11")


def serving(unit, version):
    return scraped(unit, lambda metrics: metrics("accel_exporter_build_info", version=version))


def status(node):
    return node("systemctl show accel-exporter -P ActiveState -P UnitFileState").split()


def test_the_deb_starts_the_service_and_a_removal_keeps_the_state(node, unit):
    assert "Permission denied" in node("python3 -V", check=False)
    node("dpkg --install /srv/package.deb")
    assert status(node) == ["active", "enabled"]
    assert serving(unit, exporter.__version__).by("device", "accel_power_watts") == {A: 100, B: 100}
    patiently(lambda: node("accel-exporter health", check=False).startswith("healthy: 2 devices"))
    node("dpkg --purge accel-exporter")
    assert status(node) == ["inactive"]
    assert "state.db" in node(f"ls {STATE}")
    assert node("find /usr /etc -name 'accel-exporter*'") == ""


def test_the_deb_takes_over_from_0_3_0_and_there_is_a_way_back(node, unit):
    configure(node, "labels: {rack: one}")
    with its_python(node):
        node(
            f"{JOB}; cp /srv/0.3.0/deploy/systemd/accel-exporter.service {UNIT}; systemctl enable --now accel-exporter"
        )
        serving(unit, "0.3.0")
        inject(node, A, uncorrected=DATA_LINK_PROTOCOL)
        before = scraped(unit, lambda metrics: findings(metrics) and metrics(HELD, slurm_job="7"))
    since = before.labels(HELD)["since"]

    def goes_on(version, seconds):
        serving(unit, version)
        metrics = scraped(unit, lambda metrics: metrics.find(HELD))
        assert findings(metrics) == {(A, "pcie_fatal")}
        assert metrics(HELD, slurm_job="7", since=since, rack="one") > seconds
        assert status(node) == ["active", "enabled"]
        return metrics(HELD)

    node("dpkg --install /srv/package.deb")
    seconds = goes_on(exporter.__version__, before(HELD))
    (row,) = json.loads(node("accel-exporter report --by account --format json 2> /dev/null"))["groups"]
    assert row["account"] == "physics"
    assert row["device_hours"] * 3600 >= before(HELD)

    # The steps of CHANGELOG.md.
    steps = (needs.PROJECT / "CHANGELOG.md").read_text().split("### The way back to 0.3.0")[1].split("```")[1]
    with its_python(node):
        node("\n".join(steps.splitlines()[1:]).replace("sudo ", "").replace("apt remove", "apt remove --yes"))
        goes_on("0.3.0", seconds)
    node(f"rm -r {JOBS}")


def test_the_rpm_follows_the_presets_and_an_upgrade_keeps_a_changed_unit_and_the_configuration(node, unit):
    rpm = "rpm --force-debian --nodeps"
    node("dpkg --purge accel-exporter")
    # RHEL enables no service that its presets do not name.
    node.write("/etc/systemd/system-preset/99-default.preset", "disable *")
    node(f"{rpm} --install /srv/package.rpm; rm /etc/systemd/system-preset/99-default.preset")
    assert status(node) == ["inactive", "disabled"]
    configure(node, "labels: {rack: two}")
    with its_python(node):
        node(
            f"sed s/MemoryMax=256M/MemoryMax=300M/ /srv/0.3.0/deploy/systemd/accel-exporter.service > {UNIT}"
        )
        node("systemctl daemon-reload; systemctl enable --now accel-exporter")
        serving(unit, "0.3.0")
    assert "has changes of yours" in node(f"{rpm} --upgrade --replacepkgs /srv/package.rpm")
    assert serving(unit, exporter.__version__).by("device", "accel_power_watts", rack="two") == {
        A: 100,
        B: 100,
    }
    assert node("systemctl show accel-exporter -P MemoryMax") == str(300 << 20)
    node(f"{rpm} --erase accel-exporter")
    assert status(node) == ["inactive", "disabled"]
    assert "state.db" in node(f"ls {STATE}")
    assert node("find /usr -name 'accel-exporter*'") == ""


@pytest.fixture
def monitor(node):
    """Debian's Prometheus, and a stand-in for Grafana's service."""
    node(
        "cp /etc/prometheus/prometheus.yml /srv/; mkdir -p /etc/slurm /etc/grafana/provisioning/{dashboards,datasources}"
    )
    service = "[Service]\nExecStart=sleep infinity\n[Install]\nWantedBy=multi-user.target"
    node.write("/etc/systemd/system/grafana-server.service", service)
    yield node.reach("127.0.0.1", 9090)
    node(
        "systemctl disable --now prometheus grafana-server accel-exporter-collect.timer; mv /srv/prometheus.yml /etc/prometheus/;"
        " rm -rf /etc/slurm /etc/grafana /var/lib/{,private/}accel-exporter-ledger",
        check=False,
    )


def test_the_role_gives_alerts_dashboards_and_a_ledger_and_a_second_run_changes_nothing(
    node, unit, monitor, tmp_path
):
    inventory = f"[accel_nodes]\nguest {node.ansible_host} accel_exporter_expect=3\n[accel_monitor]\nguest\n"
    (tmp_path / "inventory").write_text(inventory)

    def play():
        command = (
            needs.program("ansible-playbook"),
            "-i",
            tmp_path / "inventory",
            DEPLOY / "ansible/fleet.yaml",
        )
        variables = {"ANSIBLE_PIPELINING": "1", "ANSIBLE_HOME": str(tmp_path), "LC_ALL": "C.UTF-8"}
        done = subprocess.run(command, env=os.environ | variables, input="", capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert (tmp_path / "accel-usage-token").read_text().strip() not in done.stdout
        return done.stdout

    node(JOB)
    assert "changed=0" not in play()
    assert "changed=0" in play()
    assert findings(scraped(unit, findings)) == {("node", "missing")}
    patiently(lambda: b"AcceleratorFailed" in get(f"{monitor.url}/api/v1/alerts")[2])
    node("systemctl start accel-exporter-collect")
    assert "physics" in node(
        "accel-exporter report --ledger /var/lib/accel-exporter-ledger/ledger.db --by account"
    )
    assert get(f"{unit.url}/api/v1/usage")[0] == 401
    assert node("ls /etc/slurm/accel").split() == ["epilog.sh", "forget-jobs.sh", "prolog.sh"]
    (provider,) = yaml.safe_load(node("cat /etc/grafana/provisioning/dashboards/accel-exporter.yaml"))[
        "providers"
    ]
    assert "fleet.json" in node(f"ls {provider['options']['path']}")
    assert node("systemctl is-active grafana-server") == "active"
