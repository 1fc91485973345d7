"""`python -m benchmarks`. Nothing here judges a speed."""

import argparse
import importlib
import json
import re
import subprocess
import sys

import pytest

from benchmarks import ROOT, report
from benchmarks.__main__ import BENCHMARKS
from benchmarks.output import Output
from benchmarks.revision.workers import unpack
from fewfire.bench.timing import Spread

in_git = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")


# The others set Triton's environment when they are imported, so tests/gpu runs each in its own process.
@pytest.mark.parametrize("name", [name for name in BENCHMARKS if not name.startswith("gpu")])
def test_the_documented_commands_parse(name):
    benchmark, parser = (
        importlib.import_module(f"benchmarks.{BENCHMARKS[name][0]}"),
        argparse.ArgumentParser(),
    )
    benchmark.add_arguments(parser)
    manual = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    commands = re.findall(rf"python -m benchmarks {name}(?![\w-])([^`#\n]*)", manual)
    assert commands and callable(benchmark.run)
    for command in commands:
        parser.parse_args(command.split())


def test_a_table_is_printed_rounded_and_saved_whole(tmp_path, capsys):
    output = Output("example", {"folder": tmp_path})
    output.table({"Time": ".1f", "Shares": ".0%", "Empty": ""})(
        Spread.of([3.0, 1.0, 1.26]), [0.5, 0.251], None
    )
    output.target("met", True)
    output.target("unmet", False)
    output.save(tmp_path / "out.json")
    saved = json.loads((tmp_path / "out.json").read_text())
    assert capsys.readouterr().out.splitlines()[-1] == "| 1.3 (1.0-3.0) | 50%, 25% |  |"
    time = {"median": 1.26, "low": 1.0, "high": 3.0, "runs": 3}
    assert saved["tables"] == [[{"Time": time, "Shares": [0.5, 0.251], "Empty": None}]]
    assert saved["missed"] == ["unmet"]


def test_the_manuals_tables_are_the_stored_results():
    assert report.pages()
    for page in report.pages():
        assert report.filled(page) == page.read_text(), "run: python -m benchmarks report"


@in_git
def test_a_revision_is_timed_beside_the_working_tree(tmp_path):
    arguments = ["revision", "small", "--against", "HEAD", "--quick", "--out", tmp_path / "out.json"]
    subprocess.run([sys.executable, "-m", "benchmarks", *arguments], cwd=ROOT, check=True)
    ((row,),) = json.loads((tmp_path / "out.json").read_text())["tables"]
    assert row["Activity"].startswith("2.0% firing") and row["Gain"]["runs"] == 3
    old, new = row["HEAD, ms"], row["working tree, ms"]
    assert old["low"] / new["high"] <= row["Gain"]["median"] <= old["high"] / new["low"]


@in_git
def test_an_unknown_revision_is_named(tmp_path):
    with pytest.raises(SystemExit, match="cannot unpack no-such-revision"):
        unpack("no-such-revision", tmp_path)
