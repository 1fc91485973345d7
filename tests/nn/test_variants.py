"""Surrogates for each neuron, time constants, both directions and starting states."""

import copy
import io
import math

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fewfire as ff
from fewfire import nn
from fewfire.connections import Conv2d, Delays
from fewfire.engine import tracing
from fewfire.surrogate import Boxcar, Cutoff, SuperSpike, Triangle
from tests.nn.maps import Spike, events, on_a_grid
from tests.nn.noisy import noisy


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, check_dtype=False)


def lif_loop(x, weight, beta, slope, u=0):
    """In float64, for one sample."""
    spikes, u = [torch.zeros(0, weight.shape[1])], u + torch.zeros(weight.shape[1])
    for frame in x.double():
        u = beta * u + frame @ weight.double() - (u > 1).double()
        spikes.append(Spike.apply(u - 1, slope)[None])
    return torch.cat(spikes)


def check_everything_at_once(device="cpu"):
    widths, start = torch.linspace(0.5, 3, 6), torch.rand(6, requires_grad=True)
    options = {"tau": (2.0, 9.0), "learn": "tau", "surrogate": Triangle(widths), "bidirectional": True}
    layer, (x, dense, mask), lengths = nn.LIF(5, 6, **options), events(7, 3, 5, share=0.4), [7, 0, 4]
    weights, leaves = torch.randn(7, 3, 12), [dense, start, *layer.parameters()]

    def one_way(own, x, u=0):
        beta = torch.exp(-1 / own.tau().double())
        return lif_loop(x, own.input_weight, beta, lambda d: (1 - 2 * d.abs() / widths).clamp(min=0), u)

    expected = torch.zeros(7, 3, 12, dtype=torch.float64)
    for b, length in enumerate(lengths):
        own = (dense * mask)[:length, b]
        expected[:length, b, :6] = one_way(layer, own, start)
        expected[:length, b, 6:] = one_way(layer.reverse, own.flip(0)).flip(0)
    wanted = torch.autograd.grad((expected * weights).sum(), leaves)

    y, _ = layer.to(device)(x.to(device), {"u": start.to(device)}, lengths=lengths)
    assert isinstance(y, ff.Events) and torch.equal(y.to_dense().cpu(), expected.float())
    found = torch.autograd.grad((y.to_dense().cpu() * weights).sum(), leaves)
    assert_close([each.cpu() for each in found], list(wanted))
    assert all(gradient.any() for gradient in wanted) and len(leaves) == 6


def test_against_a_float64_loop(on_backend):
    check_everything_at_once()


def weight_gradient(layer, x):
    return torch.autograd.grad(layer(x)[0].sum(), layer.input_weight)[0]


def test_a_width_changes_between_passes_with_nothing_compiled():
    widths, x = torch.ones(4), events(6, 2, 5)[0].detach()
    layer = nn.LIF(5, 4, surrogate=Boxcar(widths))
    narrow, traced = weight_gradient(layer, x), tracing.program.cache_info().misses
    widths[2:] = 3
    in_place = weight_gradient(layer, x)
    layer.surrogate = Boxcar(widths * torch.ones(4, requires_grad=True))
    assert torch.equal(weight_gradient(layer, x), in_place) and tracing.program.cache_info().misses == traced
    layer.surrogate = Boxcar(3.0)
    assert_close(in_place, torch.cat([narrow[:, :2], weight_gradient(layer, x)[:, 2:]], 1))
    assert not torch.equal(in_place, narrow)


def test_a_convolution_takes_a_width_for_each_channel():
    layer, x = on_a_grid(nn.LIF(Conv2d((2, 3, 4), kernel=3), 2)), events(6, 2, 24)[0].detach()
    expected = []
    with ff.backend("reference"):
        for channel, width in enumerate([0.5, 3.0]):
            layer.surrogate = Boxcar(width)
            expected.append(weight_gradient(layer, x)[channel])
    layer.surrogate = Boxcar(torch.tensor([0.5, 3.0]).numpy())
    assert_close(weight_gradient(layer, x), torch.stack(expected))


def test_a_cut_for_each_neuron_anneals():
    cut = Cutoff(SuperSpike(), below=torch.tensor([2.0, math.inf]))
    assert cut.annealed(1, start=10).below.tolist() == [6, math.inf]


def test_mistakes_with_a_width_are_named():
    with pytest.warns(UserWarning, match="width of Boxcar is a Parameter, but it will never be trained"):
        assert not Boxcar(torch.nn.Parameter(torch.ones(3))).width.requires_grad
    with pytest.raises(TypeError, match="got a Learned"):
        Boxcar(nn.Learned(1.0))
    with pytest.raises(ValueError, match=r"positive, finite width, got 0\.0"):
        Boxcar(torch.tensor([1.0, 0.0]))
    with pytest.raises(ValueError, match=r"width of Boxcar to be one number or of shape \[4\], got \[3\]"):
        nn.LIF(5, 4, surrogate=Boxcar(torch.ones(3)))
    layer = nn.LIF(5, 4, surrogate=Boxcar(torch.ones(4)))
    y, _ = nn.Checkpointed(layer, ff.checkpoint.Standard(chunk=2))(events(6, 2, 5)[0].detach())
    layer.surrogate.width.mul_(2)
    with pytest.raises(RuntimeError, match="surrogate 'surrogate' to recompute, but it was modified"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("kind", "time", "decay"),
    [
        (nn.LIF, "tau", "beta"),
        (nn.CubaLIF, "tau_i", "alpha"),
        (nn.ALIF, "tau_a", "rho"),
        (nn.Readout, "tau", "beta"),
    ],
)
def test_a_time_constant_is_a_decay(kind, time, decay):
    layers = []
    for options in ({time: 8}, {decay: math.exp(-1 / 8)}):
        torch.manual_seed(0)
        layers.append(kind(5, 4, **options))
    assert list(layers[0].constants().items()) == list(layers[1].constants().items())
    assert torch.equal(layers[0].input_weight, layers[1].input_weight)
    learned = kind(5, 4, learn=True, **{time: 8})
    assert_close(getattr(learned, time)(), torch.full((4,), 8.0))
    assert f"{time}.raw" in learned.state_dict() and not hasattr(learned, decay)
    with pytest.raises(TypeError, match="but got both"):
        kind(5, 4, **{time: 8, decay: 0.9})
    with pytest.raises(ValueError, match=f"expected {time} from 0.001"):
        kind(5, 4, **{time: 0})
    for layer, name in zip(layers, (decay, time), strict=True):
        with pytest.raises(AttributeError, match=f"assigning {name} does nothing"):
            setattr(layer, name, 0.5)


def test_both_directions_in_a_model():
    both = nn.LIF(Conv2d((2, 3, 4), kernel=3, padding=1), 3, bidirectional=True, track_activity=True)
    pool = nn.MaxPool2d(both.out_shape, 2)
    model, x = nn.Sequential(both, pool, nn.Readout(pool.out_features, 2)), events(20, 4, 24)[0].detach()
    assert both.out_shape == (6, 3, 4) and not torch.equal(both.input_weight, both.reverse.input_weight)
    with ff.backend("reference"):
        rates = nn.calibrate(model, x, 0.1)
        with ff.profile(model) as profile:
            y, state = model(x)
        assert_close(copy.deepcopy(model)(x, model.initial_state(4)), (y, state))
    assert rates == pytest.approx({"0": 0.1, "0.reverse": 0.1}, rel=0.05)
    assert {name: profile.layers[name].firing_rate for name in rates} == pytest.approx(rates)
    assert torch.autograd.grad(nn.rate_penalty(state), both.reverse.input_weight)[0].any()
    assert not nn.detach(state, restart=True)[0]["reverse"]["activity"].any()
    both.surrogate, both.beta = SuperSpike(), 0.5
    assert both.reverse.constants() == both.constants()
    with pytest.raises(ValueError, match="cannot run the bidirectional LIF '0'"):
        nn.Checkpointed(model, "standard")(x)
    with pytest.raises(ValueError, match="backwards in time"):
        ff.interop.to_nir(nn.Sequential(nn.LIF(3, 3, reset="zero", bidirectional=True)), dt=1e-3)


@pytest.fixture
def model():
    return nn.Sequential(
        nn.ALIF(Delays(5, longest=2), 6, recurrent=True, dropout=0.2, cap=4, track_activity=True),
        noisy(6, 6),
        nn.DeltaLSTM(6, 4),
        nn.DeltaGRU(4, 4),
        torch.nn.Linear(4, 4),
        nn.Readout(4, 2, reduce="max"),
    ).double()


def test_an_initial_or_partial_state_is_the_default_one(model):
    x, results = events(5, 3, 5)[0].double(), []
    partial = {"0": {"a": torch.zeros(6).double()}, "2": (None, torch.zeros(1, 3, 4).double()), "5": {}}
    for state in (None, model.initial_state(3), partial):
        torch.manual_seed(1)
        with ff.backend("reference"):
            results.append(model(x, state))
    assert_close(results[1:], results[:1] * 2)
    assert "seed" not in model.initial_state(3)[0]
    with pytest.raises(ValueError, match=r"states of some of \['0', .*got \[0\]"):
        model(x, {0: {}})
    with pytest.raises(ValueError, match=r"state 'u' of shape \[3, 6\], got \[3\]"):
        model(x, {"0": {"u": torch.zeros(3).double()}})


def test_a_starting_state_is_learned_through_checkpoints():
    model, x = nn.Sequential(nn.LIF(5, 4, recurrent=True), nn.Readout(4, 2)), events(9, 3, 5)[0].detach()
    start = torch.nn.Parameter(model.initial_state(1)[0]["u"][0] + 0.9)
    found = [
        torch.autograd.grad(each(x, {"0": {"u": start}})[0].sum(), start)[0]
        for each in (model, nn.Checkpointed(model, ff.checkpoint.Standard(chunk=4)))
    ]
    assert found[0].any()
    assert_close(*found)


def test_torch_loads_events_states_and_batches_with_its_defaults(model):
    x, file = events(5, 3, 5)[0].double(), io.BytesIO()
    batch = ff.data.Batch(x.detach(), torch.tensor([5, 2, 3]), torch.arange(3))
    with ff.backend("reference"):
        state = model(x)[1]
        torch.save((batch, state), file)
        file.seek(0)
        loaded_batch, loaded = torch.load(file)
        assert torch.equal(model(loaded_batch.x, loaded)[0], model(x, state)[0])
    assert {leaf.device.type for leaf in tree_leaves(loaded_batch.to("meta"))} == {"meta"}


def test_the_transpose_gives_torchs_initialisers_the_right_fan_in():
    layer = nn.LIF(700, 32)
    torch.nn.init.kaiming_normal_(layer.input_weight.T)
    assert layer.input_weight.std().item() == pytest.approx(math.sqrt(2 / 700), rel=0.02)
