"""Additions that work with any cell, and are compiled into its kernel."""

import functools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from fewfire.cells.protocol import Cell, Currents, Step

ACTIVITY = "activity"


def bias_name(gate: int) -> str:
    return f"_bias{gate}"


def gain_name(gate: int) -> str:
    return f"_gain{gate}"


@functools.lru_cache(maxsize=256)
def extend(
    cell: Cell, *, gain: bool = False, bias: bool = False, activity: bool = False, traces: bool = False
) -> Cell:
    """Adds a gain or a bias to each gate's input, a sum of |what is emitted|, or the state as outputs."""
    if not (gain or bias or activity or traces):
        return cell
    state = (*cell.state, ACTIVITY) if activity else cell.state
    return Cell(_Extended(cell, gain, bias, activity, traces), state, cell.gates)


@dataclass(frozen=True)
class _Extended:
    cell: Cell
    gain: bool
    bias: bool
    activity: bool
    traces: bool

    def __call__(self, state: SimpleNamespace, currents: Currents, constants: Any) -> Step:
        if self.gain:
            scaled = [x * getattr(constants, gain_name(gate)) for gate, x in enumerate(currents.input)]
            currents = currents._replace(input=tuple(scaled))
        if self.bias:
            biased = [x + getattr(constants, bias_name(gate)) for gate, x in enumerate(currents.input)]
            currents = currents._replace(input=tuple(biased))
        step = self.cell({name: getattr(state, name) for name in self.cell.state}, currents, vars(constants))
        if self.traces:
            step = step._replace(outputs=(*step.outputs, *(step.state[name] for name in self.cell.state)))
        if self.activity:
            if step.emit is None:
                raise ValueError("track_activity needs a cell that emits events")
            # Unlike abs, this has slope 1 at zero, through which a silent neuron learns to fire.
            size = step.emit.value.where(step.emit.value >= 0, -step.emit.value)
            step = step._replace(state={**step.state, ACTIVITY: getattr(state, ACTIVITY) + size})
        return step
