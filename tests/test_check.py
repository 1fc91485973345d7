"""`fewfire check`. Only two of its cases run here, since the tests of the backends cover the same kernels."""

import json

import pytest
import torch

import fewfire as ff
from fewfire import bench, check, engine
from fewfire.check import trials
from fewfire.cli import main


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(check, "CASES", {name: check.CASES[name] for name in ("LIF", "Readout, mean")})
    monkeypatch.setattr(check, "TIMED", bench.Workload((20, 16), steps=8, batch=4, input_rate=0.3, rate=0.1))
    monkeypatch.setattr(bench.timing, "take_turn", lambda step, _: [bench.timing.clock(step)])


def test_its_cases_hold_every_layer_and_connection():
    modules = [module for case in check.CASES.values() for module in case.build().modules()]
    used = {
        type(each) for module in modules for each in (module, *getattr(module, "_connections", {}).values())
    }
    public = [getattr(package, name) for package in (ff.nn, ff.connections) for name in package.__all__]
    bases = torch.nn.Module, ff.connections.Connection
    left = {kind.__name__ for kind in public if isinstance(kind, type) and issubclass(kind, bases)}
    left -= {kind.__name__ for kind in used}
    assert left <= {"Checkpointed", "Connection", "Layer", "Matrix", "SequenceModule"}


@pytest.mark.parametrize("name", check.CASES)
def test_no_case_passes_by_being_silent(name):
    results = trials.experiment(check.CASES[name], "cpu", 0, torch.Tensor.double, True)
    assert all(value.any() for key, value in results.items() if "output" in key or "gradient" in key)


def test_it_describes_checks_and_times(brief, capsys):
    assert main(["check"]) == 0
    printed = capsys.readouterr().out
    expected = torch.__version__, "vector width", "threads", str(engine.folder()), "2 of 2 passed", "speed-up"
    assert all(part in printed for part in expected)
    assert main(["check", "--json", "--backend", "torch"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (
        report["passed"] and 0 < report["cases"]["LIF"]["difference"] < 1e-5 and report["timing"]["speedup"]
    )


@pytest.mark.parametrize("wrong", [lambda a, b, c: a + 1.01 * b * c, None], ids=["mismatch", "error"])
def test_a_wrong_gradient_or_an_error_fails_it(wrong, brief, capsys, monkeypatch):
    from fewfire.engine.portable import loop, operators

    monkeypatch.setitem(operators.OPERATORS, "addcmul", wrong)
    monkeypatch.setattr(loop, "_backward_stages", loop._backward_stages.__wrapped__)
    assert main(["check", "--backend", "torch", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert ("the gradient of" if wrong else "TypeError") in report["cases"]["LIF"]["cause"]
    assert not report["passed"] and "timing" not in report


def test_a_spike_that_rounding_flipped_is_no_failure():
    def experiment(seed, convert, exact):
        x = convert(torch.tensor([1.0, 0.3][seed], dtype=torch.float64))
        return {"spike": (x + 1e-9 > 1).double()}

    assert engine.compare(experiment, torch.device("cpu")).error == 0


def test_a_missing_device_is_named(capsys):
    assert main(["check", "--device", "cuda:99"]) == 1
    assert "cannot use the device 'cuda:99'" in capsys.readouterr().err
