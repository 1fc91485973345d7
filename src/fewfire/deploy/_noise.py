"""The noise of a cell in an export, which is the engine's own generator with a fixed seed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fewfire import engine
from fewfire.cells import Cell, Currents, Step
from fewfire.deploy._builder import Builder
from fewfire.deploy._plan import Buffer


def with_noise(builder: Builder, cell: Cell, units: int) -> tuple[Cell, dict[str, Any], dict[str, Buffer]]:
    """The cell that draws, with its added constants and state. Each such layer takes the next seed from 0."""
    seed = torch.tensor([next(builder.seeds)])
    cell, constants, start = engine.with_noise(cell, seed, torch.zeros_like(seed), units)
    counter = {name: builder.buffer(name, units, is_state=True) for name in start}
    firsts = {name: float(value[0, 0]) for name, value in start.items()}
    builder.cell("seed", Cell(_start, tuple(start), gates=0), firsts, units, counter, [])
    return cell, constants, counter


def _start(state: Any, currents: Currents, firsts: Any) -> Step:
    """A plan's state starts as zeros, and a counter that has started is never zero again."""
    low, high = vars(state).values()
    is_new = (low == 0) & (high == 0)
    return Step({name: torch.where(is_new, getattr(firsts, name), now) for name, now in vars(state).items()})


def uniform_bits(write: Callable[[str, Any, Any], str], arguments: Sequence[str]) -> tuple[str, float]:
    """Spells the operation "uniform" out, as an integer and the factor that makes it a fraction.

    `arguments` are its operands as integers. `write(operator, left, right)` emits one operation, with C's
    symbol, and returns the result's name. Its integers may wrap at 32 bits or at 64.
    """
    key: Any = engine.noise.draw_keys(*(_Word(write, each) for each in arguments))  # type: ignore[type-var]
    return (key >> 32 - engine.noise.FLOAT_BITS).name, 2.0**-engine.noise.FLOAT_BITS


def _operator(symbol: str) -> Callable[["_Word", Any], "_Word"]:
    return lambda x, y: _Word(x.write, x.write(symbol, x.name, y.name if isinstance(y, _Word) else y))


@dataclass(frozen=True)
class _Word:
    write: Callable[[str, Any, Any], str]
    name: str

    __add__, __mul__, __and__, __xor__, __rshift__ = map(_operator, ("+", "*", "&", "^", ">>"))
