"""Samples in and reports out: in C on this machine, and on an emulated Cortex-M4."""

import numpy as np
import pytest
import soundfile
import torch

from benchmarks.deploy import board
from fewfire.deploy import to_c
from fewfire.training import Recipe, Run, build_model
from tests.deploy import compiling


@pytest.fixture(scope="module")
def spotter(tmp_path_factory):
    """The recipe keywords with random weights, a sound, and what `listen` reports in it.

    Its thresholds are zero, so that rounding cannot change what is sent.
    """
    torch.manual_seed(0)
    changes = {"data.mean": -40, "data.deviation": 9, "model.threshold": 0}
    recipe = Recipe.read("keywords").replace(changes | {"task.threshold": 0.7, "task.hold": 0.06})
    run = Run(folder := tmp_path_factory.mktemp("spotter"), recipe, build_model(recipe).eval())
    run.model[-1].input_weight.data *= 40
    t = np.arange(48_000) / 16_000
    tones = np.sin(2 * np.pi * 3000 * t * (1.1 + np.sin(np.floor(3 * t)))) * (3 * t % 1 < 0.6)
    samples = (3000 * tones + np.random.default_rng(0).normal(0, 50, len(t))).astype(np.int16)
    soundfile.write(folder / "sound.wav", samples, 16_000)
    reports = [report for report in run.listen(folder / "sound.wav") if report.time <= t[-1]]
    assert len(reports) > 3 and len({report.name for report in reports}) > 1
    return run, samples, reports


def assert_same(found, expected):
    assert [name for _, name, _ in found] == [report.name for report in expected]
    numbers = ([(float(time), float(score)) for time, _, score in each] for each in (found, expected))
    np.testing.assert_allclose(*numbers, atol=1e-3)


def test_the_exported_main_reports_what_listen_does(spotter, tmp_path):
    run, samples, expected = spotter
    to_c(run, tmp_path, "words")
    program = compiling.build(tmp_path, "words.c", "main.c")
    assert program().startswith(b"passed")
    lines = program("-", given=samples.astype("<i2").tobytes()).decode().splitlines()
    assert_same([line.split("\t") for line in lines], expected)


@pytest.mark.skipif(bool(board.missing()), reason=board.missing())
def test_a_cortex_m4_holds_it_and_reports_what_listen_does(spotter):
    run, samples, expected = spotter
    found = board.listen(run, samples, bits=32)
    assert_same(found.reports, expected)
    weights = sum(weight.numel() for weight in run.model.parameters() if weight.dim() == 2)
    assert 4 * weights < found.flash <= 256 * 1024 and found.ram <= 64 * 1024
    assert weights < np.median(found.instructions) < 10 * weights
