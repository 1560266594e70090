"""Device: is it well, and what holds it back?"""

from panels import Row, bars, board, graph, listing, scatter, timeline, variable, word
from queries import JOBS, RATE, ranked

WHOLE = 'partition=""'


def own(family, *matchers):
    return f"accel_{family}{{" + ", ".join(('instance="$instance"', 'device="$device"', *matchers)) + "}"


def rate(family):
    return f"rate({own(family)}{RATE})"


def recent(family):
    return f"increase({own(family)}{RATE})"


def now():
    finding = ["level", "finding", "action", "hit", "command"]
    holder = ["partition", "namespace", "pod", *JOBS, "user", "process", "unit"]
    findings = (
        own("device_finding", 'level="LEVEL"') + ' or accel_node_finding{instance="$instance", level="LEVEL"}'
    )
    down = 'label_replace(up{instance="$instance"} == 0, "level", "down", "", "") + 1'
    # A device in partitions has a verdict for each of them.
    decided = own("bottleneck", 'kind!="unknown"')
    verdicts = f"max by (kind) ({decided}) or on () max by (kind) ({own('bottleneck')})"
    no_cause = f'label_replace(max({own("bottleneck")}), "reason", "none seen", "", "")'
    cause = f"max by (reason) ({own('bottleneck_reason')}) or on () {no_cause}"
    identity = f"topk(1, {own('device_info')} or on () last_over_time({own('device_info')}[$__range]))"
    return Row(
        "Is it well, and what holds it back",
        word("Device", "{{name}}: {{model}}", identity, 8),
        word("Health", "{{level}}", f"{own('device_health')} or {down}", 4),
        word("State", "{{state}}", f"{own('device_state')} == 1", 3),
        word("Verdict", "{{kind}}", verdicts, 5),
        word("Cause", "{{reason}}", cause, 4),
        listing(
            "Findings of the device and its node",
            ranked(f"max by ({', '.join(finding)}) ({findings})"),
            finding,
            width=14,
            height=5,
            empty="None.",
        ),
        listing(
            "Held by",
            f"max by ({', '.join(holder)}) ({own('allocation_info')})",
            holder,
            width=10,
            height=5,
            empty="Nobody.",
        ),
        timeline("Health over time", "{{level}}", own("device_health")),
        timeline("Verdict over time", "{{kind}}", f"max by (kind) ({own('bottleneck')})"),
        graph("Utilization", "percentunit", {"busy {{partition}}": rate("busy_seconds_total")}, 6, height=7),
        graph(
            "Memory",
            "bytes",
            {"used {{partition}}": own("memory_used_bytes"), "total": own("memory_total_bytes", WHOLE)},
            6,
            height=7,
        ),
        graph(
            "Power",
            "watt",
            {"drawn": rate("energy_joules_total"), "limit": own("power_limit_watts")},
            6,
            height=7,
        ),
        graph("Temperature", "celsius", {"{{sensor}}": own("temperature_celsius")}, 6, height=7),
    )


def details():
    facts = ["vendor", "architecture", "uuid", "serial", "driver_version", "firmware_version", "numa_node"]
    units = {
        "PE {{pe}}": own("pe_utilization_ratio"),
        "{{block}}": rate("block_busy_seconds_total"),
        "{{pipe}} {{partition}}": own("pipe_active_ratio"),
        "SM {{partition}}": own("nvidia_sm_active_ratio"),
        "video {{engine}}": own("video_busy_ratio"),
    }
    errors = {
        "PCIe {{type}}": recent("pcie_errors_total"),
        "AER {{severity}}": recent("pcie_aer_errors_total"),
        "link {{type}}": recent("link_errors_total"),
        "ECC {{type}}": recent("ecc_errors_total"),
        "XID {{code}}": f"{recent('nvidia_xid_errors_total')} and {own('nvidia_xid_errors_total')} > 0",
    }
    return Row(
        "Its parts, clocks and errors",
        graph("Processing elements, perf blocks and pipes", "percentunit", units, 8),
        graph("Clocks", "hertz", {"{{domain}}": own("clock_hertz")}, 8),
        graph("New errors", "none", errors, 8),
        listing("Identity", f"max by ({', '.join(facts)}) ({own('device_info')})", facts, height=4),
    )


def roofline():
    delivered = f"({own('compute_delivered_ratio', WHOLE)} > 0)"
    intensity = f"{delivered} / ({own('memory_bandwidth_ratio', WHOLE)} > 0)"
    peak = own("roofline_memory_bytes_per_second", WHOLE)
    return Row(
        "Roofline: NVIDIA from Hopper on, and AMD",
        scatter(
            "Place on the roofline",
            intensity,
            delivered,
            description="One point for each moment. Intensity is a multiple of the ridge point.",
        ),
        graph(
            "MFU, and the share of each ceiling in use",
            "percentunit",
            {
                "MFU {{partition}}": rate("compute_delivered_seconds_total"),
                "{{ceiling}} {{partition}}": own("roofline_used_ratio"),
            },
            description="MFU is the arithmetic that the hardware did, as a share of the data sheet's peak.",
        ),
        graph(
            "Memory bandwidth",
            "Bps",
            {"peak": peak, "in use": f"{peak} * {own('memory_bandwidth_ratio', WHOLE)}"},
            8,
        ),
        bars("Dense peak", "flops", {"{{precision}}": own("roofline_peak_flops", WHOLE)}, 8),
        bars("Ridge point, FLOP per byte", "none", {"{{precision}}": own("roofline_ridge_flop_per_byte")}, 8),
        closed=True,
    )


def links():
    traffic = {
        "PCIe {{direction}}": rate("pcie_bytes_total"),
        "NVLink or XGMI {{direction}}": f"sum by (direction) ({rate('link_bytes_total')})",
    }
    repairs = {
        "pages {{status}}": own("retired_pages"),
        "rows remapped, {{type}}": own("nvidia_remapped_rows"),
    }
    return Row(
        "Links, throttling, repairs and sensors: as far as the vendor gives them",
        graph("Traffic", "Bps", traffic, 8),
        graph("PCIe lanes", "none", {"in use": own("pcie_lanes"), "on the device": own("pcie_max_lanes")}, 8),
        graph("Time throttled", "percentunit", {"{{reason}}": rate("throttled_seconds_total")}, 8),
        graph("Memory repairs", "none", repairs, 8),
        graph("Fans", "rotrpm", {"fan {{fan}}": own("fan_speed_rpm")}, 8),
        graph("Voltage", "volt", {"{{rail}}": own("voltage_volts")}, 8),
        closed=True,
    )


def counters():
    return Row(
        "Event counters: AMD, when they are switched on",
        graph("Operations", "flops", {"{{precision}} {{partition}}": rate("flop_total")}, 8),
        graph(
            "Memory traffic", "Bps", {"{{direction}} {{partition}}": rate("memory_traffic_bytes_total")}, 8
        ),
        graph("Block events", "cps", {"{{event}} {{partition}}": rate("block_events_total")}, 8),
        closed=True,
    )


def device():
    return board(
        "accel-device",
        "Accelerators / Device",
        "Whether one device is well, and what holds it back.",
        [
            variable("instance", "Node", "accel_device_info", many=False),
            variable("device", "Device", 'accel_device_info{instance="$instance"}', many=False),
        ],
        now(),
        details(),
        roofline(),
        links(),
        counters(),
    )
