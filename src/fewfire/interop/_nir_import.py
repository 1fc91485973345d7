"""From NIR's continuous neurons to layers, by forward Euler."""

import functools
import math
import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewfire.connections import Delays
from fewfire.interop import _cells
from fewfire.interop._chain import Chain, Synapses, parameter, refusing
from fewfire.interop._nir_graph import (
    CONVOLUTIONS,
    NEURONS,
    SPIKING,
    WEIGHTS,
    check_dt,
    kind_of,
    ordered,
    read,
)
from fewfire.interop._peers import add_spatial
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
    """Makes a trainable model from a NIR graph, by forward Euler steps. It needs the extra `nir`.

    Args:
        graph: A `nir.NIRGraph`, or the path of a file that holds one.
        dt: The length of a step in seconds. It is needed unless `to_nir` wrote the graph.
        surrogate: The surrogate of every spiking layer.

    Returns:
        A `fewfire.nn.Sequential` that takes and gives flat `[T, B, N]` sequences. Every potential starts at
        zero.

    Raises:
        ValueError: The graph has a branch or a node that cannot be imported exactly. The message names it.

    Example:
        >>> graph = ff.interop.to_nir(ff.nn.Sequential(ff.nn.LIF(8, 16, reset="zero")), dt=0.001)
        >>> spikes, state = ff.interop.from_nir(graph)(torch.rand(5, 2, 8))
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
            elif kind_of(node) == "Delay":
                chain.delay(_steps(node, dt))
            elif kind_of(node) != "Output":
                _stateless(chain, node)
    with refusing("import the graph's last node"):
        return chain.finish()


def _check_input(chain: Chain, node: Any) -> None:
    """Compares the shape that a node declares with what it gets. Rockpool adds axes for batch and time."""
    declared = (node.input_type or {}).get("input")
    if declared is None:
        return
    shape = np.ravel(declared).astype(int).tolist()
    if kind_of(node) in CONVOLUTIONS:  # NIR counts the channels of one group.
        shape[0] = node.weight.shape[1] * int(node.groups)
    chain.ignore_ones(shape)
    # Constants may be shared along an axis, which is checked as they are read.
    shared = kind_of(node) in (*NEURONS, "Scale", "Delay") and all(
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


def _geometry(node: Any) -> dict[str, Any]:
    return {name: _sizes(getattr(node, name)) for name in ("stride", "padding", "dilation", "groups")}


def _steps(node: Any, dt: float) -> Tensor:
    """A `Delay` in steps. One that only the file's rounding keeps from being whole is made whole."""
    steps = _tensor(node, "delay") / dt
    if (steps < 0).any():
        raise ValueError(f"its delay of {float(steps.min()) * dt:g} is negative")
    with refusing(f"hold its delay in steps of dt={dt:g}"):
        Delays(1, max(math.ceil(steps.max()), 1))
    return torch.where((steps - steps.round()).abs() <= steps * _FLOAT32_ERROR, steps.round(), steps)


def _loop(nodes: list[Any], shape: tuple[int, ...], dt: float) -> Synapses:
    [weights] = [node for node in nodes if kind_of(node) != "Delay"]
    if kind_of(weights) in CONVOLUTIONS:
        return Synapses.convolving(shape, *_weights(weights), **_geometry(weights))
    back = Synapses(*_weights(weights))
    if len(nodes) == 1:
        return back
    is_after = nodes[0] is weights
    steps = _steps(nodes[is_after], dt).flatten()
    if len(steps) not in (1, len(back.weight)):
        raise ValueError(f"its {len(steps)} recurrent delays do not fit {len(back.weight)} neurons")
    steps = steps.expand(len(back.weight))
    return back._replace(delay=steps[:, None].expand_as(back.weight) if is_after else steps)


def _stateless(chain: Chain, node: Any) -> None:
    kind = kind_of(node)
    if kind in WEIGHTS:
        chain.linear(*_weights(node))
    elif kind == "Flatten":
        chain.flatten(int(node.start_dim), int(node.end_dim))
    elif kind == "Scale":
        chain.spatial(Scale(_tensor(node, "scale")))
    elif kind in CONVOLUTIONS:
        chain.convolve(*_weights(node), **_geometry(node))
    elif kind in ("SumPool2d", "AvgPool2d"):
        options = {name: _sizes(getattr(node, name)) for name in ("kernel_size", "stride", "padding")}
        add_spatial(chain, torch.nn.AvgPool2d(**options, divisor_override=1 if kind == "SumPool2d" else None))
    else:
        raise ValueError("fewfire has no such layer")


def _share(node: Any, name: str, dt: float) -> Tensor:
    """dt / tau: how far one step goes towards the resting value."""
    tau = _tensor(node, name)
    if (tau < dt * (1 - _FLOAT32_ERROR)).any():
        raise ValueError(f"its {name} of {float(tau.min()):g} is shorter than a step; lower dt={dt:g}")
    return (dt / tau).clamp(max=1)


def _neurons(chain: Chain, node: Any, loop: list[Any], dt: float, surrogate: Surrogate) -> None:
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
    if chain.synapses and chain.synapses.convolution and ((values["gain"] - 1).abs() < _FLOAT64_ERROR).all():
        values["gain"] = torch.ones(())
    values |= {name: _tensor(node, name, 0) for name in ("v_leak", "v_reset")}
    if spiking:
        values["threshold"] = _tensor(node, "v_threshold")
    constants: dict[str, Any] = {
        name: chain.per_unit(name, _shortest(value)) for name, value in values.items()
    }

    back = _loop(loop, chain.shape, dt) if loop else None
    if chain.synapses and not chain.synapses.convolution:  # A convolution has no weights for each neuron.
        gain = torch.as_tensor(constants["gain"], dtype=torch.float64)
        chain.synapses, back, constants["gain"] = (
            _scaled(chain.synapses, gain),
            back and _scaled(back, gain),
            1.0,
        )
    extras = {name: constants.pop(name) for name in ("gain", "v_leak", "v_reset")}
    plain = all(isinstance(value, float) for value in extras.values())
    plain = plain and abs(extras["gain"] - 1) < _FLOAT64_ERROR and extras["v_leak"] == extras["v_reset"] == 0
    reduce = node.metadata.get("reduce", "none")
    if plain and spiking and (values["threshold"] >= 0).all():
        chain.neurons(CubaLIF if synaptic else LIF, back, reset="zero", surrogate=surrogate, **constants)
    elif plain and not spiking and not synaptic:
        chain.neurons(Readout, reduce=reduce, **constants)
    elif reduce != "none":
        raise ValueError("a readout that reduces over time needs the dt with which it was exported")
    else:
        cell = _cells.NIR["u" + "i" * synaptic + "s" * spiking]
        constants = {"threshold": None, "surrogate": surrogate} | constants | extras
        chain.neurons(functools.partial(Layer, cell), back, **constants)


def _shortest(values: Tensor) -> Tensor:
    first = values.flatten()[0]
    return first if (values == first).all() else values


def _scaled(synapses: Synapses, gain: Tensor) -> Synapses:
    """With the gain of each target neuron folded in."""
    weight, bias = synapses[:2]
    if gain.dim() and len(gain) != len(weight):
        raise ValueError(f"a weight of shape {list(weight.shape)} does not fit {len(gain)} neurons")
    return synapses._replace(
        weight=(weight.detach() * gain.reshape(-1, *[1] * (weight.dim() - 1))).requires_grad_(),
        bias=None if bias is None else (bias.detach() * gain).requires_grad_(),
    )
