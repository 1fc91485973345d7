"""The forward pass of one call: its results' memory, and the launches that fill it."""

from typing import NamedTuple

import torch
from torch import Tensor

from fewfire.engine.call import Cap
from fewfire.engine.cpu.forward_layout import ForwardLayout, Given, forward_layout
from fewfire.engine.cpu.operands import Shape, entry_limit
from fewfire.engine.cpu.workspace import Workspace, damage
from fewfire.events import Lists


class Forward(NamedTuple):
    events: Lists | None
    outputs: list[Tensor]
    state: list[Tensor]
    emitted: Tensor | None
    dropped: Tensor | None
    saved: Tensor


def forward(
    shape: Shape,
    scalars: list[float],
    cap: Cap | None,
    inputs: Lists | Tensor,
    lengths: Tensor | None,
    input_weight: Tensor | None,
    recurrent_weight: Tensor | None,
    emitted: Tensor | None,
    state: list[Tensor],
    params: list[Tensor],
) -> Forward:
    program, steps, batch, sources, units, recurrent, input_transposed, recurrent_transposed = shape
    width, entries = program.gates * units, inputs.indices.numel() if isinstance(inputs, Lists) else 0
    layout = forward_layout(shape, len(params), entry_limit(entries), torch.get_num_threads())
    with Workspace(layout.scratch) as space:
        if isinstance(inputs, Lists):
            given_inputs = space.lists(inputs, steps * batch)
        else:
            given_inputs = 0, 0, space.address(inputs, (steps, batch, width)), 0
        saved, dropped, given_cap = space.empty((layout.saved_bytes,), torch.uint8), None, [0, 0, 0, 0]
        if cap is not None:
            dropped = space.empty((batch, 2), torch.int64).zero_()
            counters = [space.address(tensor, (batch,), torch.int64) for tensor in cap[1:]]
            given_cap = [cap.limit, *counters, dropped.data_ptr()]
        numbers = [
            *Given(
                *given_inputs,
                space.weight(input_weight, sources, width, input_transposed),
                space.weight(recurrent_weight, units, width, recurrent_transposed),
                space.address(lengths, (batch,), torch.int64),
                space.floats(scalars),
                saved.data_ptr(),
                *given_cap,
            )
        ]
        numbers += [space.address(param, (units,)) for param in params]
        outputs = [space.empty((steps, batch, units)) for _ in range(program.outputs)]
        numbers += [(output if lengths is None else output.zero_()).data_ptr() for output in outputs]
        carried = []
        for start in [*state, emitted] if recurrent else state:
            carried.append(space.empty((batch, units)))
            numbers += carried[-1].data_ptr(), *space.rows(start, batch, units)

        if space.launch(layout.prepare, numbers):
            raise damage((inputs, sources))
        events = _run(space, layout, numbers, steps * batch)
    return Forward(events, outputs, carried[: len(state)], carried[-1] if recurrent else None, dropped, saved)


def _run(space: Workspace, layout: ForwardLayout, numbers: list[int], rows: int) -> Lists | None:
    """Gathers each launch's lists into one set, whose size is known only at the end."""
    offsets = space.empty((rows + 1,), torch.int64) if layout.collect else None
    room: list[Tensor] = []
    used = 0
    for first in range(0, layout.blocks, layout.launch_blocks):
        last = min(first + layout.launch_blocks, layout.blocks)
        needed = used + space.launch(layout.steps, numbers, first, last)
        if offsets is None:
            continue
        if not room or needed > room[0].numel():
            # The steps to come are expected to be a little busier than these.
            expected = (needed - used) * (layout.blocks - last) * 5 // (4 * (last - first))
            room = _resized(space, room, used, needed + (expected and max(expected, needed // 2)))
        lists = [tensor.data_ptr() for tensor in (offsets, *room)]
        space.launch(layout.collect, [*lists, used, first, last])
        used = needed
    if offsets is None:
        return None
    if room[0].numel() > 2 * used:
        room = _resized(space, room, used, used)
    if room[0].numel() > used:
        # Through NumPy, the storage ends where the entries do, so that saving them writes no stale bytes.
        room = [torch.from_numpy(tensor.numpy()[:used]) for tensor in room]
    return Lists(offsets, *room)


def _resized(space: Workspace, old: list[Tensor], used: int, entries: int) -> list[Tensor]:
    room = [space.empty((entries,), torch.int32), space.empty((entries,))]
    for source, target in zip(old, room, strict=False):
        target[:used] = source[:used]
    return room
