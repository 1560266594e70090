"""Makes a Python that runs from any folder, out of conda-forge's packages."""

import json
import re
import shutil
import tempfile
import zipfile
from pathlib import Path

import inputs
from tools import NAME, Architecture, BuildError, remove, run

STANDARD_LIBRARY = f"lib/python{inputs.PYTHON}"
SITE_PACKAGES = f"{STANDARD_LIBRARY}/site-packages"
EXECUTABLE = f"bin/python{inputs.PYTHON}"
UNUSED = (
    *("config-*", "ensurepip", "idlelib", "pydoc_data", "test", "venv", "__phello__", "**/__pycache__"),
    *(
        "ctypes/macholib",
        "curses",
        "tkinter",
        "turtle*",
        "_sysconfigdata_*conda*",
        "*.orig",
        "site-packages/*",
    ),
    *(
        f"lib-dynload/{name}*"
        for name in ("_curses", "_tkinter", "readline", "_test", "_ctypes_test", "xx", "_xx")
    ),
)
GLIBC_LIBRARY = re.compile(r"lib(c|m|dl|pthread|rt|util)\.so\.\d|ld-linux-.*")
# conda's files have a long placeholder where the folder of the installation goes. Python finds its own folder when it
# starts. OpenSSL does not, so it gets a folder that only root can make, and the system's certificate authorities: the
# file of RHEL, and the folder of Debian and SUSE.
PREFIX = f"/usr/lib/{NAME}/python".encode()
SYSTEM_PATHS = {b"/ssl/cert.pem": b"/etc/pki/tls/cert.pem", b"/ssl/certs": b"/etc/ssl/certs"}


class Runtime:
    """A Python with pip in `folder`. Once the wheels are there too, `finish` adds the libraries that all of it needs."""

    def __init__(self, architecture: Architecture, folder: Path, scratch: Path) -> None:
        self.folder = folder
        self._packages: dict[str, Path] = {}
        for archive in inputs.conda_archives(architecture):
            unpacked = self._packages[archive.stem] = Path(tempfile.mkdtemp(dir=scratch)) / archive.stem
            run("micromamba", "package", "extract", archive, unpacked)
            _fill_in_prefix(unpacked)
        (python,) = (one for one in self._packages.values() if (one / EXECUTABLE).exists())
        shutil.copytree(python / STANDARD_LIBRARY, folder / STANDARD_LIBRARY)
        remove(folder / STANDARD_LIBRARY, UNUSED)
        (folder / "bin").mkdir()
        shutil.copy(python / EXECUTABLE, folder / EXECUTABLE)
        for name in ("python", "python3"):
            (folder / "bin" / name).symlink_to(Path(EXECUTABLE).name)
        (pip,) = (python / STANDARD_LIBRARY).glob("ensurepip/_bundled/pip-*.whl")
        with zipfile.ZipFile(pip) as wheel:
            wheel.extractall(folder / SITE_PACKAGES)
        remove(folder / SITE_PACKAGES, ["**/*.exe"])
        # The folders of the conda packages from which something was taken.
        self.used = {python}

    def finish(self) -> None:
        """Refuses a file that needs anything of the system but the oldest glibc that is supported."""
        own = _programs(self.folder)
        present, waiting = {file.name for file in own}, own
        while waiting:
            file = waiting.pop()
            # A wheel's libraries are as their makers left them, since stripping breaks some that auditwheel has patched.
            if self.folder / SITE_PACKAGES not in file.parents:
                run("eu-strip", file)
            needs = run("eu-readelf", "--dynamic", "--version-info", file)
            for version in re.findall(r"Name: GLIBC_(\d+)\.(\d+)", needs):
                if tuple(map(int, version)) > inputs.GLIBC:
                    raise BuildError(f"{file} needs glibc {'.'.join(version)}")
            for name in re.findall(r"NEEDED +Shared library: \[(.*)\]", needs):
                if name not in present and not GLIBC_LIBRARY.fullmatch(name):
                    present.add(name)
                    waiting.append(self._add_library(name, file))

    def _add_library(self, name: str, needed_by: Path) -> Path:
        for package in self._packages.values():
            if (package / "lib" / name).exists():
                self.used.add(package)
                return Path(shutil.copy(package / "lib" / name, self.folder / "lib"))
        raise BuildError(f"{needed_by} needs {name}, which is neither in glibc nor among the inputs")


def _fill_in_prefix(package: Path) -> None:
    for entry in json.loads((package / "info/paths.json").read_text())["paths"]:
        if not (placeholder := entry.get("prefix_placeholder", "").encode()):
            continue
        file = package / entry["_path"]
        data = file.read_bytes()
        if entry["file_mode"] == "text":
            file.write_bytes(data.replace(placeholder, PREFIX))
            continue
        # A C string keeps its length, so that nothing after it moves.
        for string in sorted(
            set(re.findall(re.escape(placeholder) + rb"[^\0]*\0", data)), key=len, reverse=True
        ):
            path = SYSTEM_PATHS.get(string[len(placeholder) : -1]) or string.replace(placeholder, PREFIX)
            data = data.replace(string, path.ljust(len(string), b"\0"))
        file.write_bytes(data)


def _programs(folder: Path) -> list[Path]:
    def is_elf(file: Path) -> bool:
        with file.open("rb") as stream:
            return stream.read(4) == b"\x7fELF"

    return [file for file in folder.rglob("*") if file.is_file() and not file.is_symlink() and is_elf(file)]
