"""Neuron devices, as `neuron_sysfs_metrics.c` of driver 2.24 and the release notes of 2.30 lay them out."""

from exporter.demo import tree

GIB = 1 << 30
STATUSES = (
    "success",
    "failure",
    "timeout",
    "hw_error",
    "hw_hbm_ue_error",
    "hw_nc_ue_error",
    "hw_dma_abort_error",
)


def device(root, index=0, *, name="Inferentia2", cores=2, version="2.30.2.0"):
    # An Inferentia's PCI class is "other system peripheral".
    tree.pci_device(root, f"0000:00:{0x1F - index:02x}.0", 0x1D0F, 0x7264, "neuron-driver", 0x088000)
    tree.write(root, {"sys/module/neuron/version": version, f"dev/neuron{index}": b""})
    files = {
        "info/architecture/device_name": name,
        "info/architecture/arch_type": "NDv3",
        "info/serial_number": f"19fcda00f5ff6eb{index}",
        "stats/power/utilization": "POWER_STATUS_VALID,1772000000,0.86,25.00,18.86",
        "stats/hardware/health_status/unhealthy_components": "",
    }
    for count in ("mem_ecc_uncorrected", "mem_ecc_repairable_uncorrected", "sram_ecc_uncorrected"):
        files[f"stats/hardware/{count}"] = 0
    files |= {"stats/hardware/mem_ecc_corrected": 2, "stats/hardware/sram_ecc_corrected": 1}
    folder = root / f"sys/devices/virtual/neuron_device/neuron{index}"
    tree.write(folder, files)
    for core in range(cores):
        counters = {f"status/{status}": 0 for status in STATUSES} | {"status/success": 100 + core}
        counters |= {
            "other_info/flop_count": 10**12,
            "other_info/nc_time_in_use": 0,
            "other_info/reset_fail_count": 0,
        }
        memory = "memory_usage/device_mem"
        count_on(
            folder,
            core,
            counters | {memory: 3 * GIB, f"{memory}/tensors": GIB, f"{memory}/constants": 2 * GIB},
        )
        tree.write(folder, {f"neuron_core{core}/stats/{memory}/peak": 9 * GIB})
    return folder


def count_on(folder, core, counters):
    for name, total in counters.items():
        tree.write(folder / f"neuron_core{core}/stats/{name}", {"total": total, "present": 7})
