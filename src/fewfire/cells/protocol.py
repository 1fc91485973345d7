"""What a cell takes and returns, and the two ways in which it can emit."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewfire.surrogate import Surrogate


class Currents(NamedTuple):
    """The currents that a cell gets in one step.

    Attributes:
        input: A `[B, N]` tensor for each gate, from the layer's input and its bias.
        recurrent: The same from its own previous events. They are zeros in a feed-forward layer.

    Example:
        >>> currents = ff.cells.Currents(input=(torch.ones(1, 2),), recurrent=(torch.ones(1, 2),))
        >>> currents.total()
        tensor([[2., 2.]])
    """

    input: tuple[Tensor, ...]
    recurrent: tuple[Tensor, ...]

    def total(self, gate: int = 0) -> Tensor:
        """Adds the input current and the recurrent one.

        Args:
            gate: The gate, counted from 0.

        Returns:
            A `[B, N]` tensor.
        """
        return self.input[gate] + self.recurrent[gate]


@dataclass(frozen=True)
class Emission:
    """What a step sends on, as `fire` or `send_on_delta` makes it. Multiply it to grade the events.

    Attributes:
        value: What each neuron sends, `[B, N]`.
        listed: Which neurons get an entry in the list, as `[B, N]` booleans. Elsewhere the value is zero and
            needs no gradient.

    Example:
        >>> c = torch.tensor([[0.25, 1.5]])
        >>> (ff.cells.fire(c - 1, ff.surrogate.Boxcar()) * c).value
        tensor([[0.0000, 1.5000]])
    """

    value: Tensor
    listed: Tensor

    def __mul__(self, factor: Tensor | float) -> Emission:
        """Grades the events: `fire(c - threshold, surrogate) * c`."""
        return Emission(self.value * factor, self.listed)


class Step(NamedTuple):
    """What a cell returns.

    Args:
        state: The new value of every state variable, `[B, N]`, by name.
        emit: What the step sends, from `fire` or `send_on_delta`. The layer returns these events.
        outputs: Dense `[B, N]` results. A layer whose cell emits nothing returns the first.

    Example:
        >>> def integrate(state, currents, p):
        ...     u = state.u + currents.total()
        ...     return ff.cells.Step({"u": u}, outputs=(u,))
        >>> y, _ = ff.nn.Layer(ff.cells.Cell(integrate, state=("u",)), None, 1)(torch.ones(3, 1, 1))
        >>> y.flatten()
        tensor([1., 2., 3.])
    """

    state: Mapping[str, Tensor]
    emit: Emission | None = None
    outputs: tuple[Tensor, ...] = ()


@dataclass(frozen=True)
class Cell:
    """One step of a neuron, as a pure, elementwise torch function. `fewfire.nn.Layer` runs it over time.

    Args:
        step: `step(state, currents, constants)` returns a `Step`. It gets `Currents`, and reads the state and
            the constants as attributes. Numbers among the constants arrive as tensors, so changing them
            compiles nothing. Strings, booleans and None arrive as they are, and may be branched on.
        state: The names of the state variables. Each is `[B, N]`, and starts at zero.
        gates: How many currents each neuron gets.

    Example:
        >>> def leaky(state, currents, p):
        ...     u = p.beta * state.u + currents.total()
        ...     spike = ff.cells.fire(u - 1, p.surrogate)
        ...     return ff.cells.Step({"u": u * (1 - spike.value.detach())}, spike)
        >>> cell = ff.cells.Cell(leaky, state=("u",))
        >>> layer = ff.nn.Layer(cell, 8, 16, beta=0.9, surrogate=ff.surrogate.Boxcar())
    """

    step: Callable[[Any, Currents, Any], Step]
    state: tuple[str, ...]
    gates: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.state, tuple) or not all(isinstance(name, str) for name in self.state):
            raise TypeError(f"expected state to be a tuple of names, such as ('u',), got {self.state!r}")

    def __call__(self, state: Mapping[str, Tensor], currents: Currents, constants: Mapping[str, Any]) -> Step:
        step = self.step(SimpleNamespace(**state), currents, SimpleNamespace(**constants))
        if not isinstance(step, Step) or not isinstance(step.emit, Emission | None):
            raise TypeError("expected the cell to return a Step that emits through fire or send_on_delta")
        if step.state.keys() != state.keys():
            raise ValueError(f"expected the cell to return the state {list(state)}, got {list(step.state)}")
        return step


class _Spike(torch.autograd.Function):
    """The step function, with the surrogate's slope, for every mode of differentiation."""

    generate_vmap_rule = True

    @staticmethod
    def forward(d: Tensor, surrogate: Surrogate) -> Tensor:
        return torch.where(d.isnan(), d, (d > 0).to(d.dtype))  # A NaN must not pass for silence.

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        d, ctx.surrogate = inputs
        ctx.save_for_backward(d)
        ctx.save_for_forward(d)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.surrogate(ctx.saved_tensors[0]), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent * ctx.surrogate(ctx.saved_tensors[0])


def fire(d: Tensor, surrogate: Surrogate) -> Emission:
    """Sends a spike where the potential is above the threshold.

    Args:
        d: The potential minus the threshold, `[B, N]`.
        surrogate: The slope that the backward pass gives the spike.

    Returns:
        An `Emission` of 1 where `d > 0`. It lists those neurons, the ones inside the surrogate's support, and
        any that are NaN.

    Example:
        >>> spike = ff.cells.fire(torch.tensor([[-2.0, -0.1, 0.3]]), ff.surrogate.Boxcar())
        >>> spike.value, spike.listed
        (tensor([[0., 0., 1.]]), tensor([[False,  True,  True]]))
    """
    if not isinstance(surrogate, Surrogate):
        raise TypeError(f"expected a surrogate such as fewfire.surrogate.Boxcar(), got {surrogate!r}")
    return Emission(_Spike.apply(d, surrogate), ~(d <= 0) | surrogate.support(d.detach()))


def send_on_delta(value: Tensor, held: Tensor, threshold: Tensor | float) -> tuple[Emission, Tensor]:
    """Sends the change of a value once it has moved far enough from the one last sent.

    Args:
        value: The present value, `[B, N]`.
        held: The value last sent, which the cell keeps in its state.
        threshold: The least change that is sent.

    Returns:
        An `Emission` of `value - held` where the size of that reaches the threshold or is NaN, and the new
        held value.

    Example:
        >>> sent, held = ff.cells.send_on_delta(torch.tensor([[0.25, -2.0]]), torch.zeros(1, 2), 0.5)
        >>> sent.value, held
        (tensor([[ 0., -2.]]), tensor([[ 0., -2.]]))
    """
    change = value - held
    sent = ~(change.abs() < threshold)
    return Emission(torch.where(sent, change, 0.0), sent), torch.where(sent, value, held)


def hold(value: Tensor, held: Tensor, threshold: Tensor | float) -> Tensor:
    """The held value of `send_on_delta` alone, for callers that pay for each operator."""
    return torch.where((value - held).abs_() < threshold, held, value)
