"""Samples the busy bits of a card's status registers, while the card is busy anyway."""

from __future__ import annotations

import time
from array import array
from collections import Counter
from collections.abc import Collection, Iterator
from functools import reduce
from operator import or_

from exporter.backends.amd import blocks, ioctl
from exporter.linux.files import Files, Node
from exporter.model import catalogue as m
from exporter.model.metric import Reading
from exporter.model.problems import report
from exporter.util.errors import describe

# The generation of each AMDGPU_FAMILY_*, for kernels that tell no other way. 143 spans two generations.
FAMILIES = {
    **dict.fromkeys((130, 135), "gfx8"),
    **dict.fromkeys((141, 142), "gfx9"),
    **dict.fromkeys((144, 146, 149, 151), "gfx10.3"),
    **dict.fromkeys((145, 148, 150, 154), "gfx11"),
    152: "gfx12",
}
ALL_ONES = 0xFFFFFFFF
FIX = (
    "Add the exporter's user to the group that owns the node, usually render; in a container, pass the node "
    "in. Or set backends.amd.sample_rate to 0."
)


class Sampler:
    def __init__(
        self,
        root: Files,
        node: str,
        generation: str | None,
        wanted: Collection[str],
        rate: float,
        above: float,
    ) -> None:
        self.interval: float | None = None
        self._root = root
        self._path = node.lstrip("/")
        self._generation = generation
        self._wanted = wanted
        self._rate = rate
        self._above = above
        self._node: Node | None = None
        self._masks: dict[str, int] = {}
        self._queries: list[ioctl.Query] = []
        self._answers: list[array[int]] = []
        self._samples: list[bytes] = []
        self._failures = 0
        self._failure = ""
        self._since = 0.0
        self._readable = False

    def read(self, busy: float | None, memory_busy: float | None) -> Iterator[Reading]:
        """The blocks since the last poll. Starts or stops the sampling by how `busy` the card is now."""
        if self._samples or self._failures:
            yield from self._drain()
        controller = blocks.memory_controller(self._generation)
        if controller in self._wanted and memory_busy is not None and 0 <= memory_busy <= 1:
            yield m.BLOCK_BUSY(memory_busy, controller)
        if not self._rate:
            return
        # Each register read keeps the GPU out of its power saving for 100 ms.
        if not busy or busy < self._above:
            self.stop()
            # Once it has been readable, a refusal shows when there is something to sample.
            self._readable = self._readable or self._root.readable(self._path)
            if not self._readable:
                self._refused("cannot be opened")
        elif self._node is None:
            self._start()

    def sample(self) -> None:
        node = self._node
        if node is None:
            return
        try:
            for query in self._queries:
                node.ioctl(ioctl.REQUEST, query.packed)
        except OSError as error:
            self._failures += 1
            self._failure = describe(error)
            return
        # Many samples are alike, so they are taken apart only once, at the poll.
        self._samples.append(b"".join(self._answers))

    def stop(self) -> None:
        node, self._node, self.interval = self._node, None, None
        self._samples, self._failures = [], 0
        if node:
            node.close()

    def _drain(self) -> Iterator[Reading]:
        tried = len(self._samples) + self._failures
        now = time.monotonic()
        words = [
            (word, n) for sample, n in Counter(self._samples).items() if (word := _word(sample)) is not None
        ]
        taken, elapsed = sum(count for _, count in words), now - self._since
        why = self._failure if self._failures else "the card does not answer"
        self._samples, self._failures, self._since = [], 0, now
        if not taken:
            report(self._root.path + self._path, f"perf blocks cannot be sampled: {why}")
            self.stop()
            return
        for block, mask in self._masks.items():
            hits = sum(count for word, count in words if word & mask)
            yield m.BLOCK_BUSY(hits / taken, block)
            yield m.BLOCK_BUSY_SECONDS.add(elapsed * hits / tried, block)

    def _start(self) -> None:
        try:
            self._node = self._root.open_node(self._path)
            facts = ioctl.Query(ioctl.DEV_INFO, 8).ask(self._node)
            rings = ioctl.Query(ioctl.HW_IP_INFO, 8, ioctl.HW_IP_GFX).ask(self._node)[ioctl.AVAILABLE_RINGS]
        except OSError as error:
            self.stop()
            self._refused(f"cannot be used: {describe(error)}")
            return
        generation = self._generation or FAMILIES.get(facts[ioctl.FAMILY])
        masks = blocks.masks(generation, graphics=bool(rings))
        self._masks = {block: mask for block, mask in masks.items() if block in self._wanted}
        if not self._masks:
            self._rate = 0
            self.stop()
            return
        # A call fails whole if one register is not on the kernel's list, which ends at four engines.
        engines = min(facts[ioctl.SHADER_ENGINES], blocks.READABLE_ENGINES.get(generation, 4))
        runs = {
            ioctl.GRBM_STATUS2: 1,
            ioctl.GRBM_STATUS: 1 + min(engines, 2),
            ioctl.GRBM_STATUS_SE2: engines - 2,
        }
        self._queries = [ioctl.registers(first, count) for first, count in runs.items() if count > 0]
        self._answers = [query.answer for query in self._queries]
        self.interval, self._since = 1 / self._rate, time.monotonic()

    def _refused(self, why: str) -> None:
        self._readable = False
        report(self._root.path + self._path, f"perf blocks are not sampled, as the render node {why}", FIX)


def _word(sample: bytes) -> int | None:
    """The registers in the layout of `blocks.masks`. `None` if the card did not answer."""
    status2, status, *engines = array("I", sample)
    any_engine: int = reduce(or_, engines, 0)
    return None if status == ALL_ONES else status | status2 << blocks.STATUS2 | any_engine << blocks.ENGINE
