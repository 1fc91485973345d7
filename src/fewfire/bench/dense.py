"""The same networks as a careful user writes them in plain PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fewfire import nn
from fewfire.bench.workloads import Workload

Neuron = Callable[..., tuple[Tensor, Tensor, Tensor]]


def spike_function(surrogate: str) -> Callable[[Tensor], Tensor]:
    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, d: Tensor) -> Tensor:
            ctx.save_for_backward(d)
            return (d > 0).float()

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Tensor:
            (d,) = ctx.saved_tensors
            if surrogate == "boxcar":
                return torch.where(d.abs() < 0.5, 0.5 * grad, 0.0)
            grad = grad / (1 + 10 * d.abs()).square()
            return torch.where(d > -0.1, grad, 0.0) if surrogate == "cutoff" else grad

    return Spike.apply


def neuron_step(workload: Workload) -> Neuron:
    """(current, u, w, s, recurrent weight, constants) -> (u, w, s)."""
    spike = spike_function(workload.surrogate)

    def step(current: Tensor, u: Tensor, w: Tensor, s: Tensor, weight: Tensor | None, p: Any) -> Any:
        if weight is not None:
            current = torch.addmm(current, s, weight)
        if not workload.adaptive:
            u = torch.add(current, u, alpha=p["beta"]) - s.detach()
            return u, w, spike(u - 1)
        h = torch.lerp(current - w, u, p["alpha"])
        s = spike(h - 1)
        u = h * (1 - s.detach())
        return u, torch.lerp(torch.addcmul(p["qa"] * u, p["qb"], s), w, p["beta"]), s

    return step


def dense_logits(model: nn.Sequential, x: Tensor, neuron: Neuron) -> Tensor:
    """Reads the model's own parameters. Each input product is one matrix product over all steps."""
    *layers, readout = (layer for layer in model if isinstance(layer, nn.Layer))
    for layer in layers:
        constants = layer.constants()
        p: dict[str, Any] = {name: constants[name] for name in ("alpha", "beta") if name in constants}
        p |= {f"q{name}": constants["q"] * constants[name] for name in "ab" if name in constants}
        u = w = s = x.new_zeros(x.shape[1], layer.out_features)
        spikes = []
        assert layer.input_weight is not None
        for current in (x @ layer.input_weight).unbind(0):
            u, w, s = neuron(current, u, w, s, layer.recurrent_weight, p)
            spikes.append(s)
        x = torch.nn.functional.dropout(torch.stack(spikes), layer.dropout, layer.training)
    return mean_readout(readout, x)


def mean_readout(readout: nn.Layer, spikes: Tensor) -> Tensor:
    """The mean of a leaky integrator is a weighted sum over time, which needs no loop."""
    assert readout.input_weight is not None
    beta, steps = readout.constants()["beta"], len(spikes)
    shares = (1 - beta ** torch.arange(steps, 0, -1, device=spikes.device)) / ((1 - beta) * steps)
    return torch.tensordot(shares, spikes, dims=1) @ readout.input_weight
