"""Cases for scripts/test-node. Each leaves the guest as it found it."""

import base64
import json
import struct
import time
from contextlib import nullcontext

import pytest
import yaml

import exporter
from tests.node import machine
from tests.support import needs
from tests.support.metrics import Metrics
from tests.support.running import eventually, get

DEPLOY = needs.PROJECT / "deploy"
IMAGE = f"accel-exporter:{exporter.__version__}"
A, B = machine.CARDS
# Bit 4 of the Uncorrectable Error Status register, which is fatal by default, and bit 6 of the correctable one.
DATA_LINK_PROTOCOL, BAD_TLP = 0x10, 0x40


def patiently(probe):
    return eventually(lambda: probe() or time.sleep(1), machine.PATIENCE)


def scraped(target, condition=lambda metrics: True):
    """The first exposition that meets the condition."""
    last = [""]

    def probe():
        status, _, body = get(f"{target.url}/metrics")
        last[0] = body.decode()
        return status == 200 and condition(metrics := Metrics(last[0])) and metrics

    try:
        return patiently(probe)
    except AssertionError:
        print(last[0])
        raise


def findings(metrics):
    found = (*metrics.find("accel_device_finding"), *metrics.find("accel_node_finding"))
    return {(sample.labels.get("device", "node"), sample.labels["finding"]) for sample in found}


@pytest.fixture(scope="session")
def node():
    with nullcontext(machine.Node()) if machine.is_up() else machine.booted() as guest:
        yield guest


@pytest.fixture
def unit(node):
    """The unit, installed by the deb and not yet started. Gives the way to its port."""
    yield node.reach("127.0.0.1")
    print(node("journalctl -u accel-exporter -n 30 -o cat"))
    node(
        "systemctl disable --now accel-exporter || true; rm -rf /etc/systemd/system/accel-exporter.service* /etc/accel-exporter"
        " /etc/default/accel-exporter /var/lib/{,private/}accel-exporter; systemctl daemon-reload; systemctl reset-failed"
    )


def inject(node, card, *, corrected=0, uncorrected=0):
    """Sets bits of a card's AER status registers, through the kernel's `aer_inject`. The record is its `aer_error_inj`."""
    record = struct.pack("3B7I", int(card[5:7], 16), 0, 0, uncorrected, corrected, 0, 0, 0, 0, 0)
    node(f"modprobe aer_inject; echo {base64.b64encode(record).decode()} | base64 -d > /dev/aer_inject")


def configure(node, config, *drop_ins):
    node.write("/etc/accel-exporter/config.yaml", config)
    node.write("/etc/default/accel-exporter", "ACCEL_EXPORTER_CONFIG_FILE=/etc/accel-exporter/config.yaml")
    for name in drop_ins:
        node(
            f"install -D -m 644 -t /etc/systemd/system/accel-exporter.service.d /usr/share/accel-exporter/deploy/systemd/{name}"
        )
    node("systemctl daemon-reload")


class Namespace:
    def __init__(self, node, name, level):
        self._node, self.name = node, name
        node.cluster("kubectl", "create", "namespace", name)
        node.cluster("kubectl", "label", "namespace", name, f"pod-security.kubernetes.io/enforce={level}")

    def __call__(self, *arguments, **options):
        done = self._node.cluster("kubectl", "-n", self.name, *arguments, **options)
        return done.stdout + done.stderr

    def apply(self, manifest):
        self("apply", "-f", "-", stdin=yaml.safe_dump(manifest))

    def pods(self, *selector):
        return json.loads(self("get", "pods", "-o", "json", *selector))["items"]

    def ready(self, name):
        """Waits for a pod, and gives the way to its exporter."""
        self("wait", "--for=condition=Ready", f"pod/{name}", f"--timeout={machine.PATIENCE}s")
        return self._node.reach(self("get", "pod", name, "-o", "jsonpath={.status.podIP}"))

    def helm(self, *settings):
        """Installs or upgrades the chart. Gives its pod's name, and the way to it."""
        flags = (f"--set={setting}" for setting in settings)
        chart = DEPLOY / "helm/accel-exporter"
        self._node.cluster("helm", "upgrade", "--install", "accel-exporter", chart, "-n", self.name, *flags)
        self("rollout", "status", "daemonset/accel-exporter", f"--timeout={machine.PATIENCE}s")
        (pod,) = self.pods("-l", "app.kubernetes.io/name=accel-exporter")
        return pod["metadata"]["name"], self.ready(pod["metadata"]["name"])


def start_kubelet(node):
    images = "ctr -n k8s.io images"
    node("systemctl start containerd")
    if "debian" not in node(f"{images} list -q"):
        node(f"for file in /srv/images/*.tar; do {images} import $file; done")
        # The workloads need only a shell, which the exporter's image has.
        node(f"{images} tag docker.io/library/{IMAGE} docker.io/library/debian:stable-slim")
    node("systemctl start kubelet")
    # After a restart, the node's status shows the devices before the plug-in has offered them again.
    since = '--since "$(systemctl show kubelet -P InactiveExitTimestamp)"'
    patiently(lambda: "offered" in node(f"journalctl -b -u device-plugin {since}"))
    allocatable = "get", "nodes", "-o", r"jsonpath={..allocatable.amd\.com/gpu}"
    patiently(lambda: node.cluster("kubectl", *allocatable).stdout == "2")


@pytest.fixture
def namespace(node):
    """Makes a namespace that enforces a Pod Security level, on a node whose kubelet runs."""
    start_kubelet(node)
    made = []

    def make(level="privileged"):
        made.append(Namespace(node, f"{level}-{time.time_ns() % 10**9}", level))
        return made[-1]

    yield make
    for one in made:
        print(one("get", "events"), one("get", "pods"))
        one("delete", "daemonsets,jobs,pods", "--all", "--grace-period=1")
    for one in made:
        patiently(lambda one=one: not one.pods())
        one("delete", "namespace", one.name, "--wait=false")
