"""Workloads: who used and wasted what? The figures are those of `accel-exporter report`."""

from panels import Row, bars, board, graph, listing, number, variable
from queries import DEVICE, HOLDER, JOBS, RATE, Accounts, listed, named

NODE = 'instance=~"$instance"'
SCOPE = f'{NODE}, namespace=~"$namespace"'
ACCOUNTS = Accounts(SCOPE)
SPLIT = "A partition counts by its size, and a shared device is split among its holders."


def usage(title, columns, width, most_wasted_first=False):
    by = ", ".join(columns)
    hours, wasted = ACCOUNTS.hours(by), ACCOUNTS.wasted_hours(by)
    figures = {"Device-hours": ("none", hours), "Wasted": ("none", wasted)}
    figures = dict(reversed(figures.items())) if most_wasted_first else figures
    figures |= {
        "Busy": ("percentunit", ACCOUNTS.busy_share(by)),
        "kWh": ("none", ACCOUNTS.kilowatt_hours(by)),
    }
    if columns == ["user"]:
        # Pods have no user.
        figures = {
            name: (unit, f"{query} unless on (user) vector(0)") for name, (unit, query) in figures.items()
        }
    return listing(title, figures, columns, width=width, description=SPLIT, empty="None in this range.")


def who():
    return Row(
        "Who used and wasted what, in this range",
        number("Device-hours", "none", ACCOUNTS.hours(), 6, f"Of jobs and pods. {SPLIT}").no_value(
            "No job or pod"
        ),
        number("Wasted device-hours", "none", ACCOUNTS.wasted_hours(), 6, "Held, and idle or stalled."),
        number("Busy", "percentunit", ACCOUNTS.busy_share(), 6),
        number("Energy", "kwatth", ACCOUNTS.kilowatt_hours(), 6),
        usage("By account or namespace", ["account", "namespace"], 12),
        usage("By user", ["user"], 12),
        usage(
            "By job or pod, the most wasted first",
            [*JOBS, "user", "namespace", "pod"],
            24,
            most_wasted_first=True,
        ),
    )


def over_time():
    legend = "{{group}}"

    def by_group(by_holder):
        joined = f'label_join({listed(by_holder)}, "group", "", "account", "namespace")'
        return f'sum by (group) (label_replace({joined}, "group", "no account", "group", ""))'

    rows = f"max by ({DEVICE}, partition, {HOLDER}) (accel_allocation_info{{{SCOPE}}})"
    return Row(
        "Over time, and now",
        graph(
            "Devices held",
            "none",
            {legend: by_group(ACCOUNTS.devices_now(f"account, {HOLDER}"))},
            stacked=True,
            description=SPLIT,
        ),
        graph(
            "Power",
            "watt",
            {legend: by_group(ACCOUNTS.now("energy_joules_total", by=f"account, {HOLDER}"))},
            stacked=True,
        ),
        listing(
            "Holders",
            named(listed(rows)),
            ["namespace", "pod", *JOBS, "instance", "device", "partition", "vendor", "name", "model"],
            empty="Nobody holds a device now.",
        ),
    )


def work_meters():
    def most(query):
        return {"{{run}}": f"topk(10, {query})"}

    return Row(
        "Work meters, where jobs write them",
        graph(
            "Work rate",
            "flops",
            {"{{run}}": f"sum by (run) (rate(accel_work_flop_total{{{NODE}}}{RATE}))"},
            6,
        ),
        bars("FLOP", "short", most(f"sum by (run) (accel_work_flop_total{{{NODE}}})"), 6),
        bars("NoC bytes", "bytes", most(f"sum by (run) (accel_work_noc_bytes_total{{{NODE}}})"), 6),
        bars(
            "FLOP per byte", "none", most(f"avg by (run) (accel_work_intensity_flop_per_byte{{{NODE}}})"), 6
        ),
        closed=True,
    )


def workloads():
    return board(
        "accel-workloads",
        "Accelerators / Workloads",
        "Who used and wasted what.",
        [
            variable("instance", "Node", "accel_exporter_build_info"),
            variable("namespace", "Namespace", "accel_workload_allocated_seconds_total"),
        ],
        who(),
        over_time(),
        work_meters(),
    )
