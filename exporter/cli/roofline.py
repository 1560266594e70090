"""`roofline` and `calibrate`."""

from __future__ import annotations

import argparse
import os
import tempfile
from contextlib import nullcontext
from typing import IO

from exporter.backends import registry
from exporter.cli import output
from exporter.config import document, loader
from exporter.errors import UserError
from exporter.linux import limits
from exporter.linux.files import Files
from exporter.model.problems import describe
from exporter.outputs import reports
from exporter.roofline import ceilings, plot, profile
from exporter.roofline.model import Cost, Roofline
from exporter.text import printable
from exporter.work.file import CHUNK, LARGEST_FILE, MeterFile
from exporter.work.meter import FLOP_PER_MATMUL

LONGEST_CALIBRATION_SECONDS = 45
LEAST_MEMORY = 192 << 20


def run(arguments: argparse.Namespace) -> int:
    title, roofline = _machine(arguments)
    points = _points(arguments)
    # A drawing on standard output must be all that is there.
    say = output.say if output.descriptor(arguments.plot or "") != 1 else lambda _: None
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
    if arguments.plot:
        output.write(arguments.plot, plot.draw(title, roofline, points).encode())
    return 0


def _machine(arguments: argparse.Namespace) -> tuple[str, Roofline]:
    settings = loader.load(vars(arguments), check_paths=False).settings.roofline
    table = [peaks for vendor in registry.installed_facts() for peaks in vendor.ceilings]
    names = [*(peaks.name for peaks in table if peaks.peak_tflops and peaks.mem_bw_gbs), *settings.models]
    if not arguments.model:
        path = arguments.profile or settings.profile
        if not path:
            raise UserError(f"give --profile FILE, or --model with one of {', '.join(names)}")
        if arguments.precision:
            raise UserError("--precision goes with --model; a profile has one peak")
        return os.path.basename(path), profile.read(path)
    peaks = ceilings.find(arguments.model.strip(), table, settings.models)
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
    return f"{peaks.name} ({precision})", ceilings.roofline(peaks, precision)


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
    for run, counts in runs.items():
        for name in {"matmul_retired", "noc_bytes"} - counts.keys():
            raise UserError(f"{path}: the run {run!r} has no {name}")
    return {run: Cost(c["matmul_retired"] * FLOP_PER_MATMUL, c["noc_bytes"]) for run, c in runs.items()}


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


def calibrate(arguments: argparse.Namespace) -> int:
    duration: float = document.convert(arguments.duration, document.Seconds, "--duration")
    if not 0 < duration <= LONGEST_CALIBRATION_SECONDS:
        raise UserError(f"--duration: {duration:g}s is not above 0 and up to {LONGEST_CALIBRATION_SECONDS}s")
    to_file = output.descriptor(arguments.output) is None
    if to_file and not os.access(os.path.dirname(arguments.output) or ".", os.W_OK):
        raise UserError(f"cannot write {arguments.output}: its folder is missing or read-only")
    root = Files("/")
    cores, memory = limits.usable_cores(root), limits.usable_memory(root)
    # Before NumPy is imported: its BLAS ends the process if it finds too little memory.
    if memory < LEAST_MEMORY:
        raise UserError(
            f"calibrating needs {LEAST_MEMORY >> 20} MiB of memory; {max(memory, 0) >> 20} are free"
        )
    from exporter.roofline.calibrate import calibrate

    roofline, machine = calibrate(cores, memory, duration / 3, output.tell)
    output.write(arguments.output, profile.encode(roofline, machine))
    if to_file:
        output.say(roofline.to_json())
    output.confirm(arguments.output)
    return 0
