"""The daemon's own use of the machine, under the names that every Prometheus client gives it."""

from __future__ import annotations

import os
import time

from exporter.linux import host
from exporter.model import catalogue as m
from exporter.model.metric import Reading


class Vitals:
    def __init__(self) -> None:
        self._process = host.own_process()
        self._started = m.PROCESS_START(self._process.create_time())

    def read(self) -> list[Reading]:
        return [
            self._started,
            # psutil's figure counts in hundredths of a second, which is more than a poll takes.
            m.PROCESS_CPU(round(time.process_time(), 3)),
            m.PROCESS_RESIDENT(self._process.memory_info().rss),
            # From Linux 6.2 on, the folder's size is the count. Listing it costs as much as reading a card.
            m.PROCESS_FDS(os.stat("/proc/self/fd").st_size or self._process.num_fds()),
        ]
