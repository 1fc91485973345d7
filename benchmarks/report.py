"""Rewrites the marked tables of the manual, and the plots of the speeds, from benchmarks/results.

A table stands between `<!-- NAME N -->` and `<!-- end -->`. It is table number N, from 0, of the file that a
benchmark wrote with `--out benchmarks/results/NAME.json`. A name alone is one of the tables of `speed`.
"""

import json
import re

from benchmarks import ROOT, headline
from benchmarks.speed import RESULTS, tables

MARKED = re.compile(r"<!-- ([\w-]+)(?: (\d+))? -->\n.*?<!-- end -->", re.DOTALL)


def pages():
    return [page for page in (ROOT / "docs").rglob("*.md") if MARKED.search(page.read_text())]


def filled(page):
    def table(match):
        name, number = match.groups()
        if number is None:
            text = tables.SECTIONS[name]()
        else:
            stored = json.loads(RESULTS.with_stem(name).read_text())
            text = "\n".join(stored["printed"][int(number)])
        return f"{match[0].splitlines()[0]}\n{text}\n<!-- end -->"

    return MARKED.sub(table, page.read_text())


def add_arguments(parser):
    """It has none."""


def run(args, output):
    for page in pages():
        page.write_text(filled(page))
        if page.stem == "speed":
            tables.plot(page.with_suffix(".png"))
            headline.plot(page.with_name("headline.png"))
