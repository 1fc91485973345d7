"""How "auto" comes to use Triton. The interpreter stands in for a GPU."""

import os
import sys
import warnings

import pytest
import torch

import fewfire as ff
from fewfire import nn
from fewfire.cells import Cell, Step
from fewfire.connections import Delays
from fewfire.engine import vetting
from fewfire.engine.gpu import codegen
from tests.nn.cases import BY_NAME
from tests.nn.noisy import DRAWS
from tests.nn.trial import Trial


@pytest.fixture(autouse=True)
def gpu(interpreted, monkeypatch, tmp_path):
    """What the GPU says of itself."""
    about = {"name": "interpreter", "driver": "580.1"}
    for name, value in {"DEVICE_TYPES": {"cpu"}, "_verdicts": {}, "_failed": set(), "UNITS": 9}.items():
        monkeypatch.setattr(vetting, name, value)
    monkeypatch.setattr(vetting, "describe", lambda _: about)
    monkeypatch.setattr(vetting, "_LISTED", (0.005, 0.05))
    monkeypatch.setenv("FEWFIRE_CACHE", str(tmp_path))
    with warnings.catch_warnings(action="error", category=ff.FallbackWarning):
        yield about


def backend_of(layer, x):
    with ff.profile(layer) as profile:
        layer(x)
    [counts] = profile.layers.values()
    assert counts.steps == len(x) * x.shape[1]  # The check's own steps are not counted.
    return counts.backend


def test_a_cell_is_checked_once_for_a_device_and_its_driver(gpu, launches):
    layer, x, checks = nn.LIF(None, 3), torch.ones(2, 1, 3), []
    for change in "", "", "process", "driver", "unknown", "process":
        if change:
            vetting._verdicts.clear()
        gpu["driver"] = {"driver": "590.0", "unknown": None}.get(change, gpu["driver"])
        launches.clear()
        before = torch.get_rng_state()
        with torch.inference_mode():
            assert backend_of(layer, x) == "triton"
        assert torch.equal(before, torch.get_rng_state())
        checks.append(launches.count("backward_apart"))
    assert checks == [1, 0, 0, 1, 1, 1]


def test_the_check_takes_the_kernels_that_the_layer_will(launches):
    layer = nn.ALIF(3, 4, recurrent=Delays(4, 5, "source"), learn=True, dropout=0.1, cap=2)
    assert backend_of(layer, torch.ones(2, 1, 3)) == "triton"
    assert {"backward_loop", "sum_rows", "dot_rows", "exchange", "dropout"} <= set(launches)


def test_a_cell_with_noise_passes():
    assert backend_of(nn.Layer(DRAWS, None, 3), torch.ones(2, 1, 3)) == "triton"


@pytest.fixture
def wrong_arithmetic(monkeypatch):
    monkeypatch.setitem(codegen._EXPRESSIONS, "mul", "{} * {} * 1.001")
    for name in "forward", "backward":
        monkeypatch.setattr(codegen, name, getattr(codegen, name).__wrapped__)


@pytest.fixture
def no_compiler(monkeypatch):
    def launch(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr("fewfire.engine.gpu.device.launch", launch)


@pytest.fixture
def no_triton(monkeypatch):
    monkeypatch.delattr("fewfire.engine.gpu")
    monkeypatch.delitem(sys.modules, "fewfire.engine.gpu")
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("wrong_arithmetic", "differs from the float64 reference"),
        ("no_compiler", "RuntimeError: Failed to find C compiler"),
        ("no_triton", r"pip install 'fewfire\[gpu\]'"),
    ],
)
def test_a_failed_check_gives_one_warning_and_correct_results(fault, cause, request, tmp_path):
    trials = [Trial(BY_NAME[name], steps=4) for name in ("lif-currents", "spiking-stack")]
    request.getfixturevalue(fault)
    with pytest.warns(ff.FallbackWarning, match=cause) as given:
        for trial in trials:
            trial.check("auto")
    assert len(given) == 1 and not list(tmp_path.iterdir())
    assert backend_of(nn.Readout(None, 3), torch.ones(2, 1, 3)) == "torch"


def test_a_cell_that_cannot_be_traced_falls_back_alone():
    cell = Cell(lambda state, currents, p: Step({}, outputs=(currents.total().roll(1, 1),)), ())
    x = torch.rand(2, 1, 3)
    with pytest.warns(ff.FallbackWarning, match="cannot compile this cell"):
        assert torch.equal(nn.Layer(cell, None, 3)(x)[0], x.roll(1, 2))
    assert backend_of(nn.Readout(None, 3), x) == "triton"


@pytest.mark.skipif(os.name != "posix", reason="its nvidia-smi is a shell script")
@pytest.mark.parametrize(
    ("script", "version"), [("echo 580.65; echo 580.65", "580.65"), ("echo No; exit 9", None)]
)
def test_the_driver_s_version_is_asked_of_nvidia_s_tool(script, version, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert vetting.driver_version.__wrapped__() is None
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o700)
    assert vetting.driver_version.__wrapped__() == version
