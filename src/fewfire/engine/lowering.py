"""The parts of a call that a backend cannot fuse, in torch. The cell is still fused."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fewfire.cells import Cell, Currents, Step
from fewfire.connections import Tensors
from fewfire.engine.call import Call, Norm, Result, running
from fewfire.engine.lengths import on_host, to_device
from fewfire.events import Events, lists, take_rows, with_values

CurrentsOf = Callable[[Call, str, Events], tuple[Tensor, Tensors]]


def currents(call: Call, role: str, x: Events | Tensor) -> tuple[Tensor, Tensors]:
    """Those of the "input" or the "recurrent" connection, and its new state under the layer's names."""
    connection, parameters = getattr(call, role)
    state = {}
    for name, shape in connection.state(call.width).items():
        given = call.state.get(f"{role}_{name}")
        state[name] = (
            torch.zeros(x.shape[1], *shape, dtype=x.dtype, device=x.device) if given is None else given
        )
    found, after = connection.currents(without_padding(x, call.lengths), parameters, state, call.lengths)
    if found.shape != (*x.shape[:2], call.width):
        raise ValueError(
            f"expected {type(connection).__name__} to give currents of shape {[*x.shape[:2], call.width]}, "
            f"got {list(found.shape)}"
        )
    return found, {f"{role}_{name}": after[name] for name in state}


def normalised(currents: Tensor, norm: Norm, lengths: Tensor | None) -> Tensor:
    steps, batch, width = currents.shape
    shape = (len(norm.weight), -1) if width > len(norm.weight) else (width,)
    rows = currents.reshape(steps * batch, width).unflatten(1, shape)
    arguments = norm.running_mean, norm.running_var, norm.weight, norm.bias, True, norm.momentum, norm.eps
    if lengths is None:
        return torch.nn.functional.batch_norm(rows, *arguments).reshape(currents.shape)
    live = to_device(running(on_host(lengths), steps).flatten().nonzero()[:, 0], currents.device)
    found = torch.nn.functional.batch_norm(rows.index_select(0, live), *arguments)
    return torch.zeros_like(rows).index_copy_(0, live, found).reshape(currents.shape)


def without_padding(x: Any, lengths: Tensor | None) -> Any:
    """A NaN in the padding must not reach a gradient."""
    if lengths is None:
        return x
    live = running(lengths, len(x))
    if isinstance(x, Tensor):
        return x.where(live[..., None], 0)
    return with_values(x, lists(x).values.where(live.flatten()[lists(x).rows()], 0))


def _pass_on(state: Any, currents: Currents, constants: Any) -> Step:
    return Step({}, outputs=(currents.total(),))


CURRENT = Cell(_pass_on, state=())  # Its output is the currents, as a backend's own products give them.


@dataclass(frozen=True)
class _FedBack:
    """A cell that takes its recurrent currents as further input gates."""

    cell: Cell

    def __call__(self, state: SimpleNamespace, currents: Currents, constants: SimpleNamespace) -> Step:
        gates = self.cell.gates
        return self.cell(
            vars(state), Currents(currents.input[:gates], currents.input[gates:]), vars(constants)
        )


def step_by_step(call: Call, run: Callable[[Call], Result], currents_of: CurrentsOf) -> Result:
    """The recurrent currents of a step depend on the step before, so here `run` takes one step at a time.

    The call's inputs are currents.
    """
    call = call.by_unit()
    assert isinstance(call.inputs, Tensor)
    (steps, batch, _), lengths, cap = call.inputs.shape, call.lengths, call.cap
    emitted = call.emitted
    if emitted is None:
        emitted = torch.zeros(batch, call.units, dtype=call.inputs.dtype, device=call.inputs.device)
    cell = Cell(_FedBack(call.cell), call.cell.state, 2 * call.cell.gates)
    state, last, results = dict(call.state), Events.from_dense(emitted[None]), []
    probes = [probe.split(1) for probe in call.probes]
    # Without steps, one empty call still shows what the cell and the connection return.
    for t, current in enumerate(call.inputs.split(1)):
        live = None if lengths is None else (lengths > t).long()
        fed_back, memory = currents_of(
            call._replace(state=state, lengths=live), "recurrent", last[: len(current)]
        )
        both, later = torch.cat([current, fed_back], 2), cap and cap._replace(step=cap.step + t)
        one_step = Call(cell, call.constants, call.units, both, state, lengths=live, cap=later)
        results.append(run(one_step._replace(probes=tuple(probe[t] for probe in probes))))
        if results[-1].events is None:
            raise ValueError("expected the cell of a recurrent layer to emit events")
        state, last = {**state, **memory, **results[-1].state}, results[-1].events

    events = Events.cat([result.events for result in results if result.events is not None])
    if steps:
        ends = torch.full((batch,), steps, device=emitted.device) if lengths is None else lengths
        rows = (ends - 1).clamp(min=0) * batch + torch.arange(batch, device=ends.device)
        emitted = take_rows(events, rows[None]).to_dense()[0].where(ends[:, None] > 0, emitted)
    outputs = tuple(torch.cat(each) for each in zip(*(result.outputs for result in results), strict=True))
    dropped = torch.stack([r.dropped for r in results if r.dropped is not None]).sum(0) if cap else None
    return Result(events, outputs, {**memory, **results[-1].state}, emitted, dropped)
