"""`report`: reads its flags, chooses the source, and writes the form that was asked for."""

from __future__ import annotations

import argparse
import math
import sqlite3
from contextlib import AbstractContextManager
from typing import Any

from exporter.commands.report import question as questions
from exporter.commands.report.capacity import forms as capacity
from exporter.commands.report.cards import ranking
from exporter.commands.report.period import days
from exporter.commands.report.prometheus import gather as from_prometheus
from exporter.commands.report.question import GROUP_KEYS, Question
from exporter.commands.report.records import export, of_holders, of_job, of_nodes, reconcile, sacct
from exporter.commands.report.records.subject import Subject
from exporter.commands.shared import flags, forms, output, page, prometheus
from exporter.commands.shared.prometheus import Store
from exporter.ledger import file
from exporter.ledger.file import HOLDER_LABELS
from exporter.usage import money, summary, words
from exporter.usage.model import Report
from exporter.util.errors import UserError

FORMS = {"text": forms.as_text, "json": forms.as_json, "csv": forms.as_csv, "html": page.as_html}
SUMMARY = "summary"
# A priced report that lacks more than this share of its period ends with this status.
MOST_LACKING, INCOMPLETE = 0.01, 3


class _Once(argparse.Action):
    """The usual action keeps only the last value, which would bill for less than was asked."""

    def __call__(
        self, parser: argparse.ArgumentParser, given: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        if getattr(given, self.dest) not in (None, value):
            parser.error(f"{flag} is given twice, and takes one value")
        setattr(given, self.dest, value)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ledger",
        metavar="FILE",
        action=_Once,
        help="written by collect; with no source, this node's own records",
    )
    prometheus.add_flags(parser)
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument(
        "--job",
        metavar="ID",
        action=_Once,
        help="a Slurm, PBS or LSF job; a Slurm array, or its task as 123_4",
    )
    subject.add_argument("--devices", action="store_true", help="rank the devices by faults and slowness")
    subject.add_argument("--capacity", action="store_true", help="how each model's time divides, day by day")
    subject.add_argument("--namespace", metavar="NS", action=_Once)
    subject.add_argument(
        "--sacct",
        metavar="FILE",
        action=_Once,
        help="list the jobs that differ from sacct's; see docs/ledger.md",
    )
    subject.add_argument(
        "--export", action="store_true", help="write the period's records as CSV, for a warehouse"
    )
    parser.add_argument(
        "--pod", action=_Once, help="a pod of that namespace; a * stands for anything, as in trainer-*"
    )
    parser.add_argument(
        "--account", metavar="NAME", action=_Once, help="only this account's jobs, all of them listed"
    )
    parser.add_argument("--user", metavar="NAME", action=_Once, help="the same for a user")
    parser.add_argument(
        "--since", help="such as 36h, 2026-03 or 2026-03-01 (default: 30d for a job or pod, else 7d)"
    )
    parser.add_argument("--until", help="the same for the period's end (default: now)")
    parser.add_argument(
        "--top",
        metavar="N",
        type=flags.count,
        help="rows to show, or 0 for all (default: all, but 20 of a ranking or a job in text and HTML)",
    )
    parser.add_argument(
        "--by", metavar="KEY[,KEY]", action=_Once, help=f"totals by {', '.join(GROUP_KEYS)} or label:NAME"
    )
    parser.add_argument("--prices", metavar="FILE", action=_Once, help="add money; see docs/ledger.md")
    parser.add_argument(
        "--format",
        choices=(*FORMS, SUMMARY),
        type=str.lower,
        help="default: by the end of --output, else text",
    )
    parser.add_argument("--output", metavar="FILE", default="-")
    parser.add_argument(
        "--nodes", metavar="HOSTS", action=_Once, help="with --job, ask these nodes' daemons for its records"
    )
    parser.add_argument(
        "--usage.token-file", dest="usage_token_file", metavar="FILE", help="for --nodes: the daemons' token"
    )
    parser.add_argument(
        "--tls", action="store_true", help="use https for --nodes; each of the next flags implies it"
    )
    flags.add_tls(parser)
    parser.add_argument("--timeout", default="5m", help="for each query (default 5m)")
    for flag, help in (
        ("state.directory", "the daemon's, for this node's own records"),
        ("config.file", argparse.SUPPRESS),
    ):
        parser.add_argument(f"--{flag}", dest=flag, metavar="DIRECTORY", default=argparse.SUPPRESS, help=help)


def run(arguments: argparse.Namespace) -> int:
    form, question = arguments.format or output.format_of(arguments.output, FORMS), questions.read(arguments)
    _check_flags(arguments, question)
    store = prometheus.store_of(arguments, shares_certificates=arguments.nodes is not None)
    has_records = (
        arguments.ledger or arguments.nodes is not None or "state.directory" in arguments or not store
    )
    if arguments.capacity and not has_records:
        raise UserError(
            "--capacity needs --ledger FILE, since Prometheus' samples give no exact peak or free time. "
            "For the hours held and used, give --by day,model"
        )
    if arguments.devices:
        if not store:
            raise UserError("--devices needs --prometheus URL")
        text, gaps = ranking.write(
            store, prometheus.matchers(question.match), question.period, form, arguments.top
        )
        return _write(arguments, text, gaps if form == "csv" else [])
    if store and not (has_records or arguments.sacct or arguments.export):
        return _write_report(arguments, form, question, from_prometheus.report(store, question))
    with _records(arguments, question) as database:
        # A `collect` waits, so that every query sees the same records.
        database.execute("BEGIN")
        if not arguments.until:
            question = _until_the_last_record(database, question)
        if arguments.export:
            output.write(arguments.output, export.as_csv(database, question.period))
            output.confirm(arguments.output)
            return 0
        if arguments.capacity:
            found = capacity.read(Subject(database, question))
            notes = [*words.of_co2(question.prices), *found.gaps] if form == "csv" else []
            return _write(arguments, capacity.written(found, form), notes)
        if arguments.sacct:
            result = reconcile.compare(
                database,
                question,
                sacct.read(arguments.sacct),
                is_period_given=bool(arguments.since or arguments.until),
            )
            _write(arguments, reconcile.as_form(result, form), [])
            return int(bool(result.differences))
        report = _from_records(database, question)
        if arguments.nodes is not None:
            report.gaps += of_nodes.gaps(database)
    if store and question.is_about_one and form != SUMMARY:
        _add_curves(report, store, question)
    return _write_report(arguments, form, question, report)


def _check_flags(arguments: argparse.Namespace, question: Question) -> None:
    for flag in ("devices", "sacct", "export"):
        if vars(arguments)[flag] and (question.by or question.prices or question.pod or question.whose):
            raise UserError(f"--{flag} goes with none of --by, --prices, --pod, --account and --user")
    if arguments.capacity and (question.by or question.whose or question.match.keys() & HOLDER_LABELS):
        raise UserError(
            "--capacity is of whole nodes, and goes with none of --by, --account, --user and a holder's label"
        )
    if arguments.capacity:
        days(question.period)
    if arguments.format == SUMMARY and not question.is_about_one:
        raise UserError("--format summary goes with --job or --pod, and without --by")
    if arguments.nodes is not None and question.by:
        raise UserError("--nodes does not go with --by")
    if arguments.export and (question.match or arguments.format not in (None, "csv")):
        raise UserError("--export writes every record of the period, as CSV")
    if (arguments.ledger is not None) + (arguments.nodes is not None) + ("state.directory" in arguments) > 1:
        raise UserError("give either --ledger or --state.directory or --nodes")


def _records(arguments: argparse.Namespace, question: Question) -> AbstractContextManager[sqlite3.Connection]:
    if arguments.ledger is not None:
        return file.opened(arguments.ledger)
    if arguments.nodes is not None:
        return of_nodes.as_ledger(arguments, question.job)
    from exporter.commands.report.records import own

    return own.as_ledger(
        {flag: vars(arguments)[flag] for flag in ("state.directory", "config.file") if flag in arguments}
    )


def _until_the_last_record(database: sqlite3.Connection, question: Question) -> Question:
    """A node whose clock is ahead has records that end after now."""
    (last,) = database.execute(
        "SELECT max(last) FROM devices WHERE last < ?", (question.period.now + 86400,)
    ).fetchone()
    return question._replace(
        period=question.period._replace(end=max(question.period.end, math.ceil(last or 0)))
    )


def _from_records(database: sqlite3.Connection, question: Question) -> Report:
    subject = Subject(database, question)
    if (report := of_job.report(subject) if question.is_about_one else of_holders.report(subject)) is None:
        begins = subject.fleet.begins if question.period.start < subject.fleet.begins < math.inf else None
        raise UserError(
            ". ".join((question.nothing_held("the records", begins), *subject.fleet.gaps_of_nodes()))
        )
    report.simulated, report.prices = subject.simulated, question.prices
    return report


def _add_curves(report: Report, store: Store, question: Question) -> None:
    try:
        report.curves = from_prometheus.curves_of(store, question, report.start, report.end)
    except UserError as error:
        report.gaps.append(f"It has no curves: {error}.")


def _write_report(arguments: argparse.Namespace, form: str, question: Question, report: Report) -> int:
    money.settle(report)
    report.is_statement = bool(question.whose and report.holders)
    if report.prices and question.is_about_all and not question.match.keys() & HOLDER_LABELS:
        report.gaps += words.of_unused_prices(report.prices, report.priced)
    is_incomplete = report.prices is not None and report.lacking > MOST_LACKING
    notes = (
        [*words.prices_used(report.prices, report.priced), *forms.chosen(report, arguments.top)[1]]
        if form == "csv"
        else []
    )
    if is_incomplete:
        notes.append(
            f"the report lacks {min(report.lacking, 1):.1%} of its period, so its sums may be too low; read its gaps"
        )
    _write(
        arguments, summary.of_job(report) if form == SUMMARY else FORMS[form](report, arguments.top), notes
    )
    return INCOMPLETE if is_incomplete else 0


def _write(arguments: argparse.Namespace, text: str, notes: list[str]) -> int:
    output.write(arguments.output, text.encode(errors="replace"))
    for note in notes:
        output.tell(f"accel-exporter: {note}")
    output.confirm(arguments.output)
    return 0
