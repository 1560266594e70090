import re
import subprocess
import tarfile

import pytest

from exporter.demo import tree
from tests.support import needs
from tests.support.running import once, run
from tests.support.trees import A, B, C, amd_card, host, kfd_partitions


def lasting_samples(metrics):
    """Without identifiers, and without the values that depend on the time between two polls."""
    return [
        (
            s.name,
            s.labels | {k: "masked" for k in ("uuid", "serial") if k in s.labels},
            0 if re.search("(busy|throttled)_seconds|energy", s.name) else s.value,
        )
        for s in metrics.samples
        if not s.name.startswith("accel_exporter")
    ]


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
