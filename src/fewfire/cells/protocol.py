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
    """One `[B, N]` tensor for each gate. `recurrent` is zeros in a feed-forward layer."""

    input: tuple[Tensor, ...]
    recurrent: tuple[Tensor, ...]

    def total(self, gate: int = 0) -> Tensor:
        return self.input[gate] + self.recurrent[gate]


@dataclass(frozen=True)
class Emission:
    """What a step sends on. Outside `listed`, the value is zero and needs no gradient."""

    value: Tensor
    listed: Tensor

    def __mul__(self, factor: Tensor | float) -> Emission:
        """Grades the events: `fire(c - threshold, surrogate) * c`."""
        return Emission(self.value * factor, self.listed)


class Step(NamedTuple):
    """The new state by name, what the step emits, and any dense outputs."""

    state: Mapping[str, Tensor]
    emit: Emission | None = None
    outputs: tuple[Tensor, ...] = ()


@dataclass(frozen=True)
class Cell:
    """A pure, elementwise function `step(state, currents, constants) -> Step`, with the names of its state.

    `state` and `constants` are namespaces. Floats among the constants arrive as tensors, so changing
    them compiles nothing; strings, booleans and None arrive as they are, and may be branched on.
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
    """Spikes where d > 0. Lists those, the neurons inside the surrogate's support, and NaN."""
    if not isinstance(surrogate, Surrogate):
        raise TypeError(f"expected a surrogate such as fewfire.surrogate.Boxcar(), got {surrogate!r}")
    return Emission(_Spike.apply(d, surrogate), ~(d <= 0) | surrogate.support(d.detach()))


def send_on_delta(value: Tensor, held: Tensor, threshold: Tensor | float) -> tuple[Emission, Tensor]:
    """Emits value - held where that reaches the threshold or is NaN. Also returns the new held value."""
    change = value - held
    sent = ~(change.abs() < threshold)
    return Emission(torch.where(sent, change, 0.0), sent), torch.where(sent, value, held)


def hold(value: Tensor, held: Tensor, threshold: Tensor | float) -> Tensor:
    """The held value of `send_on_delta` alone, for callers that pay for each operator."""
    return torch.where((value - held).abs_() < threshold, held, value)
