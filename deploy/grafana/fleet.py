"""Fleet: what needs me now, and where does the capacity go?"""

from panels import Row, bars, board, count, graph, listing, number, variable
from queries import DEVICE, HOLDER, JOBS, RATE, Accounts, named, ranked

NODE = 'instance=~"$instance"'
SCOPE = f'{NODE}, vendor=~"$vendor"'
WHOLE = f'{{{SCOPE}, partition=""}}'
NAMED = "{{instance}} {{name}}"
ACCOUNTS = Accounts(SCOPE)


def once_seen(series):
    return f"(last_over_time({series}[1d] @ end()) or last_over_time({series}[$__range] @ end()))"


# A target is ours if it has served our series, or if its job has our name.
DOWN = (
    f"max by (instance) ((up{{{NODE}}} == 0 and on (job, instance) {once_seen(f'accel_exporter_build_info{{{NODE}}}')}) "
    f'or up{{{NODE}, job=~".*accel-exporter.*"}} == 0)'
)
UNREACHABLE = f"max by ({DEVICE}) ({once_seen(f'accel_device_up{WHOLE}')} and on (instance) {DOWN})"
DEVICES = f"(max by ({DEVICE}) (accel_device_up{WHOLE}) or {UNREACHABLE})"


def at_level(level):
    return f'accel_device_health{{{SCOPE}, level="{level}"}}'


def labelled(expression, **labels):
    for name, value in labels.items():
        expression = f'label_replace({expression}, "{name}", "{value}", "", "")'
    return expression


def zero(expression):
    """Nothing counts as 0 only while there is a fleet."""
    return f"({expression} or 0 * count({DEVICES}))"


def needs_you():
    columns = ["level", "instance", "device", "port", "finding", "action", "serial", "hit"]
    found = f'accel_device_finding{{{SCOPE}, level="LEVEL"}} or accel_node_finding{{{NODE}, level="LEVEL"}}'
    findings = f"max by ({', '.join(columns)}) ({found})"
    down = labelled(f"{DOWN} + 4", level="down", finding="it cannot be scraped")
    states = f"topk by ({DEVICE}) (1, accel_device_state{WHOLE} == 1)"
    unknown = f"{at_level('unknown')} * on ({DEVICE}) group_left (state) {states}"
    unknown = f'label_replace({unknown}, "finding", "its state is $1", "state", "(.*)")'
    unknown = f"max by (instance, device, level, finding) ({unknown})"
    failed_nodes = f'accel_node_health{{{NODE}, level="failed"}}'
    stalled = f'max by ({DEVICE}) (accel_bottleneck{{{SCOPE}, kind="stalled"}})'
    return Row(
        "What needs you now",
        count("Nodes down", zero(f"count({DOWN})"), "failed", "Their exporter cannot be scraped."),
        count("Nodes failed", zero(f"count({failed_nodes})"), "failed", "They should take no new work."),
        count("Devices failed", zero(f"count({at_level('failed')})"), "failed"),
        count("Devices degraded", zero(f"count({at_level('degraded')})"), "degraded"),
        count(
            "Devices unknown",
            zero(f"count({at_level('unknown')})"),
            "unknown",
            "Their health cannot be told.",
        ),
        count("Devices stalled", zero(f"count({stalled})"), "stalled", "They read as busy and do nothing."),
        listing(
            "What is wrong",
            f"{down} or {ranked(findings)} or {unknown}",
            columns,
            height=7,
            empty="No finding is reported, and no node is down.",
            description="The worst first. accel-exporter health on the node has the evidence.",
        ),
    )


def capacity():
    out = f"(max by ({DEVICE}) ({at_level('failed')}) or {UNREACHABLE})"

    def in_service(by_device):
        return zero(f"sum({by_device} unless on ({DEVICE}) {out})")

    # A device that works is not free, even if its holder is not known.
    unclaimed = (
        f"(max by ({DEVICE}) (accel_utilization_ratio{WHOLE} >= 0.05) unless {ACCOUNTS.devices_now(DEVICE)})"
    )
    held = in_service(f"({ACCOUNTS.devices_now(DEVICE)} or {unclaimed} ^ 0)")
    busy, idle = (
        in_service(ACCOUNTS.now("activity_seconds_total", f'activity="{name}"', by=DEVICE))
        for name in ("busy", "idle")
    )
    busy = f"({busy} + {in_service(unclaimed)})"
    stalled = in_service(ACCOUNTS.now("bottleneck_seconds_total", 'kind="stalled"', by=DEVICE))
    used, wasted = f"clamp_min({busy} - {stalled}, 0)", f"{idle} + {stalled}"
    lost = zero(f"count({out})")
    free = f"clamp_min(count({DEVICES}) - {held} - {lost}, 0)"
    parts = {"used": used, "wasted": wasted, "held, use not known": f"clamp_min({held} - {busy} - {idle}, 0)"}
    return Row(
        "Capacity, in devices",
        number("Devices", "none", f"count({DEVICES})", description="With those of nodes that are down."),
        number(
            "Held",
            "none",
            held,
            description="By a job, a pod or a service, or busy. A partition counts by its size.",
        ),
        number("Used", "none", used, description="Held and busy."),
        number("Wasted", "none", wasted, description="Held, and idle or stalled."),
        number("Free", "none", free),
        number("Out of service", "none", lost, description="Failed, or on a node that is down."),
        graph("Capacity", "none", parts | {"free": free, "out of service": lost}, stacked=True, height=7),
        graph(
            "What holds the devices back",
            "none",
            {"{{kind}}": f"count by (kind) (accel_bottleneck{WHOLE})"},
            stacked=True,
            height=7,
        ),
    )


def load():
    busy = f"rate(accel_busy_seconds_total{WHOLE}{RATE})"
    held_down = (
        f'rate(accel_throttled_seconds_total{{{SCOPE}, reason!~"power|current|other"}}[5m]) '
        f'or sum_over_time(accel_bottleneck{{{SCOPE}, partition="", kind="throttled"}}[5m]) '
        f"/ on ({DEVICE}) group_left () count_over_time(accel_device_up{WHOLE}[5m])"
    )
    return Row(
        "Load and power",
        number("Utilization", "percentunit", f"avg({busy})", 6, "Of the devices that report it."),
        number("Power", "watt", f"sum(accel_power_watts{WHOLE})", 6),
        number(
            "Energy in this range",
            "kwatth",
            f"sum(increase(accel_energy_joules_total{WHOLE}[$__range])) / 3.6e6",
            6,
        ),
        number("Hottest chip", "celsius", f'max(accel_temperature_celsius{{{SCOPE}, sensor="chip"}})', 6),
        graph("Utilization by vendor", "percentunit", {"{{vendor}}": f"avg by (vendor) ({busy})"}),
        graph(
            "Power by vendor",
            "watt",
            {"{{vendor}}": f"sum by (vendor) (rate(accel_energy_joules_total{WHOLE}{RATE}))"},
            stacked=True,
        ),
        bars(
            "Hottest devices",
            "celsius",
            {NAMED: named(f'topk(8, accel_temperature_celsius{{{SCOPE}, sensor="chip"}})')},
        ),
        bars(
            "Most throttled devices",
            "percentunit",
            {NAMED: named(f"topk(8, max by ({DEVICE}) ({held_down}) > 0)")},
            description="In the last five minutes, by any cause but the default power limit.",
            empty="None is throttled.",
        ),
    )


def devices():
    idle = (
        f"accel_allocation_info{{{SCOPE}}} and on ({DEVICE}, partition) "
        f"rate(accel_busy_seconds_total{{{SCOPE}}}[10m]) < 0.02"
    )
    health = named(f"max by ({DEVICE}, level) ({at_level('LEVEL')})")
    return Row(
        "Devices and holders",
        listing(
            "All devices",
            f"{labelled(f'{UNREACHABLE} * 0 + 4', level='down')} or {ranked(health)}",
            ["level", "instance", "device", "vendor", "name", "model"],
            height=10,
        ),
        listing(
            "Largest wasters",
            {
                "Wasted device-hours": (
                    "none",
                    f"topk(20, {ACCOUNTS.wasted_hours(f'{HOLDER}, user, account')})",
                )
            },
            [*JOBS, "user", "account", "namespace", "pod"],
            description="Held and idle, or stalled, in this range.",
            empty="No job or pod has held a device.",
        ),
        listing(
            "Allocated but idle",
            f"max by ({DEVICE}, model, partition, {HOLDER}) ({named(idle)})",
            ["instance", "device", "partition", "vendor", "model", "namespace", "pod", *JOBS],
            description="Held, and busy for under 2% of the last ten minutes.",
            empty="None.",
        ),
    )


def fleet():
    return board(
        "accel-fleet",
        "Accelerators / Fleet",
        "What needs you now, and where the capacity goes.",
        [
            variable("vendor", "Vendor", "accel_device_info"),
            variable("instance", "Node", 'accel_device_info{vendor=~"$vendor"}'),
        ],
        needs_you(),
        capacity(),
        load(),
        devices(),
    )
