"""Installs a backend from its source text, as another package would."""

import textwrap
import uuid

from exporter.demo import tree

# A device in each folder of sys/class/<name>. A test's source subclasses `Base` and `BaseReader`.
PREAMBLE = """
import os, sys, time
from exporter import *

class Base:
    def __init__(self, root):
        self.root, self.cards = root, root / f"sys/class/{VENDOR}"

    def discover(self):
        return [Device(vendor=VENDOR, id=name) for name in self.cards.names()]

    def open(self, device):
        return Reader(device, self.cards / device.id)

class BaseReader:
    def __init__(self, device, files):
        self.device, self.files = device, files

    def read(self):
        yield metrics.UTILIZATION(self.files.percent("busy"))

Backend, Reader = Base, BaseReader
"""


def install(site, root, name, source="", devices=("0",), isolated=False):
    module = f"{name}_{uuid.uuid4().hex}"
    text = f"VENDOR = {name!r}\n{PREAMBLE}\n{textwrap.dedent(source)}\nBackend.isolated = {isolated}"
    tree.write(
        site,
        {
            f"{module}.py": text,
            f"{name}-1.dist-info/METADATA": f"Name: {name}\nVersion: 1",
            f"{name}-1.dist-info/entry_points.txt": f"[accel_exporter.backends]\n{name} = {module}:Backend",
        },
    )
    for device in devices:
        tree.write(root / f"sys/class/{name}/{device}", {"busy": 42})
    return root / f"sys/class/{name}"
