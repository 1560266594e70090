import re
import runpy
import subprocess
import sys

from exporter import metrics as catalogue
from exporter.backends import registry
from exporter.model.metric import BY_NAME
from exporter.model.verdicts import CAUSES
from exporter.stages.health import rules_of
from tests.support import needs

PAGES = [*needs.PROJECT.glob("*.md"), *(needs.PROJECT / "docs").rglob("*.md")]
ANSIBLE_NAMES = {
    name
    for file in needs.PROJECT.glob("deploy/ansible/**/*.yaml")
    for name in re.findall(r"accel_\w+", file.read_text())
}


def test_the_generated_parts_are_current():
    done = subprocess.run(
        [sys.executable, needs.PROJECT / "scripts/generate_docs.py", "--check"],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_links_lead_somewhere_and_named_families_exist():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / (target or page.name)
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text()) if anchor else []
            assert path.exists(), (page, target)
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ], (
                page,
                anchor,
            )
        named = set(re.findall(r"(?<![\w:\"])accel_(?!acme|exporter\.)\w+[a-z]\b(?![*:])", page.read_text()))
        assert named <= {metric.name for metric in catalogue.published()} | ANSIBLE_NAMES, page


def test_the_reference_names_every_vendor_that_gives_a_family(gpus, daemon):
    gpus.add()
    vendors_of = runpy.run_path(needs.PROJECT / "scripts/generate_docs.py")["vendors_of"]
    for exporter in (daemon("--demo"), daemon()):
        for sample in exporter.after_polls(5).samples:
            assert "vendor" not in sample.labels or sample.labels["vendor"] in vendors_of(
                BY_NAME[sample.name]
            ), sample
            assert sample.labels.get("reason", "power") in {*catalogue.THROTTLE_REASONS, *CAUSES}


def test_every_rule_has_its_meaning_source_and_advice_and_waits_a_minute_at_most():
    for rule in (rule for vendor in registry.installed_facts() for rule in rules_of(vendor)):
        # A driver's upgrade or a reset takes minutes, during which the device is `unknown`.
        longest = {"no_driver": 300, "unreadable": 600}.get(rule.name, 60)
        assert all((rule.meaning, rule.source, rule.advice, rule.wait <= longest)), rule.name


def test_the_readme_leads_to_every_page_and_the_generated_tables_are_in_the_reference():
    linked = set(re.findall(r"\]\((docs/[^)#]*)", (needs.PROJECT / "README.md").read_text()))
    for page in (needs.PROJECT / "docs").rglob("*.md"):
        assert str(page.relative_to(needs.PROJECT)) in linked
        assert page.parent.name == "reference" or not re.search(
            r"<!-- generated: \w+ -->\n\|", page.read_text()
        ), page


def test_the_pages_that_the_code_and_the_deployment_files_name_exist():
    files = (
        file for folder in ("config", "deploy", "exporter") for file in (needs.PROJECT / folder).rglob("*")
    )
    texts = (file.read_text() for file in files if file.is_file() and file.suffix != ".pyc")
    named = {name for text in texts for name in re.findall(r"(?<![\w./])docs/[\w/-]+\.md", text)}
    assert len(named) > 10
    assert [name for name in named if not (needs.PROJECT / name).exists()] == []
