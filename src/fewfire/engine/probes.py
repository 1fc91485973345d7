"""Brings out the gradient that reaches each state variable at each step.

The kernels keep those gradients to themselves, but they return the gradient of every current. So a probed
call gets one more gate for each variable, whose currents are zeros that the cell does not read, and whose
gradient is declared to be the variable's. Every backend then finds it as it finds any other.
"""

import functools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fewfire.cells import Cell, Currents, Step
from fewfire.connections import Matrix
from fewfire.engine.call import Call, Synapses


def as_gates(call: Call) -> Call | None:
    """A call on currents with its probes as further gates, or None if its recurrence cannot be widened."""
    assert isinstance(call.inputs, Tensor)
    recurrent, added = call.recurrent, len(call.probes)
    if recurrent is not None:
        if type(matrix := recurrent.connection) is not Matrix:
            return None
        weight = torch.nn.functional.pad(matrix.by_source(recurrent.parameters), (0, added * call.units))
        recurrent = Synapses(Matrix(matrix.sources), {"weight": weight})
    cell = Cell(_Probed(call.cell), call.cell.state, call.cell.gates + added)
    return call._replace(
        cell=cell, inputs=torch.cat([call.inputs, *call.probes], 2), recurrent=recurrent, probes=()
    )


@dataclass(frozen=True)
class _Probed:
    cell: Cell

    def __call__(self, state: SimpleNamespace, currents: Currents, constants: SimpleNamespace) -> Step:
        gates, names = self.cell.gates, self.cell.state
        probes = currents.input[gates:]
        arrived: list[Tensor | None] = [None] * len(probes)
        operands = *currents.input[:gates], *currents.recurrent[:gates], *(vars(state)[n] for n in names)
        operands = _Entrance.apply(arrived, *probes, *operands)
        step = self.cell(
            dict(zip(names, operands[2 * gates :], strict=True)),
            Currents(operands[:gates], operands[gates : 2 * gates]),
            vars(constants),
        )
        new = dict(step.state)
        for number, (name, probe) in enumerate(zip(names, probes, strict=False)):
            if new[name].grad_fn is not None and new[name].shape == probe.shape:
                new[name].register_hook(functools.partial(arrived.__setitem__, number))
            else:  # The gradient of later steps still reaches a detached variable, and ends there.
                new[name] = new[name] + probe
        return step._replace(state=new)


class _Entrance(torch.autograd.Function):
    """Passes on a step's operands. Its backward runs last in the step, when every gradient has `arrived`.

    Adding a probe to the new state would be simpler, but would miss what the step itself does with that
    state, such as firing.
    """

    @staticmethod
    def forward(ctx: Any, arrived: list[Tensor | None], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.arrived = arrived
        ctx.set_materialize_grads(False)
        return tuple(operand.clone() for operand in tensors[len(arrived) :])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        found = [None if gradient is None else gradient.clone() for gradient in ctx.arrived]
        ctx.arrived[:] = [None] * len(found)
        return None, *found, *gradients
