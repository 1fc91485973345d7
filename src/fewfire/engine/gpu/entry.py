"""Checks what enters the kernels, and converts between the engine's calls and theirs."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fewfire.connections import Connection, Delays, Matrix, Tensors
from fewfire.engine import lowering, noise, tracing
from fewfire.engine.call import Call, Dropout, Footprint, Result, Synapses
from fewfire.engine.gpu import delays, device, products, tuning
from fewfire.engine.gpu.feedforward import FeedForward
from fewfire.engine.gpu.kernels import draws
from fewfire.engine.gpu.plan import Plan
from fewfire.engine.gpu.scan import Scan
from fewfire.engine.incoming import missed_by_kernels
from fewfire.events import Events, from_lists, lists

# The offsets and shape that go with the indices of a layer's own output. Those need no check, and so no wait.
_own_lists = WeakTensorKeyDictionary()


def declines(dtype: torch.dtype, device: torch.device) -> Exception | None:
    return missed_by_kernels("triton")  # Types and devices are checked for each operand.


def has_products(connection: Connection) -> bool:
    return type(connection) is Matrix or (type(connection) is Delays and connection.per == "source")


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
    start, constants = call.full_state(), tracing.split_constants(call.constants)
    parameters = [x for each in (call.input, call.recurrent) if each for x in each.parameters.values()]
    pending = [call.state.get(f"{role}_pending") for role in ("input", "recurrent")]
    given = [call.inputs, *parameters, *pending, call.emitted, *start.values(), *constants.params]
    operands = [operand for operand in given if operand is not None]
    device.check(operands)
    differentiable = torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)
    program = tracing.program(call.cell, constants.signature, call.recurrent is not None, differentiable)
    whole = call.recurrent is not None or call.cap is not None
    if whole and not program.emits:
        raise ValueError("expected a cell that emits events in a layer that is recurrent or has a cap")

    currents, memory = _input_currents(call)
    loop, scalars = tuning.loop(units, program.gates, whole), _on_device(tuple(constants.scalars), where)
    arguments = (
        Plan(program, loop, scalars, call.lengths, call.cap),
        currents,
        _stack(list(start.values()), (batch, units), where),
        _stack(constants.params, (units,), where),
    )
    if not whole:
        found: Any = *FeedForward.apply(*arguments), None, None
    elif call.recurrent is not None and isinstance(call.recurrent.connection, Delays):
        found, memory["recurrent_pending"] = _scan_with_delays(call, call.recurrent.connection, arguments)
    else:
        weight = None if call.recurrent is None else _weight(call.recurrent).contiguous()
        found = Scan.apply(*arguments, weight, call.emitted, None, None, None)
    state, outputs, offsets, indices, values, emitted, dropped = found
    events = None
    if program.emits:
        events = from_lists(offsets, indices, values, (steps, batch, units))
        _own_lists[indices] = offsets, events.shape
    result = Result(
        events,
        # Squeezing has a free backward pass, where indexing copies.
        (outputs.squeeze(0),) if len(outputs) == 1 else tuple(outputs[k] for k in range(len(outputs))),
        {name: state[k] for k, name in enumerate(call.cell.state)} | memory,
        emitted,
        dropped,
    )
    return [result]


def _input_currents(call: Call) -> tuple[Tensor, dict[str, Tensor]]:
    """Also the connection's new state."""
    if not isinstance(x := call.inputs, Events):
        assert x is not None
        return x, {}
    assert call.input is not None
    _check_lists(x)
    connection, parameters = call.input
    if not isinstance(connection, Delays):
        return products.currents(x, _weight(call.input), call.lengths), {}
    window = _window(call, connection, parameters)
    if tuning.dense_is_faster(len(window.shares) * len(lists(x).indices), x.shape.numel()):
        currents, memory = lowering.currents(call, "input", x)
        return currents, dict(memory)
    currents = delays.arriving(x, window, parameters["weight"], call.lengths)
    if (earlier := call.state.get("input_pending")) is not None:
        currents = delays.joined(currents, earlier.transpose(0, 1))
    later = delays.pending(currents, connection.longest, len(x), call.lengths)
    return currents[: len(x)], {"input_pending": later}


def _scan_with_delays(call: Call, connection: Delays, arguments: tuple[Any, ...]) -> tuple[Any, Tensor]:
    """What `Scan` returns, and the currents that are still on their way."""
    assert call.inputs is not None and call.recurrent is not None
    (steps, batch, _), parameters = call.inputs.shape, call.recurrent.parameters
    window, weight = _window(call, connection, parameters), parameters["weight"]
    lengths = torch.full((batch,), steps, device=weight.device) if call.lengths is None else call.lengths
    if (earlier := call.state.get("recurrent_pending")) is None:
        earlier = weight.new_zeros(batch, connection.longest, call.width)
    # A step's events leave at the next step. So those of the last step wait in `emitted` for the next call.
    moves = lengths[:, None] > 0
    due = delays.due(
        connection, parameters, None if call.emitted is None else call.emitted.where(moves, 0), earlier
    )
    *found, emitted, dropped = Scan.apply(*arguments, weight, None, due, window.first, window.shares)
    events = from_lists(found[2], found[3], found[4], (steps, batch, call.units))
    currents = torch.nn.functional.pad(
        delays.arriving(events, window, weight, lengths - 1), (0, 0, 0, 0, 1, 0)
    )
    later = delays.pending(delays.joined(currents, due), connection.longest, steps, call.lengths)
    return (*found, emitted if call.emitted is None else emitted.where(moves, call.emitted), dropped), later


def _window(call: Call, connection: Delays, parameters: Tensors) -> delays.Window:
    """Kernels index without checks, and a parameter can be replaced by one of any shape."""
    for name, shape in connection.parameters(call.width).items():
        if parameters[name].shape != shape:
            raise ValueError(f"expected a {name} of shape {list(shape)}, got {list(parameters[name].shape)}")
    return delays.window(connection, parameters)


def _weight(synapses: Synapses) -> Tensor:
    """With a row for each source."""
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
