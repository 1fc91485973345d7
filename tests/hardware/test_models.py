"""The integer model and the cycle model, which need no simulator."""

import subprocess
import sys
from dataclasses import replace
from fractions import Fraction
from math import floor

import numpy as np
import pytest

from fewfire.hardware import Config, Cost, Memory, Workload, compute, estimate, simulate
from tests.hardware.cases import CORNERS, SMALL


@pytest.mark.parametrize("name", CORNERS)
def test_the_integer_model_follows_the_documented_equations(name):
    workload = CORNERS[name]
    w, delta, g = (x.astype(object) for x in (workload.weight, workload.deltas, workload.gradients))
    steps = range(workload.steps)
    exact = (
        np.array([sum(w @ delta[s] for s in range(t + 1)) for t in steps]),
        np.array([workload.listed[t] * (w.T @ g[t]) for t in steps]),
        sum(np.outer(g[t], delta[t]) for t in steps),
    )
    results, saturated = compute(workload), False
    for wide, narrow, shift in zip(exact, results, workload.shifts, strict=False):
        rounded = [floor(Fraction(x, 2**shift) + Fraction(1, 2)) for x in wide.flat]
        clipped = [min(max(x, -32768), 32767) for x in rounded]
        assert narrow.ravel().tolist() == clipped
        saturated |= rounded != clipped
    assert results.saturated == saturated == ("saturate" in name)


def test_words_moved_follow_the_lists():
    workload = Workload.random(40, 30, 4, sparsity=0.9)
    cost = estimate(workload)
    assert cost.words_read == 2 * 3 * 12
    assert cost.words_written == 3 * workload.listed.any(0).sum() < 3 * 30
    assert estimate(workload.dense()).words == 2 * 3 * 120 + 3 * 30


@pytest.mark.parametrize("latency", [0, 40])
@pytest.mark.parametrize(("sparsity", "least"), [(0.5, 1.9), (0.8, 4.7), (0.9, 9)])
def test_every_product_turns_sparsity_into_cycles(latency, sparsity, least):
    workload, memory = Workload.random(256, 256, 256, sparsity=sparsity), Memory(latency=latency)
    sparse, dense = estimate(workload, memory=memory), estimate(workload.dense(), memory=memory)
    for product in ("forward", "backward", "weight_gradient"):
        assert getattr(dense, product) < 1.02 * 256 * 256 * 16
        assert getattr(dense, product) / getattr(sparse, product) >= least


def test_the_prefetcher_hides_the_documented_latency():
    workload = Workload.random(64, 64, 20, sparsity=0.5, inputs=64)
    cycles = {n: estimate(workload, Config(prefetch=16), Memory(latency=n)).forward for n in (0, 13, 14)}
    assert cycles[13] == cycles[0] + 13
    assert cycles[14] > 1.05 * cycles[13]


def test_costs_add():
    total = Cost(1, 2, 3, 4, 5) + Cost(10, 20, 30, 40, 50)
    assert (total.cycles, total.words) == (66, 99)


def test_the_models_work_without_amaranth_and_the_core_names_the_extra():
    program = """
import sys
sys.modules["amaranth"] = None
from fewfire import cli, hardware
workload = hardware.Workload.random(4, 4, 4, sparsity=0.5)
assert hardware.estimate(workload).cycles > 0 and hardware.compute(workload).sums.any()
sys.exit(cli.main(["hardware", "export"]))
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ran.stderr == "fewfire: error: building the core needs Amaranth: pip install 'fewfire[hardware]'\n"


WORKLOAD = Workload.random(5, 4, 3, sparsity=0.5)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Config(lanes=0), "lanes must be a whole number from 1"),
        (lambda: Config(entries=10**12), "entries must be"),
        (lambda: Config(rows=1.5), "rows must be"),
        (lambda: Memory(latency=-1), "latency must be"),
        (lambda: Memory(stall=1), "stall must be"),
        (lambda: Memory(stall=float("nan")), "stall must be"),
        (lambda: replace(WORKLOAD, weight=WORKLOAD.weight / 2), "weight must be .* int16"),
        (lambda: replace(WORKLOAD, gradients=WORKLOAD.gradients.T), r"shape \(3, 5\), got \(5, 3\)"),
        (lambda: replace(WORKLOAD, listed=~WORKLOAD.listed), "zero wherever listed is false"),
        (lambda: replace(WORKLOAD, inputs=5), "inputs must be"),
        (lambda: replace(WORKLOAD, shifts=(0, 32, 0)), "shift must be"),
        (lambda: simulate([WORKLOAD], replace(SMALL, entries=4)), r"needs Config\(entries=\d+\)"),
        (lambda: simulate([WORKLOAD], simulator="spice"), "'verilator' or 'amaranth'"),
        (lambda: simulate([Workload.random(1, 600, 600, sparsity=0)]), "too large to simulate: entries"),
        (lambda: simulate([WORKLOAD], jitter=1), "jitter must be"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
