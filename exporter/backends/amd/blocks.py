"""Vulkan's `VkGpaPerfBlockAMD` list, and which busy bit shows each block on which generation.

The bits are those of the kernel's `gc_*_sh_mask.h`. `docs/reference/amd-blocks.md` is generated from this file.
"""

from __future__ import annotations

from collections.abc import Iterable

from msgspec import Struct

GENERATIONS = ("gfx8", "gfx9", "gfx10.1", "gfx10.3", "gfx11", "gfx12", "gfx12.1")
# Where each register lies in a sampled word. ENGINE is every shader engine's GRBM_STATUS_SEn, ORed.
STATUS, STATUS2, ENGINE = 0, 32, 64
REGISTERS = {STATUS: "GRBM_STATUS", STATUS2: "GRBM_STATUS2", ENGINE: "GRBM_STATUS_SEn"}
# The kernel lets a process read four engines' registers, and on this generation two.
READABLE_ENGINES: dict[str | None, int] = {"gfx12.1": 2}


class Block(Struct, frozen=True):
    """`value` is Vulkan's. The title and purpose are empty where no public source explains the block."""

    name: str
    value: int | None
    title: str = ""
    purpose: str = ""


class Bit(Struct, frozen=True):
    block: str
    register: int
    bit: int
    first: str = GENERATIONS[0]
    last: str = GENERATIONS[-1]

    @property
    def generations(self) -> tuple[str, ...]:
        return GENERATIONS[GENERATIONS.index(self.first) : GENERATIONS.index(self.last) + 1]


_LIST = [
    Block("CPF", 0, "Command fetcher", "Fetches commands from memory for the command processors."),
    Block("IA", 1, "Input assembler", "Reads vertex indices at the start of the geometry pipeline."),
    Block("VGT", 2, "Vertex grouper", "Groups vertices into primitives, and tessellates them."),
    Block("PA", 3, "Primitive assembler", "Assembles shaded vertices into primitives."),
    Block("SC", 4, "Scan converter", "Turns primitives into pixels."),
    Block("SPI", 5, "Shader launcher", "Launches waves on the compute units."),
    Block("SQ", 6, "Sequencer", "Issues a compute unit's instructions."),
    Block("SX", 7, "Shader export", "Passes shader results to the fixed-function stages."),
    Block("TA", 8, "Texture addresser", "Works out the addresses of a shader's vector memory accesses."),
    Block("TD", 9, "Texture data", "Returns loaded data to the shader."),
    Block("TCP", 10, "Vector cache", "Is a compute unit's first cache for all vector memory accesses."),
    Block("TCC", 11, "L2 cache channel", "Caches one memory channel for all compute units."),
    Block("TCA", 12),
    Block("DB", 13, "Depth block", "Does depth and stencil tests."),
    Block("CB", 14, "Colour block", "Blends and writes pixels."),
    Block("GDS", 15, "Global data share", "Is a small memory that all compute units share."),
    Block("SRBM", 16),
    Block("GRBM", 17, "Whole pipeline", "Manages the register bus; busy while any graphics or compute runs."),
    Block("GRBM_SE", 18, "Engine register bus", "Is the register bus manager's part in each shader engine."),
    Block("RLC", 19, "Run list controller", "Is a set of helper engines, for power management among others."),
    Block("DMA", 20, "DMA engine", "Copies memory and updates page tables without shaders."),
    Block("MC", 21, "Memory controller", "Reads and writes the card's memory."),
    Block("CPG", 22, "Graphics commands", "Runs the commands of graphics queues."),
    Block("CPC", 23, "Compute commands", "Runs the commands of compute queues."),
    Block("WD", 24, "Work distributor", "Spreads draws over the geometry units."),
    Block("TCS", 25),
    Block("ATC", 26),
    Block("ATC_L2", 27),
    Block("MC_VM_L2", 28, "Page table cache", "Is the second-level translation cache, also called UTCL2."),
    Block("EA", 29, "Memory arbiter", "Arbitrates the requests that leave the L2 cache."),
    Block("RPB", 30),
    Block("RMI", 31, "Render memory path", "Connects the colour and depth blocks to memory."),
    Block("UMCCH", 32, "Memory channels", "Are the channels of the unified memory controller."),
    Block("GE", 33, "Geometry engine", "Processes geometry from gfx10 on."),
    Block("GL1A", 34, "L1 arbiter", "Arbitrates a shader array's requests to its L1 cache."),
    Block("GL1C", 35, "L1 cache", "Is the cache that a shader array's compute units share."),
    Block("GL1CG", 36),
    Block("GL2A", 37, "L2 arbiter", "Arbitrates requests to the L2 cache."),
    Block("GL2C", 38, "L2 cache", "Is the cache that all shader engines share."),
    Block("CHA", 39, "Centre hub arbiter", "Does for the global blocks what GL1A does for shaders."),
    Block("CHC", 40, "Centre hub buffer", "Connects the centre hub to the L2 cache."),
    Block("CHCG", 41, "Centre hub to GUS", "Connects the centre hub to GUS."),
    Block("GUS", 42),
    Block("GCR", 43, "Cache rinse", "Flushes and invalidates the caches."),
    Block("PH", 44),
    Block("UTCL1", 45, "Address translation 1", "Is the first-level cache of address translations."),
    Block("GE_DIST", 46),
    Block("GE_SE", 47, "Engine geometry", "Is the geometry engine's part in each shader engine."),
    Block("DF_MALL", 48, "Infinity Cache", "Is the last cache before memory, in the data fabric."),
    Block("SQ_WGP", 49, "Workgroup sequencer", "Is the sequencer, counted per workgroup processor."),
    Block("PC", 50, "Parameter cache", "Holds vertex attributes until pixel shaders read them."),
    Block("GL1XA", 51, "Other clients' L1 arbiter", "Arbitrates L1 requests of clients other than shaders."),
    Block("GL1XC", 52, "Other clients' L1", "Is the L1 cache of clients other than shaders."),
    Block("WGS", 53, "Work graph scheduler", "Is a compute engine in each shader engine, for work graphs."),
    Block("EACPWD", 54),
    Block("EASE", 55),
    Block("RLCUSER", 56, "User data", "Holds values that the command processor supplies for traces."),
    Block("TC", None, "Texture caches", "Are the caches on the shaders' path to memory, together."),
    Block("UTCL2", None, "Address translation 2", "Is the second-level cache of address translations."),
]
BLOCKS = {block.name: block for block in _LIST}
ALIASES = {"GE1": "GE", "RLCLOCAL": "RLCUSER"}
# An Instinct has none of these, whatever its registers read as.
GRAPHICS = frozenset(("IA", "VGT", "WD", "GE", "PA", "SC", "SX", "DB", "CB", "RMI", "PC", "CPG", "GL1XC"))
# The architectures on which rocprofiler-sdk has event counters for each block, by its config.yaml at afd0fe81 of
# ROCm/device-metrics-exporter.
_INSTINCT = "gfx908 to gfx950"
EVENT_COUNTERS = {
    **dict.fromkeys(("CPC", "CPF", "SPI"), f"{_INSTINCT}, gfx1250"),
    **dict.fromkeys(("CHA", "CHC", "GL1A", "GL1C"), "gfx1250"),
    "GRBM": "gfx9 to gfx1250",
    "SQ": "gfx9, gfx10, gfx115x",
    "SQ_WGP": "gfx11 to gfx1250",
    "TA": "gfx9 to gfx120x",
    "TD": f"{_INSTINCT}, gfx115x",
    "TCP": "gfx9, gfx120x",
    "TCC": "gfx9",
    "TCA": _INSTINCT,
    "GL2C": "gfx10 to gfx120x",
}

BITS = (
    *(Bit(name, STATUS, bit) for name, bit in {"TA": 14, "SX": 20, "SPI": 22, "SC": 24, "PA": 25}.items()),
    *(Bit(name, STATUS, bit) for name, bit in {"DB": 26, "CB": 30, "GRBM": 31}.items()),
    *(Bit(name, STATUS, bit, last="gfx9") for name, bit in {"VGT": 17, "IA": 19, "WD": 21}.items()),
    Bit("GDS", STATUS, 15, last="gfx11"),
    Bit("GE", STATUS, 21, "gfx10.1"),
    *(Bit(name, STATUS2, bit) for name, bit in {"CPF": 28, "CPC": 29, "CPG": 30}.items()),
    Bit("UTCL2", STATUS2, 15, "gfx9"),
    Bit("EA", STATUS2, 16, "gfx9", "gfx12"),
    Bit("RMI", STATUS2, 17, "gfx9", "gfx11"),
    Bit("DMA", STATUS2, 21, "gfx10.1"),
    Bit("RLC", STATUS2, 24, last="gfx10.1"),
    Bit("RLC", STATUS2, 26, "gfx10.3"),
    Bit("TC", STATUS2, 25, last="gfx9"),
    Bit("TCP", STATUS2, 25, "gfx10.1", "gfx10.1"),
    Bit("TCP", STATUS2, 27, "gfx10.3"),
    *(Bit(name, ENGINE, bit) for name, bit in {"PA": 24, "TA": 25, "SX": 26, "SPI": 27}.items()),
    *(Bit(name, ENGINE, bit) for name, bit in {"SC": 29, "DB": 30, "CB": 31}.items()),
    *(Bit(name, ENGINE, bit, "gfx10.1") for name, bit in {"UTCL1": 3, "TCP": 4, "GL1C": 5}.items()),
    Bit("GL1XC", ENGINE, 6, "gfx12"),
    Bit("PC", ENGINE, 7, "gfx11", "gfx12"),
    Bit("WGS", ENGINE, 20, "gfx12.1"),
)


def generation(major: int | None, minor: int | None) -> str | None:
    """From the graphics core's version or the compiler's target, which agree on what matters here."""
    if major == 10 and minor is not None:
        return "gfx10.3" if minor >= 3 else "gfx10.1"
    if major == 12 and minor is not None:
        return "gfx12.1" if minor else "gfx12"
    return f"gfx{major}" if major in (8, 9, 11) else None


def masks(generation: str | None, *, graphics: bool) -> dict[str, int]:
    """The bits of a sampled word that mean each block is busy. An unknown generation gets the common ones."""
    found: dict[str, int] = {}
    for bit in BITS:
        applies = generation in bit.generations or bit.generations == GENERATIONS
        if applies and (graphics or bit.block not in GRAPHICS):
            found[bit.block] = found.get(bit.block, 0) | 1 << bit.register + bit.bit
    return found


def memory_controller(generation: str | None) -> str:
    """The block that the driver's memory-busy figure stands for."""
    return "MC" if generation in (None, "gfx8") else "UMCCH"


def select(names: Iterable[str]) -> frozenset[str]:
    measurable = frozenset(("MC", "UMCCH", *(bit.block for bit in BITS)))
    chosen = frozenset(ALIASES.get(name.upper(), name.upper()) for name in names)
    if "ALL" in chosen:
        return measurable
    for name in sorted(chosen - measurable):
        problem = "has no busy bit" if name in BLOCKS else "is not a block"
        raise ValueError(f"blocks: {name!r} {problem}; choose from {', '.join(sorted(measurable))}")
    return chosen
