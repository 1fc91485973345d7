"""fewfire plan, and a recipe's memory setting."""

import re
from dataclasses import replace

import pytest

from fewfire.checkpoint import Double, Hierarchical, Remote, Standard, _forecast
from fewfire.checkpoint._planner import Planner, RemoteMemory
from fewfire.checkpoint._sizes import parse_size
from fewfire.cli import main
from tests.checkpoint.test_budget import COSTS, TIMING

SMALL = ["plan", "digits", "--steps", "1000000", "--set", "hidden=[32]", "--set", "batch_size=2"]


def table(text):
    rows = [re.split(r"\s{2,}", line) for line in text.splitlines() if re.search(r"\dx {2}|\dx$", line)]
    return {row[0]: row for row in rows}


def test_a_row_for_each_schedule_and_a_choice_that_fits(capsys):
    assert main([*SMALL, "--set", "memory=20MB"]) == 0
    out = capsys.readouterr().out
    rows = table(out)
    assert list(rows) == ["none", "standard", "remote", "hierarchical", "double", "tape"]
    for kind, row in rows.items():
        fits = kind not in ("none", "tape")
        assert row[-3] == ("yes" if fits else "no")
        assert (parse_size(row[-6]) <= 20e6) == fits
    assert "chosen: standard, chunk" in out and "model's figures" not in out


def test_a_described_device_is_labelled_and_can_be_too_small(capsys):
    device = ["--memory", "1MB", "--latency", "20us", "--bandwidth", "1GB/s", "--remote-memory", "1kB"]
    assert main([*SMALL, *device]) == 0
    out = capsys.readouterr().out
    assert "a model's figures, not measurements" in out and "20us and 1.00GB/s" in out
    assert "remote memory is too small" in out and "nothing fits; the least budget is" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--steps", "0"], "steps"),
        (["--memory", "128"], "--memory as a positive size"),
        (["--latency", "5us"], "needs --memory, --latency and --bandwidth"),
        (["--chip", "ipu", "--latency", "5"], "--latency with a unit"),
        (["--chip", "ipu", "--bandwidth", "10Gb/s"], "in bytes"),
        (["--chip", "ipu", "--speed", "nan"], "positive number"),
    ],
)
def test_mistakes_get_one_line(arguments, message, capsys):
    assert main([*SMALL, *arguments]) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1


def test_the_time_model_by_hand():
    planner = Planner(COSTS, TIMING, 1000, RemoteMemory(latency=0.01, bandwidth=1e7, overlaps=False))
    advance, reverse, transfer = 100 * 1e-5 + 1e-3, 100 * 3e-5 + 3e-3, 0.01 + 1e5 / 1e7
    standard = 10 * (advance + reverse)
    assert planner.seconds(Standard(100)) == pytest.approx(standard)
    assert planner.seconds(Remote(100)) == pytest.approx(standard + 2 * 9 * transfer)
    assert planner.seconds(Hierarchical(100, 5)) == pytest.approx(standard + 2 * (0.01 + 5 * 0.01))
    assert planner.seconds(Double(100, 500)) == pytest.approx(standard + 4 * advance + 2 * transfer)
    overlapped = replace(planner, remote=replace(planner.remote, overlaps=True))
    assert overlapped.seconds(Remote(100)) == pytest.approx(standard + 9 * (2 * transfer - advance - reverse))


def test_the_longest_plain_sequence_is_where_the_budget_ends():
    planner = Planner(COSTS, TIMING, 1000, RemoteMemory())
    plain, standard, *_ = _forecast.compare(planner, 10**8, lambda width: width**2)
    assert plain.longest == pytest.approx((1e8 - 1.2e6) / 1e4, rel=0.006)
    assert 1e6 + 2e5 * plain.widest**2 + 1e7 * plain.widest == pytest.approx(1e8, rel=0.01)
    assert standard.longest > 100 * plain.longest and standard.widest > plain.widest
