"""One NVIDIA GPU. Runs in the child process."""

from __future__ import annotations

from collections.abc import Iterator

import pynvml as nvml
from msgspec.structs import replace

from exporter.backends.nvidia import library, usage
from exporter.backends.nvidia.fields import Fields
from exporter.backends.nvidia.gpm import Gpm
from exporter.backends.nvidia.mig import Instances
from exporter.linux import pci
from exporter.linux.files import Files
from exporter.model import catalogue as m
from exporter.model.device import Device
from exporter.model.metric import Reading, scaled

ARCHITECTURES = {
    value: name.removeprefix("NVML_DEVICE_ARCH_").lower()
    for name, value in vars(nvml).items()
    if name.startswith("NVML_DEVICE_ARCH_") and not name.endswith("UNKNOWN")
}
CLOCKS = {nvml.NVML_CLOCK_SM: "core", nvml.NVML_CLOCK_MEM: "memory", nvml.NVML_CLOCK_VIDEO: "video"}
VIDEO_ENGINES = {
    nvml.nvmlDeviceGetEncoderUtilization: "encoder",
    nvml.nvmlDeviceGetDecoderUtilization: "decoder",
}
THROTTLE_BITS = {
    "power": nvml.nvmlClocksEventReasonSwPowerCap,
    "thermal": nvml.nvmlClocksEventReasonSwThermalSlowdown | nvml.nvmlClocksEventReasonHwThermalSlowdown,
    "hardware": nvml.nvmlClocksEventReasonHwSlowdown | nvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
    "clock_limit": nvml.nvmlClocksEventReasonApplicationsClocksSetting,
    "sync": nvml.nvmlClocksEventReasonSyncBoost,
}
PCIE_SPEEDS = {1: 2.5e9, 2: 5e9, 3: 8e9, 4: 16e9, 5: 32e9, 6: 64e9}
MOST_EVENTS_PER_POLL = 1000


class NvidiaReader:
    def __init__(self, found: Device, files: Files) -> None:
        self._files = files
        domain, _, rest = found.id.partition(":")
        handle = library.required(nvml.nvmlDeviceGetHandleByPciBusId, f"{domain:0>8}:{rest}".upper())
        self._gpu = ask = library.Calls(handle)
        minor, index = ask(nvml.nvmlDeviceGetMinorNumber), ask(nvml.nvmlDeviceGetIndex)
        self.device = replace(
            found,
            name="" if minor is None else f"nvidia{minor}",
            model=ask.text(nvml.nvmlDeviceGetName) or found.model,
            architecture=ARCHITECTURES.get(ask(nvml.nvmlDeviceGetArchitecture), ""),
            uuid=ask.text(nvml.nvmlDeviceGetUUID),
            serial=ask.text(nvml.nvmlDeviceGetSerial),
            driver_version=ask.text(nvml.nvmlSystemGetDriverVersion, of_device=False) or found.driver_version,
            firmware_version=ask.text(nvml.nvmlDeviceGetVbiosVersion),
            index="" if index is None else str(index),
            aliases=() if minor is None else (f"/dev/nvidia{minor}", f"gpu.nvidia.com/gpu-{minor}"),
        )
        self._limits = (
            m.PCIE_MAX_WIDTH(ask(nvml.nvmlDeviceGetMaxPcieLinkWidth)),
            m.PCIE_MAX_SPEED(PCIE_SPEEDS.get(ask(nvml.nvmlDeviceGetMaxPcieLinkGeneration))),
        )
        self._fans = range(ask(nvml.nvmlDeviceGetNumFans) or 0)
        self._events = ask.attempt("events", nvml.nvmlEventSetCreate)
        xids = nvml.nvmlEventTypeXidCriticalError
        self._listening = self._events and ask.attempt(
            "register", nvml.nvmlDeviceRegisterEvents, handle, xids, self._events
        )
        self._mig_on = self._mig_is_on()
        self._probe_features()

    def _probe_features(self) -> None:
        """What a GPU supports depends on whether MIG is on."""
        self._ask = library.Calls(self._gpu.handle)
        self._fields = Fields(self._ask)
        self._gpm = Gpm(self._ask)
        self._processes = usage.Processes(self._ask)
        self._instances = Instances(self._ask, self.device.name)

    def read(self) -> Iterator[Reading]:
        pci.require_awake(self._files)
        # First, so that the XID that tells why a GPU was lost is counted.
        yield from self._xids()
        if self._mig_is_on() != self._mig_on:
            self._mig_on = not self._mig_on
            self._free_samples()
            self._probe_features()
        ask = self._ask
        ask.answers, ask.last_error = 0, None
        yield from usage.memory(ask)
        yield from self._activity()
        yield from self._sensors()
        yield from self._fields.read()
        yield from self._gpm.read()
        yield from self._instances.read() if self._mig_on else self._processes.read()
        if not ask.answers and ask.last_error:
            raise library.failure(ask.last_error)
        if self._instances.partitions != self.device.partitions:
            self.device = replace(self.device, partitions=self._instances.partitions)

    def close(self) -> None:
        self._free_samples()
        if self._events:
            self._gpu.attempt("free", nvml.nvmlEventSetFree, self._events)

    def _free_samples(self) -> None:
        self._gpm.close()
        self._instances.close()

    def _mig_is_on(self) -> bool:
        mode = self._gpu(nvml.nvmlDeviceGetMigMode)
        return bool(mode and mode[0] == nvml.NVML_DEVICE_MIG_ENABLE)

    def _xids(self) -> Iterator[Reading]:
        for _ in range(MOST_EVENTS_PER_POLL if self._listening else 0):
            event = self._gpu.attempt("wait", nvml.nvmlEventSetWait_v2, self._events, 0)
            if not event:
                return
            yield m.XID_ERRORS.add(1, str(event.eventData))
            yield m.LAST_XID(event.eventData)

    def _activity(self) -> Iterator[Reading]:
        ask = self._ask
        if rates := ask(nvml.nvmlDeviceGetUtilizationRates):
            yield m.UTILIZATION(rates.gpu / 100)
            yield m.MEMORY_BUSY(rates.memory / 100)
        for function, engine in VIDEO_ENGINES.items():
            if answer := ask(function):
                yield m.VIDEO_BUSY(answer[0] / 100, engine)
        reasons = ask(nvml.nvmlDeviceGetCurrentClocksEventReasons)
        if reasons is None:
            # The name of the same call before driver 535.
            reasons = ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        if reasons is not None:
            # The hardware slowdown bit comes with the thermal one, and then adds nothing to it.
            if reasons & nvml.nvmlClocksEventReasonHwThermalSlowdown:
                reasons &= ~nvml.nvmlClocksEventReasonHwSlowdown
            yield from (m.THROTTLED(int(bool(reasons & bits)), why) for why, bits in THROTTLE_BITS.items())

    def _sensors(self) -> Iterator[Reading]:
        ask = self._ask
        degrees = ask(nvml.nvmlDeviceGetTemperatureV, nvml.NVML_TEMPERATURE_GPU)
        if degrees is None:
            degrees = ask(nvml.nvmlDeviceGetTemperature, nvml.NVML_TEMPERATURE_GPU)
        yield m.TEMPERATURE(degrees, "chip")
        yield m.POWER(scaled(ask(nvml.nvmlDeviceGetPowerUsage), 1, 1000))
        yield m.POWER_LIMIT(scaled(ask(nvml.nvmlDeviceGetEnforcedPowerLimit), 1, 1000))
        for clock, domain in CLOCKS.items():
            yield m.CLOCK(scaled(ask(nvml.nvmlDeviceGetClockInfo, clock), 1_000_000), domain)
        for fan in self._fans:
            # NVML's 100% is the fan's noise limit, which it may exceed.
            percent = ask(nvml.nvmlDeviceGetFanSpeed_v2, fan)
            yield m.FAN_DUTY(percent and min(percent / 100, 1), str(fan + 1))
        yield m.PCIE_WIDTH(ask(nvml.nvmlDeviceGetCurrPcieLinkWidth))
        yield m.PCIE_SPEED(PCIE_SPEEDS.get(ask(nvml.nvmlDeviceGetCurrPcieLinkGeneration)))
        yield from self._limits
