"""A Jetson under JetPack 6. The files are those that jetson-stats 7.2 reads, and Linux's `ina3221`."""

from exporter.demo import tree

GPU = "17000000.gpu"
# By the monitor's channel: label, mV and mA.
NANO_RAILS = [[("VDD_IN", 4992, 2232), ("VDD_CPU_GPU_CV", 4984, 1008), ("VDD_SOC", 4984, 504)]]
AGX_RAILS = [
    [("VDD_GPU_SOC", 19000, 1800), ("VDD_CPU_CV", 19000, 140), ("VIN_SYS_5V0", 5000, 1540)],
    [("NC", 0, 0), ("VDDQ_VDD2_1V8AO", 5000, 520), ("NC", 0, 0)],
]
ZONES = {"cpu-thermal": 61_500, "gpu-thermal": 59_125, "cv0-thermal": -256_000, "tj-thermal": 61_500}


def module(root, part="p3768-0000+p3767-0005-super", rails=NANO_RAILS):
    """Returns the folders of the GPU and of the thermal zones."""
    node = root / f"sys/firmware/devicetree/base/bus@0/gpu@{GPU[:8]}"
    tree.write(node, {"name": b"gpu\0", "compatible": b"nvidia,ga10b\0"})
    identity = {"model": b"NVIDIA Jetson Developer Kit\0", "serial-number": b"1421622045678\0"}
    tree.write(node.parent.parent, identity | {"compatible": f"nvidia,{part}\0nvidia,tegra234\0".encode()})
    gpu = root / f"sys/devices/platform/bus@0/{GPU}"
    tree.write(
        gpu, {"load": 874, f"devfreq/{GPU}/cur_freq": 918_000_000, f"devfreq/{GPU}/max_freq": 1_020_000_000}
    )
    tree.link(gpu / "of_node", node)
    tree.link(gpu / f"devfreq/{GPU}/device", gpu)
    tree.link(root / f"sys/class/devfreq/{GPU}", gpu / f"devfreq/{GPU}")
    thermal = root / "sys/devices/virtual/thermal"
    for number, (kind, millidegrees) in enumerate(ZONES.items()):
        trips = {"trip_point_0_type": "passive", "trip_point_0_temp": 99_000}
        trips |= {"trip_point_1_type": "critical", "trip_point_1_temp": 104_500}
        tree.write(thermal / f"thermal_zone{number}", {"type": kind, "temp": millidegrees} | trips)
    for number, (kind, state) in enumerate(
        {"gpu-throttle-alert": 0, "hot-surface-alert": 1, "pwm-fan": 2}.items()
    ):
        tree.write(thermal / f"cooling_device{number}", {"type": kind, "cur_state": state})
    tree.link(root / "sys/class/thermal", thermal)
    for number, channels in enumerate(rails):
        monitor = root / f"sys/bus/i2c/devices/1-004{number}/hwmon/hwmon{number}"
        tree.write(monitor, {"name": "ina3221", "in7_label": "sum of shunt voltages", "in7_input": 30_000})
        tree.write(monitor.parent.parent, {"name": "ina3221"})
        for n, (label, volts, amperes) in enumerate(channels, 1):
            tree.write(monitor, {f"in{n}_label": label, f"in{n}_input": volts, f"curr{n}_input": amperes})
        tree.link(root / f"sys/class/hwmon/hwmon{number}", monitor)
    others = {"hwmon5/name": "pwmfan", "hwmon5/pwm1": 102, "hwmon6/name": "pwm_tach", "hwmon6/rpm": 2310}
    others |= {"hwmon7/name": "soctherm_oc", "hwmon7/oc1_event_cnt": 0, "hwmon7/oc3_event_cnt": 379}
    tree.write(root / "sys/class/hwmon", others)
    tree.write(
        root,
        {
            "proc/meminfo": "MemTotal: 7802816 kB\nMemFree: 1000 kB\nMemAvailable: 2802816 kB",
            "sys/module/nvgpu/refcnt": 1,
        },
    )
    return gpu, thermal
