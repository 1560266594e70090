import gzip
import re
import subprocess
import tarfile

import pytest

from exporter.demo import tree
from tests.support import needs, nvml
from tests.support.metrics import Metrics
from tests.support.running import once, refusal, run
from tests.support.trees import (
    A,
    B,
    C,
    amd_card,
    host,
    job_record,
    kfd_partitions,
    put_behind,
    remove_from_bus,
)


def lasting_samples(metrics):
    """Without identifiers, and without the values that depend on the time between two polls."""
    return sorted(
        (
            s.name,
            [(key, "masked" if key in ("uuid", "serial") else text) for key, text in s.labels.items()],
            0 if re.search("(busy|throttled)_seconds|energy|pcie_bytes", s.name) else s.value,
        )
        for s in metrics.samples
        if not s.name.startswith("accel_exporter")
    )


def replayed(root, tmp_path):
    assert run("capture", "--path.rootfs", root, "--output", tmp_path / "c.tar.gz").returncode == 0
    (tmp_path / "unpacked").mkdir()
    subprocess.run(["tar", "xzf", tmp_path / "c.tar.gz", "-C", tmp_path / "unpacked"], check=True)
    return once(tmp_path / "unpacked")


@pytest.mark.parametrize(
    "name", ["amd/rx6900xt", "amd/hd7870", "amd/kfd-mi210-xgmi", "furiosa/two-rngd", "intel/b580-6.16"]
)
def test_a_capture_of_a_real_machine_replays(root, tmp_path, name):
    needs.capture(name, root)
    assert lasting_samples(replayed(root, tmp_path)) == lasting_samples(once(root))


def test_a_capture_replays_and_holds_no_identifier(root, tmp_path):
    amd_card(
        root, unique_id="feedfacecafe", serial_number="SN-SECRET-77", product_name="", gpu_busy_percent=80
    )
    kfd_partitions(root, A, 2)
    npu = tree.Rngd(root, 0, B)
    npu.allocate({range(4): 1 << 30})
    tree.Tenstorrent(root, 0, C, "p150a")
    host(root)
    tree.write(root, {"usr/share/libdrm/amdgpu.ids": "73BF,\t00,\tOnly Here"})
    replay = replayed(root, tmp_path)
    assert lasting_samples(replay) == lasting_samples(once(root))
    assert len(replay.by("uuid", "accel_device_info")) == 3
    with tarfile.open(tmp_path / "c.tar.gz") as archive:
        everything = b"".join(
            archive.extractfile(member).read() for member in archive if member.isfile()
        ).decode()
    for secret in (
        "feedfacecafe",
        "SECRET",
        "12345678901234567890",
        "ab54a98ceb1f0ad2",
        npu.uuid,
        "DEMO0",
        "DE70",
    ):
        assert secret not in everything


def test_an_nvidia_machine_replays_without_the_library_and_holds_no_identifier(
    root, gpus, tmp_path, monkeypatch
):
    fabric = {"fabric_state": 3, "fabric_status": 0, "fabric_health": 0b1010}
    still = {"field83": 5000, "field138": 3, "field139": 4, "field161/1": 41, "serial": "SECRET1234"}
    gpus.add(**nvml.NVLINK | fabric | still, process0="424242 1024 5")
    gpus.add(
        **nvml.mig(0, 1, uuid="MIG-feedface-1") | nvml.mig(1, 5, uuid="MIG-feedface-2") | {"gi5.gpm1": 50}
    )
    remove_from_bus(root, gpus.add(field83=None))
    live = once(root)
    assert run("capture", "--path.rootfs", root, "--output", tmp_path / "c.tar.gz").returncode == 0
    monkeypatch.delenv("LD_LIBRARY_PATH")
    replay = once(needs.unpack(tmp_path / "c.tar.gz", tmp_path / "unpacked"))
    assert lasting_samples(replay) == [
        sample for sample in lasting_samples(live) if "workload" not in sample[0]
    ]
    assert replay("accel_nvidia_link_errors_total") == 41
    assert len(replay.by("uuid", "accel_device_info")) == 3
    everything = gzip.decompress((tmp_path / "c.tar.gz").read_bytes())
    for secret in (b"SECRET", b"feedface", b"1111-2222", b"424242"):
        assert secret not in everything


def test_a_capture_on_a_slurm_node_names_no_job_user_or_account(root, gpus, tmp_path):
    gpus.add()
    job_record(root, 918273, "0", user="lovelace", account="plasma")
    assert once(root)("accel_allocation_info", user="lovelace") == 1
    replayed(root, tmp_path)
    assert not re.search(b"918273|lovelace|plasma", gzip.decompress((tmp_path / "c.tar.gz").read_bytes()))


def test_the_bridges_above_a_card_are_captured(root, tmp_path):
    amd_card(root)
    put_behind(root, A, (0x1022, 4, 8), (0x1002, 8, 16), (0x1002, 16, 16))
    assert replayed(root, tmp_path)("accel_pcie_max_lanes") == 4


def test_a_capture_states_its_version_and_a_newer_one_is_refused(root, tmp_path):
    amd_card(root)
    replayed(root, tmp_path)
    assert (tmp_path / "unpacked/accel-capture/version").read_text() == "2\n"
    tree.write(tmp_path / "unpacked", {"accel-capture/version": 3})
    assert "capture version '3' is not known" in refusal("once", "--path.rootfs", tmp_path / "unpacked")


def test_an_archive_of_the_first_release_replays_whole(root):
    """`accel-exporter capture --demo` wrote it at 8a1e356, with that release's own reading of it."""
    needs.unpack(needs.PROJECT / "tests/commands/capture-8a1e356.tar.gz", root)
    theirs, ours = Metrics((root / "metrics.txt").read_text()), once(root)
    assert ours.by("device", "accel_device_up") == theirs.by("device", "accel_device_up")
    families = "accel_temperature_celsius", "accel_memory_used_bytes", "accel_power_limit_watts"
    for family in (*families, "accel_clock_hertz", "accel_pe_occupied", "accel_pcie_lanes"):
        assert ours.find(family) == theirs.find(family) != []


def test_answers_that_are_not_json_name_their_file(root):
    tree.write(root, {"accel-capture/version": 2, f"accel-capture/nvml/{A}/answers.json": "{"})
    assert "answers.json: not a JSON object" in run("doctor", "--path.rootfs", root).stdout
