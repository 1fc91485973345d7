"""The backward pass of one call: its results' memory, and the launches that fill it."""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from fewfire.engine.cpu.backward_layout import Given, Needed, backward_layout
from fewfire.engine.cpu.dots_layout import Load
from fewfire.engine.cpu.operands import Shape
from fewfire.engine.cpu.workspace import Workspace, damage
from fewfire.events import Lists


class Saved(NamedTuple):
    """What the forward pass left."""

    inputs: Lists | None
    events: Lists | None
    lengths: Tensor | None
    input_weight: Tensor | None
    recurrent_weight: Tensor | None
    emitted: Tensor | None  # From before the call.
    cell: Tensor
    params: list[Tensor]


class Incoming(NamedTuple):
    """The gradients of the results; None is zero."""

    values: Tensor | None
    emitted: Tensor | None
    outputs: tuple[Tensor | None, ...]
    state: tuple[Tensor | None, ...]


def backward(
    shape: Shape, scalars: list[float], saved_bytes: int, saved: Saved, incoming: Incoming, needed: Needed
) -> list[Tensor | None]:
    """The gradients in the order of `Needed`, then those of the state and the params."""
    program, steps, batch, sources, units, _, input_transposed, recurrent_transposed = shape
    width, params = program.gates * units, saved.params
    entries, listed = (0 if lists is None else lists.indices.numel() for lists in saved[:2])
    loads = Load.of(entries, shape.rows, sources), Load.of(listed, shape.rows, units)
    layout = backward_layout(shape, len(params), needed, *loads, torch.get_num_threads())
    with Workspace(layout.scratch) as space:
        found = [
            space.empty((entries,) if sources else (steps, batch, width)) if needed.input else None,
            _like_weight(space, sources, width, input_transposed) if needed.input_weight else None,
            _like_weight(space, units, width, recurrent_transposed) if needed.recurrent_weight else None,
        ]
        given = Given(
            space.weight(saved.input_weight, sources, width, input_transposed),
            space.weight(saved.recurrent_weight, units, width, recurrent_transposed),
            space.address(saved.lengths, (batch,), torch.int64),
            space.floats(scalars),
            space.address(saved.cell, (saved_bytes,), torch.uint8),
            space.address(incoming.values, (listed,)),
            space.address(incoming.emitted, (batch, units)),
            *[0 if tensor is None else tensor.data_ptr() for tensor in found],
        )
        numbers = [
            *space.lists(saved.inputs, steps * batch),
            *space.lists(saved.events, steps * batch),
            *given,
        ]
        numbers += [space.address(param, (units,)) for param in params]
        for gradient in incoming.outputs:
            numbers += _output_stream(space, gradient, (steps, batch, units))
        sums = []  # Of each sample's gradients of state and params.
        for start in [*incoming.state, *[None] * len(program.learned)]:
            sums.append(space.empty((batch, units)))
            numbers += sums[-1].data_ptr(), *space.rows(start, batch, units)

        if space.launch(layout.prepare, numbers):
            raise damage((saved.inputs, sources), (saved.events, units))
        for first in range(0, layout.blocks, layout.launch_blocks):
            space.launch(layout.steps, numbers, first, min(first + layout.launch_blocks, layout.blocks))

        grad_emitted = None if saved.emitted is None else incoming.emitted
        if saved.emitted is not None and shape.recurrent and steps * batch:
            table = layout.first_step
            memory = (ctypes.c_float * (batch * table.row_stride)).from_address(
                space.resolve(table.data.value)
            )
            first_step = torch.frombuffer(memory, dtype=torch.float32).view(batch, -1)[:, :width]
            grad_emitted = _first_product(saved, first_step, found[2], incoming.emitted, needed.emitted)

    grad_params: list[Tensor | None] = [None] * len(params)
    for number, by_sample in zip(program.learned, sums[program.states :], strict=True):
        grad_params[number] = by_sample.sum(0)
    return [*found, grad_emitted, *sums[: program.states], *grad_params]


def _like_weight(space: Workspace, rows: int, width: int, transposed: bool) -> Tensor:
    return space.empty((width, rows)).T if transposed else space.empty((rows, width))


def _output_stream(space: Workspace, gradient: Tensor | None, shape: tuple[int, int, int]) -> tuple[int, int]:
    """The address of an output's gradient, and the bytes from one row to the next."""
    if gradient is None:
        return space.floats([0] * shape[2]), 0
    if gradient.stride()[:2] == (0, 0) and gradient.numel():  # One row serves every step.
        return space.address(gradient[0, 0], shape[2:]), 0
    return space.address(gradient, shape), 4 * shape[2]


def _first_product(
    saved: Saved, first: Tensor, grad_weight: Tensor | None, final: Tensor | None, needed: bool
) -> Tensor | None:
    """The carried events are dense, and so is the product that they fed. Returns their gradient."""
    emitted, weight = saved.emitted, saved.recurrent_weight
    assert emitted is not None and weight is not None
    empty = None if saved.lengths is None else saved.lengths[:, None] == 0
    if grad_weight is not None:
        grad_weight.addmm_((emitted if empty is None else emitted.masked_fill(empty, 0)).T, first)
    if not needed:
        return None
    gradient = torch.mm(first, weight.T, out=torch.empty_like(emitted))  # With `out`, autocast keeps off.
    return gradient if empty is None or final is None else torch.where(empty, final, gradient)
