"""The templates of the Ansible role, on an old and a new Ansible. tests/node runs the whole role."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest
import yaml

from tests.support import needs

ROLE = needs.PROJECT / "deploy/ansible/roles/accel_exporter"
JOB = {
    "job_name": "accel-exporter",
    "scrape_interval": "15s",
    "file_sd_configs": [{"files": ["/etc/accel-exporter/targets.json"]}],
}
RULES = "/etc/accel-exporter/rules/*.yaml"
FILES = {
    "indented": 'rule_files:\n  # - "first.yml"\n\nscrape_configs:\n  # Ours.\n  - job_name: own\n    metrics_path: /own\n',
    "flush": "scrape_configs: # Ours.\n- job_name: own\nrule_files:\n- own/*.yml\n",
    "deep": "scrape_configs:\n\n    - job_name: own\n# Ours.\n",
    "crlf": "scrape_configs:\r\n# Ours.\r\n- job_name: own\r\nrule_files:\r\n    - own/*.yml\r\n",
    "neither": "# Ours.\nglobal: {scrape_interval: 1m}",
}
REFUSED = {
    "same_job": "scrape_configs:\n  - job_name: accel-exporter\n",
    "one_line": "scrape_configs: [{job_name: own}]\n",
}


@pytest.fixture(params=["Debian's", "2.20"])
def play(request, tmp_path):
    """Runs a play on this machine, and returns each host's counts of changes and failures."""
    is_new = request.param == "2.20"
    program = (
        needs.path(needs.CACHE / "ansible/bin/ansible-playbook")
        if is_new
        else needs.program("ansible-playbook")
    )

    def run(inventory, **book):
        book = {"hosts": "all", "connection": "local", "gather_facts": False} | book
        (tmp_path / "book.yaml").write_text(yaml.safe_dump([book]))
        command = (
            program,
            "-i",
            inventory,
            "-e",
            f"ansible_python_interpreter={sys.executable}",
            tmp_path / "book.yaml",
        )
        variables = {"ANSIBLE_HOME": str(tmp_path), "ANSIBLE_REMOTE_TMP": str(tmp_path), "LC_ALL": "C.UTF-8"}
        said = subprocess.run(
            command, env=os.environ | variables, input="", capture_output=True, text=True
        ).stdout
        rows = (line.split() for line in said.partition("PLAY RECAP")[2].splitlines() if "changed=" in line)
        return {row[0]: (row[3], row[5]) for row in rows}

    return run


@pytest.mark.parametrize(
    ("nodes", "addresses"),
    [
        ("one ansible_host=fd00::1", ["[fd00::1]:9455"]),
        (
            "gpu[1:2]\nc ansible_host=c.lan\nd accel_exporter_address=d.ib:1",
            ["gpu1:9455", "gpu2:9455", "c.lan:9455", "d.ib:1"],
        ),
    ],
)
def test_the_monitor_gets_each_nodes_address(play, tmp_path, nodes, addresses):
    (tmp_path / "inventory").write_text(f"[accel_nodes]\n{nodes}\n[accel_monitor]\nmonitor\n")
    text = (ROLE / "tasks/monitor.yaml").read_text().replace("dest: /etc/accel-exporter", f"dest: {tmp_path}")
    tasks = [task for task in yaml.safe_load(text) if "accel_exporter_addresses" in str(task)]
    play(tmp_path / "inventory", hosts="monitor", vars_files=[str(ROLE / "vars/main.yaml")], tasks=tasks)
    assert json.loads((tmp_path / "targets.json").read_text()) == [{"targets": addresses}]
    assert (tmp_path / "nodes").read_text().splitlines()[1:] == addresses


def test_prometheus_configuration_gains_the_job_and_the_rules_once_and_loses_nothing(play, tmp_path):
    """Each file is that of one host."""
    needs.program("promtool")
    configure = partial(
        play,
        vars={"accel_exporter_prometheus_config": f"{tmp_path}/{{{{ inventory_hostname }}}}.yml"},
        tasks=[{"import_tasks": str(ROLE / "tasks/prometheus.yaml")}],
        handlers=[{"name": "Reload Prometheus", "debug": {"msg": "reloaded"}}],
    )
    for name, text in (FILES | REFUSED).items():
        (tmp_path / f"{name}.yml").write_bytes(text.encode())
    first = configure(",".join(FILES | REFUSED))
    for name, text in FILES.items():
        before, after = yaml.safe_load(text), (tmp_path / f"{name}.yml").read_text()
        assert first[name] == ("changed=2", "failed=0")
        assert "# Ours." in after
        assert yaml.safe_load(after) == before | {
            "scrape_configs": [JOB, *(before.get("scrape_configs") or ())],
            "rule_files": [RULES, *(before.get("rule_files") or ())],
        }
    for name, text in REFUSED.items():
        assert first[name][1] == "failed=1"
        assert (tmp_path / f"{name}.yml").read_text() == text
    assert configure(",".join(FILES)) == dict.fromkeys(FILES, ("changed=0", "failed=0"))
