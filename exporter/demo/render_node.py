"""Answers the real backends' ioctls in place of the kernel, so that the demo needs no compiler."""

from __future__ import annotations

import ctypes
import random
import struct
from array import array
from collections.abc import Callable, Mapping

from exporter.backends.amd import blocks, ioctl

_OFFSETS = {ioctl.GRBM_STATUS: blocks.STATUS, ioctl.GRBM_STATUS2: blocks.STATUS2}


class RenderNode:
    """`duties` gives each block's share of time now."""

    def __init__(self, generation: str, graphics: bool, duties: Callable[[], Mapping[str, float]]) -> None:
        self._masks = blocks.masks(generation, graphics=graphics)
        self._graphics = graphics
        self._duties = duties
        self._word = 0

    def ioctl(self, request: int, argument: bytearray) -> None:
        pointer, size, query, first, count, *_ = ioctl.INFO.unpack(argument)
        answer = array("I", [0] * (size // 4))
        if query == ioctl.DEV_INFO:
            answer[ioctl.SHADER_ENGINES] = 4
        elif query == ioctl.HW_IP_INFO:
            answer[ioctl.AVAILABLE_RINGS] = self._graphics
        else:
            if first == ioctl.GRBM_STATUS:
                # One draw for all blocks, so that none is busy while the pipeline around it is idle.
                draw, duties = random.random(), self._duties()
                self._word = sum(mask for block, mask in self._masks.items() if draw < duties.get(block, 0))
            for place in range(count):
                answer[place] = self._word >> _OFFSETS.get(first + place, blocks.ENGINE) & 0xFFFFFFFF
        ctypes.memmove(pointer, answer.tobytes(), size)

    def close(self) -> None:
        """There is nothing to release."""


class XeNode:
    """Answers xe's query for memory regions, with one region of the card's own memory."""

    def __init__(self, total: int, used: int) -> None:
        self._answer = struct.pack("=I4xH6xQQ64x", 1, 1, total, used)

    def ioctl(self, request: int, argument: bytearray) -> None:
        size, pointer = struct.unpack_from("=IQ", argument, 12)
        ctypes.memmove(pointer, self._answer, size)
        struct.pack_into("=I", argument, 12, len(self._answer))

    def close(self) -> None:
        """There is nothing to release."""
