"""The part of the Ansible role that changes a file of the user's. tests/node runs the whole role."""

import os
import subprocess
import sys

import pytest
import yaml

from tests.support import needs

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


@pytest.fixture
def play(tmp_path):
    """Each file is that of one host. Returns each host's counts of changes and failures."""
    needs.program("promtool")
    tasks = needs.PROJECT / "deploy/ansible/roles/accel_exporter/tasks/prometheus.yaml"
    book = {
        "hosts": "all",
        "connection": "local",
        "gather_facts": False,
        "vars": {
            "ansible_python_interpreter": sys.executable,
            "accel_exporter_prometheus_config": f"{tmp_path}/{{{{ inventory_hostname }}}}.yml",
        },
        "tasks": [{"import_tasks": str(tasks)}],
        "handlers": [{"name": "Reload Prometheus", "debug": None}],
    }
    (tmp_path / "book.yaml").write_text(yaml.safe_dump([book]))

    def run(hosts):
        command = needs.program("ansible-playbook"), "-i", f"{','.join(hosts)},", tmp_path / "book.yaml"
        variables = {"ANSIBLE_HOME": str(tmp_path), "ANSIBLE_REMOTE_TMP": str(tmp_path), "LC_ALL": "C.UTF-8"}
        said = subprocess.run(
            command, env=os.environ | variables, input="", capture_output=True, text=True
        ).stdout
        rows = (line.split() for line in said.partition("PLAY RECAP")[2].splitlines() if "changed=" in line)
        return {row[0]: (row[3], row[5]) for row in rows}

    return run


def test_prometheus_configuration_gains_the_job_and_the_rules_once_and_loses_nothing(play, tmp_path):
    for name, text in (FILES | REFUSED).items():
        (tmp_path / f"{name}.yml").write_bytes(text.encode())
    first = play(FILES | REFUSED)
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
    assert play(FILES) == dict.fromkeys(FILES, ("changed=0", "failed=0"))
