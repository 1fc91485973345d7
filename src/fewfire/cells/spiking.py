"""The spiking neurons. docs/reference/cells.md has their equations."""

from typing import Any

from torch import Tensor

from fewfire.cells.protocol import Cell, Currents, Step, fire


def _integrate(u: Tensor, current: Tensor, fired: Tensor, threshold: Tensor, p: Any) -> Tensor:
    """The leaky potential after one step, reset where the previous step `fired`."""
    fired = fired.detach().to(u.dtype)
    if p.reset == "zero":
        return p.beta * u * (1 - fired) + current
    return p.beta * u + current - threshold * fired


def _lif(state: Any, currents: Currents, p: Any) -> Step:
    u = _integrate(state.u, currents.total(), state.u > p.threshold, p.threshold, p)
    return Step({"u": u}, fire(u - p.threshold, p.surrogate))


def _cuba_lif(state: Any, currents: Currents, p: Any) -> Step:
    i = p.alpha * state.i + currents.total()
    u = _integrate(state.u, i, state.u > p.threshold, p.threshold, p)
    return Step({"u": u, "i": i}, fire(u - p.threshold, p.surrogate))


def _alif(state: Any, currents: Currents, p: Any) -> Step:
    a = p.rho * state.a + state.s
    threshold = p.threshold + p.kappa * a
    u = _integrate(state.u, currents.total(), state.s, threshold, p)
    spike = fire(u - threshold, p.surrogate)
    return Step({"u": u, "a": a, "s": spike.value}, spike)


def _ad_lif(state: Any, currents: Currents, p: Any) -> Step:
    h = p.alpha * state.u + (1 - p.alpha) * (currents.total() - state.w)
    spike = fire(h - p.threshold, p.surrogate)
    u = h * (1 - spike.value.detach())
    # w reads the new u. The Euler form, which reads the old one, diverges for some constants.
    w = p.beta * state.w + (1 - p.beta) * p.q * (p.a * u + p.b * spike.value)
    return Step({"u": u, "w": w}, spike)


LIF = Cell(_lif, state=("u",))
CUBA_LIF = Cell(_cuba_lif, state=("u", "i"))
ALIF = Cell(_alif, state=("u", "a", "s"))
AD_LIF = Cell(_ad_lif, state=("u", "w"))
