"""The models that the stream and every export are checked on, each with an input and its right outputs."""

import copy
import functools

import numpy as np
import torch

import fewfire as ff
from fewfire import interop, nn
from fewfire.cells import Cell, Step, fire
from fewfire.connections import Conv1d, Conv2d, Delays
from tests.nn.cases import resonator

STEPS = 24


def spiking():
    return nn.Sequential(
        nn.LIF(20, 150, recurrent=True, dropout=0.5, bias=True, learn=True),
        nn.CubaLIF(150, 33, reset="zero", track_activity=True),
        nn.Sequential(nn.ALIF(33, 17, recurrent=True), torch.nn.Dropout(0.5)),
        nn.Checkpointed(nn.AdLIF(17, 16, threshold=0.1), memory="1GB"),
        nn.Readout(16, 5, bias=True),
    )


def graded():
    return nn.Sequential(
        resonator(9, 20),
        nn.EGRU(20, 18),
        nn.DeltaGRU(18, 19, threshold=0.05),
        nn.Readout(19, 3, reduce="max"),
    )


def delta():
    return nn.Sequential(
        nn.DeltaLSTM(6, 17, num_layers=2, dropout=0.5, threshold=(0.2, 0.02)),
        nn.DeltaRNN(17, 9, nonlinearity="relu", bias=False, threshold=0.01),
        torch.nn.Linear(9, 8),
        torch.nn.BatchNorm1d(8),
        torch.nn.GELU(),
        nn.Readout(None, 8, reduce="softmax"),
    )


def maps():
    first = nn.LIF(Conv2d((2, 9, 8), (3, 2), padding="same"), 18, norm="batch", recurrent=True, learn=True)
    pool = nn.MaxPool2d(first.out_shape, 3, stride=2, padding=1)
    second = nn.LIF(Conv2d(pool.out_shape, 2, stride=(2, 1), padding=2, dilation=(1, 2), groups=3), 6)
    mean = nn.AvgPool2d(second.out_shape, 2, padding=1)
    total = interop.SumPool2d(mean.out_shape, (1, 3), stride=1)
    third = nn.LIF(Conv1d((6, total.out_features // 6), 3, padding=1), 4)
    scale = interop.PerStep(interop.Scale(torch.rand(4, 1)), third.out_shape)
    vote = interop.Vote(third.out_features, 2)
    return nn.Sequential(first, pool, second, mean, total, interop.HeldDropout(0.5), third, scale, vote)


def delays():
    whole = nn.LIF(Delays(18, longest=3), 17)
    nn.round_delays(whole)
    return nn.Sequential(
        nn.LIF(Delays(12, longest=5), 18, recurrent=Delays(18, longest=4, per="source"), norm="batch"),
        whole,
        nn.LIF(
            Delays(17, longest=6, per="source", spread=1.5), 9, recurrent=Delays(9, longest=2, spread=0.3)
        ),
        nn.Readout(Delays(9, longest=4), 4, reduce="last"),
        torch.nn.LogSoftmax(-1),
    )


def _noisy(state, currents, p):
    u = p.beta * state.u + currents.total() + p.sigma * torch.randn_like(state.u)
    spike = fire(u.sin() + (3 * u).floor() / 8 - torch.rand_like(u), p.surrogate)
    return Step({"u": u * (1 - spike.value)}, spike * p.loudness)


class Noisy(nn.Layer):
    def __init__(self, inputs, units):
        constants = {"beta": 0.8, "sigma": 0.3, "surrogate": ff.surrogate.Boxcar(torch.rand(units) + 0.5)}
        super().__init__(Cell(_noisy, ("u",)), inputs, units, recurrent=True, **constants)

    def constants(self):
        return super().constants() | {"loudness": 2.0 if self.training else 1.0}


def noisy():
    return nn.Sequential(Noisy(6, 18), Noisy(18, 18), nn.Readout(18, 3, tau=4.0, learn=True, reduce="last"))


def plain():
    return nn.Sequential(nn.DeltaRNN(5, 7, threshold=0), nn.Readout(7, 2, reduce="none"))


BUILDERS = {build.__name__: build for build in (spiking, graded, delta, maps, delays, noisy, plain)}


@functools.cache
def case(name):
    """The model, which is left in training mode, `[STEPS, inputs]`, and the outputs in float64."""
    torch.manual_seed(1)
    model = BUILDERS[name]()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            for tensor in module.running_var, module.weight.data:
                tensor.uniform_(0.5, 2)
            module.running_mean.normal_(std=0.2)
        if isinstance(module, nn.Layer) and module.bias is not None:
            module.bias.data.normal_(std=0.1)
    inputs = getattr(model[0], "in_features", None) or model[0].input_size
    x = (torch.randn(STEPS, inputs) + 0.5) * (torch.rand(STEPS, inputs) < 0.5)
    return model, x.numpy(), outputs(model, x)


@torch.no_grad()
def outputs(model, x):
    """What the reference backend returns after each step."""
    model, state, found = copy.deepcopy(model).double().eval(), None, []
    if isinstance(model[0], Noisy):
        state = [{"seed": torch.tensor([0])}, {"seed": torch.tensor([1])}, None]
    with ff.backend("reference"):
        for frame in torch.as_tensor(x).double():
            y, state = model(frame[None, None], state)
            found.append(np.asarray(y).ravel())
    return np.array(found)


def assert_equal(found, expected):
    assert np.ptp(expected[-8:], axis=0).max() > 0.01  # A silent model would prove nothing.
    np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-5)
