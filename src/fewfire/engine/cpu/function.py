"""Joins the two passes to autograd."""

import functools
from typing import Any

import torch
from torch import Tensor

from fewfire.engine import tracing
from fewfire.engine.call import Call, Result
from fewfire.engine.cpu import library
from fewfire.engine.cpu.backward import Backward, Incoming, Needed, Saved
from fewfire.engine.cpu.forward import forward
from fewfire.engine.cpu.plan import Plan
from fewfire.engine.cpu.workspace import Workspace
from fewfire.events import Events, Lists, lists


def run(call: Call) -> Result:
    signature, scalars, params = tracing.split_constants(call.constants)
    steps, batch, sources = call.inputs.shape
    if isinstance(call.inputs, Events):
        offsets, indices, values = lists(call.inputs)
    else:
        offsets, indices, values, sources = None, None, call.inputs, 0
    state = [call.state[name] for name in call.cell.state]
    tensors = (values, call.input_weight, call.recurrent_weight, call.emitted, *state, *params)
    differentiable = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    program = tracing.program(call.cell, signature, call.recurrent_weight is not None, differentiable)
    if call.recurrent_weight is not None and not program.emits:
        raise ValueError("expected the cell of a recurrent layer to emit events")
    plan = Plan(program, library.cell(program), scalars, steps, batch, sources, call.units, call.cap)
    apply: Any = _Layer.apply if differentiable else functools.partial(_Layer.forward, None)
    results = apply(plan, offsets, indices, call.lengths, *tensors)
    events = Events(Lists(*results[:3]), torch.Size((steps, batch, plan.units))) if program.emits else None
    emitted, dropped, *rest = results[3:]
    outputs, state = rest[: program.outputs], rest[program.outputs :]
    return Result(events, tuple(outputs), dict(zip(call.cell.state, state, strict=True)), emitted, dropped)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, *tensors: Any) -> tuple[Tensor | None, ...]:
        offsets, indices, lengths, values, input_weight, recurrent_weight, emitted, *rest = tensors
        state, params = rest[: plan.program.states], rest[plan.program.states :]
        inputs = values if offsets is None else Lists(offsets, indices, values)
        with Workspace() as space:
            result = forward(
                space, plan, inputs, lengths, input_weight, recurrent_weight, emitted, state, params
            )
        events = result.events or (None, None, None)
        if ctx is not None:
            ctx.plan = plan
            ctx.set_materialize_grads(False)
            listed = (None, None, None) if offsets is None else inputs
            weights = input_weight, recurrent_weight
            ctx.save_for_backward(*listed, *events, lengths, *weights, emitted, result.saved, *params)
        return (*events, result.emitted, result.dropped, *result.outputs, *result.state)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                'for create_graph=True, run the model under fewfire.backend("reference")'
            )
        tensors, outputs = ctx.saved_tensors, ctx.plan.program.outputs
        inputs, events = (None if part[0] is None else Lists(*part) for part in (tensors[:3], tensors[3:6]))
        saved = Saved(inputs, events, *tensors[6:11], list(tensors[11:]))  # type: ignore[call-arg]
        incoming = Incoming(gradients[2], gradients[3], gradients[5 : 5 + outputs], gradients[5 + outputs :])
        with Workspace() as space:
            found = Backward(space, ctx.plan, saved, incoming, Needed(*ctx.needs_input_grad[4:8])).run()
        return (None, None, None, None, *found)
