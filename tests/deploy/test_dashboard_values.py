"""The dashboards' figures and the recording rules on the simulated month, against its truth and against `report`."""

import json
import re
from collections import Counter
from urllib.parse import urlencode

import pytest
import yaml

from tests.support import needs
from tests.support.dashboards import ask
from tests.support.month import DAY, DEVICES, H100, HOUR, POLL, RADEON, START, WATTS, iso
from tests.support.running import get, run

pytestmark = pytest.mark.xdist_group("month")
RATES = {"__rate_interval": f"{4 * POLL}s"}
# The first two begin in a gap in the scrapes, and the third while an exporter is stopped. All span restarts.
RANGES = [(0, 29), (8.9, 19), (21, 27.5), (4.3, 7.7)]
ranges = pytest.mark.parametrize(
    ("start", "end"),
    [(START + round(a * DAY) // POLL * POLL, START + round(b * DAY) // POLL * POLL) for a, b in RANGES],
    ids=map(str, RANGES),
)


def figure(month, *question, **chosen):
    (((_, value),),) = ask(month.server, *question, **RATES, **chosen)
    return value


def by(rows, *labels):
    return {"".join(own.get(name, "") for name in labels): value for own, value in rows}


@ranges
def test_each_jobs_hours_waste_share_and_energy_are_the_truth(month, start, end):
    answers = ask(month.server, "workloads", "By job or pod, the most wasted first", start, end)
    wasted, hours, busy, kwh = (by(rows, "slurm_job", "pod") for rows in answers)
    jobs = [one for one in month.runs if not one.is_pod]
    assert sum(one.start < start < one.end for one in jobs) > 1
    for one in jobs:
        assert hours.get(one.name, 0) == pytest.approx(one.hours(start, end), abs=0.01), one
    # These ran while the exporter did.
    watched = [
        one for one in jobs if one.model == H100 and one.hours(start, end) > 5 and not one.spans_a_stop
    ]
    assert watched
    for one in watched:
        assert busy[one.name] == pytest.approx(one.busy, abs=0.01)
        assert wasted[one.name] == pytest.approx(one.hours(start, end) * (1 - one.busy), abs=POLL / HOUR)
        assert kwh[one.name] == pytest.approx(
            one.hours(start, end) * WATTS[H100] / 1000, abs=WATTS[H100] * POLL / 3.6e6
        )


@ranges
def test_the_totals_and_groups_are_those_of_the_report(month, start, end):
    flags = "--prometheus", month.server.url, "--format=json", "--since", iso(start), "--until", iso(end)
    report = json.loads(run("report", *flags).stdout)
    for name in ("workloads", "job"):
        assert figure(month, name, "Device-hours", start, end) == pytest.approx(
            report["device_hours"], rel=0.002
        )
        for title, field in (("Wasted device-hours", "wasted_hours"), ("Energy", "energy_kwh")):
            assert figure(month, name, title, start, end) == pytest.approx(report[field], rel=0.01)
        assert figure(month, name, "Busy", start, end) == pytest.approx(1 - report["idle_share"], abs=0.01)
    groups, users = Counter(), Counter()
    for row in report["holders"]:
        groups[row["account"] or row["namespace"]] += row["device_hours"]
        users.update({row["user"]: row["device_hours"]} if row["user"] else {})
    for title, labels, truth in (
        ("By account or namespace", ("account", "namespace"), groups),
        ("By user", ("user",), users),
    ):
        found = by(ask(month.server, "workloads", title, start, end)[0], *labels)
        assert +Counter(found) == pytest.approx(+truth, rel=0.002, abs=0.3)


def test_a_job_that_has_ended_keeps_its_figures(month):
    one = next(
        one
        for one in month.runs
        if one.busy == 0.9 and one.hours() > 20 and one.start > START and not one.spans_a_stop
    )
    question = {"start": START, "end": START + 29 * DAY, "slurm_job": one.name}
    assert figure(month, "job", "Device-hours", **question) == pytest.approx(one.hours(), abs=0.01)
    clock, _, busy, _, watts, _ = ask(month.server, "job", "Its devices, the lowest clock first", **question)
    assert [rows[0][1] for rows in (clock, busy, watts)] == pytest.approx(
        [1980e6, 0.9, WATTS[H100]], rel=0.03
    )
    (verdicts,) = ask(month.server, "job", "Device-hours by verdict", **question)
    assert sum(hours for _, hours in verdicts) == pytest.approx(one.hours(), abs=POLL / HOUR)


def steady(month, day):
    """The first scrape of a day around which no holder comes or goes, and the runs then."""
    edges = [edge for one in month.runs for edge in (one.start, one.end)]
    times = range(START + day * DAY, START + (day + 1) * DAY, POLL)
    now = next(now for now in times if not any(now - 5 * POLL < edge <= now for edge in edges))
    return now, [one for one in month.runs if one.start < now < one.end]


@pytest.mark.parametrize(("day", "lost"), [(2, 0), (15, 0), (24, 1)])
def test_the_fleets_capacity_is_the_truth(month, day, lost):
    now, runs = steady(month, day)
    held = sum(one.share for one in runs)
    found = {
        title: figure(month, "fleet", title, now - HOUR, now)
        for title in (
            "Devices",
            "Held",
            "Free",
            "Out of service",
            "Devices failed",
            "Nodes failed",
            "Nodes down",
            "Power",
        )
    }
    assert found == pytest.approx(
        {"Devices": DEVICES, "Held": held, "Free": DEVICES - held - lost, "Nodes down": 0}
        | dict.fromkeys(("Out of service", "Devices failed", "Nodes failed"), lost)
        | {"Power": sum(WATTS.values()) + 2 * WATTS[H100] + WATTS[RADEON] * (1 - lost)},
        abs=0.01,
    )
    nvidia = [one for one in runs if not one.is_pod]
    used, wasted = (
        figure(month, "fleet", title, now - HOUR, now, vendor="nvidia") for title in ("Used", "Wasted")
    )
    assert (used, wasted) == pytest.approx(
        (sum(one.busy for one in nvidia), sum(one.share * (1 - one.busy) for one in nvidia)), abs=0.01
    )
    (groups,), truth = ask(month.server, "workloads", "Devices held", now - HOUR, now), Counter()
    for one in runs:
        truth[one.group] += one.share
    assert by(groups, "group") == pytest.approx(truth, abs=0.01)


def test_the_fleets_energy_is_the_truth(month):
    start, end = START + 12 * DAY, START + 17 * DAY
    watts = sum(WATTS.values()) + 2 * WATTS[H100] + WATTS[RADEON]
    assert figure(month, "fleet", "Energy in this range", start, end) == pytest.approx(
        watts * 5 * 24 / 1000, rel=0.001
    )


@pytest.mark.parametrize("day", [2, 15])
def test_the_recording_rules_give_each_holders_share_utilization_and_power(month, day):
    """Each rule is asked as a query, with the rules that it reads written out, and its window as wide as four scrapes."""
    (group,) = yaml.safe_load((needs.PROJECT / "deploy/prometheus/recording.yaml").read_text())["groups"]
    now, runs = steady(month, day)
    rules = {}
    for rule in group["rules"]:
        text = rule["expr"].replace("[5m]", f"[{4 * POLL}s]")
        rules[rule["record"]] = re.sub(r"\w+:\w+:\w+", lambda match: f"({rules[match[0]]})", text)

    def recorded(name):
        body = get(f"{month.server.url}/api/v1/query?{urlencode({'query': rules[name], 'time': now})}")[2]
        rows = [(row["metric"], float(row["value"][1])) for row in json.loads(body)["data"]["result"]]
        return {name: value for name, value in by(rows, "slurm_job", "pod").items() if value}

    assert recorded("holder_device:accel_allocation:share") == pytest.approx(
        {one.name: one.share for one in runs}, abs=0.001
    )
    assert recorded("holder:accel_energy_joules:rate5m") == pytest.approx(
        {one.name: one.share * WATTS[one.model] for one in runs}, rel=0.01
    )
    busy = recorded("holder:accel_utilization:avg_ratio_rate5m")
    assert {name: busy[name] for name in busy if name.isdigit()} == pytest.approx(
        {one.name: one.busy for one in runs if one.busy}
    )
