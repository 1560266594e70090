"""Builds the packages from the files that the lock files in deploy/package name."""

import argparse
import os
import platform
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import inputs
from contents import Builder
from formats import FORMATS, PROGRAMS
from tools import ARCHITECTURES, PROJECT, Architecture, BuildError, require

BY_NAME = {one.debian: one for one in ARCHITECTURES}


def build(architectures: list[Architecture], formats: list[str], output: Path, scratch: Path) -> None:
    require(["micromamba", "eu-strip", *(PROGRAMS[name] for name in formats if name in PROGRAMS)])
    output.mkdir(parents=True, exist_ok=True)
    builder = Builder(host(), scratch)
    wheel = builder.build_wheel()

    def build_for(architecture: Architecture) -> None:
        own = scratch / architecture.debian
        builder.assemble(architecture, wheel, own / "contents")
        for name in formats:
            built = FORMATS[name](own / "contents", architecture, own)
            # A build that is interrupted leaves no part of a package under its name.
            file = Path(shutil.copy(built, output / f".{built.name}")).replace(output / built.name)
            print(f"{file} ({file.stat().st_size / 2**20:.0f} MiB)", flush=True)

    with ThreadPoolExecutor() as pool:
        list(pool.map(build_for, architectures))


def lock(scratch: Path) -> None:
    require(["micromamba", "eu-strip", "uv"])
    for architecture in ARCHITECTURES:
        inputs.lock_python(architecture)
    python = Builder(host(), scratch).python
    for architecture in ARCHITECTURES:
        inputs.lock_wheels(architecture, python)
    inputs.lock_build(host(), python)


def host() -> Architecture:
    for architecture in ARCHITECTURES:
        if (sys.platform, platform.machine()) == ("linux", architecture.machine):
            return architecture
    raise BuildError("the packages can be built only on Linux, on x86-64 or arm64")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/package", description=__doc__)
    parser.add_argument("--arch", action="append", choices=BY_NAME, help="build only for this one")
    parser.add_argument("--format", action="append", choices=FORMATS, help="build only this one")
    parser.add_argument("--output", type=Path, default=PROJECT / "dist", help="the folder (default dist/)")
    parser.add_argument("--lock", action="store_true", help="rewrite the lock files, and build nothing")
    arguments = parser.parse_args()
    os.umask(0o022)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            if arguments.lock:
                lock(Path(scratch))
            else:
                architectures = [BY_NAME[name] for name in dict.fromkeys(arguments.arch or BY_NAME)]
                build(
                    architectures,
                    [*dict.fromkeys(arguments.format or FORMATS)],
                    arguments.output,
                    Path(scratch),
                )
    except (BuildError, OSError) as error:
        sys.exit(f"scripts/package: {error}")


main()
