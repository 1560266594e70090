"""`coverage`: says whether the metrics that dashboards and rule files use would be served."""

from __future__ import annotations

import argparse
import json

import yaml

from exporter.commands.coverage import queries as coverage
from exporter.commands.shared import flags, output, reports
from exporter.util.errors import UserError
from exporter.util.user_files import read_small

LARGEST_FILE, LONGEST_QUERY = 16 << 20, 20_000


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="+", help="a dashboard, or a file of rules")
    flags.add_format(parser, "table", "json")


def run(arguments: argparse.Namespace) -> int:
    names, recorded = set[str](), set[str]()
    for path in arguments.files:
        try:
            nodes = list(coverage.nodes(read_small(path, LARGEST_FILE).decode("utf-8-sig")))
        except UnicodeDecodeError:
            raise UserError(f"{path} is not in the encoding UTF-8; save it so") from None
        except (ValueError, yaml.YAMLError, RecursionError) as error:
            raise UserError(f"{path}: it is not JSON or YAML: {' '.join(str(error).split()):.200}") from None
        queries = {query for node in nodes for query in coverage.queries(node)}
        if not queries:
            raise UserError(f"{path}: it has no PromQL query; give a Grafana dashboard or a file of rules")
        if max(map(len, queries)) > LONGEST_QUERY:
            raise UserError(f"{path}: a query is longer than the limit of {LONGEST_QUERY} characters")
        names.update(*map(coverage.metrics, queries))
        recorded.update(node["record"] for node in nodes if isinstance(node.get("record"), str))
    uses = coverage.explain(names, recorded)
    served, missing = (sum(use.served == answer for use in uses) for answer in ("yes", "no"))
    if arguments.format == "json":
        output.say(json.dumps([use._asdict() for use in uses], indent=2))
    else:
        output.say(
            reports.table(
                [("METRIC", "SERVED", "WITH", "NATIVE"), *([cell or "-" for cell in use] for use in uses)]
            )
        )
        output.say(
            f"{served} of {served + missing} accelerator metrics are served, where the device gives them."
        )
    return int(missing > 0)
