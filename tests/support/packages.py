"""Builds the packages with `scripts/package`, and unpacks a tarball."""

import platform
import subprocess

from tests.support import needs

OWN = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine())


def build(folder, *flags):
    for name in ("micromamba", "eu-strip"):
        needs.program(name)
    done = subprocess.run(
        [needs.PROJECT / "scripts/package", "--output", folder, *flags], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return folder


def unpacked(packages, folder, architecture=OWN):
    (tarball,) = packages.glob(f"*.linux-{architecture}.tar.gz")
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-xf", tarball, "-C", folder], check=True)
    return folder / tarball.name.removesuffix(".tar.gz")
