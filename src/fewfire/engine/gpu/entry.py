"""Checks what enters the kernels, and converts between the engine's calls and theirs."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fewfire.connections import Connection, Matrix
from fewfire.engine import noise, tracing
from fewfire.engine.call import Call, Dropout, Footprint, Result, Synapses
from fewfire.engine.gpu import device, products, tuning
from fewfire.engine.gpu.kernels import draws
from fewfire.engine.gpu.scan import Plan, Scan
from fewfire.engine.incoming import missed_by_kernels
from fewfire.events import Events, from_lists, lists

# The offsets and shape that go with the indices of a layer's own output. Those need no check, and so no wait.
_own_lists = WeakTensorKeyDictionary()


def declines(dtype: torch.dtype, device: torch.device) -> Exception | None:
    return missed_by_kernels("triton")  # Types and devices are checked for each operand.


def has_products(connection: Connection) -> bool:
    return type(connection) is Matrix


def footprint(calls: Sequence[Call]) -> Footprint:
    return Footprint(entry=8, passing_entry=12)  # An entry is staged before it is returned.


def fuses(call: Call) -> bool:
    return call.norm is None and all(map(has_products, call.connections))


def prepare_dense(inputs: Tensor) -> Tensor:
    return inputs  # Counting its zeros would cost a wait for the device.


def run(calls: Sequence[Call]) -> list[Result]:
    call = calls[0].by_unit()
    assert call.inputs is not None
    (steps, batch, _), units, where = call.inputs.shape, call.units, call.inputs.device
    input_weight, weight, start = _weight(call.input), _weight(call.recurrent), call.full_state()
    constants = tracing.split_constants(call.constants)
    given = [call.inputs, input_weight, weight, call.emitted, *start.values(), *constants.params]
    operands = [operand for operand in given if operand is not None]
    device.check(operands)
    differentiable = torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)
    program = tracing.program(call.cell, constants.signature, weight is not None, differentiable)
    if not program.emits and (weight is not None or call.cap is not None):
        raise ValueError("expected a cell that emits events in a layer that is recurrent or has a cap")

    currents = call.inputs
    if isinstance(currents, Events):
        assert input_weight is not None
        _check_lists(currents)
        currents = products.currents(currents, input_weight, call.lengths)
    plan = Plan(
        program,
        tuning.loop(units, program.gates, whole=weight is not None or call.cap is not None),
        _on_device(tuple(constants.scalars), where),
        call.lengths,
        call.cap,
    )
    state, outputs, emitted, values, indices, offsets, dropped = Scan.apply(
        plan,
        currents,
        _stack(list(start.values()), (batch, units), where),
        _stack(constants.params, (units,), where),
        None if weight is None else weight.contiguous(),
        call.emitted,
    )
    events = None
    if program.emits:
        events = from_lists(offsets, indices, values, (steps, batch, units))
        _own_lists[indices] = offsets, events.shape
    result = Result(
        events,
        # Squeezing has a free backward pass, where indexing copies.
        (outputs.squeeze(0),) if len(outputs) == 1 else tuple(outputs[k] for k in range(len(outputs))),
        {name: state[k] for k, name in enumerate(call.cell.state)},
        emitted,
        dropped,
    )
    return [result]


def _weight(synapses: Synapses | None) -> Tensor | None:
    """With a row for each source."""
    if synapses is None:
        return None
    assert isinstance(synapses.connection, Matrix)
    return synapses.connection.by_source(synapses.parameters)


def dropout_scale(x: Events | Tensor, dropout: Dropout) -> Tensor:
    """Takes a layer's own output, so the lists need no check."""
    device.check([x])
    p, seed, step = dropout
    steps, batch, units = x.shape
    offsets, indices, values = lists(x) if isinstance(x, Events) else (None, None, x)
    kept = values.new_empty(values.shape)
    arguments = kept, offsets, indices, seed, step, batch, units, round(p * noise.KEYS)
    device.launch(draws.dropout, (steps * batch,), *arguments, TILE=tuning.WARP_TILE, num_warps=1)
    return kept.mul_(1 / (1 - p))


def _stack(tensors: Sequence[Tensor], shape: tuple[int, ...], where: torch.device) -> Tensor:
    return (
        torch.stack(list(tensors)) if tensors else torch.empty(0, *shape, dtype=torch.float32, device=where)
    )


@functools.lru_cache(maxsize=1024)
def _on_device(scalars: tuple[float, ...], where: torch.device) -> Tensor:
    """Cached, since a copy from the host waits for the device."""
    return torch.tensor(scalars, dtype=torch.float32, device=where)


def _check_lists(events: Events) -> None:
    """Kernels index without checks."""
    offsets, indices, values = lists(events)
    steps, batch, units = events.shape
    layout = [(tensor.dtype, tensor.shape, tensor.device) for tensor in (offsets, indices)]
    if values.dim() == 1 and layout == [
        (torch.int64, (steps * batch + 1,), values.device),
        (torch.int32, values.shape, values.device),
    ]:
        own_offsets, own_shape = _own_lists.get(indices, (None, None))
        if own_offsets is offsets and own_shape == events.shape:
            return
        ends = offsets[0], offsets[-1], (offsets[1:] < offsets[:-1]).any()
        first, last, falls, *extremes = torch.stack(
            [*ends, *(indices.aminmax() if len(indices) else ())]
        ).tolist()
        if wrong := [index for index in extremes if not 0 <= index < units]:
            raise IndexError(f"expected event indices from 0 to {units - 1}, got {wrong[0]}")
        if (first, last, falls) == (0, len(indices), 0):
            return
    raise ValueError(
        f"expected events of shape {list(events.shape)} to hold one list for each step and sample"
    )
