"""`report`: reads its flags, asks Prometheus, and writes the form that was asked for."""

from __future__ import annotations

import argparse
import json
import math
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from exporter.commands.report import forms, gather, page, words
from exporter.commands.report.model import Report
from exporter.commands.report.queries import Scope, Store, one_of, quoted
from exporter.commands.shared import address, client, flags, output
from exporter.config import document
from exporter.config.flags import variable
from exporter.model.metric import LABEL_NAME
from exporter.util import user_files
from exporter.util.errors import UserError

FORMS = {"text": forms.as_text, "json": forms.as_json, "csv": forms.as_csv, "html": page.as_html}
PROMETHEUS_PORT = 9090
DAY = 86400
LONGEST_PERIOD = 3660 * DAY


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prometheus", metavar="URL", help="the server, with user:password@ if it needs them"
    )
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument("--job", metavar="ID", help="a Slurm, PBS or LSF job")
    subject.add_argument("--namespace", metavar="NS")
    parser.add_argument("--pod", help="a pod of that namespace; a * stands for anything, as in trainer-*")
    parser.add_argument("--since", help="such as 36h or 2026-03-01 (default: 30d for a job or pod, else 7d)")
    parser.add_argument("--until", help="the same for the period's end (default: now)")
    parser.add_argument(
        "--match", metavar="LABEL=VALUE", action="append", default=[], help="such as cluster=north"
    )
    parser.add_argument(
        "--top",
        metavar="N",
        type=flags.count,
        default=20,
        help="rows to show; 0 ranks every job (default 20)",
    )
    forms = "text", "json", "csv", "html"
    parser.add_argument(
        "--format", choices=forms, type=str.lower, help="default: by the end of --output, else text"
    )
    parser.add_argument("--output", metavar="FILE", default="-")
    parser.add_argument("--token-file", metavar="FILE", help="holds a bearer token")
    parser.add_argument(
        "--header", metavar="NAME:VALUE", action="append", default=[], help="such as X-Scope-OrgID:team"
    )
    flags.add_tls(parser)
    parser.add_argument("--timeout", default="5m", help="for each query (default 5m)")


def run(arguments: argparse.Namespace) -> int:
    server = _server(arguments)

    def ask(path: str, form: Mapping[str, object]) -> Any:
        try:
            return server.ask(path, form)
        except client.Refused as error:
            with suppress(ValueError, LookupError, TypeError):
                error = client.Refused(f"{error}: {json.loads(error.body)['error']:.300}", b"")
            raise error from None

    report = _report(Store(ask), arguments)
    suffix = os.path.splitext(arguments.output)[1][1:].lower()
    form = arguments.format or (suffix if suffix in FORMS else "text")
    output.write(
        arguments.output,
        FORMS[form](report, arguments.top or len(report.devices or report.holders)).encode(errors="replace"),
    )
    for gap in report.gaps if form == "csv" else ():
        output.tell(f"accel-exporter: {gap}")
    output.confirm(arguments.output)
    return 0


def _report(store: Store, arguments: argparse.Namespace) -> Report:
    job, namespace, pod = (_name(flag, vars(arguments)[flag]) for flag in ("job", "namespace", "pod"))
    if pod and not namespace:
        raise UserError("--pod goes with --namespace")
    end = _moment("--until", arguments.until, time.time()) if arguments.until else time.time()
    start = (
        _moment("--since", arguments.since, end) if arguments.since else end - (30 if job or pod else 7) * DAY
    )
    if not 1 <= end - start <= LONGEST_PERIOD:
        raise UserError("--since must be before --until, by a second at least and ten years at most")
    common = ",".join(map(_matcher, arguments.match))

    def scope(*matchers: str) -> Scope:
        return Scope(
            [",".join(filter(None, (common, one))) for one in matchers], round(end, 3), math.ceil(end - start)
        )

    if job:
        title = f"Job {job}"
        # PBS adds its server's name to a job's number.
        pbs = one_of((job,))[:-1] + r'(\\..*)?"'
        report = gather.of_job(
            store, scope(f"slurm_job={quoted(job)}", f"pbs_job=~{pbs}", f"lsf_job={quoted(job)}"), title
        )
    elif pod:
        title = f"Pod {namespace}/{pod}"
        report = gather.of_job(
            store, scope(f"namespace={quoted(namespace)},pod=~{one_of([pod], stars=True)}"), title
        )
    elif namespace:
        title = f"Namespace {namespace}"
        report = gather.of_holders(store, scope(f"namespace={quoted(namespace)}"), title)
    else:
        title, everyone = "Jobs and pods", scope("")
        chosen = gather.most_wasteful(store, everyone, arguments.top) if arguments.top else []
        heading = "The jobs and pods that wasted the most" if chosen else "All jobs and pods, by waste"
        report = gather.of_holders(store, everyone._replace(matchers=chosen or everyone.matchers), heading)
    if report is None:
        raise UserError(
            f"{title}: no device was held from {words.moment(start)} to {words.moment(end)}; check the name and --since"
        )
    return report


def _name(flag: str, text: str | None) -> str:
    if text is not None and not (text.strip() and text.isprintable()):
        raise UserError(f"--{flag}: {text!r:.60} is not a name")
    return (text or "").strip()


def _matcher(text: str) -> str:
    label, equals, value = text.partition("=")
    if not (equals and LABEL_NAME.fullmatch(label.strip()) and value.isprintable()):
        raise UserError(f"--match: {text!r:.60} is not like cluster=north")
    return f"{label.strip()}={quoted(value.strip().strip(chr(34)))}"


def _moment(flag: str, text: str, before: float) -> float:
    """A time so long `before`, or a date. One without a zone is local."""
    try:
        if re.match(r"\s*\d{4}-", text):
            return datetime.fromisoformat(re.sub("Z$", "+00:00", text.strip().upper())).timestamp()
        seconds: float = document.convert(text, document.Seconds, flag)
        if 0 <= seconds <= LONGEST_PERIOD:
            return before - seconds
    except (ValueError, OverflowError):
        pass
    raise UserError(f"{flag}: {text!r:.60} is not like 36h, 7d, 2026-03-01 or 2026-03-01T12:00Z")


def _server(arguments: argparse.Namespace) -> client.Server:
    given = arguments.prometheus or os.environ.get(variable("prometheus"))
    if not given:
        raise UserError(f"give --prometheus URL, or set {variable('prometheus')}")
    url, headers = address.parse(given, "--prometheus", PROMETHEUS_PORT), {}
    for header in arguments.header:
        name, colon, value = (part.strip() for part in header.partition(":"))
        if not (
            colon and re.fullmatch(r"[\w-]+", name, re.ASCII) and value.isascii() and value.isprintable()
        ):
            raise UserError("--header: it is not like 'X-Scope-OrgID: team'")
        headers[name] = value
    if arguments.token_file:
        token = user_files.read_text(arguments.token_file, "--token-file").strip()
        if not re.fullmatch(r"[!-~]+", token):
            raise UserError("--token-file: it must hold one token of ASCII characters, and nothing else")
        headers["Authorization"] = f"Bearer {token}"
    if url.scheme != "https" and (arguments.ca_file or arguments.cert_file):
        raise UserError("--prometheus: certificates are given, so its address must start with https://")
    timeout, tls = client.duration(arguments.timeout, "--timeout"), client.tls_context(arguments)
    return client.Server(url, timeout, headers, tls)
