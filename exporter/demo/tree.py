"""Writes driver files as the kernel lays them out. The demo and the tests both build on it.

It imports nothing from the backends, so that a wrong name in one of them cannot agree with itself.
"""

from __future__ import annotations

import os
import struct
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

PES = 8
PE_MEMORY = 6_375_342_080
SHARED_MEMORY = 1 << 28
FLIT_COUNTERS = (
    "mst_posted_wr_data_word_sent",
    "mst_nonposted_wr_data_word_sent",
    "mst_rd_data_word_received",
    "slv_posted_wr_data_word_received",
    "slv_nonposted_wr_data_word_received",
    "slv_rd_data_word_sent",
)


def write(folder: Path, files: Mapping[str, object]) -> None:
    """A reader sees each file whole, as it does in sysfs."""
    for name, content in files.items():
        path = folder / name
        data = content if isinstance(content, bytes) else f"{content}\n".encode()
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}")
        draft.write_bytes(data)
        draft.replace(path)


def link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


def pci_device(
    root: Path, address: str, vendor: int, device: int, driver: str | None, pci_class: int = 0x120000
) -> Path:
    folder = root / "sys/devices/pci0000:00/0000:00:01.0" / address
    ids = {"vendor": vendor, "device": device, "subsystem_vendor": vendor, "subsystem_device": device}
    write(folder, {name: f"{value:#06x}" for name, value in ids.items()})
    write(folder, {"class": f"{pci_class:#08x}", "revision": "0x00", "numa_node": 0, "local_cpus": "ff"})
    pcie_link(folder, 32, 16)
    if driver:
        (root / "sys/bus/pci/drivers" / driver).mkdir(parents=True, exist_ok=True)
        link(folder / "driver", root / "sys/bus/pci/drivers" / driver)
    link(root / "sys/bus/pci/devices" / address, folder)
    return folder


def pcie_link(folder: Path, gigatransfers: float, lanes: int) -> None:
    for which in ("current", "max"):
        write(folder, {f"{which}_link_speed": f"{gigatransfers:.1f} GT/s PCIe", f"{which}_link_width": lanes})


def drm_nodes(root: Path, folder: Path, number: int) -> str:
    """Returns the render node's path."""
    render = f"renderD{128 + number}"
    write(folder, {f"drm/card{number}/dev": f"226:{number}", f"drm/{render}/dev": f"226:{128 + number}"})
    write(root, {f"dev/dri/{render}": b""})
    return f"/dev/dri/{render}"


def hwmon(folder: Path, **files: object) -> None:
    write(folder / "hwmon/hwmon0", files)


def _metrics_layout(minor: int) -> tuple[int, dict[str, tuple[int, str]]]:
    """The size of `struct gpu_metrics_v1_<minor>`, and the offset and type of each field that is written."""
    if minor == 3:
        words = "temperature_edge temperature_hotspot temperature_mem temperature_vrgfx temperature_vrsoc"
        words += " temperature_vrmem average_gfx_activity average_umc_activity average_mm_activity"
        fields = {name: (4 + 2 * n, "H") for n, name in enumerate(f"{words} average_socket_power".split())}
        fields |= {
            "energy_accumulator": (24, "Q"),
            "pcie_link_width": (74, "H"),
            "pcie_link_speed": (76, "H"),
        }
        return 120, fields | {"temperature_hbm": (88, "H"), "indep_throttle_status": (112, "Q")}
    fields = {
        "energy_accumulator": (24, "Q"),
        "accumulation_counter": (40, "I"),
        "ppt_residency_acc": (48, "I"),
    }
    fields |= {"socket_thm_residency_acc": (52, "I"), "hbm_thm_residency_acc": (60, "I")}
    fields |= {"pcie_link_width": (68, "H"), "pcie_link_speed": (70, "H")}
    fields |= {"xgmi_link_width": (72, "H"), "xgmi_link_speed": (74, "H"), "pcie_bandwidth_inst": (96, "Q")}
    fields |= {"pcie_l0_to_recov_count_acc": (104, "Q"), "pcie_replay_rover_count_acc": (120, "Q")}
    fields |= {"pcie_nak_rcvd_count_acc": (132, "I")}
    fields |= {"pcie_replay_count_acc": (112, "Q"), "pcie_nak_sent_count_acc": (128, "I")}
    fields |= {
        "xgmi_read_data_acc": (136, "Q"),
        "xgmi_write_data_acc": (200, "Q"),
        "xgmi_link_status": (264, "H"),
    }
    partition_size, vcn_at = {7: (232, 96), 8: (440, 112)}[minor]
    for number in range(8):
        start = 344 + number * partition_size
        fields[f"xcp_stats[{number}].gfx_busy_inst"] = start, "I"
        fields[f"xcp_stats[{number}].vcn_busy"] = start + vcn_at, "H"
    return 352 + 8 * partition_size, fields


def gpu_metrics(version: tuple[int, int], fields: Mapping[str, int | Sequence[int]]) -> bytes:
    """A table of version 1.3, 1.7 or 1.8, in which every field that is not given is unsupported."""
    size, layout = _metrics_layout(version[1])
    table = bytearray(b"\xff" * size)
    struct.pack_into("<HBB", table, 0, size, *version)
    for name, value in fields.items():
        offset, code = layout[name]
        values = [value] if isinstance(value, int) else value
        struct.pack_into(f"<{len(values)}{code}", table, offset, *values)
    return bytes(table)


class Rngd:
    def __init__(self, root: Path, number: int, address: str) -> None:
        self.pci = pci_device(root, address, 0x1ED2, 0x0001, "furiosa_rngd")
        self.uuid = str(uuid.UUID(int=0xF0F0 << 112 | number + 1)).upper()
        folders = [
            root / f"sys/devices/virtual/rngd_mgmt/rngd!npu{number}{end}"
            for end in ("mgmt", *(f"pe{pe}" for pe in range(PES)))
        ]
        self.mgmt, *self.pes = folders
        identity = {
            "busname": address,
            "dev": f"234:{number}",
            "device_type": "RNGD",
            "platform_type": "FuriosaAI",
        }
        versions = {"version": "2026.4.0, 0000000", "fw_version": "2026.2.0, 0000000"}
        write(self.mgmt, {**identity, **versions, "device_uuid": self.uuid, "device_sn": f"DEMO{number:09}"})
        write(
            self.mgmt,
            {"device_state": 0, "npu_governor": "performance", "npu_clocks": "\n".join(["2000000000"] * PES)},
        )
        hwmon(
            self.pci,
            name="rngd",
            temp1_label="PEAK",
            temp12_label="AMBIENT",
            power1_label="RMS_TOTAL",
            power1_max=180_000_000,
        )
        self.sense(35, 40)
        self.allocate({})
        for folder in folders:
            link(root / "sys/class/rngd_mgmt" / folder.name, folder)

    def sense(self, celsius: float, watts: float, throttle: int = 0) -> None:
        hwmon(
            self.pci, temp1_input=round(celsius * 1000), temp12_input=31000, power1_average=round(watts * 1e6)
        )
        write(self.mgmt, {"throttle_reason": f"Throttle reason = {throttle:#010x}"})

    def allocate(self, groups: Mapping[range, int]) -> None:
        """Each group of fused PEs, and the bytes that it uses. Their counters start at zero."""
        for pe, folder in enumerate(self.pes):
            group = next((group for group in groups if pe in group), None)
            if group is None:
                write(folder, {"metrics": b"", "alloc_status": b""})
                continue
            status = {
                "dram_capacity": len(group) * PE_MEMORY - SHARED_MEMORY,
                "dram_usage": groups[group] - 4096,
            }
            status |= {"shared_capacity": SHARED_MEMORY, "shared_usage": 4096}
            write(folder, {"alloc_status": "\n".join(f"{key}: {value:#x}" for key, value in status.items())})
            self.count(pe, 0, 0)
        occupancy = (int(any(pe in group for group in groups)) for pe in range(PES))
        write(self.mgmt, {"pe_occupancy": "\n".join(map(str, occupancy))})

    def count(self, pe: int, cycles: int, busy: int) -> None:
        write(self.pes[pe], {"metrics": f"CycleCount: {cycles:#x}\nTaskCycleCount: {busy:#x}"})


class Tenstorrent:
    def __init__(self, root: Path, number: int, address: str, card: str) -> None:
        blackhole = card.startswith("p")
        self.pci = pci_device(root, address, 0x1E52, 0xB140 if blackhole else 0x401E, "tenstorrent")
        self.own = self.pci / f"tenstorrent/tenstorrent!{number}"
        pcie_link(self.pci, 32 if blackhole else 16, 16)
        identity = {
            "tt_card_type": card,
            "tt_serial": f"{number + 1:016X}",
            "tt_asic_id": f"{0xDE70 + number:016X}",
        }
        clocks = {"tt_aiclk": 1350 if blackhole else 1000, "tt_axiclk": 900, "tt_arcclk": 540}
        write(self.own, {**identity, **clocks, "tt_fw_bundle_ver": "19.4.0.0", "tt_heartbeat": 1})
        write(self.own / "pcie_perf_counters", {f"{name}{noc}": 0 for name in FLIT_COUNTERS for noc in "01"})
        one = "" if blackhole else "1"
        hwmon(self.pci, temp1_label=f"asic{one}_temp", in0_label=f"vcore{one}", curr1_label=f"current{one}")
        hwmon(self.pci, temp1_max=90_000, power1_max=(150 if blackhole else 100) * 10**6, in0_input=800)
        self.sense(45, 40)
        if blackhole:
            hwmon(self.pci, fan1_input=1900, fan1_label="fan_rpm")
            write(self.own, {"tt_therm_trip_count": 0})

    def sense(self, celsius: float, watts: float) -> None:
        hwmon(
            self.pci,
            temp1_input=round(celsius * 1000),
            power1_input=round(watts * 1e6),
            curr1_input=round(watts * 1250),
        )


def process(root: Path, pid: int, *, pod: str = "", slurm_job: int = 0, nodes: Sequence[str] = ()) -> Path:
    """A process of a pod, given as namespace/name, or of a job. Its nodes are open from descriptor 3 on."""
    folder, container, uid = root / f"proc/{pid}", f"{pid:064x}", str(uuid.UUID(int=pid))
    if pod:
        namespace, _, name = pod.partition("/")
        cgroup = f"/kubepods.slice/kubepods-pod{uid.replace('-', '_')}.slice/cri-containerd-{container}.scope"
        write(root, {f"var/log/containers/{name}_{namespace}_main-{container}.log": b""})
    else:
        cgroup = (
            f"/system.slice/slurmstepd.scope/job_{slurm_job}/step_0/user/task_0"
            if slurm_job
            else "/user.slice"
        )
    write(folder, {"cgroup": f"0::{cgroup}"})
    (folder / "fd").mkdir(exist_ok=True)
    for fd, node in enumerate(nodes, 3):
        (folder / f"fd/{fd}").symlink_to(node)
    return folder


def drm_client(
    folder: Path, address: str, client: int, busy_seconds: float, memory: int, fd: int = 3
) -> None:
    fields = {"pdev": address, "client-id": client, "memory-vram": f"{memory >> 10} KiB"}
    fields["engine-compute"] = f"{round(busy_seconds * 1e9)} ns"
    write(folder, {f"fdinfo/{fd}": "\n".join(f"drm-{key}:\t{value}" for key, value in fields.items())})


def rdma_port(root: Path, name: str, address: str, rate: int | None = 400, driver: str = "mlx5_core") -> Path:
    """A ConnectX-7 with one InfiniBand port, which is down if it has no rate. Returns the port's folder."""
    function = pci_device(root, address, 0x15B3, 0x1021, driver, 0x020700)
    folder = function / "infiniband" / name
    write(folder, {"node_guid": f"a088:c203:00{address[5:7]}:0001", "board_id": "MT_0000000838"})
    state = {
        "state": "4: ACTIVE" if rate else "1: DOWN",
        "rate": f"{rate or 10} Gb/sec (4X NDR)",
        "link_layer": "InfiniBand",
    }
    write(
        folder / "ports/1",
        state | {f"counters/{name}": 0 for name in ("link_downed", "symbol_error", "port_rcv_errors")},
    )
    link(folder / "device", function)
    link(root / "sys/class/infiniband" / name, folder)
    return folder / "ports/1"
