"""Polls the devices that a program may use, and gives each poll to the windows that are open."""

from __future__ import annotations

import os
import time

from msgspec.structs import replace

from exporter.config.document import Seconds
from exporter.config.loader import Config
from exporter.config.schema import Filter, Sidecar, Work, Workloads
from exporter.daemon.engine import Engine
from exporter.library import choice
from exporter.library.machine import Machine
from exporter.library.program import ProgramStage
from exporter.library.sharing import Sharing
from exporter.library.task import task_of
from exporter.library.window import Window
from exporter.stages.accounting import AccountingStage
from exporter.usage.model import Report
from exporter.util.timing import Wakeup

# A window is polled this often while it is young, so that a short one has several samples too.
EARLY_INTERVAL, EARLY_SECONDS = 0.2, 5


class Recorder:
    def __init__(self, machine: Machine, config: Config, *, new_program: bool) -> None:
        config = _for_a_program(config)
        self._engine = engine = Engine(config, machine.root, simulated=machine.simulated)
        first = engine.poll(wait_for_all=True)
        self._gpu_ids = {view.device.key: str(gpu_id) for gpu_id, view in enumerate(first.devices)}
        self._choice = choice.choose(first, machine.root, os.environ)
        wanted = {place.device for place in (*self._choice.places, *self._choice.possible)}
        others = Filter(
            exclude=tuple(view.device.id for view in first.devices if view.device.key not in wanted)
        )
        self._config = replace(config, settings=replace(config.settings, devices=others))
        engine.configure(self._config)
        task = task_of(os.environ if new_program else {})
        self._sharing = (
            Sharing(task, [*self._choice.places, *self._choice.possible]) if task.tasks > 1 else None
        )
        self._program = ProgramStage(machine.root, self._choice, os.getppid(), task, is_new=new_program)
        # Each window keeps accounts of its own.
        engine.stages = [
            self._program,
            *(one for one in engine.stages if not isinstance(one, AccountingStage)),
        ]
        self._windows: dict[int, Window] = {}
        self.is_stalled = False
        self._polled_at = self._early_until = 0.0

    @property
    def ranks(self) -> list[int]:
        return sorted(self._program.ranks)

    def follow(self, pid: int, start: float) -> None:
        self._program.follow(pid, start)

    def begin(self, number: int) -> None:
        self._windows[number] = Window(self._config, self._choice, self._gpu_ids, self._sharing)
        self._engine.request_fresh_look()
        self._poll(wait_for_all=True)
        self._early_until = self._polled_at + EARLY_SECONDS

    def report(self, number: int, start: float, seconds: float, *, goes_on: bool) -> Report:
        if goes_on:
            return self._windows[number].report(start, seconds)
        # A fault of the last moment is what the program may have ended of.
        self._engine.request_fresh_look()
        self._poll()
        return self._windows.pop(number).report(start, seconds)

    def poll_until(self, wakeup: Wakeup) -> None:
        while True:
            interval = self._config.settings.poll.interval
            pause = min(interval, EARLY_INTERVAL) if self._polled_at < self._early_until else interval
            if self._engine.sleep(self._polled_at + pause - time.monotonic(), wakeup):
                return
            self._poll()

    def close(self) -> None:
        self._engine.close()
        if self._sharing:
            self._sharing.close()

    def _poll(self, *, wait_for_all: bool = False) -> None:
        snapshot = self._engine.poll(wait_for_all=wait_for_all)
        self._polled_at = time.monotonic()
        self.is_stalled = any(view.verdict() == "stalled" for view in snapshot.devices)
        if self._sharing:
            for place, memory in self._program.memory_by_task.items():
                self._sharing.add(place, memory)
        for window in self._windows.values():
            window.add(
                snapshot, used=self._program.used, shared=self._program.shared, unsure=self._program.unsure
            )


def _for_a_program(config: Config) -> Config:
    """No scheduler is asked, and the machine's own figures are not read."""
    workloads = Workloads(kubelet=False, slurm=False, linger=Seconds(1e9))
    settings = replace(config.settings, workloads=workloads, sidecar=Sidecar(), work=Work())
    settings = replace(settings, health=replace(settings.health, expect=None))
    return replace(
        config, settings=settings, backends=tuple(spec for spec in config.backends if spec.name != "host")
    )
