import pytest
import torch


@pytest.fixture
def unrounded(monkeypatch):
    """snnTorch casts its spikes to float32, which would round their gradients."""
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)


@pytest.fixture
def jelly():
    for name in "neuron", "layer", "surrogate":
        pytest.importorskip(f"spikingjelly.activation_based.{name}")
    return pytest.importorskip("spikingjelly.activation_based")


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
