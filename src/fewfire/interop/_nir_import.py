"""From NIR's continuous neurons to layers, by forward Euler."""

import functools
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewfire.interop import _cells
from fewfire.interop._chain import Chain, parameter, refusing
from fewfire.interop._nir_graph import NEURONS, SPIKING, WEIGHTS, check_dt, kind_of, ordered, read
from fewfire.nn import DEFAULT_SURROGATE, LIF, CubaLIF, Layer, Readout, Sequential
from fewfire.surrogate import Surrogate

# A file may hold a time constant of one step as float32, which can round it to just below dt.
_FLOAT32_ERROR = 1e-6
# Export divides the gain by 1 - beta and import multiplies it back, which leaves a gain of 1 this far off.
_FLOAT64_ERROR = 1e-15


class Scale(torch.nn.Module):
    def __init__(self, scale: Tensor) -> None:
        super().__init__()
        self.scale = parameter(scale)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale


def from_nir(graph: Any, dt: float | None = None, *, surrogate: Surrogate = DEFAULT_SURROGATE) -> Sequential:
    """A trainable model from a NIR graph or file. `dt` is needed unless `to_nir` wrote the graph.

    The model takes and gives flat `[T, B, N]` sequences, and every potential starts at zero.
    """
    graph = read(graph) if isinstance(graph, str | os.PathLike) else graph
    if kind_of(graph) != "NIRGraph":
        raise TypeError(f"expected a NIRGraph or the path of one, got {kind_of(graph)}")
    dt = check_dt(graph.metadata.get("dt") if dt is None else dt)
    (_, first, _), *rest = ordered(graph)
    chain = Chain(np.ravel(first.input_type["input"]).tolist(), torch.empty(0))
    for name, node, loop in rest:
        with refusing(f"import the {kind_of(node)} node {name!r}", (ValueError, IndexError)):
            _check_input(chain, node)
            if kind_of(node) in NEURONS:
                _neurons(chain, node, loop, dt, surrogate)
            elif kind_of(node) != "Output":
                _stateless(chain, node)
    return chain.finish()


def _check_input(chain: Chain, node: Any) -> None:
    """Compares the shape that a node declares with what it gets. Rockpool adds axes for batch and time."""
    declared = (node.input_type or {}).get("input")
    if declared is None:
        return
    shape = np.ravel(declared).astype(int).tolist()
    if kind_of(node) in ("Conv1d", "Conv2d"):  # NIR counts the channels of one group.
        shape[0] = node.weight.shape[1] * int(node.groups)
    chain.ignore_ones(shape)
    # Constants may be shared along an axis, which is checked as they are read.
    shared = kind_of(node) in (*NEURONS, "Scale") and all(
        ours in (1, theirs) for ours, theirs in zip(shape[::-1], chain.shape[::-1], strict=False)
    )
    if tuple(shape) != chain.shape and not shared:
        raise ValueError(f"it takes inputs of shape {shape}, and gets {list(chain.shape)}")


def _tensor(node: Any, name: str, default: float | None = None) -> Tensor:
    values = torch.tensor(np.array(getattr(node, name, default), np.float64))
    if not values.isfinite().all():
        raise ValueError(f"its {name} is not finite")
    return values


def _weights(node: Any) -> tuple[Tensor, Tensor | None]:
    bias = _tensor(node, "bias").requires_grad_() if hasattr(node, "bias") else None
    return _tensor(node, "weight").requires_grad_(), bias


def _sizes(value: Any) -> Any:
    return value if isinstance(value, str) else np.array(value, int).tolist()


def _stateless(chain: Chain, node: Any) -> None:
    kind = kind_of(node)
    if kind in WEIGHTS:
        chain.linear(*_weights(node))
    elif kind == "Flatten":
        chain.flatten(int(node.start_dim), int(node.end_dim))
    elif kind == "Scale":
        chain.spatial(Scale(_tensor(node, "scale")))
    elif kind in ("Conv1d", "Conv2d"):
        weight, bias = _weights(node)
        options = {name: _sizes(getattr(node, name)) for name in ("stride", "padding", "dilation", "groups")}
        sizes = weight.shape[1] * options["groups"], len(weight), weight.shape[2:]
        convolution = getattr(torch.nn, kind)(*sizes, **options, device="meta")
        convolution.weight, convolution.bias = (None if t is None else parameter(t) for t in (weight, bias))
        chain.spatial(convolution)
    elif kind in ("SumPool2d", "AvgPool2d"):
        options = {name: _sizes(getattr(node, name)) for name in ("kernel_size", "stride", "padding")}
        chain.spatial(torch.nn.AvgPool2d(**options, divisor_override=1 if kind == "SumPool2d" else None))
    else:
        raise ValueError("fewfire has no such layer")


def _share(node: Any, name: str, dt: float) -> Tensor:
    """dt / tau: how far one step goes towards the resting value."""
    tau = _tensor(node, name)
    if (tau < dt * (1 - _FLOAT32_ERROR)).any():
        raise ValueError(f"its {name} of {float(tau.min()):g} is shorter than a step; lower dt={dt:g}")
    return (dt / tau).clamp(max=1)


def _neurons(chain: Chain, node: Any, loop: Any, dt: float, surrogate: Surrogate) -> None:
    kind = kind_of(node)
    synaptic, spiking = kind.startswith("Cuba"), kind in SPIKING
    if kind in ("IF", "I"):
        values = {"beta": torch.ones(()), "gain": _tensor(node, "r") * dt}
    else:
        share = _share(node, "tau_mem" if synaptic else "tau", dt)
        values = {"beta": 1 - share, "gain": _tensor(node, "r") * share}
    if synaptic:  # The state i is the synaptic current in units of the potential that it adds in a step.
        share = _share(node, "tau_syn", dt)
        values |= {"alpha": 1 - share, "gain": values["gain"] * _tensor(node, "w_in") * share}
    values |= {name: _tensor(node, name, 0) for name in ("v_leak", "v_reset")}
    if spiking:
        values["threshold"] = _tensor(node, "v_threshold")
    constants: dict[str, Any] = {
        name: chain.per_unit(name, _shortest(value)) for name, value in values.items()
    }

    back: tuple[Tensor | None, Tensor | None] = _weights(loop) if loop is not None else (None, None)
    if chain.weight is not None:
        gain = torch.as_tensor(constants["gain"], dtype=torch.float64)
        chain.weight, chain.bias = _scaled(chain.weight, gain), _scaled(chain.bias, gain)
        back, constants["gain"] = (_scaled(back[0], gain), _scaled(back[1], gain)), 1.0
    extras = {name: constants.pop(name) for name in ("gain", "v_leak", "v_reset")}
    plain = all(isinstance(value, float) for value in extras.values())
    plain = plain and abs(extras["gain"] - 1) < _FLOAT64_ERROR and extras["v_leak"] == extras["v_reset"] == 0
    reduce = node.metadata.get("reduce", "none")
    if plain and spiking and (values["threshold"] >= 0).all():
        chain.neurons(CubaLIF if synaptic else LIF, *back, reset="zero", surrogate=surrogate, **constants)
    elif plain and not spiking and not synaptic:
        chain.neurons(Readout, reduce=reduce, **constants)
    elif reduce != "none":
        raise ValueError("a readout that reduces over time needs the dt with which it was exported")
    else:
        cell = _cells.NIR["u" + "i" * synaptic + "s" * spiking]
        constants = {"threshold": None, "surrogate": surrogate} | constants | extras
        chain.neurons(functools.partial(Layer, cell), *back, **constants)


def _shortest(values: Tensor) -> Tensor:
    first = values.flatten()[0]
    return first if (values == first).all() else values


def _scaled(values: Tensor | None, gain: Tensor) -> Tensor | None:
    """A weight or bias with the gain of each target neuron folded in."""
    if values is None:
        return None
    if gain.dim() and len(gain) != len(values):
        raise ValueError(f"a weight of shape {list(values.shape)} does not fit {len(gain)} neurons")
    return (values.detach() * gain.reshape(-1, *[1] * (values.dim() - 1))).requires_grad_()
