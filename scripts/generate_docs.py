"""Rewrites the parts of docs/ that come from the code: python scripts/generate_docs.py [--check]"""

import re
import sys
from itertools import groupby
from pathlib import Path

from exporter.backends import families as built_in
from exporter.backends import registry
from exporter.backends.amd import blocks
from exporter.commands.coverage import queries as coverage
from exporter.config.flags import FLAGS, variable
from exporter.model import catalogue, common_rules, ports
from exporter.model.activity import SIGNS, STATES
from exporter.model.metric import Metric
from exporter.model.rules import FallsShort, Gains, Logged, Occurs
from exporter.model.verdicts import CAUSES, KINDS
from exporter.outputs import lean
from exporter.outputs.compat import amd, dcgm, furiosa

DOCS = Path(__file__).resolve().parents[1] / "docs"
EXAMPLE_BACKEND = DOCS.parent / "tests/example_backend/bolt_backend.py"
MARKED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
EVERY_DEVICE = {
    catalogue.JOB_STATE,
    catalogue.JOB_SIGN,
    *(
        catalogue.DEVICE_INFO,
        catalogue.DEVICE_UP,
        catalogue.DEVICE_STATE,
        catalogue.DEVICE_HEALTH,
        catalogue.DEVICE_FINDING,
        catalogue.BOTTLENECK,
        catalogue.ALLOCATION,
    ),
    *(
        catalogue.WORKLOAD_ALLOCATED,
        catalogue.WORKLOAD_VERDICT,
        catalogue.WORKLOAD_FINDING,
        catalogue.WORKLOAD_SHARE,
        catalogue.WORKLOAD_UNTIL,
    ),
    *(catalogue.WORKLOAD_RESUMED, catalogue.WORKLOAD_SINCE, catalogue.WORKLOAD_JOB, catalogue.WORKLOAD_CAUSE),
    *(catalogue.UNBILLED, catalogue.UNBILLED_UNTIL, catalogue.BOTTLENECK_REASON),
}
# The families that the exporter works out for a device that has any of these.
DERIVED_FROM = {
    catalogue.JOB_PACE: [catalogue.POWER],
    catalogue.JOB_SLOW: [catalogue.POWER],
    **{total: [gauge] for gauge, total in catalogue.TOTAL_OF.items()},
    **dict.fromkeys((catalogue.WORKLOAD_BUSY_SECONDS, catalogue.WORKLOAD_ACTIVITY), (catalogue.UTILIZATION,)),
    **dict.fromkeys(
        (catalogue.DELIVERED, catalogue.DELIVERED_SECONDS, catalogue.WORKLOAD_DELIVERED),
        (catalogue.PIPE_ACTIVE,),
    ),
    **dict.fromkeys((catalogue.PEAK_BANDWIDTH, catalogue.RIDGE), (catalogue.PEAK_FLOPS,)),
    catalogue.WORKLOAD_THROTTLED: [catalogue.THROTTLED],
    catalogue.WORKLOAD_MEMORY_CYCLES: [catalogue.THROTTLED],
    catalogue.WORKLOAD_UNMETERED: [catalogue.POWER],
    catalogue.WORKLOAD_METER: [catalogue.ENERGY],
    catalogue.WORKLOAD_ENERGY: [catalogue.POWER],
    catalogue.WORKLOAD_PEAK_MEMORY: [catalogue.MEMORY_USED],
    catalogue.WORKLOAD_CYCLES: [catalogue.THROTTLED],
    catalogue.WORKLOAD_LINK_ERRORS: [catalogue.LINK_ERRORS, catalogue.PCIE_ERRORS],
    catalogue.CEILING_USED: [
        catalogue.PIPE_ACTIVE,
        catalogue.MEMORY_BUSY,
        catalogue.MEMORY_BANDWIDTH,
        catalogue.PCIE_THROUGHPUT,
    ],
}


def table(head, rows):
    cells = ([str(cell).replace("|", "\\|") for cell in row] for row in (head, ["---"] * len(head), *rows))
    return "".join(f"| {' | '.join(row)} |\n" for row in cells)


def code(*words):
    return ", ".join(f"`{word}`" for word in words)


def labels(metric):
    count = len(catalogue.HOLDER)
    if metric.labels[:count] != catalogue.HOLDER:
        return code(*metric.labels)
    return ", ".join(filter(None, ("a holder's", code(*metric.labels[count:]))))


def vendors_of(metric):
    """The vendors whose devices can have a family. The exporter's and the host's families have none."""
    modules = built_in.of_vendors()
    if metric in EVERY_DEVICE:
        return list(modules)
    found = set()
    for vendor, module in modules.items():
        given = {
            *getattr(module, "COMMON", ()),
            *(one for one in vars(module).values() if isinstance(one, Metric)),
        }
        if given & {metric, *DERIVED_FROM.get(metric, ())}:
            found.add(vendor)
    # A utilization that is an estimate is not charged to holders.
    if metric in (catalogue.WORKLOAD_BUSY_SECONDS, catalogue.WORKLOAD_ACTIVITY, catalogue.WORKLOAD_CYCLES):
        found -= set(vendors_of(catalogue.UTILIZATION_IS_ESTIMATE))
    return sorted(found)


def given_by(metric):
    vendors = vendors_of(metric)
    others = [vendor for vendor in built_in.of_vendors() if vendor not in vendors]
    if len(others) > 3:
        return ", ".join(vendors)
    return f"all but {', '.join(others)}" if others else "all"


def families():
    sections = []
    for title in catalogue.SECTIONS:
        metrics = [metric for metric in built_in.published() if metric.section == title]
        head, rows = ["Family", "Labels", "Meaning"], [[code(m.name), labels(m), m.help] for m in metrics]
        if any(map(vendors_of, metrics)):
            head.append("Vendors")
            rows = [[*row, given_by(metric)] for row, metric in zip(rows, metrics, strict=True)]
        sections.append(f"## {title}\n\n{table(head, rows)}")
    return "\n".join(sections)


def lean_families():
    whole = [title for title, metrics in catalogue.SECTIONS.items() if lean.KEPT.keys() >= set(metrics)]
    single = (
        code(metric.name) + (f" ({', '.join(kept)})" if kept else "")
        for metric, kept in lean.KEPT.items()
        if not any(metric in catalogue.SECTIONS[title] for title in whole)
    )
    return f"- The sections {', '.join(whole)}.\n- {', '.join(single)}.\n"


def constants():
    """The families that a backend gives. The engine and the stages make the rest."""
    sections = "Activity", "Memory", "Heat, power and clocks", "Links", "Errors"
    given = [metric for metric in built_in.published() if metric.section in sections]
    rows = (
        (code(name), code(*m.labels), m.unit, m.help if m.internal else code(m.name))
        for name, m in built_in.constants().items()
        if name.isupper() and isinstance(m, Metric) and (m in given or name.startswith("PID_"))
    )
    return table(["Constant", "Labels", "Unit", "Family"], rows)


def throttle_reasons():
    return table(
        ["`reason`", "Meaning"], ((code(name), text) for name, text in catalogue.THROTTLE_REASONS.items())
    )


def flags():
    rows = (
        (code(f"--{flag}"), code(variable(flag)), key and code(key), text)
        for flag, (key, text) in FLAGS.items()
    )
    return table(["Flag", "Variable", "Key", "Meaning"], rows)


def measured_by(name, generation):
    if name == blocks.memory_controller(generation):
        return "the driver's memory-busy figure"
    bits = (bit for bit in blocks.BITS if bit.block == name and generation in bit.generations)
    return " or ".join(f"`{blocks.REGISTERS[bit.register]}` {bit.bit}" for bit in bits)


def amd_blocks():
    rows = []
    for name, block in blocks.BLOCKS.items():
        spans = [
            (how, list(run))
            for how, run in groupby(blocks.GENERATIONS, lambda g, name=name: measured_by(name, g))
        ]
        ways = [
            f"{' to '.join(dict.fromkeys((run[0], run[-1])))}: {how or 'no busy bit'}" for how, run in spans
        ]
        aliases = [f"(also `{alias}`)" for alias, original in blocks.ALIASES.items() if original == name]
        purpose = f"**{block.title}.** {block.purpose}" if block.title else "No description was found."
        how = "<br>".join(ways) if any(how for how, _ in spans) else ""
        events = blocks.EVENT_COUNTERS.get(name, "")
        if how and name in blocks.GRAPHICS:
            how += "<br>Graphics only"
        value = "none" if block.value is None else block.value
        rows.append(
            (
                " ".join([code(name), *aliases]),
                value,
                purpose,
                how or ("None" if events else "None: Linux offers a monitor no way to measure it"),
                events,
            )
        )
    return table(["Block", "Vulkan value", "What it does", "Busy bit", "Event counters"], rows)


def verdicts():
    return table(
        ["Kind", "Meaning", "What to do"], ((code(name), k.meaning, k.advice) for name, k in KINDS.items())
    )


def aliases(*tables):
    """A family with many series, such as one for each link, has one row."""
    rows = {}
    for alias in (alias for one in tables for alias in one):
        theirs, ours, (times, over) = coverage.selector(alias.theirs), coverage.native(alias), alias.scale
        theirs = re.sub(
            r"(?<=gpu_ecc_)(\w+?)_(?!total)\w+",
            r"\1_BLOCK",
            re.sub(r'(link|hbm)_index="\d"', r"\1_index", theirs),
        )
        ours = re.sub(r'block="\w+",|,link="\w+"', "", ours)
        scaled = f"times {times}" if times > 1 else f"over {over}" if over > 1 else ""
        rows[theirs] = code(theirs), code(ours) if ours else alias.theirs.metric.help, scaled if ours else ""
    return table(["Theirs", "Ours", "Scaled"], rows.values())


def peaks():
    known = [peaks for vendor in registry.installed_facts() for peaks in vendor.ceilings if peaks.peak_tflops]
    sources = {text: number for number, text in enumerate(dict.fromkeys(p.source for p in known), 1)}
    rows = [
        (
            f"{p.name} ({p.note})" if p.note else p.name,
            ", ".join(f"{k} {v:g}" for k, v in p.peak_tflops.items()),
            f"{p.mem_bw_gbs:g}" if p.mem_bw_gbs else "",
            p.cores or "",
            sources[p.source],
        )
        for p in known
    ]
    listed = "".join(f"{number}. {text}\n" for text, number in sources.items())
    return f"{table(['Model', 'Dense TFLOP/s', 'GB/s', 'Cores', 'Source'], rows)}\n{listed}"


def every_rule():
    """Each rule with its vendor's name, those of one finding together."""
    rules = [("All", rule) for rule in (common_rules.MISSING, *common_rules.RULES)] + [
        ("The node", rule) for rule in ports.RULES
    ]
    rules += [(vendor.display_name, rule) for vendor in registry.installed_facts() for rule in vendor.rules]
    names = [rule.name for _, rule in rules]
    return sorted(rules, key=lambda pair: names.index(pair[1].name))


def kind_of(rule):
    kinds = {
        "event, from the log" if isinstance(c, Logged)
        else "event" if isinstance(c, Occurs) or (isinstance(c, Gains) and c.above is None)
        else "rate" if isinstance(c, Gains)
        else "under load" if isinstance(c, FallsShort)
        else "now"
        for c in rule.when
    }  # fmt: skip
    return min(kinds, default="event" if rule in (ports.FLAPPING, ports.ERRORS) else "now")


def findings():
    sources = {text: n for n, text in enumerate(dict.fromkeys(rule.source for _, rule in every_rule()), 1)}
    rows = [
        (
            code(r.name),
            vendor,
            r.level,
            r.meaning,
            kind_of(r),
            f"{r.wait:g} s" if r.wait else "",
            sources[r.source],
        )
        for vendor, r in every_rule()
    ]
    listed = "".join(f"{number}. {text}.\n" for text, number in sources.items())
    return f"{table(['Finding', 'Vendor', 'Level', 'When', 'Kind', 'Waits', 'Source'], rows)}\n{listed}"


def advice():
    vendors = {}
    for vendor, rule in every_rule():
        vendors.setdefault(
            (code(rule.name), code(rule.action), rule.advice.replace("{device}", "DEVICE")), vendor
        )
    rows = ((name, vendor, action, text) for (name, action, text), vendor in vendors.items())
    return table(["Finding", "Vendor", "Action", "What to do"], rows)


PARTS = {
    "findings": findings,
    "causes": lambda: table(
        ["Reason", "Meaning", "What to do"], ((code(n), k.meaning, k.advice) for n, k in CAUSES.items())
    ),
    "job_states": lambda: table(
        ["`state`", "Meaning"], ((code(name), text) for name, text in STATES.items())
    ),
    "job_signs": lambda: table(
        ["`sign`", "Weight", "Meaning"],
        (
            (code(name), one.weight, f"{one.meaning[0].upper()}{one.meaning[1:]}")
            for name, one in SIGNS.items()
        ),
    ),
    "advice": advice,
    "families": families,
    "lean": lean_families,
    "throttle_reasons": throttle_reasons,
    "verdicts": verdicts,
    "flags": flags,
    "amd_blocks": amd_blocks,
    "dcgm": lambda: aliases(dcgm.TABLE),
    "amd": lambda: aliases(amd.TABLE),
    "furiosa": lambda: aliases(furiosa.FURIOSA_DEVICE, furiosa.FURIOSA_CORE),
    "peaks": peaks,
    "example_backend": lambda: f"```python\n{EXAMPLE_BACKEND.read_text()}```\n",
    "constants": constants,
    "accumulated": lambda: "".join(f"- {code(m.name)}\n" for m in built_in.published() if m.accumulated),
}

built_in.of_vendors()
for page in DOCS.rglob("*.md"):
    fresh = MARKED.sub(lambda match: match[1] + PARTS[match[2]]() + match[3], page.read_text())
    if fresh != page.read_text():
        if "--check" in sys.argv:
            sys.exit(f"{page.relative_to(DOCS.parent)} is out of date; run scripts/generate_docs.py")
        page.write_text(fresh)
