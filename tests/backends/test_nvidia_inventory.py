"""Which GPUs are found, when the bus does not show them as usual."""

import pytest

from exporter.demo import tree
from tests.support import needs
from tests.support.running import once
from tests.support.trees import amd_card, remove_from_bus


@pytest.mark.parametrize("sign", ["dev/dxg", "dev/nvidiactl", "proc/driver/nvidia/version"])
def test_a_gpu_that_is_not_on_the_bus_is_listed_where_the_driver_shows_a_sign(root, gpus, sign):
    amd_card(root)
    address = gpus.add()
    remove_from_bus(root, address)
    assert not once(root).find("accel_device_up", vendor="nvidia")
    tree.write(root, {sign: ""})
    assert once(root).by("device", "accel_power_watts", vendor="nvidia") == {address: 612.5}


def test_without_a_pci_bus_the_driver_lists_the_gpus(root, gpus, stepper):
    address = gpus.add()
    remove_from_bus(root, address)
    tree.write(root, {f"proc/driver/nvidia/gpus/{address}/information": ""})
    assert stepper()()("accel_power_watts", device=address) == 612.5


def test_a_gpu_on_the_bus_and_one_that_only_nvml_lists_are_each_read_once(root, gpus):
    seen, hidden = gpus.add(), gpus.add(power=100_000)
    remove_from_bus(root, hidden)
    assert once(root).by("device", "accel_power_watts") == {seen: 612.5, hidden: 100}


def test_a_card_without_a_driver_link_is_read_if_nvml_lists_it(root, gpus):
    listed = gpus.add(driver=None)
    tree.pci_device(root, "0000:11:00.0", 0x10DE, 0x2330, None, 0x030200)
    metrics = once(root)
    assert (metrics.state(listed), metrics.state("0000:11:00.0")) == ("ok", "no_driver")


def test_a_gpu_that_nvml_cannot_place_is_named_by_its_index(root, gpus):
    remove_from_bus(root, gpus.add(bus="!3"))
    tree.write(root, {"dev/dxg": ""})
    assert once(root).by("device", "accel_power_watts") == {"gpu0": 612.5}


def test_a_listed_gpu_that_is_lost_stays_as_lost(root, gpus, daemon):
    address = gpus.add()
    remove_from_bus(root, address)
    tree.write(root, {"dev/dxg": ""})
    running = daemon()
    running.until(lambda metrics: metrics.state(address) == "ok")
    gpus.set(0, fault="lost")
    running.until(lambda metrics: metrics.state(address) == "lost")
    assert running.after_polls(5).state(address) == "lost"


def test_a_library_that_lacks_a_symbol_is_reported_in_the_loaders_words(gpus, stepper, tmp_path, monkeypatch):
    (tmp_path / "broken.c").write_text(
        "extern int absent_symbol; int nvmlInitWithFlags() { return absent_symbol; }"
    )
    needs.compile_c(tmp_path / "broken.c", tmp_path / "libnvidia-ml.so.1", "-shared", "-fPIC")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    address = gpus.add()
    poll = stepper()
    assert poll().state(address) == "error"
    assert "undefined symbol: absent_symbol" in poll.problems()
