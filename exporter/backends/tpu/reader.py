"""Asks the metrics service of a workload's TPU runtime. No chip is opened, so none is taken from a workload."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from exporter.backends.tpu import families as tpu
from exporter.linux import pci
from exporter.linux.files import Files
from exporter.linux.recording import OWN_FOLDER, VERSION_FILE, RecordingFiles
from exporter.model import catalogue as m
from exporter.model.device import Device
from exporter.model.metric import Reading
from exporter.model.problems import report
from exporter.util import rpc
from exporter.util.address import split_address
from exporter.util.errors import describe

METHOD = "/tpu.monitoring.runtime.RuntimeMetricService/GetRuntimeMetric"
# The fields that are used, of tpu-info's `tpu_metric_service.proto`.
MESSAGES: rpc.Messages = {
    "Request": {"name": (1, "string")},
    "Response": {"family": (1, "Family")},
    "Family": {"metrics": (3, "repeated Metric")},
    "Metric": {"attribute": (1, "Attribute"), "gauge": (3, "Gauge")},
    "Attribute": {"value": (2, "Value")},
    "Value": {"device": (3, "int64")},
    "Gauge": {"real": (1, "double"), "whole": (2, "int64")},
}
NAMES = TOTAL, USED, DUTY, BANDWIDTH = (
    "tpu.runtime.hbm.memory.total.bytes",
    "tpu.runtime.hbm.memory.usage.bytes",
    "tpu.runtime.tensorcore.dutycycle.percent",
    "tpu.runtime.hbm.utilization.percent",
)
# Below the default `poll.timeout`, since a workload that does not answer is no hung chip.
TIMEOUT_SECONDS = 1


class Runtime:
    def __init__(self, root: Files, address: str) -> None:
        self.answered = False
        # By name and chip, the figure of each of the chip's cores, or one for the chip.
        self.figures: dict[str, list[list[float]]] = {}
        self._root, self._address = root, address
        self._method = rpc.Method(METHOD, MESSAGES)
        self._is_capture = bool(root.inode(VERSION_FILE))

    def ask(self, chips: int, cores: int, complete: bool) -> None:
        """The runtime's own device numbers run through all hosts of a job, so only their order is used."""
        given = {name: _values(response) for name, response in self._responses().items()}
        matches = complete and len(given.get(TOTAL, ())) == chips * cores
        if given.get(TOTAL) and not matches:
            message = "the runtime does not have exactly this machine's chips, so its figures cannot be matched to them"
            report(self._address, message)
        self.answered = bool(given)
        self.figures = {
            name: [values[start : start + each] for start in range(0, len(values), each)]
            for name, values in given.items()
            if matches
            and len(values) in ((chips * cores,) if name in (TOTAL, USED) else (chips, chips * cores))
            for each in [len(values) // chips]
        }

    def _responses(self) -> dict[str, Any]:
        if self._is_capture:
            kept = {name: self._root.read(f"{OWN_FOLDER}/tpu/{name}") for name in NAMES}
            return {name: self._method.response.FromString(data) for name, data in kept.items() if data}
        host, port = split_address(self._address)
        requests = [self._method.request(name=name) for name in NAMES]
        answers = self._method.call(requests, TIMEOUT_SECONDS, host=host or "127.0.0.1", port=port)
        # Nothing listens while no workload runs.
        if isinstance(failure := answers[0], Exception) and not isinstance(failure, ConnectionRefusedError):
            cause = "it did not answer in time" if isinstance(failure, rpc.TIMEOUTS) else describe(failure)
            report(self._address, f"the TPU runtime cannot be read: {cause}")
        responses = {
            n: one for n, one in zip(NAMES, answers, strict=True) if not isinstance(one, BaseException)
        }
        if isinstance(self._root, RecordingFiles):
            for name, response in responses.items():
                response.DiscardUnknownFields()
                self._root.add(f"{OWN_FOLDER}/tpu/{name}", response.SerializeToString())
        return responses


def _values(response: Any) -> list[float]:
    metrics = sorted(response.family.metrics, key=lambda metric: metric.attribute.value.device)
    return [value for metric in metrics for _, value in metric.gauge.ListFields()]


class TpuReader:
    def __init__(self, found: Device, files: Files, runtime: Runtime) -> None:
        self.device = found
        self._runtime = runtime
        self._link = pci.Link(files)

    def read(self) -> Iterator[Reading]:
        own = {name: chips[int(self.device.index)] for name, chips in self._runtime.figures.items()}
        yield tpu.TPU_RUNTIME_UP(int(self._runtime.answered))
        yield from self._link.errors()
        for name, metric in ((TOTAL, m.MEMORY_TOTAL), (USED, m.MEMORY_USED)):
            yield metric(sum(own[name]) if name in own else None)
        for name, metric in ((DUTY, m.UTILIZATION), (BANDWIDTH, m.MEMORY_BANDWIDTH)):
            yield metric(sum(own[name]) / len(own[name]) / 100 if name in own else None)
        if len(cores := own.get(DUTY, ())) > 1:
            yield from (m.PE_UTILIZATION(percent / 100, str(core)) for core, percent in enumerate(cores))
