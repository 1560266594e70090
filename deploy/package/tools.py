"""What the steps of the build share: the project's facts, and the way to run a program."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
PROJECT = HERE.parents[1]
NAME = "accel-exporter"
VERSION = re.findall(r'(?m)^__version__ = "(.*)"$', (PROJECT / "exporter/__init__.py").read_text())[0]
SOURCES = {
    "micromamba": "it is one file; see https://mamba.readthedocs.io",
    "uv": "run: pip install uv",
    "eu-strip": "install the package elfutils",
    "dpkg-deb": "install the package dpkg, or leave the deb out with --format",
    "rpmbuild": "install the package rpm, on RHEL rpm-build, or leave the rpm out with --format",
}


class Architecture(NamedTuple):
    """Its names: Debian's, `uname`'s and conda's."""

    debian: str
    machine: str
    conda: str


ARCHITECTURES = Architecture("amd64", "x86_64", "linux-64"), Architecture("arm64", "aarch64", "linux-aarch64")


class BuildError(Exception):
    pass


def require(programs: Iterable[str]) -> None:
    if missing := [f"{name} is missing: {SOURCES[name]}" for name in programs if not shutil.which(name)]:
        raise BuildError("\n".join(missing))


def run(*command: object, stdin: str = "", env: Mapping[str, str] | None = None) -> str:
    words = list(map(str, command))
    done = subprocess.run(words, input=stdin, env=env, capture_output=True, text=True)
    if done.returncode:
        raise BuildError(f"{' '.join(words):.300} failed:\n{done.stderr.strip() or done.stdout.strip()}")
    return done.stdout


@cache
def source_date() -> int:
    """The time of every file in a package, so that one commit always gives the same bytes."""
    if given := os.environ.get("SOURCE_DATE_EPOCH"):
        return int(given)
    if (PROJECT / ".git").exists():
        return int(run("git", "-C", PROJECT, "log", "-1", "--format=%ct"))
    return int((PROJECT / "CHANGELOG.md").stat().st_mtime)


def write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def remove(folder: Path, patterns: Iterable[str]) -> None:
    for path in [path for pattern in patterns for path in folder.glob(pattern)]:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
