"""Calls the readers that cannot wait for the next poll, such as those that sample a register.

Waking a thread costs more than a tick, so one thread both sleeps and ticks. A second checks the deadlines,
and replaces the first if a device blocks it.
"""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Iterable
from functools import partial

from exporter.polling.scheduler import Call
from exporter.util.threads import start_thread

WATCH_SECONDS = 0.5
# A tick that has run this long is holding up the others.
BLOCKED_SECONDS = 0.1


class Ticker:
    """Has no thread for as long as no reader asks for ticks. Readers with one interval share a wake-up."""

    def __init__(self) -> None:
        self._groups: dict[float, list[Call]] = {}
        self._watching = False
        self._lock = threading.Lock()
        # The number of the thread that ticks. One that was replaced ends when its call returns.
        self._generation = 0

    def follow(self, ticks: Iterable[tuple[float, Call]]) -> None:
        """Replaces the calls to make, each with its interval."""
        groups: dict[float, list[Call]] = {}
        for interval, call in ticks:
            groups.setdefault(interval, []).append(call)
        with self._lock:
            self._groups = groups
            if groups and not self._watching:
                self._watching = start_thread(self._watch, "tick") is not None

    def _watch(self) -> None:
        blocked: set[Call] = set()
        replace, ticking = True, None
        while True:
            if replace or not (ticking and ticking.is_alive()):
                self._generation += 1
                ticking = start_thread(partial(self._tick, self._generation), "tick")
            time.sleep(WATCH_SECONDS)
            with self._lock:
                if not self._groups:
                    self._watching = False
                    self._generation += 1
                    return
            calls = [call for group in self._groups.values() for call in group]
            for call in calls:
                call.check_deadline(WATCH_SECONDS)
            before = blocked
            blocked = {call for call in calls if call.seconds > BLOCKED_SECONDS}
            replace = bool(blocked - before)

    def _tick(self, generation: int) -> None:
        due: dict[float, float] = {}
        while generation == self._generation and (groups := self._groups):
            now = time.monotonic()
            due = {interval: due.get(interval, now) for interval in groups}
            for interval, calls in groups.items():
                if due[interval] <= now:
                    # Jitter of one whole period makes the phase uniform, so no periodic load can alias.
                    due[interval] = now + interval * random.uniform(0.5, 1.5)
                    for call in calls:
                        if call.began is None:
                            call.run()
            # A long interval must not keep a reader that asks for a short one waiting.
            time.sleep(min(max(min(due.values()) - time.monotonic(), 0), 2 * WATCH_SECONDS))
