"""Measures the roofline of this machine's CPU. Only the `calibrate` command imports this."""

from __future__ import annotations

import math
import platform
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import threadpool_limits

from exporter.roofline.model import GIGA, Roofline
from exporter.util.text import counted

MATRIX_SIZE = 1536
MEBIBYTE = 1 << 20
# Far beyond any last-level cache, where the machine has the memory for it.
STREAM_BYTES = 2048 * MEBIBYTE


def calibrate(
    cores: int, memory: int, seconds: float, progress: Callable[[str], None]
) -> tuple[Roofline, dict[str, object]]:
    """Each of three measurements runs for about `seconds`. Returns the roofline, and how it was measured."""
    stream_bytes = int(min(STREAM_BYTES, memory / 3))
    # Under a CPU quota a short burst runs faster than the quota allows, so each timing spans several periods.
    span = min(0.5, seconds / 2)
    progress("[1/3] matrix multiply on one core")
    single = _matmul(1, seconds, span, memory)
    progress(f"[2/3] matrix multiply on {counted(cores, 'core')}")
    peak = max(_matmul(cores, seconds, span, memory), single) if cores > 1 else single
    progress(f"[3/3] memory bandwidth over {stream_bytes // MEBIBYTE} MiB")
    bandwidth = _stream(cores, stream_bytes, seconds, span)
    roofline = Roofline(round(peak, 2), round(bandwidth, 2), round(single, 2), round(peak / single, 3))
    return roofline, {"architecture": platform.machine(), "cores": cores, "precision": "fp32"}


def _matmul(cores: int, seconds: float, span: float, memory: float) -> float:
    # More cores need a larger product to stay busy.
    size = int(min(MATRIX_SIZE * cores ** (1 / 3), math.sqrt(memory / 4 / 12))) // 64 * 64
    left, right = np.random.default_rng(0).random((2, size, size), dtype=np.float32)
    product = np.empty_like(left)
    with threadpool_limits(cores):
        return _best_rate(lambda: np.matmul(left, right, out=product), 2 * size**3, seconds, span)


def _stream(cores: int, total: int, seconds: float, span: float) -> float:
    """Scales in place, which reads and writes each byte once: no hidden read for a write's cache line."""
    with ThreadPoolExecutor(cores) as pool:
        # Filled on the threads that use them, so that the pages spread over NUMA nodes.
        arrays = list(pool.map(lambda _: np.ones(total // cores // 8), range(cores)))
        moved = 2 * sum(array.nbytes for array in arrays)
        return _best_rate(
            lambda: list(pool.map(lambda a: np.negative(a, out=a), arrays)), moved, seconds, span
        )


def _best_rate(run: Callable[[], object], amount: float, seconds: float, span: float) -> float:
    run()
    best, end = 0.0, time.perf_counter() + seconds
    while not best or time.perf_counter() < end:
        began, runs = time.perf_counter(), 0
        while not runs or time.perf_counter() - began < span:
            run()
            runs += 1
        best = max(best, runs * amount / (time.perf_counter() - began) / GIGA)
    return best
