"""Runs one shard of a recurrent layer, whose ranks exchange their events after every step."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import embedding_bag

from fewfire import engine
from fewfire.cells import Cell, Currents, Step
from fewfire.events import Events, lists, take_rows


def run(call: engine.Call, assemble: Callable[[Events], Events]) -> engine.Result:
    """As `engine.run`, where the recurrent weight has a row for each neuron of the whole layer."""
    weight, emitted, lengths = call.recurrent_weight, call.emitted, call.lengths
    assert call.input_weight is not None and weight is not None and emitted is not None
    drive = _product(call.inputs, call.input_weight, lengths)
    cell = Cell(_FedBack(call.cell), call.cell.state, 2 * call.cell.gates)
    state, last, sent = call.state, Events.from_dense(emitted[None]), []
    heard: list[Events] = []
    probes = _Probe.apply(weight, heard, drive.shape).unbind(0)
    for t, (current, probe) in enumerate(zip(drive.unbind(0), probes, strict=True)):
        whole = assemble(last)
        heard.append(whole.detach())
        live = None if lengths is None else (lengths > t).long()
        currents = torch.cat([current, _step_product(whole, weight.detach()) + probe], dim=1)[None]
        result = engine.run(engine.Call(cell, call.constants, currents, state, lengths=live))
        if result.events is None:
            return result
        state, last = result.state, result.events
        sent.append(last)
    events = Events.cat(sent)
    if lengths is None:
        return engine.Result(events, (), dict(state), last.to_dense()[0], None)
    rows = (lengths - 1).clamp(min=0) * len(lengths) + torch.arange(len(lengths), device=lengths.device)
    emitted = take_rows(events, rows[None]).to_dense()[0].where(lengths[:, None] > 0, emitted)
    return engine.Result(events, (), dict(state), emitted, None)


@dataclass(frozen=True)
class _FedBack:
    """A cell that takes its recurrent currents as further input gates."""

    cell: Cell

    def __call__(self, state: SimpleNamespace, currents: Currents, constants: SimpleNamespace) -> Step:
        gates = self.cell.gates
        return self.cell(
            vars(state), Currents(currents.input[:gates], currents.input[gates:]), vars(constants)
        )


def _current(state: Any, currents: Currents, constants: Any) -> Step:
    return Step({}, outputs=(currents.total(),))


_CURRENT = Cell(_current, state=())


def _product(x: Events | Tensor, weight: Tensor, lengths: Tensor | None = None) -> Tensor:
    return engine.run(engine.Call(_CURRENT, {}, x, {}, weight, lengths=lengths)).outputs[0]


def _step_product(x: Events, weight: Tensor) -> Tensor:
    """`[B, N]`. For a single step, a call to the engine would cost more than the product."""
    offsets, indices, values = lists(x)
    return embedding_bag(indices.long(), weight, offsets[:-1], mode="sum", per_sample_weights=values)


class _Probe(torch.autograd.Function):
    """Zeros to add to the recurrent currents, which collect those currents' gradients.

    The weight's gradient is then one product over the whole span. Left to autograd, each step would
    make and add a dense matrix.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, heard: list[Events], shape: torch.Size) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.heard, ctx.backend = heard, engine.requested_backend()
        return weight.new_zeros(()).expand(shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        weight = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad(), engine.backend(ctx.backend):
            return torch.autograd.grad(_product(Events.cat(ctx.heard), weight), weight, grad)[0], None, None
