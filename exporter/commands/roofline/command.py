"""`roofline`: says whether a kernel is bound by compute or by memory."""

from __future__ import annotations

import argparse
import os
import tempfile
from contextlib import nullcontext
from typing import IO

from exporter.backends import rooflines
from exporter.commands.roofline import plot
from exporter.commands.shared import flags, output, reports
from exporter.config import document, loader
from exporter.config.schema import Ceilings
from exporter.roofline import profile
from exporter.roofline.model import GIGA, Cost, Roofline
from exporter.sources.work.file import CHUNK, LARGEST_FILE, MeterFile
from exporter.sources.work.meter import flop_and_bytes
from exporter.util.errors import UserError, describe
from exporter.util.text import printable


def add_flags(parser: argparse.ArgumentParser) -> None:
    machine = parser.add_mutually_exclusive_group()
    machine.add_argument("--model", help="a device model, such as H100 or n150")
    machine.add_argument("--profile", metavar="FILE", help="a profile from calibrate, or a roofline as JSON")
    machine.add_argument("--url", help="a running exporter, to show where its devices are on their rooflines")
    parser.add_argument("--precision", help="which of the model's peaks (default: its usual one)")
    parser.add_argument("--flops", help="the kernel's floating-point operations, such as 2.5e12")
    parser.add_argument("--bytes", help="the bytes that it moves to or from memory")
    parser.add_argument("--work", metavar="FILE", help="a work-meter file, in place of --flops and --bytes")
    parser.add_argument("--seconds", help="how long the kernel took, to compare with the roofline")
    parser.add_argument(
        "--plot",
        metavar="FILE.svg",
        help="draw the roofline with the points on it; alone, this node's devices",
    )
    flags.add_settings(parser, "config.file", "web.listen-address", demo=False)


def run(arguments: argparse.Namespace) -> int:
    settings = loader.load(vars(arguments), check_paths=False).settings.roofline
    named = arguments.model or arguments.profile or settings.profile
    kernel = any(
        vars(arguments)[name] is not None for name in ("flops", "bytes", "work", "seconds", "precision")
    )
    # A drawing on standard output must be all that is there.
    say = output.say if output.descriptor(arguments.plot or "") != 1 else lambda _: None
    if arguments.url or (arguments.plot and not (named or kernel)):
        if kernel:
            raise UserError("--url shows the devices' own work; leave out the kernel and its precision")
        from exporter.commands.roofline import live

        return live.run(arguments, say)
    title, roofline = _machine(arguments, settings)
    points = _points(arguments)
    achieved = _achieved(arguments.seconds, points)
    say(
        f"{printable(title)}: {roofline.peak_gflops:,.6g} GFLOP/s, {roofline.mem_bw_gbs:,.6g} GB/s, "
        f"ridge at {roofline.ridge_point():.4g} FLOP/byte"
    )
    choices = {"all": False} | ({"one": True} if roofline.single_core_gflops < roofline.peak_gflops else {})
    rows = [
        (
            name,
            f"{cost.intensity:.4g}",
            cores,
            roofline.bottleneck(cost, single_core=single),
            f"{roofline.attainable_gflops(cost, single_core=single):,.6g}",
            f"{roofline.least_seconds(cost, single_core=single):.4g}",
        )
        for name, cost in points.items()
        for cores, single in choices.items()
    ]
    if rows:
        say(
            reports.table(
                [("RUN", "FLOP/BYTE", "CORES", "BOUND BY", "GFLOP/S AT BEST", "SECONDS AT LEAST"), *rows]
            )
        )
    for name, seconds in achieved.items():
        cost = points[name]
        share = roofline.least_seconds(cost) / seconds
        rates = f"{cost.flops / seconds / GIGA:,.6g} GFLOP/s and {cost.bytes / seconds / GIGA:,.6g} GB/s"
        say(f"In {seconds:g} s it did {rates}: {share:.1%} of what the roofline allows.")
        if share > 1:
            say(
                "That is above the roofline: check the counts and the precision. Bytes from a cache do not count."
            )
    if arguments.plot:
        speeds = {name: points[name].flops / seconds / GIGA for name, seconds in achieved.items()}
        output.write(arguments.plot, plot.draw(title, roofline, points, speeds).encode())
    return 0


def _achieved(text: str | None, points: dict[str, Cost]) -> dict[str, float]:
    if text is None:
        return {}
    if len(points) != 1:
        raise UserError(f"--seconds is the time of one kernel, and {len(points)} are given")
    try:
        seconds = float(text)
    except ValueError:
        seconds = document.convert(text, document.Seconds, "--seconds")
    if not 1e-100 < seconds < 1e100:
        raise UserError(f"--seconds: {text!r:.40} is not a time above zero")
    return dict.fromkeys(points, seconds)


def _machine(arguments: argparse.Namespace, settings: Ceilings) -> tuple[str, Roofline]:
    if arguments.model:
        return rooflines.of_model(arguments.model, arguments.precision, settings.models)
    path = arguments.profile or settings.profile
    if not path:
        raise UserError(
            f"give --url, --profile FILE, or --model with one of {rooflines.names(settings.models)}"
        )
    if arguments.precision:
        raise UserError("--precision goes with --model; a profile has one peak")
    return os.path.basename(path), profile.read(path)


def _points(arguments: argparse.Namespace) -> dict[str, Cost]:
    given = arguments.flops, arguments.bytes
    if given.count(None) == 1 or (arguments.work and None not in given):
        raise UserError("give both --flops and --bytes, or --work FILE")
    if arguments.work:
        return _runs(arguments.work)
    if None in given:
        return {}
    return {"kernel": Cost(_number("--flops", arguments.flops), _number("--bytes", arguments.bytes))}


def _number(flag: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise UserError(f"{flag}: {text!r} is not a number; write it like 2500000 or 2.5e6") from None


def _runs(path: str) -> dict[str, Cost]:
    with tempfile.NamedTemporaryFile() if _is_stream(path) else nullcontext() as copy:
        if copy:
            _copy(path, copy)
        file = MeterFile(copy.name if copy else path, path)
        file.refresh(settled=True)
    runs = file.runs
    if not runs:
        raise UserError(f"{path}: {file.error or 'holds no work meter'}")
    if file.error:
        output.tell(f"accel-exporter: {path}: {file.error}; the other lines were read")
    costs = {}
    for run, counts in runs.items():
        flop, moved = flop_and_bytes(counts)
        if flop is None or moved is None:
            raise UserError(
                f"{path}: the run {run!r} has no {'matmul_retired' if flop is None else 'noc_bytes'}"
            )
        costs[run] = Cost(flop, moved)
    return costs


def _is_stream(path: str) -> bool:
    return path == "-" or (os.path.exists(path) and not os.path.isfile(path))


def _copy(path: str, copy: IO[bytes]) -> None:
    """A file's form is told by looking at it twice, which a pipe does not allow."""
    try:
        with open(0 if path == "-" else path, "rb") as stream:
            while copy.tell() <= LARGEST_FILE and (chunk := stream.read(CHUNK)):
                copy.write(chunk)
        copy.flush()
    except OSError as error:
        raise UserError(f"{path}: {describe(error)}") from None
