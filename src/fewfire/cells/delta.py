"""Delta cells: ordinary recurrent cells whose pre-activations are running sums of sent changes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fewfire.cells.protocol import Cell, Currents, Step, send_on_delta

Tensors = Sequence[Tensor]


def _encode(state: Any, currents: Currents, p: Any) -> Step:
    delta, held = send_on_delta(currents.input[0], state.held, p.threshold)
    return Step({"held": held}, delta)


ENCODER = Cell(_encode, state=("held",))


@dataclass(frozen=True)
class Recurrence:
    """An ordinary cell, `update(pre-activations, hidden) -> hidden`, where `hidden` starts with h."""

    update: Callable[[Tensors, Tensors], Tensors]
    hidden: tuple[str, ...]
    gates: int
    last_gate_apart: bool = False  # A GRU's reset gate scales the recurrent part of its candidate alone.

    @functools.cached_property
    def sums(self) -> tuple[str, ...]:
        return tuple(f"m{k}" for k in range(self.gates + self.last_gate_apart))

    @functools.cached_property
    def cell(self) -> Cell:
        return Cell(self._step, state=(*self.hidden, "held", *self.sums), gates=self.gates)

    def preactivations(self, input_part: Tensor, recurrent_part: Tensor) -> Tensors:
        """Splits two whole `[..., gates * N]` products into what `update` reads."""
        totals = (input_part + recurrent_part).chunk(self.gates, -1)
        if not self.last_gate_apart:
            return totals
        return (*totals[:-1], input_part.chunk(self.gates, -1)[-1], recurrent_part.chunk(self.gates, -1)[-1])

    def _step(self, state: Any, currents: Currents, p: Any) -> Step:
        changes = [currents.total(gate) for gate in range(self.gates)]
        if self.last_gate_apart:
            changes[-1:] = currents.input[-1], currents.recurrent[-1]
        sums = [getattr(state, name) + change for name, change in zip(self.sums, changes, strict=True)]
        hidden = self.update(sums, [getattr(state, name) for name in self.hidden])
        delta, held = send_on_delta(hidden[0], state.held, p.threshold)
        return Step(dict(zip(self.cell.state, (*hidden, held, *sums), strict=True)), delta, (hidden[0],))


def _lstm(m: Tensors, hidden: Tensors) -> Tensors:
    c = torch.addcmul(m[1].sigmoid() * hidden[1], m[0].sigmoid(), m[2].tanh())
    return m[3].sigmoid() * c.tanh(), c


def _gru(m: Tensors, hidden: Tensors) -> Tensors:
    candidate = torch.addcmul(m[2], m[0].sigmoid(), m[3]).tanh()
    return (torch.addcmul(candidate, m[1].sigmoid(), hidden[0] - candidate),)


def _tanh(m: Tensors, hidden: Tensors) -> Tensors:
    return (m[0].tanh(),)


def _relu(m: Tensors, hidden: Tensors) -> Tensors:
    return (m[0].relu(),)


RECURRENCES = {
    "lstm": Recurrence(_lstm, hidden=("h", "c"), gates=4),
    "gru": Recurrence(_gru, hidden=("h",), gates=3, last_gate_apart=True),
    "tanh": Recurrence(_tanh, hidden=("h",), gates=1),
    "relu": Recurrence(_relu, hidden=("h",), gates=1),
}
