"""One Prometheus exporter for every accelerator in a machine.

The names in `__all__`, and `exporter.testing`, are the public Python surface. The rest is private.
"""

from exporter.backends.protocol import Backend, Reader
from exporter.linux import hwmon, pci
from exporter.linux.files import Files
from exporter.model import catalogue as metrics
from exporter.model.device import Device, DeviceError, Partition, State
from exporter.model.metric import Metric, Reading
from exporter.model.problems import report
from exporter.roofline.model import Cost, Roofline
from exporter.work.meter import MeasuredWork

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "Cost",
    "Device",
    "DeviceError",
    "Files",
    "MeasuredWork",
    "Metric",
    "Partition",
    "Reader",
    "Reading",
    "Roofline",
    "State",
    "hwmon",
    "metrics",
    "pci",
    "report",
]
