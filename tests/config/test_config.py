import signal
import socket

import pytest

from exporter.config import loader
from exporter.config.schema import Settings
from exporter.demo import tree
from exporter.util.errors import UserError
from tests.support import needs
from tests.support.running import refusal, run
from tests.support.trees import A, B, C, amd_card, block

CLEAN = "poll:\n  interval: 7s\nbackends: [amd, host]\nlabels:\n  rack: r1\nlog:\n  level: warn\nworkloads:\n  users: true\n"


@pytest.fixture
def load(tmp_path):
    def from_text(content, flags=(), environment=()):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return loader.load({"config.file": str(path), **dict(flags)}, dict(environment))

    return from_text


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("7s", "7"),
        CLEAN.replace("7s", "7000 MS"),
        CLEAN.replace("poll:", "Poll:").replace("warn", "WARN").replace("amd", "AMD").replace("true", "Yes"),
        CLEAN.replace("[amd, host]", "amd; host,"),
        CLEAN.replace("[amd, host]", "\n  enabled: [host, amd]\n  amd:"),
        f"---\n{CLEAN}devices:\n",
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_files_result(load, saved):
    config = load(saved)
    settings = config.settings
    assert (settings.poll.interval, settings.labels, settings.log.level, settings.workloads.users) == (
        7,
        {"rack": "r1"},
        "warn",
        True,
    )
    assert [spec.name for spec in config.backends] == ["amd", "host"]


def test_a_labels_value_stays_as_typed(load):
    assert load("labels: {rack: 007, release: 1.10, country: NO}").settings.labels == {
        "rack": "007",
        "release": "1.10",
        "country": "NO",
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("poll:\n  intervall: 5s", 'config.yaml: poll.intervall: unknown key; did you mean "interval"?'),
        ("poll: 5s", "poll: expected lines of `key: value`"),
        ("poll: {interval: [5]}", "poll.interval: expected one value, not a list"),
        ("poll: {interval: soon}", "'soon' is not a duration"),
        ("poll:\n  interval: 0,5", "'0,5' is not a duration"),
        ("poll: {interval: -5}", "'-5' is not a duration"),
        ("poll: {interval: 0}", "poll.interval: 0s is not between 10ms and 1h"),
        ("poll: {interval: 5000}", "5000s is not between"),
        (
            "poll:\n\tinterval: 5",
            "line 2: found character '\\t' that cannot start any token; indent with spaces",
        ),
        ("poll: {}\npoll: {}", "line 2: 'poll' is given twice"),
        ("poll: {interval: 1, Interval: 2}", "poll.Interval: given twice"),
        ("backends: [nvidea]", "there is no backend 'nvidea'; did you mean \"nvidia\"?"),
        ("backends: {amd: {sample_rate: fast}}", "backends.amd.sample_rate: expected a number, not 'fast'"),
        ("backends: {amd: {sample_rate: 5000}}", "expected a number <= 1000"),
        ("backends: {host: {colour: red}}", "backends.host.colour: unknown key"),
        ("labels: {my-rack: 1}", "labels.my-rack: a label's name has only"),
        ("labels: {device: x}", "labels.device: every device's series has this label"),
        ("metrics: {exclude: [accel_power_wats]}", 'did you mean "accel_power_watts"?'),
        ("compat: [rocm]", "'rocm' is not possible; choose from amd, dcgm, furiosa"),
        ("web: {listen_address: 'host:port'}", "is not like :9455"),
        ("path: {rootfs: /no/such/root}", "'/no/such/root' does not exist"),
        ("roofline: {models: {X: {mem_bw_gbs: 0}}}", "roofline.models.X.mem_bw_gbs: expected a number > 0"),
        ("roofline: {models: {X: {peak_tflops: {fp8: inf}}}}", "peak_tflops.fp8: expected a number <= "),
        (b"labels: {site: Z\xfcrich}", "save it as UTF-8"),
        ("poll:\n  interval:\u00a05\n  timeout: 1", "the file has no-break spaces"),
        ('roofline: {profile: "a\\0b"}', "roofline.profile: holds an escape"),
        ('labels: {a: "\\UFFFFFFFF"}', "config.yaml: "),
        ("poll: {}\n---\nlog: {}", "expected a single document in the stream, but found another"),
        ("- poll", "expected lines of `key: value`"),
        pytest.param("[" * 5000, "nested too deeply", id="nested"),
        pytest.param("#" * (2**20 + 1), "larger than the limit of 1 MiB", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(load, content, message):
    with pytest.raises(UserError) as refused:
        load(content)
    assert message in str(refused.value)


def test_a_flag_beats_a_variable_which_beats_the_file(load):
    variable = {"ACCEL_EXPORTER_POLL_INTERVAL": "8s", "ACCEL_EXPORTER_PORT": "tcp://set-by-kubernetes"}
    assert load(CLEAN, environment=variable).settings.poll.interval == 8
    assert load(CLEAN, {"poll.interval": "1m30s"}, variable).settings.poll.interval == 90


def test_the_example_shows_every_key_with_its_default():
    example = needs.PROJECT / "config/example.yaml"
    settings = loader.load({"config.file": str(example)}, {}).settings
    for section in set(Settings.__struct_fields__) - {"backends"}:
        default = getattr(Settings(), section)
        assert getattr(settings, section) == default
        assert all(
            f"{key}:" in example.read_text() for key in (section, *getattr(default, "__struct_fields__", ()))
        )
    assert run("check-config", example).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config.file", "/no/such.yaml"], "/no/such.yaml: No such file or directory"),
        (["--config.file", "/dev/zero"], "larger than the limit"),
        (["--path.rootfs", "/no/such/root"], "--path.rootfs: path.rootfs: '/no/such/root' does not exist"),
        (["once", "--poll.interval", "0"], "0s is not between"),
        (["once", "--output", "/no/such/folder/x"], "cannot write /no/such/folder/x"),
        (["--frobnicate"], "unrecognized arguments"),
        (["--demo", "--path.rootfs", "/tmp"], "--demo brings its own root"),
    ],
)
def test_the_command_refuses_in_one_line(arguments, message):
    assert message in refusal(*arguments)


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert f"cannot listen on {address}: the port is in use" in refusal("--web.listen-address", address)


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        ({"include": ["NPU*"]}, [C]),
        ({"exclude": ["card0", "furiosa"]}, [B]),
        ({"include": ["amd"], "exclude": [B]}, [A]),
    ],
)
def test_devices_are_included_and_excluded(root, stepper, devices, expected):
    amd_card(root)
    amd_card(root, B, 1)
    tree.Rngd(root, 0, C)
    poll = stepper(devices=devices)
    assert [list(poll().by("device", "accel_power_watts")) for _ in range(2)] == [expected] * 2
    assert not poll.snapshot.pending


def test_an_excluded_device_is_never_read(root, stepper):
    block(amd_card(root) / "product_name")
    assert not stepper(devices={"exclude": [A]}, poll={"timeout": "1h"})().find("accel_device_info")


def test_families_are_filtered_and_constant_labels_are_on_every_series(root, stepper):
    amd_card(root)
    metrics = stepper(
        metrics={"include": ["accel_memory_*", "*build_info"], "exclude": ["*_total_bytes"]},
        labels={"rack": 'a"b'},
    )()
    assert {(s.name, s.labels["rack"]) for s in metrics.samples} == {
        ("accel_memory_used_bytes", 'a"b'),
        ("accel_exporter_build_info", 'a"b'),
    }


def test_sighup_reloads_keeps_totals_and_survives_a_bad_file(root, daemon, config_file):
    amd_card(root)
    exporter = daemon("--config.file", config_file(labels={"rack": "one"}))
    before = exporter.after_polls(8)("accel_energy_joules_total", rack="one")
    config_file(labels={"rack": "two"}, backends={"amd": {"sample_rate": 5}})
    exporter.process.send_signal(signal.SIGHUP)
    assert (
        exporter.until(lambda m: m("accel_energy_joules_total", rack="two"))("accel_energy_joules_total")
        >= before
    )
    config_file(lables={"rack": "three"})
    exporter.process.send_signal(signal.SIGHUP)
    exporter.until(lambda metrics: metrics("accel_exporter_config_last_reload_successful") == 0)
    assert exporter.after_polls(2)("accel_device_up", rack="two") == 1
    assert "lables: unknown key" in exporter.log()


def test_anchors_and_merge_keys_work_as_in_any_yaml(load):
    config = load(
        "x-base: &base {mem_bw_gbs: 500, cores: 8}\n"
        "roofline:\n  models:\n    a: &a {<<: *base, cores: 4}\n    b: {<<: [*a, *base], mem_bw_gbs: 9}\n"
    )
    models = config.settings.roofline.models
    assert {name: (model.mem_bw_gbs, model.cores) for name, model in models.items()} == {
        "a": (500, 4),
        "b": (9, 4),
    }
    with pytest.raises(UserError, match="line 1: << takes an anchor"):
        load("poll: {<<: 5s}")


def test_backends_are_turned_off_by_name(load):
    def names(*given):
        return {spec.name for spec in load(*given).backends}

    assert names("backends: {disabled: [NVIDIA, host]}") == names("") - {"nvidia", "host"}
    assert names("backends: [amd, host]", {"backends.disabled": "host"}) == {"amd"}
    with pytest.raises(UserError, match='did you mean "nvidia"'):
        load("backends: {disabled: nvidea}")


def test_a_familys_own_label_wins_over_a_constant_one(root, stepper):
    amd_card(root)
    metrics = stepper(labels={"sensor": "mine", "serial": "mine"})()
    assert metrics.labels("accel_temperature_celsius")["sensor"] == "chip"
    assert metrics.labels("accel_power_watts")["sensor"] == "mine"
    assert "serial" not in metrics.labels("accel_device_info")
