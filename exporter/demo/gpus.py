"""The demo's NVIDIA GPUs, as NVML's answers in the form of a capture."""

from __future__ import annotations

import json
from pathlib import Path

from exporter.demo import tree
from exporter.demo.cards import GIB, wave

MEMORY = "nvmlDeviceGetMemoryInfo 33554472"
# nvmlValueType_t: unsigned long long.
COUNT = 3
LINKS = 18


class _Hopper:
    def __init__(self, root: Path, number: int, address: str, name: str, memory: int) -> None:
        tree.pci_device(root, address, 0x10DE, 0x2330, "nvidia", 0x030200)
        tree.write(root, {"accel-capture/version": 2})
        self._folder = root / f"accel-capture/nvml/{address}"
        self._memory = memory
        self._joules = 1e6
        self.answers: dict[str, object] = {
            "nvmlDeviceGetName": name,
            "nvmlDeviceGetUUID": f"GPU-0000de00-0000-0000-0000-{number:012}",
            "nvmlDeviceGetArchitecture": 9,
            "nvmlDeviceGetIndex": number,
            "nvmlDeviceGetMinorNumber": number,
            "nvmlSystemGetDriverVersion": "590.48.01",
            "nvmlDeviceGetEnforcedPowerLimit": 700_000,
            "nvmlDeviceGetPowerManagementDefaultLimit": 700_000,
            "nvmlDeviceGetTemperatureThreshold 1": 89,
            "nvmlDeviceGetMaxClockInfo 1": 1980,
            "nvmlDeviceGetClockInfo 1": 1980,
            "nvmlDeviceGetClockInfo 2": 2619,
            "nvmlDeviceGetCurrentClocksEventReasons": 0,
            **dict.fromkeys(("nvmlDeviceGetCurrPcieLinkWidth", "nvmlDeviceGetMaxPcieLinkWidth"), 16),
            **dict.fromkeys(("nvmlDeviceGetCurrPcieLinkGeneration", "nvmlDeviceGetMaxPcieLinkGeneration"), 5),
            "nvmlGpmQueryDeviceSupport": {"isSupportedDevice": 1},
            # ECC errors, remapped rows and the recovery action.
            **{f"field {field} 0": [COUNT, 0] for field in (3, 4, 142, 143, 144, 145, 230)},
        }

    def write(self, dt: float, watts: float, celsius: float, used: int) -> None:
        self._joules += watts * dt
        self.answers |= {
            "nvmlDeviceGetPowerUsage": round(watts * 1000),
            "nvmlDeviceGetTemperatureV 0": round(celsius),
            MEMORY: {"total": self._memory, "used": used, "reserved": GIB // 2},
            "field 83 0": [COUNT, round(self._joules * 1000)],
        }
        tree.write(self._folder, {"answers.json": json.dumps(self.answers)})


class TrainingGpu(_Hopper):
    """A Slurm job trains a model, bound by the tensor pipes, and exchanges gradients over NVLink."""

    def __init__(self, root: Path, number: int, address: str) -> None:
        super().__init__(root, number, address, "NVIDIA H100 80GB HBM3", 80 * GIB)
        tree.process(root, 4501, slurm_job=48214)
        self.answers |= {
            "nvmlDeviceGetComputeRunningProcesses": [{"pid": 4501, "usedGpuMemory": 70 * GIB}],
            "nvmlDeviceGetGpuFabricInfoV": {"state": 3, "status": 0, "healthMask": 0},
            "field 91 0": [COUNT, LINKS],
            "field 90 0": [COUNT, 26562],
        }
        for link in range(LINKS):
            # Its state, and its three error counts.
            self.answers |= {
                f"field {field} {link}": [COUNT, int(field == 165)] for field in (165, 161, 162, 163)
            }

    def step(self, t: float, dt: float) -> None:
        tensor = wave(t, 68, 84, 24)
        self.answers["nvmlDeviceGetUtilizationRates"] = {"gpu": 99, "memory": round(tensor / 2)}
        self.answers["gpm"] = {
            1: 99,
            2: 94,
            3: 38,
            5: tensor,
            10: tensor / 2.4,
            11: 0,
            12: 7,
            13: 2,
            20: 90,
            21: 640,
        }
        for link in range(LINKS):
            self.answers |= {f"field {field} {link}": [COUNT, round(t * 5e6)] for field in (138, 139)}
        self.write(dt, 300 + 4.4 * tensor, wave(t, 62, 68, 80), 70 * GIB)


class PartitionedGpu(_Hopper):
    """Three MIG instances: one serves a model, bound by memory; one runs small kernels; one is free.

    This is the demo's sick device: its memory had an uncorrected error, and the row waits to be remapped.
    """

    # Each instance's id, profile, multiprocessors, and memory in all and in use, in GiB.
    INSTANCES = ((2, "3g.71gb", 60, 70, 58), (3, "2g.35gb", 32, 33, 9), (9, "1g.18gb", 16, 16, 0))

    def __init__(self, root: Path, number: int, address: str) -> None:
        super().__init__(root, number, address, "NVIDIA H200", 140 * GIB)
        self.answers |= {"nvmlDeviceGetMigMode": [1, 1], "nvmlDeviceGetMaxMigDeviceCount": 7}
        self.answers |= {f"field {field} 0": [COUNT, 1] for field in (4, 143, 144)}
        for index, (instance, profile, cores, total, used) in enumerate(self.INSTANCES):
            answers: dict[str, object] = {
                "nvmlDeviceGetGpuInstanceId": instance,
                "nvmlDeviceGetName": f"NVIDIA H200 MIG {profile}",
                "nvmlDeviceGetUUID": f"MIG-0000de00-0000-0000-0000-{instance:012}",
                "nvmlDeviceGetAttributes": {"multiprocessorCount": cores, "memorySizeMB": total << 10},
                MEMORY: {"total": total * GIB, "used": used * GIB, "reserved": 0},
            }
            if used:
                tree.process(root, 4600 + instance, pod=f"inference/model-{index}")
                process = {"pid": 4600 + instance, "usedGpuMemory": used * GIB}
                answers["nvmlDeviceGetComputeRunningProcesses"] = [process]
            self.answers |= {f"mig {index} {question}": answer for question, answer in answers.items()}

    def step(self, t: float, dt: float) -> None:
        bandwidth = wave(t, 72, 86, 19)
        self.answers["gpm 2"] = {1: 96, 2: 88, 5: 14, 10: bandwidth}
        self.answers["gpm 3"] = {1: wave(t, 62, 80, 11), 2: 21, 5: 5, 10: 9}
        self.answers["gpm 9"] = {1: 0, 2: 0, 5: 0, 10: 0}
        self.write(dt, 190 + 1.5 * bandwidth, wave(t, 48, 53, 65), 67 * GIB)
