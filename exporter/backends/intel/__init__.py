"""Intel GPUs on the i915 and xe drivers."""

from exporter.backends.intel.backend import IntelBackend

__all__ = ["IntelBackend"]
