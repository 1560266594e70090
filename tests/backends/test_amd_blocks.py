import errno
import re
import subprocess

import pytest

from exporter.backends.amd import blocks, ioctl
from exporter.demo import tree
from tests.support import needs
from tests.support.running import eventually, refusal, run
from tests.support.trees import A, amd_card, shim_card

SECONDS = "accel_block_busy_seconds_total"
VULKAN = """CPF IA VGT PA SC SPI SQ SX TA TD TCP TCC TCA DB CB GDS SRBM GRBM GRBM_SE RLC DMA MC CPG CPC WD TCS ATC
ATC_L2 MC_VM_L2 EA RPB RMI UMCCH GE GL1A GL1C GL1CG GL2A GL2C CHA CHC CHCG GUS GCR PH UTCL1 GE_DIST GE_SE DF_MALL
SQ_WGP PC GL1XA GL1XC WGS EACPWD EASE RLCUSER"""
HEADERS = {
    "gfx8": "gca/gfx_8_0",
    "gfx9": "gc/gc_9_0",
    "gfx10.1": "gc/gc_10_1_0",
    "gfx10.3": "gc/gc_10_3_0",
    "gfx11": "gc/gc_11_0_0",
    "gfx12": "gc/gc_12_0_0",
    "gfx12.1": "gc/gc_12_1_0",
}
COMMON = {"TA", "SX", "SPI", "SC", "PA", "DB", "CB", "GRBM", "CPF", "CPC", "CPG"}
RDNA = COMMON | {"GE", "UTCL2", "EA", "DMA", "RLC", "TCP", "UTCL1", "GL1C"}
# A card's graphics core version and shim, the blocks that it has, and the bit of GRBM_STATUS2 that is RLC.
CARDS = {
    "gfx8": (None, {"family": 130}, COMMON | {"GDS", "VGT", "IA", "WD", "RLC", "TC"}, 24),
    "gfx9": ((9, 0), {}, COMMON | {"GDS", "VGT", "IA", "WD", "RLC", "TC", "UTCL2", "EA", "RMI"}, 24),
    "instinct": (
        (9, 4),
        {"graphics": False},
        {"TA", "SPI", "GRBM", "CPF", "CPC", "GDS", "RLC", "TC", "UTCL2", "EA"},
        24,
    ),
    "gfx10.1": ((10, 1), {"engines": 2}, RDNA | {"GDS", "RMI"}, 24),
    "gfx10.3": ((10, 3), {"engines": 1}, RDNA | {"GDS", "RMI"}, 26),
    "gfx11": ((11, 0), {"engines": 6}, RDNA | {"GDS", "RMI", "PC"}, 26),
    "gfx12": ((12, 0), {}, RDNA | {"PC", "GL1XC"}, 26),
    "unknown": ((14, 0), {"family": 200}, COMMON, 26),
}


def test_the_list_is_vulkans():
    listed = {block.value: name for name, block in blocks.BLOCKS.items() if block.value is not None}
    assert listed == dict(enumerate(VULKAN.split()))
    assert blocks.select(["ge1"]) == {"GE"}


@pytest.mark.parametrize("generation", HEADERS)
def test_every_bit_is_the_kernels(generation):
    header = (needs.kernel() / f"include/asic_reg/{HEADERS[generation]}_sh_mask.h").read_text()
    shifts = {
        name: int(shift, 16) for name, shift in re.findall(r"#define (GRBM_STATUS\w+)__SHIFT\s+(\w+)", header)
    }
    fields = {"GRBM": "GUI_ACTIVE", "DMA": "SDMA_BUSY", "GL1C": "GL1CC_BUSY", "GL1XC": "GL1XCC_BUSY"}
    for bit in blocks.BITS:
        register = blocks.REGISTERS[bit.register].replace("SEn", "SE0")
        if generation in bit.generations:
            assert shifts[f"{register}__{fields.get(bit.block, bit.block + '_BUSY')}"] == bit.bit


def test_the_ioctl_is_the_headers(tmp_path):
    header = needs.path("/usr/include/libdrm/amdgpu_drm.h", "libdrm-dev")
    facts = {
        "DRM_IOCTL_AMDGPU_INFO": ioctl.REQUEST,
        "sizeof(struct drm_amdgpu_info)": ioctl.INFO.size,
        "AMDGPU_INFO_HW_IP_INFO": ioctl.HW_IP_INFO,
        "AMDGPU_INFO_DEV_INFO": ioctl.DEV_INFO,
        "AMDGPU_HW_IP_GFX": ioctl.HW_IP_GFX,
        "offsetof(struct drm_amdgpu_info_device, family) / 4": ioctl.FAMILY,
        "offsetof(struct drm_amdgpu_info_device, num_shader_engines) / 4": ioctl.SHADER_ENGINES,
        "offsetof(struct drm_amdgpu_info_hw_ip, available_rings) / 4": ioctl.AVAILABLE_RINGS,
    }
    query = ioctl.registers(0x2004, 3)
    checks = "".join(f'_Static_assert({fact} == {value}, "{fact}");\n' for fact, value in facts.items())
    (tmp_path / "t.c").write_text(
        f"#include <stddef.h>\n#include <stdio.h>\n#include <amdgpu_drm.h>\n{checks}"
        f"struct drm_amdgpu_info info = {{{query.answer.buffer_info()[0]}, 12, AMDGPU_INFO_READ_MMR_REG,"
        "  .read_mmr_reg = {.dword_offset = 0x2004, .count = 3, .instance = 0xffffffff}};\n"
        "int main(void) { fwrite(&info, sizeof info, 1, stdout); }"
    )
    program = needs.compile_c(tmp_path / "t.c", tmp_path / "t", f"-I{header.parent}")
    assert subprocess.run([program], capture_output=True, check=True).stdout == query.packed


def duties(metrics, device=A):
    """Each block's share of the time for which GRBM, which the tests keep busy, was sampled."""
    seconds = metrics.by("block", SECONDS, device=device)
    return {block: value / seconds["GRBM"] for block, value in seconds.items()}


def sampled_for(seconds):
    return lambda metrics: min(metrics.by("device", SECONDS, block="GRBM").values(), default=0) > seconds


def handles(exporter):
    return [file.path for file in exporter.ps.open_files() if "renderD" in file.path]


def test_known_duty_cycles_come_back_on_each_generation(root, daemon, shim, config_file):
    addresses = {name: f"0000:{0x10 + number:02x}:00.0" for number, name in enumerate(CARDS)}
    for number, (name, (gc, options, _, rlc)) in enumerate(CARDS.items()):
        amd_card(root, addresses[name], number, gc, gpu_busy_percent=90)
        last_engine = f"SE{min(options.get('engines', 4), 4) - 1}"
        script = {
            ("STATUS", 31): 1,
            ("STATUS", 14): 0.25,
            ("STATUS2", 29): 0.7,
            ("STATUS2", rlc): 0.1,
            (last_engine, 27): 0.5,
        }
        shim_card(root, number, script, **options)
    exporter = daemon("--config.file", config_file(backends={"amd": {"sample_rate": 600}}), env=shim)
    metrics = exporter.until(sampled_for(4))
    for name, (_, _, expected_blocks, _) in CARDS.items():
        busy = {"GRBM": 1, "TA": 0.25, "CPC": 0.7, "RLC": 0.1, "SPI": 0.5}
        assert duties(metrics, addresses[name]) == pytest.approx(
            {b: busy.get(b, 0) for b in expected_blocks}, abs=0.07
        ), name


def test_a_20_hz_square_wave_does_not_alias_at_the_default_20_hz(root, daemon, shim):
    amd_card(root, gc=(11, 0), gpu_busy_percent=90)
    shim_card(root, 0, {("STATUS", 31): 1, ("STATUS", 14): 0.5}, period=0.05)
    exporter = daemon(env=shim, interval="500ms")
    ratios = {}

    def collect(metrics):
        ratios[metrics("accel_exporter_polls_total")] = metrics("accel_block_busy_ratio", block="TA")
        return sampled_for(8)(metrics)

    # 160 samples have a standard error of 0.04.
    assert duties(exporter.until(collect))["TA"] == pytest.approx(0.5, abs=0.18)
    # A steady sampler would see ten equal samples in most polls; a jittered one does in 1 of 500.
    assert sum(ratio in (0, 1) for ratio in ratios.values()) <= 2


def test_a_reset_in_mid_run_loses_only_its_own_samples(root, daemon, shim, config_file):
    amd_card(root, gc=(11, 0), gpu_busy_percent=90)
    script = {("STATUS", 31): 1, ("STATUS", 14): 0.4}
    shim_card(root, 0, script)
    exporter = daemon("--config.file", config_file(backends={"amd": {"sample_rate": 600}}), env=shim)
    before = exporter.until(sampled_for(1))(SECONDS, block="GRBM")
    shim_card(root, 0, script, errno=errno.ENOENT)
    during = exporter.until(lambda metrics: not metrics.find("accel_block_busy_ratio"))
    assert (during.state(A), during("accel_temperature_celsius")) == ("ok", 50)
    shim_card(root, 0, script)
    after = exporter.until(sampled_for(before + 2))
    assert after("accel_block_busy_ratio", block="GRBM") == 1
    assert duties(after)["TA"] == pytest.approx(0.4, abs=0.08)


@pytest.mark.parametrize("rest", [{"gpu_busy_percent": 0}, {"power/runtime_status": "suspended"}])
def test_no_handle_is_held_on_an_idle_or_suspended_card(root, daemon, shim, rest):
    card = amd_card(root, gc=(11, 0), gpu_busy_percent=90)
    shim_card(root, 0, {("STATUS", 31): 1})
    exporter = daemon(env=shim)
    eventually(lambda: handles(exporter))
    tree.write(card, rest)
    assert not exporter.after_polls(3).find("accel_block_busy_ratio")
    assert not handles(exporter)


def test_only_the_configured_blocks_are_published(root, daemon, shim, config_file):
    amd_card(root, gc=(11, 0), gpu_busy_percent=90, mem_busy_percent=40)
    shim_card(root, 0, {("STATUS", 31): 1})
    exporter = daemon("--config.file", config_file(backends={"amd": {"blocks": "grbm, UMCCH"}}), env=shim)
    metrics = exporter.until(lambda metrics: metrics("accel_block_busy_ratio", block="GRBM"))
    assert metrics.by("block", "accel_block_busy_ratio") == {"GRBM": 1, "UMCCH": 0.4}
    assert "'SQ' has no busy bit" in refusal(
        "check-config", config_file(backends={"amd": {"blocks": ["SQ"]}})
    )


def test_without_the_render_node_the_rest_works_and_doctor_gives_the_fix(root):
    amd_card(root, gpu_busy_percent=90)
    (root / "dev/dri/renderD128").unlink()
    done = run("doctor", "--path.rootfs", root)
    assert done.returncode == 1
    assert "Test Radeon: ok" in done.stdout
    assert "fix: Add the exporter's user to the group that owns the node" in done.stdout


def test_radeontop_agrees_on_the_same_shim(root, daemon, shim, config_file):
    radeontop = needs.program("radeontop")
    amd_card(root, gc=(9, 0), gpu_busy_percent=90)
    script = {
        ("STATUS", 31): 1,
        ("STATUS", 14): 0.3,
        ("STATUS", 22): 0.8,
        ("STATUS", 30): 0.55,
        ("STATUS", 17): 0.1,
    }
    shim_card(root, 0, script, family=141)
    exporter = daemon("--config.file", config_file(backends={"amd": {"sample_rate": 600}}), env=shim)
    command = [radeontop, "-p", root / "dev/dri/renderD128", "-d", "-", "-l", "1", "-t", "600", "-i", "3"]
    printed = subprocess.run(command, env=shim, capture_output=True, text=True, timeout=60)
    theirs = {
        name.upper(): float(percent) / 100 for name, percent in re.findall(r"(\w+) ([\d.]+)%", printed.stdout)
    }
    ours = duties(exporter.until(sampled_for(3)))
    for block in ("TA", "SPI", "CB", "VGT", "DB"):
        assert ours[block] == pytest.approx(theirs[block], abs=0.09), printed
