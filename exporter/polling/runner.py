"""What the engine needs of each source: a backend with its devices, or anything else that is read."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum, auto
from typing import Protocol

from exporter.model.snapshot import Snapshot
from exporter.polling.scheduler import Call


class Step(Enum):
    """The steps of a poll, in order. Each waits for the calls of all sources together."""

    DISCOVER = auto()
    # For the devices that only a vendor's library knows. Most polls have no call in this step.
    LIST = auto()
    READ_DEVICES = auto()
    # For sources that need to know the devices.
    READ_OTHERS = auto()


class Runner(Protocol):
    def calls(self, step: Step, snapshot: Snapshot) -> Iterable[Call]:
        """The calls to make in a step. `snapshot` has what the earlier steps gave."""

    def add_results(self, step: Step, snapshot: Snapshot) -> Snapshot:
        """The snapshot with what is known after a step. It must not wait."""

    def ticks(self) -> Iterable[tuple[float, Call]]:
        """The calls to make between polls, each with its interval."""

    def close(self) -> Iterable[Call]:
        """Returns the calls that release what the source holds."""
