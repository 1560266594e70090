"""The faster clock, for readers whose cheap reads cannot wait for the next poll."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Iterable

from exporter.polling.slot import Slot
from exporter.polling.workers import Job, Workers


class Ticker:
    """Sleeps for as long as no reader asks for ticks. Readers with one interval share a wake-up."""

    def __init__(self) -> None:
        self._workers = Workers("tick")
        self._groups: dict[float, list[Job]] = {}
        self._running = False
        self._lock = threading.Lock()

    def follow(self, slots: Iterable[Slot]) -> None:
        groups: dict[float, list[Job]] = {}
        for slot in slots:
            if interval := slot.tick_interval:
                groups.setdefault(interval, []).append(slot.tick_job)
        with self._lock:
            self._groups = groups
            if groups and not self._running:
                self._running = True
                threading.Thread(target=self._run, name="ticker", daemon=True).start()

    def close(self) -> None:
        self.follow(())
        self._workers.close()

    def _run(self) -> None:
        due: dict[float, float] = {}
        while groups := self._current():
            now = time.monotonic()
            due = {interval: due.get(interval, now) for interval in groups}
            for interval, jobs in groups.items():
                if due[interval] <= now:
                    self._workers.submit(jobs)
                    # Jitter of one whole period makes the phase uniform, so no periodic load can alias.
                    due[interval] = now + interval * random.uniform(0.5, 1.5)
            time.sleep(min(due.values()) - now)

    def _current(self) -> dict[float, list[Job]]:
        with self._lock:
            self._running = bool(self._groups)
            return self._groups
