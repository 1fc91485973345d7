"""Leaky integrators that never fire."""

from typing import Any

import torch

from fewfire.cells.protocol import Cell, Currents, Step


def _last(state: Any, currents: Currents, p: Any) -> Step:
    return Step({"u": p.beta * state.u + currents.total()})


def _every_step(state: Any, currents: Currents, p: Any) -> Step:
    step = _last(state, currents, p)
    return step._replace(outputs=(step.state["u"],))


def _sum(state: Any, currents: Currents, p: Any) -> Step:
    u = _last(state, currents, p).state["u"]
    # Kahan's summation: a plain float32 sum is off by percents after a million steps.
    addend = u - state.rounding.detach()
    total = state.total + addend
    return Step({"u": u, "total": total, "rounding": ((total - state.total) - addend).detach()})


def _max(state: Any, currents: Currents, p: Any) -> Step:
    u = _last(state, currents, p).state["u"]
    return Step({"u": u, "peak": torch.where(u <= state.peak, state.peak, u)})


LAST = Cell(_last, state=("u",))
EVERY_STEP = Cell(_every_step, state=("u",))
SUM = Cell(_sum, state=("u", "total", "rounding"))
MAX = Cell(_max, state=("u", "peak"))
