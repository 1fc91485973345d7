"""Cells that draw noise, and the generator written out in Python's integers."""

import math

import torch

import fewfire as ff
from fewfire.cells import Cell, Step, fire
from tests.nn.maps import Spike, events


def _noisy(state, currents, p):
    u = 0.75 * state.u + currents.total() + p.sigma * torch.randn_like(state.u)
    spike = fire(u - 0.5 - torch.rand_like(u), p.surrogate)
    return Step({"u": u * (1 - spike.value.detach())}, spike)


def _draws(state, currents, p):
    x = currents.total()
    drawn = torch.rand_like(x), torch.randn_like(x), torch.bernoulli(x + 0.25)
    return Step(dict(zip(state.__dict__, drawn, strict=True)), outputs=drawn[:1])


NOISY, DRAWS = Cell(_noisy, state=("u",)), Cell(_draws, state=("uniform", "normal", "coin"))


def noisy(inputs, units, **options):
    sigma = torch.nn.Parameter(torch.linspace(0.1, 0.5, units))
    return ff.nn.Layer(NOISY, inputs, units, sigma=sigma, surrogate=ff.surrogate.Boxcar(), **options)


def _mix(x):
    x %= 2**32
    x = (x ^ x >> 16) * 0x21F0AAAD % 2**32
    x = (x ^ x >> 15) * 0x735A2D97 % 2**32
    return x ^ x >> 15


def counter(seed, step):
    return seed * 0x4F1BBCDCBFA5 % 2**47 + step


def uniform(seeds, step, units, draw):
    def one(seed, unit):
        high, low = divmod(counter(seed, step), 2**24)
        first = _mix(low + draw * 2**24)
        return (_mix(_mix(_mix(first + high) + unit * 0x61C88647) + first) >> 8) / 2**24

    return torch.tensor([[one(seed, unit) for unit in range(units)] for seed in seeds], dtype=torch.float64)


def check_against_loop(units=19, device="cpu"):
    """A recurrent layer with lengths, from a step at which one sample's counter is about to carry."""
    layer, (x, dense, _), lengths = noisy(5, units, recurrent=True), events(6, 3, 5), [6, 0, 4]
    seeds, weights = [0, 2**62 - 1, 12345], torch.randn(6, 3, units)
    first = 2**24 - 2

    own = [each.detach().double().requires_grad_() for each in layer.parameters()]
    (weight, recurrent, sigma), spikes = own, []
    u = s = torch.zeros(3, units, dtype=torch.float64)
    for t in range(6):
        a, b, c = (uniform(seeds, first + t, units, draw) for draw in range(3))
        noise = (-2 * (1 - a).log()).sqrt() * (2 * math.pi * b).cos()
        u = 0.75 * u + dense[t].detach().double() @ weight + s @ recurrent + sigma * noise
        s = Spike.apply(u - 0.5 - c, layer.surrogate)
        u = u * (1 - s.detach())
        spikes.append(s * (t < torch.tensor(lengths))[:, None])
    expected = torch.stack(spikes)

    state = {"seed": torch.tensor(seeds, device=device), "step": torch.full((3,), first, device=device)}
    y, state = layer.to(device)(x.detach().to(device), state, lengths=lengths)
    found = y.to_dense().cpu()
    assert state.keys() == {"u", "emitted", "seed", "step"} and expected.any()
    assert torch.equal(found.double(), expected)
    torch.testing.assert_close(
        [each.cpu().double() for each in torch.autograd.grad((found * weights).sum(), [*layer.parameters()])],
        list(torch.autograd.grad((expected * weights).sum(), own)),
        rtol=1e-4,
        atol=1e-5,
    )
