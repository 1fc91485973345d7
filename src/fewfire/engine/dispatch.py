"""The engine's entry points, with the work that all backends share."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fewfire.connections import Tensors
from fewfire.engine import backends, lowering, probes, vetting
from fewfire.engine.call import Call, Dropout, Result
from fewfire.engine.pooling import Pool, pool_dense
from fewfire.engine.protocol import Backend
from fewfire.events import Events, as_dense, lists, with_values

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
    vet = functools.partial(vetting.passes, calls, device, _run_unwatched)
    return _run_on(backends.choose(x.dtype, device, calls[0].module or calls[0].owner, vet), calls)


def _run_unwatched(backend: Backend, calls: Sequence[Call]) -> list[Result]:
    """For the engine's own checks, which a profile or a planner must not count."""
    watchers = observers[:], meters[:]
    del observers[:], meters[:]
    try:
        return _run_on(backend, calls)
    finally:
        observers[:], meters[:] = watchers


def _run_on(backend: Backend, calls: Sequence[Call]) -> list[Result]:
    results: list[Result] = []
    while len(results) < len(calls):
        call, *following = calls[len(results) :]
        if results:
            call = call._replace(inputs=results[-1].output())
        if call.input is not None and isinstance(call.inputs, Tensor):
            call = call._replace(inputs=backend.prepare_dense(call.inputs))
        if observers:
            call, following = call._replace(unwanted=frozenset(), pool=None), []
        results += _run_some(backend, call, [] if call.pool else following)
        for observe in observers:
            is_native = backend.NAME in ("reference", "torch") or all(
                map(backend.has_products, call.connections)
            )
            observe(backend.NAME if is_native else f"{backend.NAME}, currents in torch", call, results[-1])
        last = calls[len(results) - 1]
        if last.dropout is not None:
            results[-1] = results[-1].with_output(_dropout(backend, results[-1].output(), last.dropout))
        if last.pool is not None and not results[-1].is_pooled:
            y = results[-1].output()
            y = pool_dense(y, last.pool) if isinstance(y, Tensor) else backend.pool_events(y, last.pool)
            results[-1] = results[-1].with_output(y)
    return results


def _run_some(backend: Backend, call: Call, following: Sequence[Call]) -> list[Result]:
    """Takes a call apart until the backend fuses what is left: events with a connection, or currents."""
    remembered: Tensors = {}
    if call.input is None or isinstance(call.inputs, Tensor) or call.probes or not backend.fuses(call):
        currents, remembered = _currents(backend, call, "input", call.inputs)
        if call.norm is not None:
            currents = lowering.normalised(currents, call.norm, call.lengths)
        call = call._replace(inputs=currents, input=None, norm=None)
    if call.probes:
        call = probes.as_gates(call) or call
    if not call.probes and backend.fuses(call):
        fused = list(itertools.takewhile(lambda each: not each.probes and backend.fuses(each), following))
        pooled = next((k + 1 for k, each in enumerate(fused) if each.pool), len(fused))
        results = _run_metered(backend, [call, *fused[:pooled]])
    else:
        currents_of = functools.partial(_currents, backend)
        results = [lowering.step_by_step(call, lambda step: _run_on(backend, [step])[0], currents_of)]
    results[0].state.update(remembered)
    return results


def _run_metered(backend: Backend, calls: Sequence[Call]) -> list[Result]:
    results = backend.run(calls)
    for meter in meters:
        meter(backend, calls[: len(results)], results)
    return results


def _currents(backend: Backend, call: Call, role: str, x: Any) -> tuple[Tensor, Tensors]:
    """Those of the "input" or the "recurrent" connection alone, and its new state under the layer's names."""
    if (synapses := getattr(call, role)) is None:
        return as_dense(x), {}
    if isinstance(x, Tensor) or not backend.has_products(synapses.connection):
        return lowering.currents(call, role, x)
    names = synapses.connection.state(call.width)
    state = {f"input_{name}": call.state.get(f"{role}_{name}") for name in names}
    alone = Call(lowering.CURRENT, {}, call.width, x, state, synapses, lengths=call.lengths)
    [result] = _run_metered(backend, [alone])
    return result.outputs[0], {f"{role}_{name}": result.state[f"input_{name}"] for name in names}


def pool(x: Events | Tensor, pool: Pool, module: object = None) -> Events | Tensor:
    if isinstance(x, Tensor):
        return pool_dense(x, pool)
    return backends.choose(x.dtype, x.device, module).pool_events(x, pool)


def dropout(x: Any, noise: Dropout, module: object = None) -> Any:
    """Zeroes the entries of events or of a tensor whose key is below p, and rescales the rest.

    Dropped events stay listed.
    """
    return _dropout(backends.choose(x.dtype, x.device, module), x, noise)


def _dropout(backend: Backend, x: Any, noise: Dropout) -> Any:
    scale = backend.dropout_scale(x, noise)
    return with_values(x, lists(x).values * scale) if isinstance(x, Events) else x * scale
