"""A card's own memory, by the query ioctls of `i915_drm.h` and `xe_drm.h`. They need only the render node."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable

from exporter.linux.files import Node

# The size of each region of the card's own memory, and how much of it is in use.
Regions = list[tuple[int, int]]

# _IOWR('d', DRM_COMMAND_BASE + DRM_I915_QUERY, struct drm_i915_query), and the same for xe's device query.
I915_REQUEST, XE_REQUEST = 0xC0106479, 0xC0286440
I915_MEMORY_REGIONS, XE_MEMORY_REGIONS = 4, 1
# I915_MEMORY_CLASS_DEVICE and DRM_XE_MEM_REGION_CLASS_VRAM.
DEVICE_MEMORY = 1
I915_QUERY, I915_ITEM = struct.Struct("=IIQ"), struct.Struct("=QiIQ")
XE_QUERY = struct.Struct("=8xIIQ16x")
I915_HEADER, XE_HEADER = 16, 8
# A region's class and size, then what is free (i915) or used (xe).
REGION = struct.Struct("=H6xQQ64x")


def i915(node: Node) -> Regions:
    def ask(answer: array[int]) -> int:
        item = array("B", I915_ITEM.pack(I915_MEMORY_REGIONS, len(answer), 0, _address(answer)))
        node.ioctl(I915_REQUEST, bytearray(I915_QUERY.pack(1, 0, _address(item))))
        # A negative length is an error code.
        return int(I915_ITEM.unpack(item)[1])

    return [(size, size - free) for size, free in _regions(ask, I915_HEADER)]


def xe(node: Node) -> Regions:
    def ask(answer: array[int]) -> int:
        query = bytearray(XE_QUERY.pack(XE_MEMORY_REGIONS, len(answer), _address(answer)))
        node.ioctl(XE_REQUEST, query)
        return int(XE_QUERY.unpack(query)[1])

    return _regions(ask, XE_HEADER)


def _regions(ask: Callable[[array[int]], int], header: int) -> Regions:
    """Asked with no room, either driver says how much the answer needs."""
    length = ask(array("B"))
    if length < header or ask(answer := array("B", bytes(length))) < header:
        return []
    (count,) = struct.unpack_from("=I", answer)
    regions = REGION.iter_unpack(answer[header : header + count * REGION.size])
    return [(size, amount) for kind, size, amount in regions if kind == DEVICE_MEMORY]


def _address(buffer: array[int]) -> int:
    return buffer.buffer_info()[0]
