"""Gives `torch.rand_like`, `randn_like` and `bernoulli` in a cell the numbers of a counter-based generator.

A number is a hash of a counter, the neuron's index, and which of the step's draws it is. The counter starts
from the sample's seed and rises by one with each step. It is two more state variables of the cell, and the
index is one more constant, so no time loop knows of noise and a backend needs only the hash. All three are
float32 whatever the layer's type, and hold whole numbers of 24 bits, which that type keeps exactly.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fewfire.cells import Cell, Currents, Step
from fewfire.engine import noise
from fewfire.engine.call import map_numbers

COUNTER = LOW, HIGH = "_counter_low", "_counter_high"
UNIT = "_unit"

_WHOLE = 1 << noise.FLOAT_BITS
_MOST_DRAWS = noise.KEYS // _WHOLE  # A draw's number shares 32 bits with the low part of the counter.
# Counters start below 2**47, which leaves them 2**47 steps. This odd number is 2**47 over the golden ratio,
# so seeds that follow one another start far apart.
_STARTS, _SPACING = 1 << 47, 0x4F1BBCDCBFA5
_BERNOULLI = torch.bernoulli, Tensor.bernoulli


def _uniform(low: Tensor, high: Tensor, unit: Tensor, draw: int) -> Tensor:
    keys = noise.draw_keys(low.long(), high.long(), unit.long(), draw)
    return (keys // _MOST_DRAWS).float() / _WHOLE


# While a cell is traced, the recorder puts its own operation here.
uniform: ContextVar[Callable[..., Tensor]] = ContextVar("fewfire_uniform", default=_uniform)


class _Drawing(TorchFunctionMode):
    """Answers one step's draws from `source(draw)`, and counts them."""

    def __init__(self, source: Callable[[int], Tensor]) -> None:
        super().__init__()
        self.source, self.draws = source, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_bernoulli = func in _BERNOULLI and len(args) == 1 and not kwargs
        if not (is_bernoulli or func in (torch.rand_like, torch.randn_like)) or kwargs.get("generator"):
            return func(*args, **kwargs)
        like = args[0] if args else kwargs["input"]
        dtype = kwargs.get("dtype") or like.dtype
        if is_bernoulli:
            return (self._next(dtype) < like).to(dtype)
        if func is torch.rand_like:
            return self._next(dtype).to(dtype)
        # Box and Muller's transform. The logarithm's argument is at least 2**-24, so the tails end at 5.77.
        radius = (-2 * (1 - self._next(dtype)).log()).sqrt()
        return (radius * (2 * math.pi * self._next(dtype)).cos()).to(dtype)

    def _next(self, dtype: torch.dtype) -> Tensor:
        if self.draws == _MOST_DRAWS:
            raise ValueError(f"expected at most {_MOST_DRAWS} draws in a step; randn_like counts as two")
        self.draws += 1
        drawn = self.source(self.draws - 1)
        return drawn.double() if dtype == torch.float64 else drawn


@dataclass(frozen=True)
class _Noisy:
    cell: Cell

    def __call__(self, state: SimpleNamespace, currents: Currents, constants: SimpleNamespace) -> Step:
        own = dict(vars(state))
        low, high = own.pop(LOW).detach(), own.pop(HIGH).detach()
        with _Drawing(functools.partial(uniform.get(), low, high, getattr(constants, UNIT))):
            step = self.cell(own, currents, vars(constants))
        carries = low == _WHOLE - 1
        counter = {LOW: torch.where(carries, 0.0, low + 1), HIGH: torch.where(carries, high + 1, high)}
        return step._replace(state={**step.state, **counter})


def with_noise(
    cell: Cell, seed: Tensor, clock: Tensor, units: int
) -> tuple[Cell, dict[str, Tensor], dict[str, Tensor]]:
    """The cell that draws for samples with these seeds and steps so far, and its added constant and state."""
    if units > _WHOLE:
        raise ValueError(
            f"expected a layer that draws noise to have at most {_WHOLE:,} neurons, got {units:,}"
        )
    counter = (seed * _SPACING & _STARTS - 1) + clock
    parts = torch.stack([counter % _WHOLE, counter // _WHOLE]).float()[..., None].expand(-1, -1, units)
    return (
        Cell(_Noisy(cell), (*cell.state, *COUNTER), cell.gates),
        {UNIT: torch.arange(units, dtype=torch.float32, device=seed.device)},
        dict(zip(COUNTER, parts, strict=True)),
    )


@torch.no_grad()
def draws_noise(cell: Cell, constants: Mapping[str, Any], like: Tensor) -> bool:
    """Tries one step on a `[1, N]` tensor."""
    given = {
        name: value.repeat_interleave(like.shape[1] // len(value))
        if isinstance(value, Tensor)
        else map_numbers(value, like.new_tensor)
        for name, value in constants.items()
    }
    gates = [tuple(torch.zeros_like(like) for _ in range(cell.gates)) for _ in Currents._fields]
    state = {name: torch.zeros_like(like) for name in cell.state}
    # A cell that fails here fails again in the call itself, where its error has the backend's explanation.
    with _Drawing(lambda draw: torch.zeros_like(like)) as drawing, contextlib.suppress(Exception):
        cell(state, Currents(*gates), given)
    return drawing.draws > 0
