"""`roofline` and `calibrate`."""

from __future__ import annotations

import argparse
import os
import sys

from exporter import atomic
from exporter.config import document, loader
from exporter.errors import UserError
from exporter.linux.files import Files
from exporter.outputs.reports import table
from exporter.roofline import ceilings, plot, profile
from exporter.roofline.model import Cost, Roofline
from exporter.text import printable
from exporter.work.file import MeterFile
from exporter.work.meter import FLOP_PER_MATMUL

LONGEST_CALIBRATION_SECONDS = 45


def run(arguments: argparse.Namespace) -> int:
    title, roofline = _machine(arguments)
    points = _points(arguments)
    print(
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
        print(
            table([("RUN", "FLOP/BYTE", "CORES", "BOUND BY", "GFLOP/S AT BEST", "SECONDS AT LEAST"), *rows])
        )
    if arguments.plot:
        atomic.write(arguments.plot, plot.draw(title, roofline, points).encode())
    return 0


def _machine(arguments: argparse.Namespace) -> tuple[str, Roofline]:
    settings = loader.load(vars(arguments), check_paths=False).settings.roofline
    names = [*(peaks.name for peaks in ceilings.built_in().models), *settings.models]
    if not arguments.model:
        path = arguments.profile or settings.profile
        if not path:
            raise UserError(f"give --profile FILE, or --model with one of {', '.join(names)}")
        if arguments.precision:
            raise UserError("--precision goes with --model; a profile has one peak")
        return os.path.basename(path), profile.read(path)
    peaks = ceilings.find(arguments.model.strip(), settings.models)
    if peaks is None or not (peaks.peak_tflops and peaks.mem_bw_gbs):
        raise UserError(
            f"--model: no peak and bandwidth are known for {arguments.model!r}; "
            f"add them under roofline.models, or choose from {', '.join(names)}"
        )
    precision = (arguments.precision or next(iter(peaks.peak_tflops))).lower()
    if precision not in peaks.peak_tflops:
        raise UserError(
            f"--precision: {peaks.name} has no {precision!r}; choose from {', '.join(peaks.peak_tflops)}"
        )
    return f"{peaks.name} ({precision})", peaks.roofline(precision)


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
    file = MeterFile(path)
    file.refresh(settled=True)
    if file.error or not file.runs:
        raise UserError(f"{path}: {file.error or 'holds no work meter'}")
    for run, counts in file.runs.items():
        for name in {"matmul_retired", "noc_bytes"} - counts.keys():
            raise UserError(f"{path}: the run {run!r} has no {name}")
    return {run: Cost(c["matmul_retired"] * FLOP_PER_MATMUL, c["noc_bytes"]) for run, c in file.runs.items()}


def calibrate(arguments: argparse.Namespace) -> int:
    from exporter.roofline.calibrate import calibrate

    duration: float = document.convert(arguments.duration, document.Seconds, "--duration")
    if not 0 < duration <= LONGEST_CALIBRATION_SECONDS:
        raise UserError(f"--duration: {duration:g}s is not above 0 and up to {LONGEST_CALIBRATION_SECONDS}s")
    if not os.access(os.path.dirname(arguments.output) or ".", os.W_OK):
        raise UserError(f"cannot write {arguments.output}: its folder is missing or read-only")
    roofline, machine = calibrate(Files("/"), duration / 3, lambda step: print(step, file=sys.stderr))
    atomic.write(arguments.output, profile.encode(roofline, machine))
    print(f"{roofline.to_json()}\nWrote {printable(arguments.output)}.")
    return 0
