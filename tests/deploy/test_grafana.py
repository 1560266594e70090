import json
import subprocess
import sys
import time

from tests.support import needs, nvml
from tests.support.dashboards import ask, run_pbs_and_lsf_jobs, run_queries, walk
from tests.support.kubelet import pod
from tests.support.running import eventually
from tests.support.trees import A, aer, amd_card, job_record

GRAFANA = needs.PROJECT / "deploy/grafana"
BOARDS = {path.name: json.loads(path.read_text()) for path in sorted((GRAFANA / "dashboards").glob("*.json"))}


def test_the_committed_json_is_what_the_generator_makes(tmp_path):
    if sys.version_info >= (3, 11):
        needs.module("grafana_foundation_sdk")
    else:
        needs.missing("Python 3.11, for Grafana's SDK")
    subprocess.run([sys.executable, GRAFANA / "generate.py", tmp_path], check=True)
    assert {path.name: json.loads(path.read_text()) for path in tmp_path.iterdir()} == BOARDS


def test_panels_use_the_data_source_variable_and_do_not_overlap():
    assert len(BOARDS) == 4
    for board in BOARDS.values():
        assert {node["datasource"]["uid"] for node in walk(board) if "datasource" in node} == {
            "${datasource}"
        }
        places = [node["gridPos"] for node in walk(board["panels"]) if "gridPos" in node]
        cells = [
            (x, y)
            for p in places
            for x in range(p["x"], p["x"] + p["w"])
            for y in range(p["y"], p["y"] + p["h"])
        ]
        assert len(cells) == len(set(cells))
        assert max(x for x, _ in cells) == 23


def test_pbs_and_lsf_jobs_are_listed_and_can_be_chosen(root, gpus, daemon, prometheus):
    run_pbs_and_lsf_jobs(root, gpus)
    server = prometheus(daemon())

    def rows(name, title, **chosen):
        return [labels for labels, _ in ask(server, name, title, time.time() - 60, time.time(), **chosen)[0]]

    devices = "Its devices, the lowest clock first"
    assert eventually(lambda: len(rows("job", devices)) == 2)
    holders = rows("workloads", "Holders")
    for label, job in (("pbs_job", "4711.server"), ("lsf_job", "101")):
        assert job in [row.get(label) for row in rows("workloads", "By job or pod, the most wasted first")]
        (its_own,) = (row["device"] for row in holders if row.get(label) == job)
        assert [row["device"] for row in rows("job", devices, **{label: job})] == [its_own]


def test_a_node_that_stops_answering_is_counted_listed_and_out_of_service(root, gpus, daemon, prometheus):
    gpus.add(field4=1), gpus.add(), gpus.add(utilization=0, gpm=0)
    dying = daemon()
    server = prometheus(dying, daemon(), job={"job_name": "nodes"})

    def figures():
        titles = "Nodes down", "Devices failed", "Devices", "Free", "Out of service"
        return [
            value
            for title in titles
            for _, value in ask(server, "fleet", title, time.time() - 60, time.time())[0]
        ]

    eventually(lambda: figures() == [0, 2, 6, 2, 2])
    dying.close()
    eventually(lambda: figures() == [1, 1, 6, 1, 4])
    (rows,) = ask(server, "fleet", "What is wrong", time.time() - 60, time.time())
    worst_first = [
        (labels["level"], labels["finding"]) for labels, _ in sorted(rows, key=lambda row: -row[1])
    ]
    assert worst_first == [("down", "it cannot be scraped"), ("failed", "uncorrected_ecc")]


def test_a_tenant_of_a_partition_sees_only_its_own_memory(root, gpus, daemon, prometheus):
    gpus.add(**nvml.mig(0, 1, used=1000, uuid="MIG-a") | nvml.mig(1, 2, used=9000, uuid="MIG-b"))
    job_record(root, 1, "", visible="MIG-a"), job_record(root, 2, "", visible="MIG-b")
    server = prometheus(daemon())
    highest = eventually(
        lambda: ask(server, "job", "Memory", time.time() - 60, time.time(), slurm_job="1")[0]
    )
    assert highest == [({}, 1000 << 20)]


def test_every_query_gets_data_from_a_real_prometheus(root, gpus, kubelet, daemon, prometheus):
    gpus.add(**nvml.NVLINK)
    run_pbs_and_lsf_jobs(root, gpus)
    aer(amd_card(root, gpu_busy_percent=0), 1)
    kubelet.pods = [pod("forgotten", A)]
    job_record(root, 7, "0", gres="1 /dev/nvidia7")
    node = daemon()
    node.after_polls(1)
    gpus.set(0, xid0=13)
    server = prometheus(
        daemon("--demo", interval="300ms"),
        node,
        rules=sorted((needs.PROJECT / "deploy/prometheus").iterdir()),
    )
    for name, board in BOARDS.items():
        assert run_queries(server, board) > 12, name
    # The recording rules work on real series too: both pods of the demo's RNGD, and the card's power once.
    assert eventually(
        lambda: len(server.query('holder:accel_utilization:avg_ratio_rate5m{namespace="serving"}')) == 2
    )
    assert server.query('holder:accel_energy_joules:rate5m{slurm_job="48213"}')
