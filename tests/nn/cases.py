"""The one table of layers and options that every backend is checked on. It needs nothing but torch.

Each row combines several options, because every distinct cell costs the fast backends a compilation.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from fewfire import nn
from fewfire.cells import Cell, Step, fire
from fewfire.surrogate import ATan, Boxcar, Cutoff, Sigmoid, SuperSpike, Triangle


class Case(NamedTuple):
    """`build(inputs, units)` makes the model. `feed` is one of

    spikes:    Events of ones
    graded:    Events that take a gradient, with listed zeros among them
    sparse:    a tensor that is mostly zeros
    dense:     a tensor that takes a gradient, zeros included
    currents:  the same, for a layer without input weights
    """

    name: str
    build: Callable
    feed: str = "spikes"
    lengths: bool = False
    carried: bool = False  # Starts from a random state, which takes a gradient.
    traces: bool = False


def _resonate(state, currents, p):
    x = 0.8 * state.x - p.omega * state.y + currents.total()
    y = torch.exp(-p.omega) * state.y + p.omega * torch.tanh(x)
    return Step({"x": x, "y": y}, fire(x + y - p.threshold, p.surrogate))


RESONATOR = Cell(_resonate, state=("x", "y"))


def resonator(inputs, units):
    omega = torch.nn.Parameter(torch.linspace(0.1, 0.5, units))
    return nn.Layer(RESONATOR, inputs, units, recurrent=True, omega=omega, threshold=0.7, surrogate=Boxcar())


def currents(layer, **options):
    return lambda inputs, units: layer(None, units, **options)


def each_their_own(inputs, units):
    spread = torch.linspace(0.6, 0.95, units)
    return nn.CubaLIF(
        inputs, units, alpha=spread.flip(0), threshold=spread, reset="zero", surrogate=Sigmoid()
    )


def spiking_stack(inputs, units):
    return nn.Sequential(
        nn.LIF(inputs, units, recurrent=True, dropout=0.25),
        nn.LIF(units, units + 2, recurrent=True),
        nn.Readout(units + 2, 3),
    )


def mixed_stack(inputs, units):
    return nn.Sequential(
        nn.EGRU(inputs, units),
        nn.DeltaGRU(units, units),
        torch.nn.Linear(units, 3),
        nn.Readout(None, 3, reduce="last"),
    )


PAPER = Cutoff(SuperSpike(), below=0.1)
BOTH_SIDES = Cutoff(ATan(), below=0.4, above=0.3)
EVERYTHING = {"lengths": True, "carried": True}

CASES = [
    Case("lif", nn.LIF),
    Case("lif-recurrent", partial(nn.LIF, recurrent=True), "graded", **EVERYTHING),
    Case("lif-dense", partial(nn.LIF, recurrent=True, beta=0.8, threshold=0.7), "dense", carried=True),
    Case("lif-sparse-tensor", nn.LIF, "sparse", lengths=True),
    Case("lif-currents", currents(nn.LIF, recurrent=True), "currents", lengths=True),
    Case("lif-dropout", partial(nn.LIF, recurrent=True, dropout=0.3), **EVERYTHING),
    Case("lif-cap", partial(nn.LIF, recurrent=True, cap=2), "graded", **EVERYTHING),
    Case("lif-paper", partial(nn.LIF, beta=0.95, reset="zero", surrogate=PAPER, cap=1)),
    Case(
        "lif-learned",
        partial(nn.LIF, recurrent=True, bias=True, learn=True, track_activity=True, surrogate=ATan()),
        **EVERYTHING,
    ),
    Case("cuba", each_their_own, "graded", lengths=True),
    Case("cuba-recurrent", partial(nn.CubaLIF, recurrent=True, learn=True), traces=True, **EVERYTHING),
    Case("alif", partial(nn.ALIF, reset="zero", surrogate=BOTH_SIDES, bias=True), "dense"),
    Case("alif-recurrent", partial(nn.ALIF, recurrent=True, learn=True, surrogate=Triangle()), **EVERYTHING),
    Case("adlif", partial(nn.AdLIF, surrogate=SuperSpike(), tau_u=8.0, learn=False), "graded"),
    Case("adlif-recurrent", partial(nn.AdLIF, recurrent=True), **EVERYTHING),
    Case("egru", nn.EGRU, "graded", **EVERYTHING),
    Case("egru-currents", currents(nn.EGRU, recurrent=False, track_activity=True, dropout=0.2), "currents"),
    Case("custom", resonator, "graded", **EVERYTHING),
    Case("readout-mean", nn.Readout, "graded", **EVERYTHING),
    Case("readout-max", partial(nn.Readout, reduce="max", bias=True, learn=True), lengths=True),
    Case("readout-last", currents(nn.Readout, reduce="last"), "currents", **EVERYTHING),
    Case("readout-softmax", partial(nn.Readout, reduce="softmax"), "dense", **EVERYTHING),
    Case("readout-none", partial(nn.Readout, reduce="none"), "graded", lengths=True),
    Case("delta-lstm", nn.DeltaLSTM, "dense", **EVERYTHING),
    Case(
        "delta-gru", partial(nn.DeltaGRU, input_threshold=0.3, hidden_threshold=0.05), "dense", carried=True
    ),
    Case("delta-relu", partial(nn.DeltaRNN, nonlinearity="relu", bias=False), "spikes"),
    Case(
        "delta-tanh-deep",
        partial(nn.DeltaRNN, num_layers=2, dropout=0.3, track_activity=True),
        "dense",
        lengths=True,
    ),
    Case("delta-bidirectional", partial(nn.DeltaGRU, bidirectional=True), "dense", **EVERYTHING),
    Case("spiking-stack", spiking_stack, lengths=True),
    Case("mixed-stack", mixed_stack, "dense", lengths=True),
]
BY_NAME = {case.name: case for case in CASES}
