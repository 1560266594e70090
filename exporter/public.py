"""The names of `exporter.__all__`."""

# ruff: noqa: F401
from exporter.backends.protocol import Backend, Reader
from exporter.linux import hwmon, pci
from exporter.linux.files import Files
from exporter.model import catalogue as metrics
from exporter.model.device import Device, DeviceError, Partition, State
from exporter.model.metric import Metric, Reading
from exporter.model.problems import report
from exporter.roofline.model import Cost, Roofline
from exporter.work.meter import MeasuredWork
