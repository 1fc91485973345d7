"""The manual's programs run, its links lead somewhere, and it names everything that is public."""

import importlib
import re
from pathlib import Path

import pytest

import fewfire as ff

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SELF_CONTAINED = {
    "README",
    "tour",
    "custom-cells",
    "delta",
    "profiling",
    "developing",
    "convolutions",
    "delays",
    "inside",
    "cells",
    "deploy",
}


@pytest.mark.parametrize("page", [p for p in PAGES if p.stem in SELF_CONTAINED], ids=lambda page: page.stem)
def test_the_programs_of_a_page_run(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert blocks
    exec(compile("\n".join(blocks), page.name, "exec"), {"__name__": page.stem})


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("package", ["nn", "cells", "connections", "surrogate", *ff._LAZY])
def test_the_reference_lists_exactly_the_public_names(package):
    rows = re.findall(rf"^\| `ff\.{package}` \| (.*?) \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    listed = re.findall(r"`(\w+)`", " ".join(rows))
    assert sorted(listed) == sorted(importlib.import_module(f"fewfire.{package}").__all__)
