"""Runs a model with and without checkpointing, and compares all that comes out."""

import torch
from torch.utils import _pytree

import fewfire as ff
from fewfire.checkpoint import Disk, Double, Hierarchical, Host, Remote, Standard, Tape
from fewfire.events import lists, with_values

STEPS, BATCH, WIDTH = 23, 3, 6
SCHEDULES = [
    Standard(4),
    *(
        schedule
        for store in (Disk(), Host())
        for schedule in (Remote(4, store), Hierarchical(3, 3, store), Double(3, 9, store), Tape(4, store))
    ),
]


def spikes(steps=STEPS, dtype=torch.float64):
    return (torch.rand(steps, BATCH, WIDTH) < 0.4).to(dtype)


def spiking(reduce="mean", **options):
    return ff.nn.Sequential(
        ff.nn.LIF(WIDTH, 9, recurrent=True, **options), ff.nn.Readout(9, 4, reduce=reduce)
    ).double()


def _leaf(x):
    if isinstance(x, ff.Events):
        return with_values(x, _leaf(lists(x).values))
    return x.detach().clone().requires_grad_(x.is_floating_point())


def outcome(model, x, state=None, **arguments):
    """The outputs, the final state, and the gradient of a random function of both."""
    x, state = _leaf(x), _pytree.tree_map_only(torch.Tensor, _leaf, state)
    torch.manual_seed(1)
    results = _pytree.tree_leaves(model(x, state, **arguments))
    weights = torch.Generator().manual_seed(2)
    score = sum((r * torch.randn(r.shape, generator=weights)).sum() for r in results if r.is_floating_point())
    inputs = [
        t for t in (*_pytree.tree_leaves((x, state)), *model.parameters()) if getattr(t, "requires_grad", 0)
    ]
    gradients = torch.autograd.grad(score, inputs, materialize_grads=True)
    assert any(gradient.any() for gradient in gradients)
    return [r.detach().clone() for r in results], gradients, torch.rand(3)


def assert_same(model, schedule, x, state=None, tolerance=1e-10, **arguments):
    wrapped = schedule if isinstance(schedule, torch.nn.Module) else ff.nn.Checkpointed(model, schedule)
    torch.testing.assert_close(
        outcome(wrapped, x, state, **arguments),
        outcome(model, x, state, **arguments),
        rtol=tolerance,
        atol=tolerance,
    )
