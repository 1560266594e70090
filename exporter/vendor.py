"""What a backend in another package uses to describe its vendor. See docs/writing-a-backend.md."""

from exporter.model.rules import Gains, InState, Logged, Reads, Rule
from exporter.model.vendor import Peaks, Vendor

__all__ = ["Gains", "InState", "Logged", "Peaks", "Reads", "Rule", "Vendor"]
