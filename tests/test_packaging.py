"""The project as pip installs it, and a backend in another package."""

import os
import shutil
import subprocess
import sys

import pytest

import exporter
from exporter.demo import tree
from exporter.testing import check_backend
from tests.support import needs
from tests.support.running import refusal
from tests.support.trees import A, amd_card


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True, capture_output=True)


@pytest.fixture(scope="session")
def acme_site(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    pip("install", "--target", site, needs.PROJECT / "tests/example_backend")
    return site


@pytest.fixture
def acme(root, acme_site, monkeypatch):
    tree.write(root / "sys/class/acme/anvil0", {"busy": 42, "widgets": 7})
    monkeypatch.setenv("PYTHONPATH", str(acme_site))
    monkeypatch.syspath_prepend(acme_site)


def test_another_packages_backend_runs_beside_ones_that_fail(root, acme, daemon, config_file):
    amd_card(root)
    running = daemon("--config.file", config_file(backends={"acme": {"colour": "red"}}))
    metrics = running.after_polls(3)
    assert metrics.by("device", "accel_utilization_ratio") == {"anvil0": 0.42, A: 0.03}
    assert metrics("accel_acme_widgets_total", vendor="acme", colour="red") == 7
    down = {name for name, up in metrics.by("backend", "accel_exporter_backend_up").items() if not up}
    assert down == {"fails_to_import", "fails_to_start"}
    assert running.log().count("no licence file") == running.log().count("No module named") == 1
    assert 'did you mean "colour"' in refusal(
        "check-config", config_file(backends={"acme": {"color": "red"}})
    )


def test_any_backend_can_ask_for_a_child_process(acme, daemon):
    running = daemon("--backends", "acme_isolated")
    metrics = running.until(lambda metrics: metrics("accel_acme_widgets_total"))
    assert [child.pid for child in running.children()] == [metrics("accel_acme_reader_pid")]


def test_the_contract_test_passes_a_sound_backend_and_fails_others(root, acme):
    assert 'colour="blue"} 7' in check_backend("acme", root, colour="blue")
    with pytest.raises(AssertionError, match="no licence file"):
        check_backend("fails_to_start", root)
    tree.write(root / "sys/class/acme/anvil0", {"busy": 4200})
    with pytest.raises(AssertionError, match="impossible value"):
        check_backend("acme", root)


def test_the_public_surface_is_as_named():
    names = "Backend Cost Device DeviceError Files MeasuredWork Metric Partition Reader Reading Roofline"
    names += " State hwmon metrics pci report"
    assert exporter.__all__ == names.split()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_elsewhere_the_command_runs(tmp_path, source):
    project = tmp_path / "project"
    shutil.copytree(needs.PROJECT, project, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    if source == "wheel":
        pip("wheel", "--no-deps", "--wheel-dir", tmp_path, project)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = [
            needs.program("git"),
            "-C",
            project,
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
        ]
        for step in (["init"], ["add", "."], ["commit", "-m", "test"]):
            subprocess.run([*git, *step], check=True, capture_output=True)
        package = f"git+file://{project}"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    pip("--python", tmp_path / "venv/bin/python", "install", "--no-compile", package)
    shutil.rmtree(project)

    def command(*arguments):
        return subprocess.run(
            [tmp_path / "venv/bin/accel-exporter", *arguments], capture_output=True, text=True, cwd=os.sep
        )

    assert 'accel_roofline_peak_flops{vendor="furiosa"' in command("once", "--demo").stdout
    assert list((tmp_path / "venv").glob("lib/*/site-packages/exporter/web/page/status.js"))
    assert "needs the trace extra" in command("trace").stderr
