"""A new neuron, from this one file to a table against LIF and AdLIF over three seeds:

fewfire sweep digits --import examples/two_compartments.py \\
    --grid cell=two-compartment,lif,adlif --seeds 3 --out runs/neurons
"""

import torch

import fewfire as ff
from fewfire.cells import Cell, Step, fire


def step(state, currents, p):
    # A dendrite gathers the input, and drives a soma that rests for a few steps after each spike.
    dendrite = p.alpha * state.dendrite + currents.total()
    soma = torch.where(state.rest > 0, 0.0, p.beta * state.soma + p.coupling * (dendrite - state.soma))
    spike = fire(soma - 1, p.surrogate)
    fired = spike.value.detach()
    rest = torch.where(fired > 0, p.refractory, (state.rest - 1).relu())
    return Step({"dendrite": dendrite, "soma": soma * (1 - fired), "rest": rest}, spike)


def two_compartment(inputs, units, *, alpha=0.8, beta=0.9, coupling=0.5, refractory=1, **options):
    """Each keyword is now a key of any recipe: try --set refractory=3, or --grid coupling=0.25,0.5."""
    return ff.nn.Layer(
        Cell(step, state=("dendrite", "soma", "rest")),
        inputs,
        units,
        alpha=ff.nn.Learned(torch.full((units,), alpha), low=0, high=1),
        beta=beta,
        coupling=coupling,
        refractory=refractory,
        surrogate=ff.surrogate.Boxcar(),
        **options,
    )


ff.training.register_cell("two-compartment", two_compartment)
