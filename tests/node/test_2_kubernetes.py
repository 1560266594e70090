"""The image, the chart and the sidecar, under a real kubelet."""

import json

import pytest
import yaml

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
    start_kubelet,
)
from tests.support.running import get

HOLD = ["sh", "-c", "exec sleep infinity < $(ls /dev/dri/renderD*)"]
ALLOCATION = "accel_allocation_info"


def container(name, **more):
    resources = {"limits": {"amd.com/gpu": 1}}
    return {"name": name, "image": "debian:stable-slim", "command": HOLD, "resources": resources} | more


def workload(name, **more):
    spec = {"containers": [container("main")], "terminationGracePeriodSeconds": 1} | more
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


def with_sidecar(name):
    pod = yaml.safe_load((DEPLOY / "kubernetes/sidecar.yaml").read_text())
    pod["metadata"]["name"] = name
    pod["spec"]["terminationGracePeriodSeconds"] = 1
    return pod


def given_to(space, pod, name):
    """The card whose nodes the container has, by the kernel's account."""
    script = "basename $(readlink /sys/class/drm/$(ls /dev/dri | grep render)/device)"
    return space("exec", pod, "-c", name, "--", "sh", "-c", script).strip()


def test_prometheus_shows_a_pod_as_holder_through_a_kubelet_restart_an_upgrade_and_its_end(
    node, namespace, prometheus
):
    monitoring, team = namespace(), namespace("baseline")
    team.apply(workload("trainer"))
    name, exporter = monitoring.helm("kubelet.enabled=true")
    team.ready("trainer")
    server, card = prometheus(exporter), given_to(team, "trainer", "main")
    holder = f'{ALLOCATION}{{namespace="{team.name}",pod="trainer",container="main",device="{card}"}}'
    patiently(lambda: server.value(holder))
    assert "amd: 2 devices" in monitoring("exec", name, "--", "accel-exporter", "doctor")
    assert "All 2 devices are healthy" in monitoring("exec", name, "--", "accel-exporter", "top")
    monitoring("exec", name, "--", "python", "-c", "import prompt_toolkit")

    node("systemctl stop kubelet")
    scraped(exporter, lambda metrics: metrics("accel_exporter_backend_up", backend="kubelet") == 0)
    start_kubelet(node)
    before = scraped(exporter, lambda metrics: metrics("accel_exporter_backend_up", backend="kubelet"))

    _, exporter = monitoring.helm("kubelet.enabled=true", "config.labels.release=two")
    held = "accel_workload_allocated_seconds_total"
    after = scraped(
        exporter, lambda metrics: (metrics(held, pod="trainer", release="two") or 0) > before(held)
    )
    assert after.by("since", held).keys() == before.by("since", held).keys()
    # No time is lost, neither without the kubelet nor without an exporter.
    since, until = (after(f"accel_workload_counted_{edge}_timestamp_seconds") for edge in ("since", "until"))
    assert after(held) == pytest.approx(until - since, abs=1)
    team("delete", "pod", "trainer")
    scraped(exporter, lambda metrics: not metrics.find(ALLOCATION))


def test_pod_security_refuses_the_chart_and_its_notes_say_what_to_do(node, namespace):
    space = namespace("baseline")
    notes = node.cluster(
        "helm", "install", "accel-exporter", DEPLOY / "helm/accel-exporter", "-n", space.name
    )
    patiently(lambda: "violates PodSecurity" in space("get", "events"))
    (advice,) = (line.split() for line in notes.stdout.splitlines() if "kubectl label" in line)
    node.cluster(*advice)
    _, exporter = space.helm("podLabels.again=yes")
    assert scraped(exporter).by("device", "accel_device_up") == {A: 1, B: 1}


@pytest.mark.parametrize("apparmor", [True, False], ids=["apparmor", "no-apparmor"])
def test_processes_are_attributed_without_denials_also_in_an_init_container(node, namespace, apparmor):
    def switch(on):
        off = json.dumps(not on)
        node(f"sed -i 's/disable_apparmor.*/disable_apparmor = {off}/' /etc/containerd/config.toml")
        node("systemctl restart containerd")
        start_kubelet(node)

    if not apparmor:
        switch(False)
    try:
        space = namespace()
        denials = "dmesg | grep -c 'apparmor=.DENIED' || true"
        before = node(denials)
        space.apply(workload("trainer", initContainers=[container("prepare")]))
        name, exporter = space.helm("kubelet.enabled=true", "processes.enabled=true")
        metrics = scraped(exporter, lambda metrics: metrics.find("accel_workload_memory_used_bytes"))
        assert metrics.by("container", ALLOCATION, pod="trainer") == {"prepare": 1}
        assert ("AppArmor" in space("logs", name)) == apparmor
        assert node(denials) == before
    finally:
        if not apparmor:
            switch(True)


def test_two_restricted_sidecars_each_report_only_their_own_device(namespace):
    space = namespace("restricted")
    for name in ("one", "two"):
        space.apply(with_sidecar(name))
    cards = set()
    for name in ("one", "two"):
        metrics = scraped(space.ready(name), lambda metrics: metrics.find("accel_power_watts"))
        assert metrics.by("device", "accel_power_watts", pod=name) == {given_to(space, name, "workload"): 100}
        cards |= metrics.by("device", "accel_device_up").keys()
    assert cards == {A, B}
    assert "problem" not in space("exec", "one", "-c", "accel-exporter", "--", "accel-exporter", "doctor")


def test_beside_a_workload_that_it_cannot_see_the_sidecar_says_what_to_change(namespace):
    space = namespace()
    other, root, mended = with_sidecar("other-user"), with_sidecar("root"), with_sidecar("mended")
    other["spec"]["containers"][0]["securityContext"]["runAsUser"] = 2000
    for pod in (root, mended):
        pod["spec"]["securityContext"] = {"runAsUser": 0, "runAsGroup": 0}
        del pod["spec"]["containers"][0]["securityContext"]
    mended["spec"]["initContainers"][0]["securityContext"]["capabilities"]["add"] = ["SYS_PTRACE"]
    space.apply(other)
    space.apply(root)
    for name, advice in (("other-user", "runAsUser: 2000"), ("root", "add SYS_PTRACE")):
        space.ready(name)
        patiently(lambda name=name, advice=advice: advice in space("logs", name, "-c", "accel-exporter"))
    space("delete", "pods", "--all")
    space.apply(mended)
    assert (
        len(scraped(space.ready("mended"), lambda metrics: metrics.find(ALLOCATION)).find("accel_device_up"))
        == 1
    )


def test_a_job_completes_beside_a_sidecar_also_one_that_cannot_start(namespace):
    space = namespace("restricted")
    for name in ("sound", "broken"):
        pod = with_sidecar(name)
        pod["spec"]["restartPolicy"] = "Never"
        pod["spec"]["containers"][0]["command"] = ["sleep", "5"]
        if name == "broken":
            pod["metadata"]["annotations"]["accel-exporter/config"] = "nonsense: 1"
        template = {"metadata": pod["metadata"], "spec": pod["spec"]}
        space.apply(
            {
                "apiVersion": "batch/v1",
                "kind": "Job",
                "metadata": {"name": name},
                "spec": {"template": template},
            }
        )
    space("wait", "--for=condition=Complete", "job", "--all", "--timeout=300s")
    assert [pod["status"]["phase"] for pod in space.pods()] == ["Succeeded"] * 2


def test_the_advice_for_a_denied_kubelet_socket_works(node, namespace, unit):
    space = namespace()
    space.apply(workload("trainer"))
    node("systemctl start accel-exporter")
    patiently(lambda: "deploy/systemd/kubelet.conf" in node("journalctl -u accel-exporter -n 20"))
    configure(node, "{}", "kubelet.conf")
    node("systemctl restart accel-exporter")
    metrics = scraped(unit, lambda metrics: metrics(ALLOCATION, pod="trainer"))
    assert metrics("accel_node_health", level="healthy")


def test_a_fault_in_the_kernels_log_and_a_fatal_error_survive_an_upgrade_and_a_reboot_ends_them(
    node, namespace
):
    space = namespace()
    _, exporter = space.helm("deviceNodes.enabled=true")
    node(f"echo 'GPU reset(1) succeeded!' > /sys/bus/pci/devices/{B}/log")
    inject(node, A, uncorrected=DATA_LINK_PROTOCOL)
    both = {(A, "pcie_fatal"), (B, "was_reset")}
    scraped(exporter, lambda metrics: findings(metrics) == both)
    # This pod is another user, and cannot read the kernel's log.
    name, exporter = space.helm("deviceNodes.enabled=false")
    assert findings(scraped(exporter)) == both
    node.reboot()
    start_kubelet(node)
    patiently(lambda: space.pods()[0]["status"]["containerStatuses"][0]["restartCount"])
    exporter = space.ready(name)
    assert findings(scraped(exporter)) == set()
    # The node was checked by the log before, so it is not healthy without it.
    patiently(
        lambda: b"the kernel's log has not been read" in get(f"{exporter.url}/api/v1/health?format=text")[2]
    )
    _, exporter = space.helm("deviceNodes.enabled=true")
    assert scraped(exporter, lambda metrics: metrics("accel_node_health", level="healthy"))
