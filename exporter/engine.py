"""The path of a reading, end to end: poll, then add workloads, work meters and verdicts."""

from __future__ import annotations

import time

from msgspec.structs import replace

from exporter.config.loader import Config
from exporter.config.schema import Settings
from exporter.linux.files import Files
from exporter.model.device import Device
from exporter.model.metric import Values
from exporter.model.snapshot import Snapshot
from exporter.polling.background import BRIEF_SECONDS, HUNG_SECONDS, Background
from exporter.polling.poller import Poller
from exporter.polling.slot import Rules
from exporter.roofline.stage import RooflineStage
from exporter.work.directory import MeterDirectory
from exporter.workloads.stage import WorkloadStage

# Long enough for GPM and for a few samples of AMD's busy bits.
MOMENT_SECONDS = 0.3


class Engine:
    def __init__(self, config: Config, root: Files, *, simulated: bool = False) -> None:
        self._simulated = simulated
        self._poller = Poller(root, config.backends, _rules(config.settings))
        self._workloads = WorkloadStage(root, config.settings)
        self._work: tuple[str, Background[Values]] | None = None
        self._roofline = RooflineStage(config.settings.roofline.models, config.profile)
        self._follow(config.settings.work.directory)

    def configure(self, config: Config) -> None:
        settings = config.settings
        self._poller.configure(config.backends, _rules(settings))
        self._workloads.settings = settings
        self._roofline = RooflineStage(settings.roofline.models, config.profile)
        self._follow(settings.work.directory)

    def step(self, *, patient: bool = False) -> Snapshot:
        """A `patient` step waits for every source up to its deadline; the daemon's keeps to the interval."""
        snapshot = replace(self._poller.poll(patient=patient), simulated=self._simulated)
        snapshot = self._roofline.apply(self._workloads.apply(snapshot, patient=patient))
        if self._work:
            meters = self._work[1]
            values = meters.latest(HUNG_SECONDS if patient else BRIEF_SECONDS, snapshot.interval)
            snapshot = snapshot.adding(values or {}, [meters.view()])
        return snapshot

    def once(self) -> Snapshot:
        """Two readings a moment apart, so that ratios and rates exist."""
        self.step(patient=True)
        time.sleep(MOMENT_SECONDS)
        return self.step(patient=True)

    def close(self) -> None:
        self._poller.close()
        self._workloads.close()
        self._follow(None)

    def _follow(self, directory: str | None) -> None:
        if self._work and self._work[0] != directory:
            self._work[1].close()
            self._work = None
        if directory and not self._work:
            self._work = directory, Background("work", MeterDirectory(directory).read)


def _rules(settings: Settings) -> Rules:
    def names(device: Device) -> tuple[str, ...]:
        return device.id, device.vendor, device.name, device.model, device.uuid

    rules, wanted = Rules(settings.poll.interval, settings.poll.timeout), settings.devices
    if wanted.include or wanted.exclude:
        return replace(
            rules,
            excluded=lambda device: wanted.excludes(*names(device)),
            included=lambda device: wanted.includes(*names(device)),
        )
    return rules
