"""The files that go into a package: a lock file names them with their SHA-256, and a cache keeps them.

A lock file has the format of `sha256sum`. A file's name has its version and build, by which micromamba or pip fetches it.
"""

import hashlib
import json
import os
import re
import shutil
import tempfile
from pathlib import Path

from tools import HERE, PROJECT, Architecture, BuildError, run

# As quick as 3.14 and 3.15, and smaller; docs/performance.md has the figures.
PYTHON = "3.13"
# What conda-forge's Python and the wheels need. The Python's other dependencies are for Tk, curses and readline.
CONDA_PACKAGES = {
    *("python", "bzip2", "libexpat", "libffi", "libgcc", "liblzma", "icu"),
    *("libmpdec", "libsqlite", "libstdcxx", "libuuid", "libzlib", "openssl"),
}
EXTRAS = "top", "trace"
GLIBC = 2, 28
CACHE = Path.home() / ".cache/accel-exporter/package"
# What builds the project's own wheel.
BUILD_LOCK = HERE / "build.lock"


def lock_of(architecture: Architecture) -> Path:
    return HERE / f"{architecture.debian}.lock"


def conda_archives(architecture: Architecture) -> list[Path]:
    locked = _locked(lock_of(architecture), ".conda", CACHE / architecture.debian)
    if missing := [file for file in locked if not file.exists()]:
        specs = ("=".join(file.stem.rsplit("-", 2)) for file in missing)
        with tempfile.TemporaryDirectory() as folder:
            _micromamba(architecture, folder, "--download-only", "--no-deps", *specs)
            _keep(missing, Path(folder))
    return _verified(locked)


def wheels(lock: Path, architecture: Architecture, python: Path) -> list[Path]:
    locked = _locked(lock, ".whl", CACHE / architecture.debian)
    if missing := [file for file in locked if not file.exists()]:
        lines = (f"{'=='.join(file.name.split('-')[:2])} --hash=sha256:{locked[file]}" for file in missing)
        with tempfile.TemporaryDirectory() as folder:
            _download("\n".join(lines), architecture, python, folder)
            _keep(missing, Path(folder))
    return _verified(locked)


def pip_flags(architecture: Architecture) -> list[str]:
    """pip then takes the wheels of that architecture that work with the oldest glibc that is supported."""
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(GLIBC[1], 16, -1))]
    platforms = (f"--platform={tag}_{architecture.machine}" for tag in tags)
    return ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={PYTHON}", *platforms]


def lock_python(architecture: Architecture) -> None:
    """Starts the lock file anew, with the newest release of `PYTHON`."""
    specs = f"python={PYTHON}", f"python_abi={PYTHON}=*_cp{PYTHON.replace('.', '')}", "libstdcxx"
    with tempfile.TemporaryDirectory() as folder:
        plan = json.loads(_micromamba(architecture, folder, "--dry-run", "--json", *specs))
    chosen = {one["fn"]: one["sha256"] for one in plan["actions"]["LINK"] if one["name"] in CONDA_PACKAGES}
    lock_of(architecture).write_text("".join(f"{chosen[name]}  {name}\n" for name in sorted(chosen)))


def lock_wheels(architecture: Architecture, python: Path) -> None:
    """Adds the wheels, at the versions with which the tests run."""
    with lock_of(architecture).open("a") as lock:
        wanted = _compiled(PROJECT / "pyproject.toml", *(f"--extra={extra}" for extra in EXTRAS))
        lock.write(_wheel_lines(wanted, architecture, python))


def lock_build(architecture: Architecture, python: Path) -> None:
    BUILD_LOCK.write_text(_wheel_lines(_compiled("-", stdin="hatchling"), architecture, python))


def _compiled(*source: object, stdin: str = "") -> str:
    flags = f"--python-version={PYTHON}", f"--constraint={PROJECT / 'requirements-dev.lock'}"
    return run("uv", "pip", "compile", "--no-header", "--no-annotate", *flags, *source, stdin=stdin)


def _wheel_lines(requirements: str, architecture: Architecture, python: Path) -> str:
    with tempfile.TemporaryDirectory() as folder:
        _download(requirements, architecture, python, folder)
        return "".join(f"{_sha256(file)}  {file.name}\n" for file in sorted(Path(folder).glob("*.whl")))


def _download(requirements: str, architecture: Architecture, python: Path, folder: str) -> None:
    flags = *pip_flags(architecture), f"--dest={folder}", "--requirement=/dev/stdin"
    run(python, "-I", "-m", "pip", "download", *flags, stdin=requirements)


def _micromamba(architecture: Architecture, folder: str, *words: str) -> str:
    flags = "--yes", "--override-channels", "--channel=conda-forge", f"--platform={architecture.conda}"
    variables = os.environ | {"CONDA_PKGS_DIRS": folder}
    return run("micromamba", "create", *flags, f"--prefix={folder}/unused", *words, env=variables)


def _locked(lock: Path, suffix: str, folder: Path) -> dict[Path, str]:
    lines = re.findall(r"(?m)^([0-9a-f]{64})  ([^/\s]+)\s*$", lock.read_text())
    return {folder / name: digest for digest, name in lines if name.endswith(suffix)}


def _keep(files: list[Path], downloads: Path) -> None:
    for file in files:
        if not (found := next(downloads.rglob(file.name), None)):
            raise BuildError(f"{file.name} was not among the downloads")
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(f"{file.name}.{os.getpid()}")
        shutil.copyfile(found, draft)
        draft.replace(file)


def _verified(locked: dict[Path, str]) -> list[Path]:
    for file, digest in locked.items():
        if _sha256(file) != digest:
            raise BuildError(
                f"{file} does not have the SHA-256 of the lock file; remove it to fetch it again"
            )
    return list(locked)


def _sha256(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
