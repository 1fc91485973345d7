"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter, under `races.watching`."""

import os
from importlib.util import find_spec

import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]  # It has wheels for Linux only.


@pytest.fixture
def device():
    return "cpu" if INTERPRETED else "cuda"


@pytest.fixture
def interpreted():
    if not INTERPRETED:
        pytest.skip("needs the interpreter")


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """The names of the kernels launched so far."""
    from fewfire.engine.gpu import device, tuning
    from tests.gpu.races import watching

    names, launch = [], device.launch

    def recorded(kernel, grid, *arguments, **constants):
        names.append(kernel.__name__)
        if not INTERPRETED:
            return launch(kernel, grid, *arguments, **constants)
        arguments = [each.contiguous() if torch.is_tensor(each) else each for each in arguments]
        with watching(arguments):
            launch(kernel, grid, *arguments, **constants)

    monkeypatch.setattr(device, "launch", recorded)
    if not INTERPRETED:
        yield names
        return
    monkeypatch.setattr(tuning, "ROWS_IN_FLIGHT", 2)  # So that short lists take several rounds.
    monkeypatch.setattr(tuning, "DOTS_PER_WARP", 2)
    torch.use_deterministic_algorithms(True)  # This fills fresh memory with NaN or the largest integer.
    yield names
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def sparse_products(monkeypatch):
    """Inputs as small as the tests' would otherwise be multiplied densely."""
    monkeypatch.setattr("fewfire.engine.gpu.tuning.DENSE_SHARE", 1.0)


@pytest.fixture
def small_tiles(monkeypatch):
    """A layer of 11 neurons then takes the paths of a wide one: two tiles or segments, the second ragged."""
    monkeypatch.setattr("fewfire.engine.gpu.tuning.MAX_TILE", 8)
    monkeypatch.setattr("fewfire.engine.gpu.tuning.WARP_TILE", 8)
