"""Writes the dashboards' JSON: python deploy/grafana/generate.py [FOLDER]. They need no recording rule."""

import sys
from pathlib import Path

from device import device
from fleet import fleet
from job import job
from workloads import workloads

folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("dashboards")
for make in (fleet, device, workloads, job):
    (folder / f"{make.__name__}.json").write_text(make())
