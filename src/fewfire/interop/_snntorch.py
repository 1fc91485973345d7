"""snnTorch's Leaky, Synaptic and RLeaky."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fewfire.interop import _cells
from fewfire.interop._chain import Chain, Clamped, Synapses
from fewfire.interop._peers import convert, geometry
from fewfire.nn import LIF, CubaLIF, Layer, Sequential
from fewfire.surrogate import ATan, Boxcar, Sigmoid, SuperSpike, Surrogate

_SURROGATES: dict[str, Callable[..., Surrogate]] = {
    "atan": lambda alpha: ATan(float(alpha)),
    "fast_sigmoid": lambda slope: SuperSpike(float(slope)),
    "sigmoid": lambda slope: Sigmoid(float(slope)),
    "straight_through_estimator": lambda: Boxcar(width=1e38, height=1),  # A slope of 1 everywhere.
}
_UPDATES = {"subtract": "_base_sub", "zero": "_base_zero", "none": "_base_int"}


def from_snntorch(
    *modules: torch.nn.Module, shape: Sequence[int] | None = None, surrogate: Surrogate | None = None
) -> Sequential:
    """Copies snnTorch modules into a model with the same spikes and gradients.

    Args:
        *modules: Modules, lists of them or `torch.nn.Sequential` containers, in the order in which they run.
        shape: The shape of one input at one step. It is needed unless a `Linear` comes first.
        surrogate: Replaces the model's own. A narrow one, such as `Boxcar()`, keeps the spikes and makes the
            backward pass sparse.

    Returns:
        A `fewfire.nn.Sequential` that runs all the steps of a `[T, B, N]` sequence in one call.

    Raises:
        ValueError: A module cannot be copied exactly. The message names it and the cause.

    Example:
        >>> import snntorch
        >>> model = ff.interop.from_snntorch(torch.nn.Linear(8, 16), snntorch.Leaky(beta=0.9))
        >>> spikes, state = model(torch.rand(5, 2, 8))
        >>> spikes.shape
        torch.Size([5, 2, 16])
    """
    neurons = functools.partial(_neurons, surrogate=surrogate)
    return convert(modules, shape, "snntorch", dict.fromkeys(("Leaky", "Synaptic", "RLeaky"), neurons))


def _neurons(chain: Chain, neuron: Any, surrogate: Surrogate | None) -> None:
    name = type(neuron).__name__
    for option in "inhibition", "state_quant":
        if getattr(neuron, option):
            raise ValueError(f"{option} cannot be matched")
    reset = list(_UPDATES)[int(neuron.reset_mechanism_val)]
    if neuron.state_function.__name__ != _UPDATES[reset]:
        raise ValueError(
            "its reset_mechanism changed after construction, which snnTorch follows only in part"
        )
    if reset == "zero" and name != "Leaky":
        reset = "zero with input"

    constants: dict[str, Any] = {"surrogate": surrogate or _surrogate(neuron.spike_grad), "reset": reset}
    constants["threshold"] = chain.per_unit("threshold", neuron.threshold)
    for decay in ("alpha", "beta") if name == "Synaptic" else ("beta",):
        value = getattr(neuron, decay)
        value = chain.per_unit(decay, value if value.requires_grad else value.clamp(0, 1))
        constants[decay] = Clamped(value, 0, 1) if isinstance(value, torch.nn.Parameter) else value
    state = "ui" if name == "Synaptic" else "u"
    if name == "RLeaky" and not neuron.all_to_all:
        state, constants["V"] = "us", chain.per_unit("V", neuron.recurrent.V)
    elif name == "RLeaky":
        constants["back"] = _recurrence(neuron.recurrent, chain.shape)

    factor = neuron.graded_spikes_factor
    graded = factor.requires_grad or bool((factor != 1).any())
    ordinary = neuron.reset_delay and not graded and state != "us" and bool((neuron.threshold >= 0).all())
    if ordinary and reset in ("subtract", "zero"):
        chain.neurons(CubaLIF if name == "Synaptic" else LIF, **constants)
    else:
        constants["factor"] = chain.per_unit("graded_spikes_factor", factor) if graded else None
        kind = functools.partial(Layer, _cells.SNNTORCH[state])
        chain.neurons(kind, reset_delay=bool(neuron.reset_delay), **constants)


def _recurrence(module: Any, shape: tuple[int, ...]) -> Synapses:
    if type(module) is torch.nn.Linear:
        return Synapses(module.weight, module.bias)
    if type(module) is not torch.nn.Conv2d or module.padding_mode != "zeros" or len(shape) != 3:
        raise ValueError(
            f"recurrence through {type(module).__name__} cannot be matched on neurons of {shape}"
        )
    return Synapses.convolving(shape, module.weight, module.bias, **geometry(module))


def _surrogate(function: Any) -> Surrogate:
    """snnTorch keeps a surrogate's settings only in the closure that its factory returns."""
    name = getattr(function, "__qualname__", type(function).__name__).partition(".")[0]
    if getattr(function, "__module__", "") != "snntorch.surrogate" or name not in _SURROGATES:
        raise ValueError(
            f"its surrogate, {name}, is none of {', '.join(_SURROGATES)}; pass surrogate= to replace it"
        )
    return _SURROGATES[name](**inspect.getclosurevars(function).nonlocals)
