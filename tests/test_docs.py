"""The manual's programs run, its links lead somewhere, and its generated pages are fresh."""

import re
from pathlib import Path

import pytest

from docs.tools import GENERATED

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SELF_CONTAINED = {
    "README",
    "state",
    "custom-cells",
    "delta",
    "profiling",
    "choosing",
    "checkpointing",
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


@pytest.mark.parametrize("page", GENERATED, ids=lambda page: page.stem)
def test_a_generated_page_is_fresh(page):
    assert page.read_text(encoding="utf-8") == GENERATED[page](), "run `make reference`"
