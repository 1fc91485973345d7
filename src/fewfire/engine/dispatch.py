"""The engine's entry points, with the work that all backends share."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fewfire.engine import backends, lowering
from fewfire.engine.call import Call, Dropout, Result
from fewfire.engine.protocol import Backend
from fewfire.events import Events, lists, with_values

# Each is told how every call ran, with its input and its whole result. So while there is one, no calls are
# fused.
observers: list[Callable[[str, Call, Result], None]] = []
# Each is told of all that a backend runs, and changes nothing.
meters: list[Callable[[Backend, Sequence[Call], Sequence[Result]], None]] = []


def run(call: Call) -> Result:
    return run_stack([call])[0]


def run_stack(calls: Sequence[Call]) -> list[Result]:
    """Each call after the first has no inputs of its own, and takes the output of the one before.

    All have the same lengths. Only the last result is sure to hold its events.
    """
    x = calls[0].inputs
    assert x is not None
    device = x.device
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        with torch.autocast(device.type, enabled=False):  # Half precision would flip spikes.
            return run_stack(calls)
    backend = backends.choose(x.dtype, device)
    results: list[Result] = []
    while len(results) < len(calls):
        call, *following = calls[len(results) :]
        if results:
            call = call._replace(inputs=results[-1].output())
        if call.input is not None and isinstance(call.inputs, Tensor):
            call = call._replace(inputs=backend.prepare_dense(call.inputs))
        if observers:
            call, following = call._replace(unwanted=frozenset()), []
        results += _run_some(backend, call, following)
        for observe in observers:
            is_native = backend.NAME == "reference" or _has_products(backend, call)
            observe(backend.NAME if is_native else f"{backend.NAME}, currents in torch", call, results[-1])
        if (noise := calls[len(results) - 1].dropout) is not None:
            results[-1] = results[-1].with_output(dropout(results[-1].output(), noise))
    return results


def _has_products(backend: Backend, call: Call) -> bool:
    return all(each is None or backend.has_products(each.connection) for each in (call.input, call.recurrent))


def _run_some(backend: Backend, call: Call, following: Sequence[Call]) -> list[Result]:
    """A backend gets events with a connection that it has products for, or else currents."""
    if call.recurrent is not None and not backend.has_products(call.recurrent.connection):
        return [lowering.step_by_step(call, run)]
    x, remembered = call.inputs, None
    assert x is not None
    if call.input is None:
        call = call._replace(inputs=x.to_dense()) if isinstance(x, Events) else call
    elif isinstance(x, Tensor) or not backend.has_products(call.input.connection):
        currents, remembered = lowering.currents(call, "input", x)
        call = call._replace(inputs=currents, input=None)
    calls = [call, *itertools.takewhile(lambda each: _has_products(backend, each), following)]
    results = backend.run(calls)
    for meter in meters:
        meter(backend, calls[: len(results)], results)
    results[0].state.update(remembered or {})
    return results


def dropout(x: Any, noise: Dropout) -> Any:
    """Zeroes the entries of events or of a tensor whose key is below p, and rescales the rest.

    Dropped events stay listed.
    """
    scale = backends.choose(x.dtype, x.device).dropout_scale(x, noise)
    return with_values(x, lists(x).values * scale) if isinstance(x, Events) else x * scale
