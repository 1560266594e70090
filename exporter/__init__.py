"""One Prometheus exporter for every accelerator in a machine.

The names in `__all__`, `exporter.vendor` and `exporter.testing` are the public Python surface. The rest is
private.
"""

# Importing `typing` for this would take time, in which a signal could still end the command.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from exporter.backends import families as metrics
    from exporter.backends.protocol import Backend, Reader
    from exporter.library.api import measure, snapshot
    from exporter.library.results import DeviceMeasurement, Measurement
    from exporter.linux import hwmon, pci
    from exporter.linux.files import Files
    from exporter.model.device import Device, DeviceError, Partition, State
    from exporter.model.metric import Metric, Reading
    from exporter.model.problems import report
    from exporter.outputs.api.schema import Node as Snapshot
    from exporter.roofline.model import Cost, Roofline
    from exporter.sources.work.meter import MeasuredWork

__version__ = "0.4.0"

__all__ = [
    "Backend",
    "Cost",
    "Device",
    "DeviceError",
    "DeviceMeasurement",
    "Files",
    "MeasuredWork",
    "Measurement",
    "Metric",
    "Partition",
    "Reader",
    "Reading",
    "Roofline",
    "Snapshot",
    "State",
    "hwmon",
    "measure",
    "metrics",
    "pci",
    "report",
    "snapshot",
]
# Where each is defined.
_PLACES = {
    "Backend": "backends.protocol:Backend",
    "Cost": "roofline.model:Cost",
    "Device": "model.device:Device",
    "DeviceError": "model.device:DeviceError",
    "DeviceMeasurement": "library.results:DeviceMeasurement",
    "Files": "linux.files:Files",
    "MeasuredWork": "sources.work.meter:MeasuredWork",
    "Measurement": "library.results:Measurement",
    "Metric": "model.metric:Metric",
    "Partition": "model.device:Partition",
    "Reader": "backends.protocol:Reader",
    "Reading": "model.metric:Reading",
    "Roofline": "roofline.model:Roofline",
    "Snapshot": "outputs.api.schema:Node",
    "State": "model.device:State",
    "hwmon": "linux.hwmon:",
    "measure": "library.api:measure",
    "metrics": "backends.families:",
    "pci": "linux.pci:",
    "report": "model.problems:report",
    "snapshot": "library.api:snapshot",
}


def __getattr__(name: str) -> object:
    """Imports a public name when it is first used, so that the command starts without them."""
    if name not in _PLACES:
        raise AttributeError(f"module 'exporter' has no attribute {name!r}")
    import pkgutil

    return pkgutil.resolve_name(f"exporter.{_PLACES[name]}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
