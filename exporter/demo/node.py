"""Keeps the simulated node's files moving, for as long as the exporter runs."""

from __future__ import annotations

import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from exporter.backends.registry import BackendSpec, Profiler
from exporter.demo import cards, gpus, tree
from exporter.linux.files import Files, Node
from exporter.util.timing import Wakeup

STEP_SECONDS = 0.1
PROFILERS = (
    Profiler("amd", BackendSpec("amd_counters", "exporter.demo.counters:SimulatedCounters"), "/pause"),
)


class _Part(Protocol):
    def step(self, t: float, dt: float) -> None: ...


@contextmanager
def simulate() -> Iterator[tuple[Files, str]]:
    """Gives the root for the real backends to read, and a folder of work meters."""
    with tempfile.TemporaryDirectory(prefix="accel-demo-") as folder:
        root, meters = Path(folder), Path(folder, "work")
        amd = cards.DecodingInstinct(root, 0, "0000:0c:00.0"), cards.RenderingRadeon(root, 1, "0000:1b:00.0")
        parts: list[_Part] = [
            *amd,
            cards.ServingNpu(root, 0, "0000:27:00.0"),
            cards.IdleNpu(root, 1, "0000:2a:00.0"),
            cards.StreamingTenstorrent(root, 0, "0000:41:00.0", "n150", "vision/detector-0", 25e9),
            cards.StreamingTenstorrent(root, 1, "0000:61:00.0", "p150a", "speech/transcriber-0", 6e9),
            arc := cards.Arc(root, 2, "0000:83:00.0"),
            gpus.TrainingGpu(root, 0, "0000:9b:00.0"),
            gpus.PartitionedGpu(root, 1, "0000:bb:00.0"),
            cards.Host(root, meters),
        ]
        for number, rate in enumerate((400, 400, 400, None)):
            tree.rdma_port(root, f"mlx5_{number}", f"0000:c{number}:00.0", rate)
        tree.write(root, {"usr/share/misc/pci.ids": "\n8086  Intel\n\te20b  Intel Arc B580"})
        nodes: dict[str, Node] = {card.path: card.node for card in amd} | {arc.path: arc.node}

        class Root(Files):
            def open_node(self, name: str) -> Node:
                return nodes[f"/{name}"]

        for part in parts:
            part.step(0, 0)
        stop = Wakeup()
        mover = threading.Thread(target=_move, args=(parts, stop), name="demo", daemon=True)
        mover.start()
        try:
            yield Root(root), str(meters)
        finally:
            stop.set()
            mover.join()


def _move(parts: list[_Part], stop: Wakeup) -> None:
    began, last = time.monotonic(), 0.0
    while not stop.wait(STEP_SECONDS):
        t = time.monotonic() - began
        for part in parts:
            part.step(t, t - last)
        last = t
