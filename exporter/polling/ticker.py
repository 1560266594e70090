"""The faster clock, for readers whose cheap reads cannot wait for the next poll.

Waking a thread costs more than a tick, so one thread both sleeps and ticks. A second looks in now and
then, and replaces the first if it is stuck in a device.
"""

from __future__ import annotations

import math
import random
import threading
import time
from collections.abc import Iterable

from exporter.polling.slot import Slot
from exporter.polling.workers import Job

WATCH_SECONDS = 0.5


class Ticker:
    """Has no thread for as long as no reader asks for ticks. Readers with one interval share a wake-up."""

    def __init__(self) -> None:
        self._groups: dict[float, list[Job]] = {}
        self._watching = False
        self._lock = threading.Lock()
        self._turn = object()

    def follow(self, slots: Iterable[Slot]) -> None:
        groups: dict[float, list[Job]] = {}
        for slot in slots:
            if interval := slot.tick_interval:
                groups.setdefault(interval, []).append(slot.tick_job)
        with self._lock:
            self._groups = groups
            if groups and not self._watching:
                self._watching = True
                threading.Thread(target=self._watch, name="tick watch", daemon=True).start()

    def close(self) -> None:
        self.follow(())

    def _watch(self) -> None:
        stuck: set[Job] = set()
        thread = self._hand_over()
        while True:
            time.sleep(WATCH_SECONDS)
            with self._lock:
                if not self._groups:
                    self._watching, self._turn = False, object()
                    return
            since = time.monotonic() - WATCH_SECONDS / 5
            before, stuck = (
                stuck,
                {job for jobs in self._groups.values() for job in jobs if job.started_at < since},
            )
            if stuck - before or not thread.is_alive():
                thread = self._hand_over()

    def _hand_over(self) -> threading.Thread:
        self._turn = object()
        thread = threading.Thread(target=self._tick, args=(self._turn,), name="tick", daemon=True)
        thread.start()
        return thread

    def _tick(self, turn: object) -> None:
        due: dict[float, float] = {}
        while turn is self._turn and (groups := self._groups):
            now = time.monotonic()
            due = {interval: due.get(interval, now) for interval in groups}
            for interval, jobs in groups.items():
                if due[interval] <= now:
                    # Jitter of one whole period makes the phase uniform, so no periodic load can alias.
                    due[interval] = now + interval * random.uniform(0.5, 1.5)
                    for job in jobs:
                        if job.started_at == math.inf:
                            job.started_at = time.monotonic()
                            job.call()
                            job.started_at = math.inf
            time.sleep(max(min(due.values()) - time.monotonic(), 0))
