"""The folder that every package is made from. As it is, it is the tarball."""

import json
import os
import shutil
from pathlib import Path

import inputs
from runtime import EXECUTABLE, PREFIX, SITE_PACKAGES, STANDARD_LIBRARY, Runtime
from tools import HERE, NAME, PROJECT, Architecture, remove, run, write

# They keep their places, so that the manual's links and paths hold.
SHARED = (
    *("README.md", "CHANGELOG.md", "LICENSE", "config", "docs", "deploy/alertmanager", "deploy/ansible"),
    *("deploy/forwarding", "deploy/grafana/dashboards", "deploy/node-problem-detector", "deploy/prometheus"),
    *("deploy/slurm", "deploy/systemd"),
)
# A user's own files, which may lie in those folders. The first is the secret that the Ansible role makes.
PRIVATE = "accel-usage-token*", ".*"
COMPLETIONS = {"bash": f"bash-completion/completions/{NAME}", "zsh": f"zsh/site-functions/_{NAME}"}


class Builder:
    """Has a Python of this machine's architecture, with which it installs for any."""

    def __init__(self, host: Architecture, scratch: Path) -> None:
        self._host, self._scratch = host, scratch
        runtime = Runtime(host, scratch / "builder", scratch)
        runtime.finish()
        self.python = runtime.folder / EXECUTABLE

    def build_wheel(self) -> Path:
        """Also installs it for the builder, which writes the completions with it."""
        self._pip("--no-deps", *inputs.wheels(inputs.BUILD_LOCK, self._host, self.python))
        flags = "--no-deps", "--no-index", "--no-build-isolation", f"--wheel-dir={self._scratch}"
        run(self.python, "-I", "-m", "pip", "wheel", *flags, PROJECT)
        (wheel,) = self._scratch.glob("*.whl")
        self._pip("--no-deps", wheel, *inputs.wheels(inputs.lock_of(self._host), self._host, self.python))
        return wheel

    def assemble(self, architecture: Architecture, wheel: Path, folder: Path) -> None:
        runtime = Runtime(architecture, folder / "python", self._scratch)
        site = runtime.folder / SITE_PACKAGES
        wheels = inputs.wheels(inputs.lock_of(architecture), architecture, self.python)
        self._pip(*inputs.pip_flags(architecture), f"--target={site}", wheel, *wheels)
        (site / "bin/py-spy").rename(runtime.folder / "bin/py-spy")
        remove(site, ["bin", "*.dist-info/direct_url.json", "**/*.[ch]", "**/*.p[xy][dxi]", "**/*.cpp"])
        # frozenlist works without its extension, which would load libstdc++ into every daemon.
        remove(site, ["frozenlist/*.so"])
        for record in site.glob("*.dist-info/RECORD"):
            _drop_absent_files(record)
        runtime.finish()
        self._compile(runtime.folder / STANDARD_LIBRARY)
        write(folder / "bin" / NAME, (HERE / "launcher").read_text(), 0o755)
        # A process has the name by which it was started, and `ps` and `top` show that.
        (folder / "libexec").mkdir()
        (folder / "libexec" / NAME).symlink_to(f"../python/{EXECUTABLE}")
        self._add_shared(folder / "share")
        _add_licences(runtime, folder / "share" / NAME / "licenses")
        _set_modes(folder)

    def _pip(self, *words: object) -> None:
        # A user's pip.conf may say `user = true`, or name another target.
        variables = os.environ | {"PIP_CONFIG_FILE": os.devnull}
        flags = "--isolated", "install", "--no-index", "--no-compile"
        run(self.python, "-I", "-m", "pip", *flags, *words, env=variables)

    def _compile(self, library: Path) -> None:
        """The service cannot write there. Without a date in them, the files stay valid however they are copied."""
        flags = (
            "-q",
            "-f",
            "--invalidation-mode=checked-hash",
            "-s",
            library.parents[1],
            "-p",
            PREFIX.decode(),
        )
        run(self.python, "-I", "-m", "compileall", *flags, library)

    def _add_shared(self, share: Path) -> None:
        (share / NAME).mkdir(parents=True)
        for name in SHARED:
            if (PROJECT / name).is_dir():
                shutil.copytree(PROJECT / name, share / NAME / name, ignore=shutil.ignore_patterns(*PRIVATE))
            else:
                shutil.copy(PROJECT / name, share / NAME / name)
        for shell, place in COMPLETIONS.items():
            write(share / place, run(self.python, "-I", "-m", "exporter", "completion", shell))


def _drop_absent_files(record: Path) -> None:
    """Some of those that were removed had the build's own folder in them."""
    lines = record.read_text().splitlines(keepends=True)
    record.write_text("".join(one for one in lines if (record.parents[1] / one.split(",")[0]).is_file()))


def _add_licences(runtime: Runtime, folder: Path) -> None:
    lines = [
        "These are conda-forge's builds. Their sources are named in its recipes: https://github.com/conda-forge\n"
    ]
    for package in sorted(runtime.used, key=lambda package: package.name):
        lines.append(f"{package.name}: {json.loads((package / 'info/index.json').read_text())['license']}")
        for given in package.glob("*/licenses"):
            shutil.copytree(given, folder / package.name, dirs_exist_ok=True)
    write(folder / "conda-forge.txt", "\n".join(lines) + "\n")
    for info in (runtime.folder / SITE_PACKAGES).glob("*.dist-info"):
        texts = [*info.glob("licenses/**/*"), *info.glob("LICEN[CS]E*"), *info.glob("COPYING*")]
        # A wheel without the text names its licence in its metadata.
        for file in [file for file in texts if file.is_file()] or [info / "METADATA"]:
            copy = folder / info.stem / str(file.relative_to(info)).removeprefix("licenses/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)


def _set_modes(folder: Path) -> None:
    for path in (folder, *folder.rglob("*")):
        if not path.is_symlink():
            is_program = path.parent.name == "bin" or (path.suffix == ".sh" and "deploy" in path.parts[-3:])
            path.chmod(0o755 if path.is_dir() or is_program else 0o644)
