"""Describes a convolutional layer's call as a plan, and joins its two passes to autograd as one node."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from fewfire._torch import under_forward_mode
from fewfire.connections import Conv1d, Conv2d, Convolution
from fewfire.engine import tracing
from fewfire.engine.call import Call, Footprint, Result
from fewfire.engine.cpu.bands import passes
from fewfire.engine.cpu.bands.layout import WEIGHT, Plan, backward_layout, forward_layout
from fewfire.engine.cpu.passes import stack as names
from fewfire.engine.cpu.products.link import gradient_of
from fewfire.engine.cpu.runtime import pool
from fewfire.engine.cpu.runtime.memory import DENSE, SPARSE, Name
from fewfire.engine.incoming import plain_gradients
from fewfire.engine.tracing import Slot
from fewfire.events import Events, from_lists, lists

KINDS = Conv1d, Conv2d  # By exact class, as a subclass may give other currents.


def fuses(call: Call) -> bool:
    """A recurrence and a cap make the neurons of a step depend on each other, and so on other bands."""
    is_convolution = call.input is not None and type(call.input.connection) in KINDS
    return is_convolution and call.recurrent is None and call.cap is None


def run(call: Call) -> Result:
    settings, tensors = _describe(call)
    plan = settings.plan
    if plan.program.backward is not None or under_forward_mode():  # The node refuses a tangent.
        returned: list[Name] = []
        outputs = _Bands.apply(settings, returned, *tensors.values())
        found = dict(zip(returned, outputs, strict=True))
    else:
        with torch.no_grad():
            found = passes.forward(settings, tensors)
    events = None
    if plan.returns_events:
        parts = found[names.OUT_OFFSETS], found[names.OUT_INDICES], found[names.OUT_VALUES]
        events = from_lists(*parts, (plan.steps, plan.batch, math.prod(plan.pooled_shape)))
    state = {name: found["final state", name] for name in plan.state if name not in call.unwanted}
    outputs = tuple(found[Slot("output", k)] for k in range(plan.program.outputs))
    return Result(events, outputs, state, None, None, is_pooled=plan.window != (1, 1))


def footprint(call: Call) -> Footprint:
    settings, tensors = _describe(call)
    plan, record = settings.plan, 0
    memories = [forward_layout(plan).memory]
    if plan.program.backward is not None:
        memories.append(backward_layout(plan, (), (WEIGHT,)).memory)
        [record] = memories[0].results[names.TAPE][0]
    copies = 2 + (memories[-1].results[gradient_of(WEIGHT)][0][0] if record else 0)
    weights = 4 * copies * plan.geometry.floats + max(memory.sizes[DENSE] for memory in memories)
    # Backward, the input is regrouped twice and gets a gradient, which the layer below regroups again.
    passing = memories[0].sizes[SPARSE] + 20 * pool.SLACK * len(tensors[names.VALUES])
    if plan.returns_events and not plan.program.spikes:
        passing += 4 * plan.steps * plan.batch * call.units
    passing /= max(plan.steps, 1)
    return Footprint(8 * pool.SLACK, 12 * pool.SLACK, weights, record=record, passing_step=passing)


def _describe(call: Call) -> tuple[passes.Settings, dict[Name, Tensor]]:
    assert isinstance(call.inputs, Events) and call.input and isinstance(call.input.connection, Convolution)
    (connection, parameters), constants = call.input, tracing.split_constants(call.constants)
    tensors: dict[Name, Tensor] = {WEIGHT: parameters["weight"]}
    tensors[names.OFFSETS], tensors[names.INDICES], tensors[names.VALUES] = lists(call.inputs)
    if call.lengths is not None:
        tensors[names.LENGTHS] = call.lengths
    if call.norm is not None:
        tensors[passes.NORM_WEIGHT], tensors[passes.NORM_BIAS] = call.norm.weight, call.norm.bias
    for name in call.cell.state:
        if (start := call.state.get(name)) is not None:
            tensors["shared state" if start.dim() == 1 else "state", name] = start
    tensors |= {("param", k): param for k, param in enumerate(constants.params)}
    differentiable = torch.is_grad_enabled() and any(each.requires_grad for each in tensors.values())
    program = tracing.program(call.cell, constants.signature, False, differentiable)
    channels = call.input.connection.channels(call.units)
    plan = Plan(
        len(call.inputs),
        call.inputs.shape[1],
        call.input.connection,
        channels,
        program,
        call.cell.state,
        tuple(len(param) == channels for param in constants.params),
        _window(call, connection.out_shape(channels)) if program.spikes else (1, 1),
        call.norm is not None,
        call.unwanted,
        tuple(tensors),
        torch.get_num_threads(),
    )
    return passes.Settings(plan, constants.scalars, call.norm), tensors


def _window(call: Call, shape: tuple[int, ...]) -> tuple[int, ...]:
    """That of a max pool which takes these spikes as they are, and whose windows adjoin."""
    if (pool := call.pool) is None or call.dropout is not None or pool.averages or pool.in_shape != shape:
        return 1, 1
    return pool.kernel if pool.stride == pool.kernel and not any(pool.padding) else (1, 1)


class _Bands(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: passes.Settings, returned: list[Name], *operands: Tensor
    ) -> tuple[Tensor, ...]:
        """Leaves the names of its results in `returned`."""
        tensors = dict(zip(settings.plan.present, operands, strict=True))
        results = passes.forward(settings, tensors)
        saved = {
            name: x for name, x in tensors.items() if not (isinstance(name, tuple) and "state" in name[0])
        }
        saved |= {name: results.pop(name) for name in (names.TAPE, passes.STATISTICS) if name in results}
        saved |= {name: results[name] for name in (names.OUT_OFFSETS, names.OUT_INDICES) if name in results}
        returned += results
        ctx.settings, ctx.returned, ctx.saved_names = settings, returned, list(saved)
        ctx.save_for_backward(*saved.values())
        ctx.set_materialize_grads(False)
        return tuple(results.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        present, pairs = ctx.settings.plan.present, zip(ctx.returned, plain_gradients(gradients), strict=True)
        incoming = {name: gradient for name, gradient in pairs if gradient is not None}
        saved = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        wanted = tuple(itertools.compress(present, ctx.needs_input_grad[2:]))
        found = passes.backward(ctx.settings, saved, incoming, wanted)
        return None, None, *[found.get(gradient_of(name)) if name in wanted else None for name in present]
