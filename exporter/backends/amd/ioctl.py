"""`DRM_IOCTL_AMDGPU_INFO`, as `amdgpu_drm.h` defines it. It needs only access to the render node."""

from __future__ import annotations

import struct
from array import array

from exporter.linux.files import Node

# _IOW('d', DRM_COMMAND_BASE + DRM_AMDGPU_INFO, struct drm_amdgpu_info)
REQUEST = 0x40206445
# return_pointer, return_size, query, and the four words of the union that holds the query's arguments.
INFO = struct.Struct("=QII4I")
HW_IP_INFO, READ_MMR_REG, DEV_INFO = 0x02, 0x15, 0x16
HW_IP_GFX = 0
EVERY_INSTANCE = 0xFFFFFFFF
# Word offsets into struct drm_amdgpu_info_device and struct drm_amdgpu_info_hw_ip.
FAMILY, SHADER_ENGINES, AVAILABLE_RINGS = 4, 5, 6

GRBM_STATUS2, GRBM_STATUS, GRBM_STATUS_SE2 = 0x2002, 0x2004, 0x200E


class Query:
    """One question, packed once, and the buffer that the kernel writes its answer into."""

    def __init__(self, query: int, words: int, *arguments: int) -> None:
        self.answer = array("I", [0] * words)
        padded = (*arguments, 0, 0, 0, 0)[:4]
        self.packed = bytearray(INFO.pack(self.answer.buffer_info()[0], 4 * words, query, *padded))

    def ask(self, node: Node) -> array[int]:
        node.ioctl(REQUEST, self.packed)
        return self.answer


def registers(first: int, count: int) -> Query:
    return Query(READ_MMR_REG, count, first, count, EVERY_INSTANCE)
