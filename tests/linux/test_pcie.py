import pytest

from exporter.demo import tree
from tests.support.trees import A, aer, amd_card, put_behind

AMD, AMD_CPU, INTEL, AMAZON = 0x1002, 0x1022, 0x8086, 0x1D0F


def link(metrics):
    return [metrics(f"accel_pcie_{name}") for name in ("lanes", "max_lanes", "max_transfers_per_second")]


@pytest.mark.parametrize("with_table", [True, False])
def test_an_x8_radeon_is_judged_by_the_outer_port_of_its_own_switch(root, stepper, with_table):
    table = tree.gpu_metrics((1, 3), {"pcie_link_width": 8, "pcie_link_speed": 160} if with_table else {})
    amd_card(root, gpu_metrics=table)
    put_behind(root, A, (AMD_CPU, 16, 32), (AMD, 8, 16), (AMD, 16, 16))
    assert link(stepper()()) == [8, 8, 16e9]


def test_a_radeon_whose_bridges_cannot_be_seen_is_judged_by_the_best_seen(root, stepper):
    amd_card(root, gpu_metrics=tree.gpu_metrics((1, 3), {"pcie_link_width": 8, "pcie_link_speed": 160}))
    assert link(stepper()()) == [8, 8, 16e9]


@pytest.mark.parametrize(
    ("slot", "expected"),
    [
        ((INTEL, 8, 16), [8, 8, 16e9]),
        # Here the link could be wider.
        ((INTEL, 16, 32), [8, 16, 32e9]),
        ((AMAZON, 32, 32), [8, 8, 16e9]),
    ],
)
def test_the_limits_are_the_most_that_card_and_slot_allow(root, gpus, stepper, slot, expected):
    put_behind(root, gpus.add(width=8, generation=4), slot)
    assert link(stepper()()) == expected


def test_every_vendors_device_has_the_kernels_error_counts(root, gpus, stepper):
    folders = [
        amd_card(root),
        tree.Rngd(root, 0, "0000:27:00.0").pci,
        tree.Tenstorrent(root, 0, "0000:28:00.0", "p150a").pci,
        tree.pci_device(root, "0000:29:00.0", INTEL, 0x56A5, "xe", 0x030000),
        root / "sys/bus/pci/devices" / gpus.add(),
    ]
    for folder in folders:
        aer(folder, 7, 2, 1)
    poll = stepper()
    metrics = poll()
    for vendor in ("amd", "furiosa", "tenstorrent", "intel", "nvidia"):
        counts = metrics.by("severity", "accel_pcie_aer_errors_total", vendor=vendor)
        assert counts == {"correctable": 7, "nonfatal": 2, "fatal": 1}, vendor
    aer(folders[0], 8, 3, 2)
    counts = [poll() for _ in range(3)][-1].by("severity", "accel_pcie_aer_errors_total", vendor="amd")
    assert counts == {"correctable": 8, "nonfatal": 3, "fatal": 2}


def test_errors_of_a_cards_own_switch_are_the_cards_and_without_aer_there_are_none(root, stepper):
    amd_card(root)
    card = put_behind(root, A, (AMD_CPU, 16, 32), (AMD, 16, 16), (AMD, 16, 16))
    assert not stepper()().find("accel_pcie_aer_errors_total")
    aer(card, 1)
    aer(card.parent.parent, 40)
    aer(card.parent.parent.parent, 500)
    assert stepper()()("accel_pcie_aer_errors_total", severity="correctable") == 41


def test_a_card_keeps_its_error_counts_behind_a_switch_that_has_none(root, stepper):
    amd_card(root)
    aer(put_behind(root, A, (AMD_CPU, 16, 32), (AMD, 16, 16), (AMD, 16, 16)), 7, 2, 1)
    poll = stepper()
    for _ in range(5):
        assert poll().by("severity", "accel_pcie_aer_errors_total") == {
            "correctable": 7,
            "nonfatal": 2,
            "fatal": 1,
        }


@pytest.mark.parametrize(
    ("neighbour", "found"), [(False, {"pcie_fatal": "failed"}), (True, {"pcie_fatal_nearby": "degraded"})]
)
def test_a_fatal_error_that_only_the_root_port_counts_is_a_finding(root, watch, neighbour, found):
    aer(amd_card(root), 0)
    card = put_behind(root, A, (0x8086, 16, 16), (0x1000, 16, 16), (0x1000, 16, 16))
    port = card.parents[2]
    tree.write(port, {"aer_rootport_total_err_fatal": 0})
    if neighbour:
        (card.parents[1] / "0000:82:01.0").mkdir()
    after = watch()
    assert after(30) == {}
    tree.write(port, {"aer_rootport_total_err_fatal": 1})
    assert after(30) == found
