"""The recipes for nodes that cannot be scraped."""

import json
import subprocess

import pytest
import yaml

from tests.support import needs
from tests.support.running import Process, eventually, free_port, run
from tests.support.trees import job_record

RECIPES = needs.PROJECT / "deploy/forwarding"


@pytest.mark.parametrize("version", [2, 3])
def test_a_report_works_on_what_an_agent_has_sent(root, gpus, daemon, own, tmp_path, version):
    gpus.add()
    job_record(root, 7, "0")
    program, store = (
        needs.program("prometheus") if version == 2 else needs.prometheus3(),
        f"127.0.0.1:{free_port()}",
    )

    def start(name, config, *flags):
        (tmp_path / name).write_text(config)
        server = own(
            Process(
                [program, f"--config.file={tmp_path / name}", *flags], tmp_path / f"{name}.log", cwd=tmp_path
            )
        )
        eventually(lambda: "ready to receive" in server.log(), 60)

    start("store", "{}", "--web.enable-remote-write-receiver", f"--web.listen-address={store}")
    recipe = (RECIPES / "prometheus-agent.yaml").read_text().replace("NODE", "edge-1").replace("15s", "1s")
    recipe = recipe.replace("prometheus:9090", store).replace("9455", str(daemon().port))
    start(
        "agent",
        recipe,
        "--enable-feature=agent" if version == 2 else "--agent",
        "--web.listen-address=127.0.0.1:0",
    )

    def devices():
        return json.loads(
            run("report", "--prometheus", store, "--job=7", "--format=json").stdout or "{}"
        ).get("devices")

    (device,) = eventually(devices, 90)
    assert (device["node"], device["device"]) == ("edge-1", gpus.addresses[0])


def test_prometheus_accepts_the_scrape_configuration_of_the_collectors_receiver(tmp_path):
    receivers = yaml.safe_load((RECIPES / "otel-collector.yaml").read_text())["receivers"]
    (tmp_path / "config").write_text(json.dumps(receivers["prometheus"]["config"]))
    assert subprocess.run([needs.program("promtool"), "check", "config", tmp_path / "config"]).returncode == 0
