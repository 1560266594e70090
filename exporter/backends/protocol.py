"""What a backend is. There is no base class to inherit."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

from exporter.model.device import Device
from exporter.model.metric import Reading


class Reader(Protocol):
    """One open device. The poller never calls it from two threads at once.

    It may also have `close()`, and `tick()` with `tick_interval`: while that is a number of seconds,
    `tick()` is called about that often between readings.
    """

    @property
    def device(self) -> Device:
        """The full identity. It is looked at after each reading, so it may change."""

    def read(self) -> Iterable[Reading]:
        """The readings. Raises `DeviceError` to say what state the device is in."""


class Backend(Protocol):
    """A class named by an `accel_exporter.backends` entry point, and called with the root as `Files`.

    It may also have `Options`, a `msgspec.Struct` that is read from the configuration and passed after
    the root; and `isolated = True`, which moves `open` and its readers into a supervised child process,
    where `start()` is called first if there is one. `check(device)` is then called in the main process
    before each `open`, and raises `DeviceError` for a device that is not worth a child.
    """

    def discover(self) -> Iterable[Device]:
        """The devices present now. Called at each poll, so it must be cheap and leave them alone."""

    def open(self, device: Device) -> Reader:
        """May block, as `read` may. Raises `DeviceError` to be tried again at the next poll."""
