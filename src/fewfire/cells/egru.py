"""The event-based GRU. docs/reference/cells.md has its equations."""

from typing import Any

import torch

from fewfire.cells.protocol import Cell, Currents, Step, fire


def _egru(state: Any, currents: Currents, p: Any) -> Step:
    r, z = torch.sigmoid(currents.total(0)), torch.sigmoid(currents.total(1))
    g = torch.tanh(currents.input[2] + r * currents.recurrent[2])
    c = z * state.c + (1 - z) * g
    event = fire(c - p.threshold, p.surrogate)
    return Step({"c": c - p.threshold * event.value}, event * c)


EGRU = Cell(_egru, state=("c",), gates=3)
