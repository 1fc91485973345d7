"""The reference backend: the cell in a Python loop under autograd, for any float type and device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fewfire.cells import Currents
from fewfire.connections import Connection, Matrix
from fewfire.engine import lowering, noise
from fewfire.engine.call import Call, Cap, Dropout, Footprint, Result, map_numbers
from fewfire.engine.pooling import pool_events as pool_events
from fewfire.events import Events, from_mask, lists

NAME = "reference"


def declines(dtype: torch.dtype, device: torch.device) -> Exception | None:
    return None


def has_products(connection: Connection) -> bool:
    return type(connection) is Matrix


def fuses(call: Call) -> bool:
    return call.norm is None and all(map(has_products, call.connections))


def prepare_dense(inputs: Tensor) -> Events | Tensor:
    return inputs


def footprint(calls: Sequence[Call]) -> Footprint:
    return Footprint(entry=8, passing_entry=4)


def run(calls: Sequence[Call]) -> list[Result]:
    call, lengths = calls[0].by_unit(), calls[0].lengths
    assert call.inputs is not None
    steps, batch, _ = call.inputs.shape
    if call.input is None:
        currents = lowering.without_padding(call.inputs, lengths)
    else:
        currents, _ = lowering.currents(call, "input", call.inputs)
    if steps == 0:  # One frozen step shows what the cell returns.
        currents = torch.cat([currents, currents.new_zeros(1, *currents.shape[1:])])
        lengths = torch.zeros(batch, dtype=torch.int64, device=currents.device)
    constants = {name: map_numbers(value, currents.new_tensor) for name, value in call.constants.items()}
    state, synapses = call.full_state(), call.recurrent
    silence = currents.new_zeros(batch, call.units)
    emitted = silence if call.emitted is None else call.emitted
    dropped = torch.zeros(batch, 2, dtype=torch.int64, device=currents.device)
    values, masks, outputs = [], [], []

    for t, current in enumerate(currents.unbind(0)):
        live = None if lengths is None else (t < lengths)[:, None]
        recurrent: tuple[Tensor, ...] = (silence,) * call.cell.gates
        if synapses is not None:
            recurrent = _gates(synapses.connection.currents(emitted, synapses.parameters, {}, None)[0], call)
        step = call.cell(state, Currents(_gates(current, call), recurrent), constants)
        state = {name: _where(live, step.state[name], old) for name, old in state.items()}
        outputs.append([_where(live, output, silence) for output in step.outputs])
        if step.emit is None:
            continue
        value, listed = step.emit.value, step.emit.listed if live is None else step.emit.listed & live
        if call.cap is not None:
            lost = listed & ~_within_cap(value, listed, call.cap, t)
            dropped = dropped + torch.stack([(lost & (value != 0)).sum(1), (lost & (value == 0)).sum(1)], 1)
            listed = listed & ~lost
        values.append(value.where(listed, 0))
        masks.append(listed)
        emitted = _where(live, values[-1], emitted)

    result = Result(
        from_mask(torch.stack(values)[:steps], torch.stack(masks)[:steps]) if values else None,
        tuple(torch.stack(output)[:steps] for output in zip(*outputs, strict=True)),
        state,
        None if synapses is None else emitted,
        None if call.cap is None else dropped,
    )
    return [result]


def dropout_scale(x: Events | Tensor, dropout: Dropout) -> Tensor:
    p, seed, step = dropout
    row_keys = noise.row_keys(seed, step + torch.arange(len(x), device=x.device)[:, None])
    if isinstance(x, Events):
        keys = noise.unit_keys(row_keys.flatten()[lists(x).rows()], lists(x).indices.long())
    else:
        keys = noise.unit_keys(row_keys[..., None], torch.arange(x.shape[2], device=x.device))
    return (keys >= round(p * noise.KEYS)).to(x.dtype) * (1 / (1 - p))


def _gates(currents: Tensor, call: Call) -> tuple[Tensor, ...]:
    return (currents,) if call.cell.gates == 1 else currents.split(call.units, dim=1)


def _where(live: Tensor | None, new: Tensor, old: Tensor) -> Tensor:
    return new.expand_as(old) if live is None else torch.where(live, new, old)


def _within_cap(value: Tensor, listed: Tensor, cap: Cap, t: int) -> Tensor:
    units = torch.arange(value.shape[1], device=value.device)
    keys = noise.unit_keys(noise.row_keys(cap.seed, cap.step + t)[:, None], units)
    # NaN first, so that a cap never hides one; then non-zeros; then entries that only take a gradient.
    tier = torch.where(listed, (~value.isnan()).long() + (value == 0).long(), 3)
    return (tier * noise.KEYS + keys).argsort(1).argsort(1) < cap.limit
