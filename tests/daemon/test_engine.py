import os
import socket

from exporter.stages.roofline import RooflineStage
from tests.support.running import get
from tests.support.trees import amd_card, block


def test_a_stage_that_fails_is_skipped_and_reported_until_it_works_again(root, stepper, monkeypatch):
    amd_card(root)
    poll = stepper()
    with monkeypatch.context() as patch:
        patch.setattr(RooflineStage, "apply", lambda *_: 1 / 0)
        metrics = poll()
    assert (metrics("accel_power_watts"), metrics.find("accel_bottleneck")) == (100, [])
    assert metrics("accel_exporter_backend_up", backend="roofline") == 0
    assert "ZeroDivisionError" in poll.problems()
    assert (poll()("accel_bottleneck"), poll.problems()) == (1, "")


def test_a_sink_that_fails_does_not_keep_the_snapshot_from_the_next(root, stepper):
    poll, taken = stepper(), []
    poll.engine.sinks += lambda _: 1 / 0, taken.append
    poll()
    assert taken == [poll.snapshot]


def test_a_source_that_hangs_is_named_and_the_devices_and_other_sources_go_on(root, gpus, stepper, tmp_path):
    gpus.add(process0="501 1000 60")
    (root / "proc/501").mkdir(parents=True)
    (root / "proc/501/cgroup").write_text("0::/")
    release = block(root / "proc/501/cgroup")
    (tmp_path / "work").mkdir()
    poll = stepper(poll={"timeout": "1s"}, work={"directory": "work"})
    metrics = poll()
    assert metrics.by("backend", "accel_exporter_backend_up").items() >= {("processes", 0), ("work", 1)}
    assert (metrics("accel_power_watts"), poll.problems()) == (612.5, "hung: a read has not returned. ")
    release()
    assert poll.until(lambda metrics: metrics("accel_workload_memory_used_bytes"))


def test_systemd_is_told_when_the_first_poll_is_served(root, daemon):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(root / "notify"))
        systemd.settimeout(30)
        running = daemon(env=os.environ | {"NOTIFY_SOCKET": str(root / "notify")})
        assert systemd.recv(100) == b"READY=1"
    assert get(f"{running.url}/-/ready")[0] == 200
