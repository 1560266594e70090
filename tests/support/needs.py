"""Things that a test needs and a fresh machine lacks. Without one it skips, and in CI it fails."""

import importlib
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

PROJECT = Path(__file__).resolve().parents[2]
CAPTURES = PROJECT.parent / "shared/captures"
# Those of healthy machines that hold a card's own files.
WHOLE_CAPTURES = (
    *(f"amd/{name}" for name in ("hd7870", "r7-240", "rx580", "vega56", "rx5700xt", "rx6900xt", "rx7900xtx")),
    *(f"amd/{name}" for name in ("rx9070", "phoenix", "strixpoint", "eight-rx6900xt")),
    *("furiosa/two-rngd", "intel/a380-i915", "intel/b580-6.16"),
)
# Where .ci/install puts what has no Debian package.
CACHE = Path.home() / ".cache/accel-exporter"


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"CI needs {what}")
    pytest.skip(f"needs {what}")


def program(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:{CACHE}/k8s/bin") or missing(name)


def module(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        missing(f"the Python package {name}")


def path(file, what=None):
    return Path(file) if Path(file).exists() else missing(what or file)


def capture_file(name):
    return path(CAPTURES / name, f"the capture {name} in ../shared/captures")


def capture(name, folder):
    return unpack(capture_file(f"{name}.tar.gz"), folder)


def unpack(file, folder):
    with tarfile.open(file) as archive:
        archive.extraction_filter = getattr(tarfile, "tar_filter", None)
        archive.extractall(folder)
    return folder


def kernel():
    return path(CACHE / "linux/drivers/gpu/drm/amd", "the kernel's amdgpu source; .ci/install unpacks it")


def prometheus3():
    return path(CACHE / "prometheus3/usr/bin/prometheus", "Prometheus 3; .ci/install unpacks it")


def torchrun():
    return path(CACHE / "torch/bin/torchrun", "PyTorch; .ci/install installs it")


def drm_header(name):
    return path(CACHE / "linux/include/uapi/drm" / name, f"the kernel's {name}; .ci/install unpacks it")


def compile_c(source, output, *flags, compiler="cc"):
    subprocess.run([program(compiler), "-O2", "-Wall", "-o", output, source, *flags], check=True)
    return output


def seeds(usual):
    """How many seeds a property test tries. `SEEDS` asks for another number."""
    return int(os.environ.get("SEEDS", usual))
