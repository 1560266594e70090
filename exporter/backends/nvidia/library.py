"""NVIDIA's library, behind the few operations that a recording can also answer."""

from __future__ import annotations

import ctypes
import struct
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Protocol

import pynvml as nvml

from exporter.model.device import DeviceError, State

NAME = "libnvidia-ml.so.1"
# A field's id and its scope, such as a link's number.
FieldKey = tuple[int, int]
# nvmlFieldValue_t: id, scope, two times, type, result and value. Unpacking it whole is several times
# cheaper than the binding's attribute access.
FIELD_VALUE = struct.Struct("=24xII8s")
# The start of nvmlGpmMetric_t: id, result and value.
GPM_METRIC = struct.Struct("=IId")
# By nvmlValueType_t.
VALUE_FORMATS = {kind: struct.Struct(f"={code}").unpack_from for kind, code in enumerate("dIQQqiH")}
# NVML refreshes its samples every 100 ms, and asks for more than that between two.
SHORTEST_SPAN_SECONDS = 0.12
MAX_BATCHES = 8
MAX_EVENTS_PER_POLL = 1000


class Handle(Protocol):
    """One GPU or MIG device. Each method may raise `NVMLError`."""

    def ask(self, function: Callable[..., Any], *arguments: int) -> Any:
        """Calls a function of the binding. One of the whole system is not given the handle."""

    def fields(self, keys: tuple[FieldKey, ...]) -> list[tuple[int, int, float]]:
        """Each field's result code, type and value."""

    def profile(self, instance: int | None, ids: Sequence[int]) -> dict[int, float]:
        """GPM's figures since the last call, for the GPU or one of its instances. Empty the first time."""

    def xids(self) -> list[int]:
        """The errors since the last call. The first call starts listening."""

    def mig_device(self, index: int) -> Handle: ...

    def free_profiles(self) -> None:
        """Forgets GPM's samples, which are of no use once the instances have changed."""

    def close(self) -> None: ...


class Library(Protocol):
    def count(self) -> int: ...

    def by_index(self, index: int) -> Handle: ...

    def by_address(self, address: str) -> Handle: ...


class LiveLibrary:
    def __init__(self) -> None:
        # The binding would turn every failure to load into "Not Found".
        try:
            ctypes.CDLL(NAME)["nvmlInitWithFlags"]
        except (OSError, AttributeError) as error:
            if str(error).startswith(f"{NAME}: cannot open shared object file: No such"):
                fix = f"Install the driver's {NAME}; in a container, use NVIDIA's container runtime."
                raise DeviceError(State.NO_DRIVER, f"NVML: {error}", fix) from None
            fix = f"Install the {NAME} of the running driver, and the libraries that it needs."
            raise DeviceError(State.ERROR, f"NVML cannot be loaded: {error}", fix) from None
        nvml.nvmlInit()

    def count(self) -> int:
        return int(nvml.nvmlDeviceGetCount())

    def by_index(self, index: int) -> Handle:
        return LiveHandle(nvml.nvmlDeviceGetHandleByIndex(index))

    def by_address(self, address: str) -> Handle:
        domain, _, rest = address.partition(":")
        return LiveHandle(nvml.nvmlDeviceGetHandleByPciBusId(f"{domain:0>8}:{rest}".upper()))


class LiveHandle:
    def __init__(self, pointer: Any) -> None:
        self._pointer = pointer
        self._batch = lru_cache(MAX_BATCHES)(lambda keys: (nvml.c_nvmlFieldValue_t * len(keys))(*keys))
        self._profilers: dict[int | None, _Profiler] = {}
        self._events: Any = None

    def ask(self, function: Callable[..., Any], *arguments: int) -> Any:
        try:
            return function() if function in _OF_SYSTEM else function(self._pointer, *arguments)
        except UnicodeDecodeError as error:
            # The binding decodes names strictly.
            return error.object.decode(errors="replace")

    def fields(self, keys: tuple[FieldKey, ...]) -> list[tuple[int, int, float]]:
        # The binding's own wrapper builds the batch anew at each call, which costs more than the call.
        batch = self._batch(keys)
        if result := nvml._nvmlGetFunctionPointer("nvmlDeviceGetFieldValues")(
            self._pointer, len(keys), batch
        ):
            raise nvml.NVMLError(result)
        return [
            (result, kind, VALUE_FORMATS[kind](raw)[0])
            if kind in VALUE_FORMATS
            else (result or nvml.NVML_ERROR_NOT_SUPPORTED, 0, 0)
            for kind, result, raw in FIELD_VALUE.iter_unpack(batch)
        ]

    def profile(self, instance: int | None, ids: Sequence[int]) -> dict[int, float]:
        if instance not in self._profilers:
            self._profilers[instance] = _Profiler(ids)
        return self._profilers[instance].sample(self._pointer, instance)

    def xids(self) -> list[int]:
        if self._events is None:
            events = nvml.nvmlEventSetCreate()
            try:
                nvml.nvmlDeviceRegisterEvents(self._pointer, nvml.nvmlEventTypeXidCriticalError, events)
            except nvml.NVMLError:
                nvml.nvmlEventSetFree(events)
                raise
            self._events = events
        codes: list[int] = []
        try:
            while len(codes) < MAX_EVENTS_PER_POLL:
                codes.append(nvml.nvmlEventSetWait_v2(self._events, 0).eventData)
        except nvml.NVMLError as error:
            # The XID that tells why a GPU was lost comes before the error that says that it was.
            if not codes and error.value != nvml.NVML_ERROR_TIMEOUT:
                raise
        return codes

    def mig_device(self, index: int) -> Handle:
        return LiveHandle(nvml.nvmlDeviceGetMigDeviceHandleByIndex(self._pointer, index))

    def free_profiles(self) -> None:
        while self._profilers:
            self._profilers.popitem()[1].close()

    def close(self) -> None:
        self.free_profiles()
        events, self._events = self._events, None
        if events is not None:
            nvml.nvmlEventSetFree(events)


class _Profiler:
    """GPM works figures out from two samples."""

    def __init__(self, ids: Sequence[int]) -> None:
        self._samples = [nvml.nvmlGpmSampleAlloc(), nvml.nvmlGpmSampleAlloc()]
        self._request = nvml.c_nvmlGpmMetricsGet_t()
        self._request.version, self._request.numMetrics = nvml.NVML_GPM_METRICS_GET_VERSION, len(ids)
        self._results = self._request.metrics[: len(ids)]
        for metric_id, result in zip(ids, self._results, strict=True):
            result.metricId = metric_id
        self._sampled_at: float | None = None
        self._figures: dict[int, float] = {}

    def sample(self, gpu: Any, instance: int | None) -> dict[int, float]:
        now, before = time.monotonic(), self._sampled_at
        if before and now - before < SHORTEST_SPAN_SECONDS:
            return self._figures
        self._sampled_at, self._figures = None, {}
        self._samples.reverse()
        older, newer = self._samples
        if instance is None:
            nvml.nvmlGpmSampleGet(gpu, newer)
        else:
            nvml.nvmlGpmMigSampleGet(gpu, instance, newer)
        self._sampled_at = now
        if before:
            self._request.sample1, self._request.sample2 = older, newer
            nvml.nvmlGpmMetricsGet(self._request)
            # An idle engine can give NaN, which fails this comparison.
            results = map(GPM_METRIC.unpack_from, self._results)
            self._figures = {n: value for n, failed, value in results if not failed and value >= 0}
        return self._figures

    def close(self) -> None:
        for sample in self._samples:
            nvml.nvmlGpmSampleFree(sample)


def nvmlDeviceGetGpuFabricInfoV(pointer: Any) -> Any:
    """The binding leaves it to the caller to make the struct. Recordings know functions by NVML's names."""
    info = nvml.c_nvmlGpuFabricInfo_v2_t()
    nvml.nvmlDeviceGetGpuFabricInfoV(pointer, ctypes.byref(info))
    return info


def nvmlDeviceGetGpuFabricInfo(pointer: Any) -> Any:
    info = nvml.c_nvmlGpuFabricInfo_t()
    nvml.nvmlDeviceGetGpuFabricInfo(pointer, ctypes.byref(info))
    return info


def nvmlDeviceGetUnrepairableMemoryFlag_v1(pointer: Any) -> int:
    """By nvml.h the struct is the flag alone. The binding puts a version before it, and so would never see it set."""
    flag = (ctypes.c_uint * 2)()
    if result := nvml._nvmlGetFunctionPointer("nvmlDeviceGetUnrepairableMemoryFlag_v1")(pointer, flag):
        raise nvml.NVMLError(result)
    return int(flag[0])


def nvmlDeviceGetSramEccErrorStatus(pointer: Any) -> Any:
    status = nvml.c_nvmlEccSramErrorStatus_v1_t()
    nvml.nvmlDeviceGetSramEccErrorStatus(pointer, ctypes.byref(status))
    return status


def nvmlDeviceGetGridLicensableFeatures(pointer: Any) -> int | None:
    """1 if a vGPU has its licence. A GPU that needs none has 0, as in DCGM."""
    answer = nvml.nvmlDeviceGetGridLicensableFeatures(pointer)
    features = answer.gridLicensableFeatures[: answer.licensableFeaturesCount]
    states = (
        int(f.featureState > 0) for f in features if f.featureCode == nvml.NVML_GRID_LICENSE_FEATURE_CODE_VGPU
    )
    return next(states, None) if answer.isGridLicenseSupported else 0


_OF_SYSTEM = frozenset((nvml.nvmlSystemGetDriverVersion, nvml.nvmlSystemGetNVMLVersion))
