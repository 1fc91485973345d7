"""Other libraries' neurons, where they differ from the built-in cells.

docs/reference/conversions.md has the equations.
"""

from typing import Any

import torch
from torch import Tensor

from fewfire.cells import Cell, Currents, Step, fire


def _synapse(state: Any, current: Tensor, p: Any) -> tuple[dict[str, Tensor], Tensor]:
    """The new synaptic state, if the neuron has one, and the current that reaches the membrane."""
    if not hasattr(state, "i"):
        return {}, current
    i = p.alpha * state.i + current
    return {"i": i}, i


def _snntorch(state: Any, currents: Currents, p: Any) -> Step:
    fired = (state.u > p.threshold).to(state.u.dtype)
    new, current = _synapse(state, currents.total(), p)
    if hasattr(state, "s"):
        current = current + p.V * state.s
    u = p.beta * (state.u * (1 - fired) if p.reset == "zero" else state.u) + current
    if p.reset == "subtract":
        u = u - p.threshold * fired
    if p.reset == "zero with input":
        u = u * (1 - fired)
    spike = fire(u - p.threshold, p.surrogate)
    if not p.reset_delay and p.reset != "none":
        u = u - (spike.value - fired) * (p.threshold if p.reset == "subtract" else u)
    if hasattr(state, "s"):
        new["s"] = spike.value
    return Step({"u": u, **new}, spike if p.factor is None else spike * p.factor)


def _spikingjelly(state: Any, currents: Currents, p: Any) -> Step:
    """u is measured from v_reset, where the potential starts and to which it decays."""
    if p.tau is None:
        u = state.u + currents.total()
    elif p.decay_input:
        u = state.u + (currents.total() - state.u) / p.tau
    else:
        u = state.u - state.u / p.tau + currents.total()
    return _fire_and_reset(u, p)


def _spikingjelly_learned(state: Any, currents: Currents, p: Any) -> Step:
    if p.decay_input:
        return _fire_and_reset(state.u + (currents.total() - state.u) * p.leak, p)
    return _fire_and_reset(state.u - state.u * p.leak + currents.total(), p)


def _fire_and_reset(u: Tensor, p: Any) -> Step:
    d = u + p.v_reset - p.threshold
    # SpikingJelly fires at the threshold and `fire` only above it, so a zero is nudged up.
    spike = fire(torch.where(d == 0, d + 1e-30, d), p.surrogate)
    fired = spike.value.detach() if p.detach_reset else spike.value
    return Step({"u": u - fired * (p.threshold if p.reset == "subtract" else u)}, spike)


def _nir(state: Any, currents: Currents, p: Any) -> Step:
    """As in the built-in cells, u is the potential before its reset."""
    new, current = _synapse(state, p.gain * currents.total(), p)
    if p.threshold is None:
        u = p.beta * state.u + (1 - p.beta) * p.v_leak + current
        return Step({"u": u, **new}, outputs=(u,))
    u = p.beta * torch.where(state.s > 0, p.v_reset, state.u) + (1 - p.beta) * p.v_leak + current
    spike = fire(u - p.threshold, p.surrogate)
    return Step({"u": u, "s": spike.value.detach(), **new}, spike)


SNNTORCH = {state: Cell(_snntorch, tuple(state)) for state in ("u", "ui", "us")}
SPIKINGJELLY = Cell(_spikingjelly, ("u",))
SPIKINGJELLY_LEARNED = Cell(_spikingjelly_learned, ("u",))
NIR = {state: Cell(_nir, tuple(state)) for state in ("u", "ui", "us", "uis")}
