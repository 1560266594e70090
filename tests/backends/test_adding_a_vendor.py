"""A vendor is one folder and one entry point."""

import os
import shutil
import subprocess
import sys

from exporter.demo import tree
from tests.support import needs
from tests.support.metrics import Metrics

FAMILIES = """
from exporter.model import catalogue as m
from exporter.model.metric import Metric

LEAKS = Metric("accel_acme_coolant_leaks", "Leaks that the card has found.", section=m.FAULT_COUNTS)
COMMON = (m.POWER,)
"""
BACKEND = """
from exporter.backends.acme.families import LEAKS
from exporter.model import catalogue as m
from exporter.model.device import Device
from exporter.model.rules import Reads, Rule
from exporter.model.vendor import Vendor

LEAK = Rule(name="leak", level="failed", action="replace", advice="Dry it.", when=(Reads(LEAKS, "it leaks"),),
            meaning="Coolant has leaked.", source="Acme's manual")

class Backend:
    facts = Vendor(name="acme", rules=(LEAK,))
    device = Device(vendor="acme", id="a0")
    def __init__(self, root): self.root = root
    def discover(self): return [self.device]
    def open(self, device): return self
    def read(self): return [m.POWER(80), LEAKS(self.root.integer("leaks"))]
"""


def test_a_new_folder_gives_its_family_its_rule_and_their_lines_in_the_manual(root, tmp_path):
    for folder in ("exporter", "docs", "scripts", "tests/example_backend"):
        shutil.copytree(needs.PROJECT / folder, tmp_path / folder)
    files = {"__init__.py": "", "families.py": FAMILIES, "backend.py": BACKEND}
    tree.write(tmp_path / "exporter/backends/acme", files)
    entry_point = "[accel_exporter.backends]\nacme = exporter.backends.acme.backend:Backend"
    tree.write(tmp_path / "acme-1.dist-info", {"METADATA": "Name: acme", "entry_points.txt": entry_point})
    tree.write(root, {"leaks": 2})

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment, text=True)

    metrics = Metrics(python("-m", "exporter", "once", "--path.rootfs", root))
    assert (metrics("accel_acme_coolant_leaks"), metrics("accel_device_finding", finding="leak")) == (2, 1)
    python("scripts/generate_docs.py")
    assert "accel_acme_coolant_leaks" in (tmp_path / "docs/reference/metrics.md").read_text()
    assert "Coolant has leaked." in (tmp_path / "docs/reference/findings.md").read_text()
