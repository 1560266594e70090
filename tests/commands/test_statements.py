"""Prices, money and pages, on ledgers that are made of plain records."""

import json
import random
import re
import subprocess

import pytest

from tests.support import needs
from tests.support.ledgers import HOUR, collect, march, page, records
from tests.support.running import eventually, free_port, get, refusal, run
from tests.support.trees import job_record

MONTH = 31 * 24 * HOUR
LONG = "gpu-node-{:02}.rack-17.hall-b.cluster.example.org"
MARCH = "--since=2026-03-01T00:00Z", "--until=2026-04-01T00:00Z"


@pytest.fixture
def ledger(tmp_path, answering):
    def make(own, prices):
        address = answering(lambda path, body: (200, page(own, path)))[0]
        assert collect(tmp_path, address).returncode == 0
        (tmp_path / "prices").write_text(prices)
        return "--prices", tmp_path / "prices"

    return make


def with_figures(own, **shares):
    return [
        one | {"figures": one["figures"] | {name: share * one["seconds"] for name, share in shares.items()}}
        for one in own
    ]


def test_rows_add_up_to_the_rounded_total_in_every_view_and_none_is_a_hundredth_off(ledger, tmp_path):
    dice = random.Random(1)
    lengths = [dice.randrange(1, 40) for _ in range(300)]
    own = [
        one
        for job, length in enumerate(lengths, 1)
        for one in records(job, 40 * job, 40 * job + length, account=f"a{job % 25}")
    ]
    priced = ledger(with_figures(own, idle_seconds=1, busy_seconds=0), "models: {H100: 1.37}")
    for flags in ((), ("--by=account",), ("--by=day,account",)):
        found = march(tmp_path, *priced, *flags, status=3)
        rows = found.get("holders") or found["groups"]
        assert found["cost"] == round(1.37 * sum(lengths) / HOUR, 2)
        for field in ("cost", "wasted_cost"):
            assert sum(round(100 * row[field]) for row in rows) == round(100 * found[field])
        assert all(
            abs(row["cost"] - 1.37 * row["device_hours"]) < 0.01 and row["wasted_cost"] <= row["cost"]
            for row in rows
        )


def test_stalled_time_costs_as_idle_time_does_and_underfed_hours_stand_beside_it(ledger, tmp_path):
    shares = {
        "busy_seconds": 0.9,
        "idle_seconds": 0.1,
        "verdict:stalled": 0.2,
        "verdict:underfed": 0.7,
        "verdict:idle": 0.1,
    }
    priced = ledger(with_figures(records(1, 0, 100 * HOUR), **shares), "currency: EUR\nmodels: {H100: 2}")
    assert [march(tmp_path, *priced, *flags)["wasted_cost"] for flags in ((), ("--job=1",))] == [60, 60]
    text = run("report", "--ledger", tmp_path / "ledger", *MARCH, *priced, "--by=account").stdout
    heads, values = (re.split("  +", line) for line in text.splitlines()[3:5])
    assert {
        "Wasted hours": "30",
        "Underfed hours": "70",
        "Cost EUR": "200.00",
        "Wasted EUR": "60.00",
    }.items() <= dict(zip(heads, values, strict=True)).items()
    lines = run(
        "report", "--ledger", tmp_path / "ledger", *MARCH, *priced, "--job=1", "--format=summary"
    ).stdout.splitlines()
    assert lines[:3] == [
        "Job 1 (1 node) took 4.17 d on 1 x H100",
        "  Held:   100 device-hours, of them 30 idle or stalled and 70 underfed",
        "  Cost:   200.00 EUR, of which 60.00 wasted",
    ]


def test_a_slot_that_gets_another_model_and_planned_work_are_in_the_capacity(ledger, tmp_path, monkeypatch):
    monkeypatch.setenv("TZ", "UTC")
    work = [one | {"kind": "maintenance"} for one in records(0, 10 * HOUR, 12 * HOUR, model="A100")]
    ledger(
        [
            *records(0, 0, HOUR, model=""),
            *records(1, HOUR, 10 * HOUR, model="A100"),
            *work,
            *records(0, 12 * HOUR, 30 * HOUR),
        ],
        "",
    )
    found = json.loads(
        run(
            "report",
            "--ledger",
            tmp_path / "ledger",
            MARCH[0],
            "--until=2026-03-02T06:00Z",
            "--capacity",
            "--format=json",
        ).stdout
    )
    names = (
        "day",
        "held_hours",
        "used_hours",
        "free_hours",
        "maintenance_hours",
        "none_free_hours",
        "peak_held",
    )
    assert [(one["model"], *map(day.get, names)) for one in found["models"] for day in one["days"]] == [
        ("A100", "2026-03-01", 9, None, 1, 2, 11, 1),
        ("H100", "2026-03-01", 0, 0, 12, 0, 0, 0),
        ("H100", "2026-03-02", 0, 0, 6, 0, 0, 0),
    ]


def test_a_node_gives_only_the_job_that_is_asked_for_and_a_summary_names_a_node_that_did_not_answer(
    root, gpus, daemon, tmp_path
):
    gpus.add(minor=0), gpus.add(minor=1)
    ends = [job_record(root, job, gpu, restarts=int(gpu)) for job, gpu in ((7, "0"), (70, "1"))]
    (tmp_path / "token").write_text("secret")
    exporter = daemon("--state.directory", tmp_path / "state", "--usage.token-file", tmp_path / "token")

    def given(query):
        body = get(f"{exporter.url}/api/v1/usage{query}", {"Authorization": "Bearer secret"})[2]
        found = json.loads(body)["records"] if body.startswith(b"{") else []
        return {(one.get("holder", {}).get("slurm_job"), "open" in one) for one in found}

    eventually(lambda: {("7", True), ("70", True)} <= given(""))
    assert {job for job, _ in given("?slurm_job=7")} == {"7"}
    for end in ends:
        end()
    eventually(lambda: {("7", False), ("70", False)} <= (every := given("")) and ("7", True) not in every)
    assert given("?slurm_job=7") == {("7", False)}
    gone = f"127.0.0.1:{free_port()}"
    flags = "report", "--job=7", "--format=summary", "--usage.token-file", tmp_path / "token"
    said = " ".join(run(*flags, f"--nodes=127.0.0.1:{exporter.port},{gone}").stdout.split())
    assert (said.startswith("Job 7 (1 node)"), f"1 node that never answered: http://{gone}" in said) == (
        True,
        True,
    ), said
    requeued = run("report", "--job=70", *flags[2:], f"--nodes=127.0.0.1:{exporter.port}").stdout
    assert ("requeued" in said, "requeued" in requeued) == (False, True)
    assert "none of them answered" in refusal(*flags, f"--nodes={gone}")


SMALLEST_TEXT = """() => Math.min(...[...document.querySelectorAll("body *")]
  .filter((node) => node.checkVisibility()).map((node) => parseFloat(getComputedStyle(node).fontSize)))"""


@pytest.mark.parametrize(
    "flags", ["--by=account", "--by=account,node,model,day", "--user=ada", "--job=1", "--capacity", ""]
)
def test_large_sums_and_long_names_are_whole_on_a4_and_on_a_phone(ledger, tmp_path, browser, flags):
    own = []
    for job in range(1, 26):
        account = f"department-of-computational-neuroscience-{job:02}" if job > 1 else ""
        for device in range(1 + 3 * (job == 1)):
            own += records(
                job, 0, (job + 9) * HOUR, LONG.format(job), device, "NVIDIA H100 80GB HBM3", account=account
            )
    shares = {
        "busy_seconds": 0.6,
        "idle_seconds": 0.4,
        "verdict:communication": 0.5,
        "verdict:underfed": 0.1,
        "verdict:idle": 0.4,
    }
    priced = ledger(
        with_figures(own, **shares),
        "currency: JPY\npue: 1.2\nco2_g_per_kwh: 400\nkwh: 30\nmodels: {'*H100*': 987654.32}",
    )
    asked = "report", "--ledger", tmp_path / "ledger", *MARCH, *priced, *flags.split()
    found = json.loads(run(*asked, "--format=json").stdout)
    run(*asked, "--output", tmp_path / "r.html")
    shown = browser((tmp_path / "r.html").as_uri(), viewport={"width": 360, "height": 740})
    assert (
        shown.evaluate("document.documentElement.scrollWidth") <= 360,
        shown.evaluate(SMALLEST_TEXT) >= 12,
    ) == (True, True)
    shown.pdf(path=tmp_path / "r.pdf", prefer_css_page_size=True)
    paper = subprocess.run(
        [needs.program("pdftotext"), "-raw", tmp_path / "r.pdf", "-"],
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    flowing = " ".join(paper.split())
    assert "the accelerators alone" in flowing
    if flags == "--capacity":
        assert (paper.count("\f"), "No whole one was free for" in flowing) == (1, True)
        return
    rows = found.get("groups") or found.get("holders") or found["devices"]
    listed = rows if flags else rows[:20]
    wanted = [f"{row[field]:,.2f}" for row in (found, *listed) for field in ("cost", "wasted_cost")]
    wanted += [] if flags else ["others", f"{sum(row['cost'] for row in rows[20:]):,.2f}"]
    assert [one for one in wanted if one not in paper.split()] == []
    assert "987654.32 JPY an hour, by the entry *H100*" in flowing
    assert ("(no account)" in flowing) == ("account" in flags)
    # No page was shrunk to fit its table.
    shown.emulate_media(media="print")
    shown.set_viewport_size({"width": 688, "height": 1000})
    assert shown.evaluate("document.documentElement.scrollWidth") <= 688


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pue: 1.2", "give both, or neither"),
        ("pue: 0.8\nco2_g_per_kwh: 200", "pue: expected a number >= 1"),
        ("pue: 1.2\nco2_g_per_kwh: 0.23", "looks like kilograms"),
        ("accounts: {art: {H100: 2}}", "accounts.art.H100: unknown key"),
        ("accounts: {art: {models: }}", "accounts.art.models: it is missing"),
        ("accounts: {art: {models: {a: 1}}, Art: {models: {a: 2}}}", "accounts.Art: given twice"),
        ("partitions: {debug: {models: {H100: '1,5'}}}", "partitions.debug.models.H100: expected a number"),
    ],
)
def test_a_mistake_in_the_prices_is_named(tmp_path, text, message):
    (tmp_path / "prices").write_text(f"models: {{H100: 1}}\n{text}")
    assert message in refusal("report", "--prices", tmp_path / "prices")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--capacity --prometheus=127.0.0.1:1", "give --by day,model"),
        ("--capacity --account=a", "whole nodes"),
        ("--by=day --since=500d", "400 days at most"),
        ("--format=summary", "goes with --job"),
        ("--job=1_2 --nodes=127.0.0.1:1", "own number"),
        ("--job=1 --nodes=127.0.0.1:1", "needs --usage.token-file"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(flags, message):
    assert message in refusal("report", *flags.split())
