"""Joins the two passes to autograd."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fewfire.engine import tracing
from fewfire.engine.call import Call, Cap, Result
from fewfire.engine.cpu.backward import Incoming, Saved, backward
from fewfire.engine.cpu.backward_layout import Needed
from fewfire.engine.cpu.forward import forward
from fewfire.engine.cpu.operands import Shape
from fewfire.engine.incoming import plain_gradients
from fewfire.events import Events, Lists, lists


class _Settings(NamedTuple):
    """The arguments that take no gradient."""

    shape: Shape
    scalars: list[float]
    cap: Cap | None
    offsets: Tensor | None
    indices: Tensor | None
    lengths: Tensor | None


def run(call: Call) -> Result:
    cell, constants, inputs, state, input_weight, recurrent_weight, emitted, lengths, cap = call
    signature, scalars, params = tracing.split_constants(constants)
    steps, batch, sources = inputs.shape
    if isinstance(inputs, Events):
        offsets, indices, values = lists(inputs)
    else:
        offsets, indices, values, sources = None, None, inputs, 0
    tensors = [
        values,
        input_weight,
        recurrent_weight,
        emitted,
        *[state[name] for name in cell.state],
        *params,
    ]
    differentiable = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    recurrent, units = recurrent_weight is not None, call.units
    program = tracing.program(cell, signature, recurrent, differentiable)
    if recurrent and not program.emits:
        raise ValueError("expected the cell of a recurrent layer to emit events")
    shape = Shape(
        program,
        steps,
        batch,
        sources,
        units,
        recurrent,
        _transposed(input_weight),
        _transposed(recurrent_weight),
    )
    settings = _Settings(shape, scalars, cap, offsets, indices, lengths)
    through_autograd = differentiable or forward_ad._current_level >= 0  # It refuses a tangent.
    results = (
        _Layer.apply(settings, *tensors) if through_autograd else _Layer.forward(None, settings, *tensors)
    )
    events = Events(Lists(*results[:3]), torch.Size((steps, batch, units))) if program.emits else None
    first_state = 5 + program.outputs
    state = dict(zip(cell.state, results[first_state:], strict=True))
    return Result(events, results[5:first_state], state, *results[3:5])


def _transposed(weight: Tensor | None) -> bool:
    return weight is not None and not weight.is_contiguous() and weight.stride(0) == 1


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: _Settings, *tensors: Any) -> tuple[Any, ...]:
        shape, scalars, cap, offsets, indices, lengths = settings
        values, input_weight, recurrent_weight, emitted, *rest = tensors
        state, params = rest[: shape.program.states], rest[shape.program.states :]
        inputs = values if offsets is None or indices is None else Lists(offsets, indices, values)
        result = forward(
            shape, scalars, cap, inputs, lengths, input_weight, recurrent_weight, emitted, state, params
        )
        events = result.events or (None, None, None)
        if ctx is not None:
            ctx.settings = shape, scalars, result.saved.numel()
            ctx.set_materialize_grads(False)
            listed = (None, None, None) if offsets is None else inputs
            weights = input_weight, recurrent_weight
            ctx.save_for_backward(*listed, *events, lengths, *weights, emitted, result.saved, *params)
        return (*events, result.emitted, result.dropped, *result.outputs, *result.state)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients = plain_gradients(gradients)
        tensors, (shape, scalars, saved_bytes) = ctx.saved_tensors, ctx.settings
        inputs, events = (None if part[0] is None else Lists(*part) for part in (tensors[:3], tensors[3:6]))
        saved = Saved(inputs, events, *tensors[6:11], list(tensors[11:]))  # type: ignore[call-arg]
        first_state = 5 + shape.program.outputs
        incoming = Incoming(gradients[2], gradients[3], gradients[5:first_state], gradients[first_state:])
        return None, *backward(
            shape, scalars, saved_bytes, saved, incoming, Needed(*ctx.needs_input_grad[1:5])
        )
