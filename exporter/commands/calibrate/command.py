"""`calibrate`: measures the roofline of this machine's CPU, and writes it as a profile."""

from __future__ import annotations

import argparse
import os

from exporter.commands.calibrate import limits
from exporter.commands.shared import output
from exporter.config import document
from exporter.linux.files import Files
from exporter.roofline import profile
from exporter.util.errors import UserError

LONGEST_CALIBRATION_SECONDS = 45
LEAST_MEMORY = 192 << 20


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", metavar="FILE", default="cpu-profile.json")
    parser.add_argument(
        "--duration", default="15s", help="about how long to measure, up to 45s (default 15s)"
    )


def run(arguments: argparse.Namespace) -> int:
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
    from exporter.commands.calibrate.measure import calibrate

    roofline, machine = calibrate(cores, memory, duration / 3, output.tell)
    output.write(arguments.output, profile.encode(roofline, machine))
    if to_file:
        output.say(roofline.to_json())
    output.confirm(arguments.output)
    return 0
