"""SpikingJelly's LIFNode, ParametricLIFNode and IFNode."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fewfire.interop import _cells
from fewfire.interop._chain import Chain, parameter
from fewfire.interop._peers import comes_from, convert
from fewfire.nn import Layer, Learned, Sequential
from fewfire.surrogate import ATan, Sigmoid, Surrogate


def from_spikingjelly(
    *modules: torch.nn.Module, shape: Sequence[int] | None = None, surrogate: Surrogate | None = None
) -> Sequential:
    """Copies SpikingJelly modules into a model with the same spikes and gradients.

    Args:
        *modules: Modules, lists of them or containers, in the order in which they run.
        shape: The shape of one input at one step. It is needed unless a `Linear` comes first.
        surrogate: Replaces the model's own. A narrow one, such as `Boxcar()`, keeps the spikes and makes the
            backward pass sparse.

    Returns:
        A `fewfire.nn.Sequential` that runs all the steps of a `[T, B, N]` sequence in one call.

    Raises:
        ValueError: A module cannot be copied exactly. The message names it and the cause.

    Example:
        >>> from spikingjelly.activation_based import neuron
        >>> model = ff.interop.from_spikingjelly(torch.nn.Linear(8, 16), neuron.LIFNode(tau=2.0))
        >>> spikes, state = model(torch.rand(5, 2, 8))
    """
    neurons = functools.partial(_neurons, surrogate=surrogate)
    kinds = "LIFNode", "ParametricLIFNode", "IFNode"
    return convert(modules, shape, "spikingjelly", dict.fromkeys(kinds, neurons))


def _neurons(chain: Chain, neuron: Any, surrogate: Surrogate | None) -> None:
    if not getattr(neuron.surrogate_function, "spiking", True):
        raise ValueError("with spiking=False it sends smooth values, not spikes")
    _check_start(neuron)
    if hasattr(neuron, "w"):
        cell, decay = _cells.SPIKINGJELLY_LEARNED, {"leak": _leak(chain, neuron.w)}
    else:
        cell, decay = _cells.SPIKINGJELLY, {"tau": getattr(neuron, "tau", None)}
    chain.neurons(
        functools.partial(Layer, cell),
        **decay,
        decay_input=bool(getattr(neuron, "decay_input", False)),
        threshold=neuron.v_threshold,
        v_reset=neuron.v_reset or 0.0,
        reset="subtract" if neuron.v_reset is None else "zero",
        detach_reset=neuron.detach_reset,
        surrogate=surrogate or _surrogate(neuron.surrogate_function),
    )


def _leak(chain: Chain, w: torch.Tensor) -> Any:
    """1 / tau = sigmoid(w), which is how `Learned` maps its `raw` parameter to the range from 0 to 1."""
    leak = Learned(0.5, 0, 1)
    leak.raw = parameter(w)
    if w.numel() > 1:
        leak.raw.data = torch.as_tensor(chain.per_unit("w", w)).detach().clone()
    return leak


def _check_start(neuron: Any) -> None:
    """The copy starts at v_reset. SpikingJelly starts at a value of its own, which only begins as v_reset."""
    rest = neuron.v_reset or 0.0
    # A tensor in v is what the last run left there, which reset() discards.
    for start in neuron._memories_rv["v"], rest if isinstance(neuron.v, torch.Tensor) else neuron.v:
        if (torch.as_tensor(start, dtype=torch.float64) != rest).any():
            raise ValueError(
                f"its potential starts at {start}, and the copy's would start at {rest}, by v_reset; "
                f'call its set_reset_value("v", {rest}) and reset() to start there'
            )


def _surrogate(function: Any) -> Surrogate:
    name = type(function).__name__
    if not comes_from(function, "spikingjelly") or name not in ("Sigmoid", "ATan"):
        raise ValueError(f"its surrogate, {name}, is neither Sigmoid nor ATan; pass surrogate= to replace it")
    return Sigmoid(float(function.alpha)) if name == "Sigmoid" else ATan(float(function.alpha))
