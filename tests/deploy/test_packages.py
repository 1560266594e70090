"""What `scripts/package` builds. tests/node installs the deb and the rpm under a real systemd."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

import exporter
from exporter.commands.shared.listing import COMMANDS
from exporter.demo import tree
from tests.support import needs, nvml, packages
from tests.support.metrics import Metrics
from tests.support.running import Process
from tests.support.trees import amd_card

pytestmark = pytest.mark.xdist_group("packages")
VERSION = exporter.__version__
MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    for name in ("dpkg-deb", "rpmbuild"):
        needs.program(name)
    return packages.build(tmp_path_factory.mktemp("dist"))


@pytest.fixture(scope="module")
def home(dist, tmp_path_factory):
    return packages.unpacked(dist, tmp_path_factory.mktemp("home") / "with a space")


def output(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def sysroot(architecture):
    folder = needs.CACHE / f"glibc-{architecture}/{MACHINES[architecture]}-conda-linux-gnu/sysroot"
    return needs.path(folder / "lib64/libc-2.28.so", "glibc 2.28; .ci/install unpacks it").parents[1]


def h100(root, folder, architecture):
    """A GPU of the stand-in, which is built for glibc 2.28."""
    system, compiler = sysroot(architecture), needs.program(f"{MACHINES[architecture]}-linux-gnu-gcc")
    headers = (
        "-nostdinc",
        f"-isystem{system}/usr/include",
        f"-isystem{output(compiler, '-print-file-name=include').strip()}",
    )
    libraries = (
        system / "lib64/libc.so.6",
        system / "lib64/libpthread.so.0",
        system / "usr/lib64/libc_nonshared.a",
    )
    gpus = nvml.Scenario(root, nvml.build(folder, *headers, "-nostdlib", *libraries, compiler=compiler))
    gpus.add()
    return gpus.environment


def on_rhel_8(*folders):
    """The start of a command that runs as nobody, with glibc 2.28, bash, coreutils and these folders, and nothing else."""
    system, tools = sysroot("amd64"), needs.CACHE / "glibc-amd64"
    words = [
        needs.program("bwrap"),
        "--unshare-user",
        "--uid",
        "65534",
        "--proc",
        "/proc",
        "--dev",
        "/dev",
        "--tmpfs",
        "/tmp",
    ]
    words += "--ro-bind", system / "lib64", "/lib64", "--ro-bind", tools, "/tools"
    words += "--symlink", "/tools/bin", "/bin", "--symlink", "/tools/bin", "/usr/bin"
    return [*words, *(word for folder in folders for word in ("--ro-bind", folder, folder))]


def test_there_are_six_files_under_their_usual_names_and_none_is_over_50_mib(dist):
    sizes = {file.name: file.stat().st_size for file in dist.iterdir()}
    assert sizes.keys() == {
        name
        for debian, machine in MACHINES.items()
        for name in (
            f"accel-exporter_{VERSION}-1_{debian}.deb",
            f"accel-exporter-{VERSION}-1.{machine}.rpm",
            f"accel-exporter-{VERSION}.linux-{debian}.tar.gz",
        )
    }
    assert max(sizes.values()) <= 50 << 20


def test_the_tarball_reads_a_gpu_with_glibc_2_28_alone(home, root, tmp_path):
    variables = h100(root, tmp_path, "amd64")
    sandbox = on_rhel_8(home, root, tmp_path)
    assert (
        output(
            *sandbox, home / "python/bin/python3", "-c", "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))"
        )
        == "glibc 2.28\n"
    )
    metrics = Metrics(
        output(*sandbox, home / "bin/accel-exporter", "once", "--path.rootfs", root, env=variables)
    )
    assert metrics("accel_power_watts", vendor="nvidia") == 612.5


def test_every_library_in_it_loads_there(home):
    program = """
import ctypes, pathlib, sys
files = [file for file in pathlib.Path(sys.prefix).rglob("*.so*")]
print(len(list(map(ctypes.CDLL, files))))
"""
    assert int(output(*on_rhel_8(home), home / "python/bin/python3", "-c", program)) > 50
    assert output(*on_rhel_8(home), home / "python/bin/py-spy", "--version").startswith("py-spy ")


def test_the_arm64_tarball_reads_a_gpu_under_qemu(dist, root, tmp_path):
    folder = packages.unpacked(dist, tmp_path, "arm64")
    # This does what binfmt_misc would, which a test must not change.
    python = (folder / "python/bin/python3").resolve()
    program = python.rename(python.with_name("emulated"))
    python.write_text(
        f'#!/bin/sh\nexec {needs.program("qemu-aarch64-static")} -L {sysroot("arm64")} -0 "$0" {program} "$@"\n'
    )
    python.chmod(0o755)
    assert output(python, "-c", "import platform; print(platform.machine())") == "aarch64\n"
    flags = "--path.rootfs", root, "--poll.timeout", "20s"
    metrics = Metrics(
        output(folder / "bin/accel-exporter", "once", *flags, env=h100(root, tmp_path, "arm64"))
    )
    assert metrics("accel_power_watts", vendor="nvidia") == 612.5


def test_a_users_python_does_not_disturb_it_or_its_child_and_reaches_the_command_of_run(
    home, root, gpus, tmp_path
):
    gpus.add()
    poison = tmp_path / "poison"
    tree.write(
        poison,
        dict.fromkeys(("sitecustomize.py", "msgspec.py", "exporter.py", "json.py"), "import os; os._exit(9)"),
    )
    tree.write(
        poison, dict.fromkeys(("libz.so.1", "libffi.so.8", "libssl.so.3", "libsqlite3.so.0"), "not a library")
    )
    variables = gpus.environment | {
        "PATH": f"{poison}:{os.defpath}",
        **dict.fromkeys(("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "CONDA_PREFIX"), str(poison)),
        "LD_LIBRARY_PATH": f"{poison}:{gpus.environment['LD_LIBRARY_PATH']}",
        "BASH_ENV": str(poison / "json.py"),
        "BASH_FUNC_module%%": "() {  echo loaded\n}",
    }
    (link := tmp_path / "accel-exporter").symlink_to(home / "bin/accel-exporter")
    flags = "--path.rootfs", root, "--output", tmp_path / "run.json"
    seen = output(link, "run", *flags, "--", "env", "-0", env=variables, cwd=poison)
    passed = dict(one.split("=", 1) for one in seen.split("\0") if one)
    assert {name: value for name, value in passed.items() if name not in ("PWD", "SHLVL")} == variables
    assert [one["model"] for one in json.loads((tmp_path / "run.json").read_text())["devices"]] == [
        "NVIDIA H100 80GB HBM3"
    ]


def test_it_has_every_command_but_calibrate(home, root, tmp_path):
    command = home / "bin/accel-exporter"
    for name in COMMANDS.keys() - {"calibrate"}:
        assert output(command, name, "--help").startswith(f"usage: accel-exporter {name}")
    output(command, "trace", "--demo", "--duration", "200ms", "--output", tmp_path / "trace")
    assert b"MI300X" in (tmp_path / "trace").read_bytes()
    output(home / "python/bin/python3", "-I", "-c", "import exporter.commands.top.screen")
    refused = subprocess.run(
        [command, "calibrate", "--output", tmp_path / "cpu.json"], capture_output=True, text=True
    )
    assert refused.stderr.endswith("-m pip install numpy threadpoolctl\n")


def test_the_daemon_and_a_report_use_nothing_that_its_python_deprecates(home, daemon, tmp_path):
    """The other tests run on an older Python. What 3.13 warns of, 3.15 may refuse."""
    strict = home / "python/bin/python3", "-I", "-W", "error::DeprecationWarning", "-m"
    metrics = daemon(
        "--demo", "--state.directory", tmp_path / "state", prefix=strict, command="exporter"
    ).after_polls(20)
    assert set(metrics.by("backend", "accel_exporter_backend_up").values()) == {1}
    assert "Slurm job 48214" in output(*strict, "exporter", "report", "--state.directory", tmp_path / "state")


def test_stacks_finds_its_own_py_spy_also_when_why_starts_it_through_srun(home, own, tmp_path):
    (tmp_path / "rank.py").write_text(
        "import time\ndef waits_here(): print(flush=True); time.sleep(60)\nwaits_here()"
    )
    rank = own(Process([sys.executable, tmp_path / "rank.py"], tmp_path / "log", stdout=subprocess.PIPE))
    rank.process.stdout.readline()
    (tmp_path / "bin").symlink_to(home / "bin")
    assert "waits_here" in output(
        tmp_path / "bin/accel-exporter", "stacks", rank.ps.pid, env={"PATH": os.defpath}
    )
    # It runs the command that it is given, on the rank in place of the job.
    srun = (
        f'#!/bin/bash\nwhile [[ $1 = --* ]]; do shift; done\n"${{@:1:$#-2}}" {rank.ps.pid} | sed "s/^/0: /"'
    )
    tree.write(tmp_path, {"slurm/srun": srun})
    (tmp_path / "slurm/srun").chmod(0o755)
    program = "from exporter.commands.why import remote; print(remote.by_srun('7', [], native=False))"
    variables = {"PATH": f"{tmp_path}/slurm:{os.defpath}"}
    assert "waits_here" in output(home / "python/bin/python3", "-I", "-c", program, env=variables)


def test_a_plug_in_can_be_installed(dist, root, tmp_path):
    folder = packages.unpacked(dist, tmp_path)
    output(
        sys.executable, "-m", "pip", "wheel", "--wheel-dir", tmp_path, needs.PROJECT / "tests/example_backend"
    )
    output(folder / "python/bin/python3", "-I", "-m", "pip", "install", "--no-index", *tmp_path.glob("*.whl"))
    tree.write(root / "sys/class/acme/anvil0", {"busy": 42, "widgets": 7})
    flags = "--path.rootfs", root, "--backends", "acme_isolated"
    assert Metrics(output(folder / "bin/accel-exporter", "once", *flags))("accel_utilization_ratio") == 0.42


@pytest.mark.parametrize("place", ["/etc/pki/tls/cert.pem", "/etc/ssl/certs/{hash}.0", "/elsewhere"])
def test_it_trusts_the_systems_authorities_and_no_others(home, root, daemon, certificate, tmp_path, place):
    amd_card(root)
    (tmp_path / "web.yaml").write_text("tls_server_config: {cert_file: server.crt, key_file: server.key}")
    url = daemon("--web.config.file", tmp_path / "web.yaml").url
    name = output("openssl", "x509", "-noout", "-hash", "-in", tmp_path / "ca.crt").strip()
    sandbox = *on_rhel_8(home), "--ro-bind", tmp_path / "ca.crt", place.format(hash=name)
    done = subprocess.run(
        [*sandbox, home / "bin/accel-exporter", "top", "--once", url], env={}, capture_output=True, text=True
    )
    assert (done.returncode, "certificate" in done.stdout.lower()) == (
        (1, True) if place == "/elsewhere" else (0, False)
    )


def test_it_has_a_licence_for_each_part_and_no_path_of_the_build(home):
    named = {
        folder.name.lower()
        for folder in (home / "share/accel-exporter/licenses").iterdir()
        if any(folder.glob("*"))
    }
    wheels = {info.stem.lower() for info in home.glob("python/lib/python*/site-packages/*.dist-info")}
    assert len(wheels) > 25
    assert wheels <= named
    assert {"python", "openssl", "libffi"} <= {name.split("-")[0] for name in named}
    paths = re.compile(
        rb"/tmp/tmp\w{8}/(amd64|builder)|_placehold_placehold|" + re.escape(bytes(needs.PROJECT))
    )
    assert [file for file in home.rglob("*") if file.is_file() and paths.search(file.read_bytes())] == []


def test_the_same_commit_gives_the_same_bytes(dist, tmp_path):
    (again,) = packages.build(tmp_path, "--format=tar", f"--arch={packages.OWN}").iterdir()
    assert again.read_bytes() == (dist / again.name).read_bytes()


def test_an_input_that_differs_from_the_lock_file_is_refused(dist, tmp_path):
    shutil.copytree(needs.CACHE / "package", cache := tmp_path / ".cache/accel-exporter/package")
    (changed,) = (cache / packages.OWN).glob("libffi-*")
    changed.write_bytes(changed.read_bytes() + b"\0")
    command = needs.PROJECT / "scripts/package", "--output", tmp_path / "dist"
    variables = os.environ | {"HOME": str(tmp_path), "PYTHON": sys.executable}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert (done.returncode, os.listdir(tmp_path / "dist")) == (1, [])
    assert f"{changed} does not have the SHA-256 of the lock file" in done.stderr


@pytest.mark.parametrize("architecture", MACHINES)
def test_the_rpm_installs_into_an_empty_root_and_has_the_files_of_the_deb(dist, tmp_path, architecture):
    (rpm,), (deb,) = dist.glob(f"*.{MACHINES[architecture]}.rpm"), dist.glob(f"*_{architecture}.deb")
    needed = {
        line for line in output("rpm", "--query", "--requires", rpm).splitlines() if "rpmlib" not in line
    }
    assert needed == {"glibc >= 2.28", "/bin/bash", "/bin/sh"}
    assert output("dpkg-deb", "--field", deb, "Depends") == "libc6 (>= 2.28)\n"
    flags = "--force-debian", "--nodeps", "--noscripts", "--ignorearch"
    output("rpm", "--root", tmp_path / "rpm", "--install", *flags, rpm)
    output("dpkg-deb", "--extract", deb, tmp_path / "deb")
    for folder in ("usr/bin", "usr/lib/accel-exporter", "usr/lib/systemd", "usr/share/accel-exporter"):
        output("diff", "--recursive", "--brief", tmp_path / "rpm" / folder, tmp_path / "deb" / folder)
    assert (
        "ExecStart=/usr/bin/accel-exporter\n"
        in (tmp_path / "rpm/usr/lib/systemd/system/accel-exporter.service").read_text()
    )
    if architecture == packages.OWN:
        assert output(tmp_path / "rpm/usr/bin/accel-exporter", "--version") == f"accel-exporter {VERSION}\n"


def test_lintian_and_rpmlint_find_no_error_that_is_not_explained(dist):
    output(needs.program("lintian"), "--fail-on", "error", *dist.glob("*.deb"))
    said = output(
        needs.program("rpmlint"),
        "--config",
        needs.PROJECT / "deploy/package/rpm/rpmlint.toml",
        *dist.glob("*.rpm"),
    )
    assert "2 packages and 0 specfiles checked; 0 errors" in said


def test_a_plug_in_of_the_earlier_install_keeps_the_service_there_until_it_is_installed(dist, tmp_path):
    output("dpkg-deb", "--control", *dist.glob("*_amd64.deb"), tmp_path / "scripts")
    script = re.sub(
        r"(?<=[ =])/(etc|opt|usr/lib|run)/", rf"{tmp_path}/\1/", (tmp_path / "scripts/postinst").read_text()
    )
    unit = {
        "etc/systemd/system/accel-exporter.service": f"ExecStart={tmp_path}/opt/accel-exporter/bin/accel-exporter"
    }
    points = {
        "lib/python3.11/site-packages/acme-1.dist-info/entry_points.txt": "[accel_exporter.backends]\nacme = a:B"
    }
    tree.write(tmp_path, unit)
    tree.write(tmp_path / "opt/accel-exporter", points | {"pyvenv.cfg": ""})

    def replace():
        function = script.partition("\ncase $1")[0]
        said = subprocess.run(
            ["sh", "-c", f"{function}\nreplace_earlier_unit"], capture_output=True, text=True, check=True
        )
        return said.stderr, (tmp_path / next(iter(unit))).read_text().strip()

    said, text = replace()
    assert ("the plug-in acme" in said, text) == (True, *unit.values())
    (tmp_path / "usr/lib/accel-exporter/python/lib/python3.13/site-packages/acme-2.dist-info").mkdir(
        parents=True
    )
    assert replace()[1] == "ExecStart=/usr/bin/accel-exporter"


def test_the_tutorials_commands_give_its_alert_and_its_report(dist, tmp_path):
    """They run as written, in a network of their own, where the ports that they name are free."""
    needs.program("prometheus")
    blocks = re.findall(r"(?ms)^```(sh|text)\n(.*?)^```", (needs.PROJECT / "docs/tutorial.md").read_text())
    shutil.copy(*dist.glob(f"*.linux-{packages.OWN}.tar.gz"), tmp_path)
    sandbox = (
        needs.program("bwrap"),
        "--dev-bind",
        "/",
        "/",
        "--unshare-net",
        "--unshare-pid",
        "--proc",
        "/proc",
    )
    script = "".join(text for kind, text in blocks if kind == "sh")
    variables = {"PATH": os.defpath, "HOME": str(tmp_path)}
    said = output(*sandbox, "--die-with-parent", "bash", "-c", script, cwd=tmp_path, env=variables)

    def without_figures(text):
        return re.sub(r"\s+", " ", re.sub(r"(?<![\w:.])\d[\d.e-]*(?![\w:])", "N", text)).strip()

    shown = [line for kind, text in blocks if kind == "text" for line in text.splitlines() if line != "..."]
    assert any("AcceleratorUncorrectedEcc" in line for line in shown)
    assert [line for line in shown if without_figures(line) not in without_figures(said)] == [], said
