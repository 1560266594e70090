"""Logs each problem once, and again when it clears."""

from __future__ import annotations

import structlog

from exporter.model.problems import Problem
from exporter.model.snapshot import Snapshot

log = structlog.get_logger()


class Journal:
    def __init__(self) -> None:
        self._open: dict[tuple[str, str, str], Problem] = {}
        self._seen: set[tuple[str, str]] = set()
        self._hinted = False

    def record(self, snapshot: Snapshot) -> None:
        current = {
            (backend.name, "", problem.place): problem
            for backend in snapshot.backends
            for problem in backend.problems
        }
        for view in snapshot.devices:
            device = view.device
            current.update({(view.backend, device.id, problem.place): problem for problem in view.problems})
            if (view.backend, device.id) not in self._seen:
                self._seen.add((view.backend, device.id))
                log.info("found a device", backend=view.backend, device=device.id, model=device.model)
        for key, problem in current.items():
            if key not in self._open:
                log.warning(problem.message, **_fields(*key, fix=problem.fix))
        for key, problem in self._open.items():
            if key not in current:
                log.info("cleared", **_fields(*key, was=problem.message))
        self._open = current
        if not (snapshot.devices or snapshot.pending or self._seen or self._hinted):
            self._hinted = True
            log.info("no accelerator found; to see a simulated node, run accel-exporter --demo")


def _fields(backend: str, device: str, place: str, **more: str) -> dict[str, str]:
    fields = {"backend": backend, "device": device, "problem": place, **more}
    return {name: value for name, value in fields.items() if value}
