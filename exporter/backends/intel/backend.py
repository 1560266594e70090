"""Finds Intel GPUs and reads their files."""

from __future__ import annotations

import errno
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NamedTuple

from exporter.backends.intel import memory
from exporter.linux import hwmon, pci
from exporter.linux.files import Files, Node
from exporter.model import catalogue as m
from exporter.model.device import Device, DeviceError
from exporter.model.metric import Reading, scaled
from exporter.model.problems import report
from exporter.model.vendor import Vendor
from exporter.util.errors import describe

SENSORS = {"pkg": "chip", "vram": "memory"}
# Each tile of a Data Center GPU Max has a hwmon device too, whose energy is a part of the card's.
TILE_SENSORS = r"i915_gt\d+"
THROTTLE_FILES = {
    "power": ("pl1", "pl2", "pl4"),
    "thermal": ("thermal", "prochot", "ratl", "vr_thermalert"),
    "current": ("vr_tdc",),
}
# The counter of idle time has whole milliseconds.
SHORTEST_SPAN_SECONDS = 0.1
NODE_FIX = "Add the exporter's user to the group that owns the node, usually render."


class Driver(NamedTuple):
    """Paths are below the PCI device, and are those of the first tile's render and compute engines."""

    clock: str
    throttle_prefix: str
    idle_milliseconds: str
    # Reads 0 if the GPU never enters its idle state.
    idle_enabled: str
    memory_regions: Callable[[Node], memory.Regions]


DRIVERS = {
    "i915": Driver(
        "drm/{card}/gt_act_freq_mhz",
        "drm/{card}/gt/gt0/throttle_reason_",
        "drm/{card}/power/rc6_residency_ms",
        "drm/{card}/power/rc6_enable",
        memory.i915,
    ),
    "xe": Driver(
        "tile0/gt0/freq0/act_freq",
        "tile0/gt0/freq0/throttle/reason_",
        "tile0/gt0/gtidle/idle_residency_ms",
        "",
        memory.xe,
    ),
}


class IntelBackend:
    facts = Vendor(
        name="intel",
        display_name="Intel",
        visible_variables=(("ZE_AFFINITY_MASK",),),
        resources=r"gpu\.intel\.com(/(i915|xe))?",
        # The DRA driver's name for a device: its address with dashes, then its PCI id.
        id_forms=((r"(\w{4})-(\w\w)-(\w\w)-(\d)-0x\w{4}", r"\1:\2:\3.\4"),),
    )

    def __init__(self, root: Files) -> None:
        self._root = root
        self._bus = pci.Bus(root, "intel", 0x8086, drivers=DRIVERS, classes=(pci.DISPLAY,))

    def discover(self) -> list[Device]:
        return self._bus.discover()

    def open(self, device: Device) -> IntelReader:
        files = self._bus.files(device)
        pci.require_awake(files)
        return IntelReader(device, files, self._root)


class IntelReader:
    def __init__(self, device: Device, files: Files, root: Files) -> None:
        self.device = device
        self._files = files
        self._root = root
        self._driver = DRIVERS[device.driver]
        self._sensors = hwmon.Sensors(files, SENSORS, ignore=TILE_SENSORS)
        self._link = pci.Link(files)
        self._node = next((alias[1:] for alias in device.aliases if "renderD" in alias), None)
        self._idle: tuple[int, float] | None = None
        self._awake: float | None = None

    def read(self) -> Iterator[Reading]:
        try:
            pci.require_awake(self._files)
        except DeviceError:
            # The counter of idle time may stand still while the card is suspended.
            self._idle = self._awake = None
            raise
        yield from self._utilization()
        yield from self._sensors.read()
        yield m.CLOCK(scaled(self._integer(self._driver.clock), 1_000_000), "core")
        for reason, names in THROTTLE_FILES.items():
            flags = [self._integer(self._driver.throttle_prefix + name) for name in names]
            yield m.THROTTLED(max((flag for flag in flags if flag in (0, 1)), default=None), reason)
        yield from self._memory()
        yield from self._link.errors()

    def _integer(self, path: str) -> int | None:
        return self._files.integer(path.format(card=self.device.name)) if path else None

    def _utilization(self) -> Iterator[Reading]:
        """Time out of the idle state. The GPU stays awake for a while after work, so this is an upper bound."""
        idle, now = self._integer(self._driver.idle_milliseconds), time.monotonic()
        if not idle or self._integer(self._driver.idle_enabled) == 0:
            self._idle = self._awake = None
        elif self._idle is None or idle < self._idle[0]:
            self._idle, self._awake = (idle, now), None
        elif (seconds := now - self._idle[1]) >= SHORTEST_SPAN_SECONDS:
            self._idle, self._awake = (
                (idle, now),
                round(max(1 - (idle - self._idle[0]) / 1000 / seconds, 0), 3),
            )
        if self._awake is not None:
            yield m.UTILIZATION(self._awake)
            yield m.UTILIZATION_IS_BOUND(1)

    def _memory(self) -> Iterator[Reading]:
        if self._node is None:
            return
        try:
            # An open node would keep the driver from being unloaded.
            with closing(self._root.open_node(self._node)) as node:
                regions = self._driver.memory_regions(node)
        except OSError as error:
            # A container need not have the node, and in a capture it is an empty file.
            if error.errno not in (errno.ENOENT, errno.ENOTTY):
                report(
                    self._root.path + self._node, f"memory use cannot be read: {describe(error)}", NODE_FIX
                )
            return
        if not regions:
            # An integrated GPU has no memory of its own, and never will.
            self._node = None
            return
        yield m.MEMORY_TOTAL(sum(size for size, _ in regions))
        # Without CAP_PERFMON, i915 and older xe say that none is used. The driver itself always uses some.
        yield m.MEMORY_USED(sum(used for _, used in regions) or None)
