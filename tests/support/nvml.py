"""Builds the NVML stand-in and writes its scenarios."""

import re
import sys
import sysconfig
import time
from pathlib import Path

from exporter.demo import tree
from tests.support import needs

MIB = 1 << 20
# Field and GPM numbers are nvml.h's.
HOPPER = {
    "name": "NVIDIA H100 80GB HBM3",
    "serial": "1650000000000",
    "vbios": "96.00.A5.00.01",
    "architecture": 9,
    "utilization": 97,
    "memory_utilization": 31,
    "total": 81559 * MIB,
    "used": 40000 * MIB,
    "reserved": 479 * MIB,
    "temperature": 61,
    "power": 612_500,
    "power_limit": 700_000,
    "default_limit": 700_000,
    "clock0": 1980,
    "clock1": 1980,
    "clock2": 2619,
    "clock3": 1545,
    "encoder": 0,
    "decoder": 0,
    "reasons": 0,
    "width": 16,
    "max_width": 16,
    "generation": 5,
    "max_generation": 5,
    "mig": 0,
    "field82": 54,
    "field83": "5000000 +612500",
    **dict.fromkeys(("field3", "field4", "field94", "field142", "field143", "field144", "field145"), 0),
    **dict.fromkeys(("field74", "field76", "field269", "field270"), 0),
    "gpm": 1,
    **{
        f"gpm{n}": v
        for n, v in {1: 97, 2: 93, 3: 41, 5: 78, 10: 33, 11: 0, 12: 6, 13: 1, 20: 100, 21: 300}.items()
    },
}
NVLINK = {
    "field91": 2,
    "field90": 26562,
    "field138": "0 +1000",
    "field139": "0 +2000",
    "field165": 1,
    **dict.fromkeys(("field161", "field162", "field163"), 0),
}


def build(folder, *flags, compiler="cc"):
    header = next(Path(sysconfig.get_path("purelib")).glob("nvidia/**/nvml.h"), None) or needs.missing(
        "nvml.h"
    )
    source = needs.PROJECT / "tests/support/nvml_standin.c"
    options = "-shared", "-fPIC", "-Wno-deprecated-declarations", f"-I{header.parent}"
    needs.compile_c(source, folder / "libnvidia-ml.so.1", *options, *flags, compiler=compiler)
    return folder


class Scenario:
    def __init__(self, root, library):
        self.root = root
        self.environment = {"LD_LIBRARY_PATH": str(library), "NVML_SCENARIO": str(root / "scenario")}
        self.addresses = []
        self._keys = {}
        self.set(driver="590.48.01", epoch=time.monotonic())

    def add(self, keys=HOPPER, address=None, driver="nvidia", **more):
        """Minor numbers run against NVML's index, as they may on a real machine."""
        gpu = len(self.addresses)
        address = address or f"0000:{0xDA + gpu:02x}:00.0"
        self.addresses.append(address)
        tree.pci_device(self.root, address, 0x10DE, 0x2330, driver, 0x030200)
        own = {
            "bus": f"0000{address.upper()}",
            "minor": 7 - gpu,
            "uuid": f"GPU-{gpu:08x}-1111-2222-3333-444444444444",
        }
        self.set(gpu, **own | keys | more)
        return address

    def set(self, gpu=None, /, **keys):
        """None removes a key."""
        self._keys |= {key if gpu is None else f"gpu{gpu}.{key}": value for key, value in keys.items()}
        tree.write(
            self.root, {"scenario": "\n".join(f"{k}={v}" for k, v in self._keys.items() if v is not None)}
        )


def mig(index, instance, profile="1g.10gb", sms=16, total=9984, used=13, uuid=None):
    keys = {"instance": instance, "name": f"NVIDIA H100 80GB HBM3 MIG {profile}", "sms": sms, "reserved": 0}
    keys |= {"total": total * MIB, "used": used * MIB, "uuid": uuid or f"MIG-{instance:04}{index:04}-aaaa"}
    whole = {"mig": 1, "utilization": None, "encoder": None, "decoder": None}
    return whole | {f"mig{index}.{key}": value for key, value in keys.items()}


def _section(text, title):
    return text.split(f"# {title}")[1].split("#" * 80)[1].strip()


def nvidia_smi(name, phase):
    """What a captured nvidia-smi printed: its CSV fields without units or N/A, and its MIG devices."""
    text = needs.capture_file(f"nvidia/{name}.txt").read_text()
    head, row = (line.split(", ") for line in _section(text, f"{phase} :: query-gpu (csv").splitlines())
    fields = {
        key.split(" [")[0]: re.sub(r" (MiB|W|%|MHz|us)$", "", value)
        for key, value in zip(head, row, strict=True)
        if not value.startswith(("[", "N/A"))
    }
    rows = re.findall(
        r"\|\s+0\s+(\d+)\s+\d+\s+\d+\s+\|\s+(\d+)MiB /\s*(\d+)MiB\s+\|\s*(\d+)",
        _section(text, f"{phase} :: nvidia-smi (d"),
    )
    listed = re.findall(r"MIG (\S+)\s+Device\s+\d+: \(UUID: (\S+)\)", text)
    return fields, [(*map(int, row), *names) for row, names in zip(rows, listed, strict=True)]


# nvidia-smi's field, the scenario's key, and how many of NVML's units make one of nvidia-smi's.
FROM_SMI = {
    "utilization.gpu": ("utilization", 1),
    "utilization.memory": ("memory_utilization", 1),
    "utilization.encoder": ("encoder", 1),
    "utilization.decoder": ("decoder", 1),
    "memory.total": ("total", MIB),
    "memory.used": ("used", MIB),
    "memory.reserved": ("reserved", MIB),
    "temperature.gpu": ("temperature", 1),
    "temperature.memory": ("field82", 1),
    "power.draw": ("power", 1000),
    "enforced.power.limit": ("power_limit", 1000),
    "clocks.current.sm": ("clock1", 1),
    "clocks.current.memory": ("clock2", 1),
    "clocks.current.video": ("clock3", 1),
    "fan.speed": ("fan0", 1),
    "pcie.link.width.current": ("width", 1),
    "pcie.link.gen.current": ("generation", 1),
    "ecc.errors.corrected.volatile.total": ("field3", 1),
    "ecc.errors.uncorrected.volatile.total": ("field4", 1),
    "remapped_rows.correctable": ("field142", 1),
    "power.default_limit": ("default_limit", 1000),
    "clocks.max.sm": ("max_clock1", 1),
    "clocks.max.memory": ("max_clock2", 1),
    "temperature.gpu.tlimit": ("margin", 1),
    "pcie.link.width.max": ("max_width", 1),
    "pcie.link.gen.max": ("max_generation", 1),
    "clocks_event_reasons_counters.sw_power_cap": ("field74", 1000),
}


def from_smi(fields, instances):
    keys = {key: round(float(fields[f]) * scale) for f, (key, scale) in FROM_SMI.items() if f in fields}
    keys |= {"name": fields["name"], "uuid": fields["uuid"], "serial": fields.get("serial")}
    keys |= {"vbios": fields["vbios_version"], "reasons": int(fields["clocks_event_reasons.active"], 16)}
    keys["architecture"] = 8 if "RTX 40" in fields["name"] else 9
    keys["fans"] = 1 if "fan.speed" in fields else None
    for index, (instance, used, total, sms, profile, uuid) in enumerate(instances):
        keys |= mig(index, instance, profile, sms, total, used, uuid)
    return keys


def nvitop_command(port, interval):
    needs.module("nvitop_exporter")
    program = Path(sys.executable).with_name("nvitop-exporter")
    return [program, "-B", "127.0.0.1", "-p", port, "--interval", interval]
