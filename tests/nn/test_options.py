"""Dropout, caps, learned constants, penalties and calibration, by what they promise."""

import copy

import numpy as np
import pytest
import torch
from torch.nn.utils import parametrizations, prune

import fewfire as ff
from fewfire import nn
from tests.nn.trial import as_dict, listed

pytestmark = pytest.mark.usefixtures("on_backend")


def test_dropout_is_unbiased_and_independent_along_every_axis():
    y = nn.LIF(None, 64, dropout=0.25)(torch.full((40, 32, 64), 5.0))[0].to_dense()
    assert y.unique().tolist() == pytest.approx([0, 4 / 3])
    dropped = (y == 0).float()
    assert dropped.mean() == pytest.approx(0.25, abs=0.006)
    for dim in range(3):
        assert (dropped * dropped.roll(1, dim)).mean() == pytest.approx(0.25**2, abs=0.004)


def test_dropout_follows_the_seed_and_rests_in_evaluation():
    layer, x = nn.LIF(None, 16, dropout=0.5), torch.full((5, 2, 16), 5.0)
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(layer(x)[0].to_dense())
    assert torch.equal(runs[0], runs[1]) and not torch.equal(runs[0], runs[2])
    assert (layer.eval()(x)[0].to_dense() == 1).all()


def test_a_cap_prefers_spikes_drops_evenly_and_counts():
    currents = torch.tensor([1.2] * 4 + [0.9] * 3 + [0.0]).expand(1, 2000, 8)
    y, state = nn.LIF(None, 8, cap=2)(currents)
    assert y.sum((0, 1)).tolist() == pytest.approx([1000] * 4 + [0] * 4, abs=80)
    assert (listed(y).sum(2) == 2).all() and state["dropped"].unique(dim=0).tolist() == [[2, 3]]
    y, state = nn.LIF(None, 8, cap=5)(currents)
    assert (y.sum(2) == 4).all() and state["dropped"].unique(dim=0).tolist() == [[0, 2]]


def test_a_neuron_whose_spike_is_dropped_still_resets():
    x = torch.rand(10, 2, 8)
    assert torch.equal(nn.LIF(None, 8, cap=1)(x)[1]["u"], nn.LIF(None, 8)(x)[1]["u"])


def test_a_potential_of_exactly_the_threshold_does_not_fire():
    y, _ = nn.LIF(None, 1, beta=1.0)(torch.full((5, 1, 1), 0.5))
    assert y.to_dense().flatten().tolist() == [0, 0, 1, 0, 1]


@pytest.mark.parametrize("push", [-1e4, 1e4])
def test_learned_constants_start_where_asked_and_stay_in_range(push):
    layer = nn.ALIF(5, 3, beta=0.8, kappa=0.3, threshold=nn.Learned(1.0, 0.5, 2.0), learn=["beta", "kappa"])
    start = layer.constants()
    for name, value in {"beta": 0.8, "kappa": 0.3, "threshold": 1.0}.items():
        assert start[name].tolist() == pytest.approx([value] * 3)
    for parameter in layer.parameters():
        parameter.data += push
    now = layer.constants()
    for name, low, high in [("beta", 0, 1), ("kappa", 0, 2e4), ("threshold", 0.5, 2)]:
        assert ((low <= now[name]) & (now[name] <= high)).all()


def test_a_reassigned_constant_takes_effect():
    layer, x = nn.LIF(None, 4), torch.rand(9, 2, 4)
    layer(x)
    layer.beta, layer.threshold = 0.5, 0.25
    assert torch.equal(layer(x)[0].to_dense(), nn.LIF(None, 4, beta=0.5, threshold=0.25)(x)[0].to_dense())


def test_the_rate_penalty_of_events_and_of_state():
    layer, x = nn.LIF(5, 6, track_activity=True), torch.rand(10, 3, 5)
    y, state = layer(x)
    expected = (y.to_dense().mean((0, 1)) - 0.3).square().mean()
    for source in (y, state, (state, ())):
        penalty = nn.rate_penalty(source, 0.3)
        torch.testing.assert_close(penalty, expected)
        gradients = [
            torch.autograd.grad(v, layer.input_weight, retain_graph=True) for v in (penalty, expected)
        ]
        torch.testing.assert_close(*gradients)
    y, state = layer(x, lengths=[10, 2, 0])
    torch.testing.assert_close(nn.rate_penalty(state), (y.sum((0, 1)) / 12).square().mean())


def test_calibration_reaches_the_rate_in_every_layer():
    model = nn.Sequential(nn.LIF(30, 32), nn.LIF(32, 32, recurrent=True), nn.Readout(32, 3))
    model[0].input_weight.data *= 0.01
    x = ff.Events.from_dense(torch.rand(20, 8, 30) < 0.1)
    reached = nn.calibrate(model, x, rate=0.08)
    with ff.profile(model) as counts:
        model(x)
    assert reached == pytest.approx({name: counts.layers[name].firing_rate for name in "01"})
    assert reached == pytest.approx({"0": 0.08, "1": 0.08}, rel=0.05)


def test_calibration_names_a_layer_that_cannot_fire_and_leaves_its_weights():
    model = nn.Sequential(nn.LIF(5, 4))
    before = model[0].input_weight.clone()
    with pytest.raises(ValueError, match="layer 0 cannot fire"):
        nn.calibrate(model, torch.zeros(3, 2, 5))
    assert torch.equal(model[0].input_weight, before)


def test_calibration_sees_the_whole_batch_through_checkpointing():
    x = (torch.rand(60, 4, 20) < torch.linspace(0, 0.4, 60)[:, None, None]).float()
    plain = nn.Sequential(nn.LIF(20, 16), nn.LIF(16, 16))
    inner = copy.deepcopy(plain)
    wrapped = nn.Sequential(nn.Checkpointed(inner, ff.checkpoint.Standard(chunk=5)))
    assert list(nn.calibrate(wrapped, x).values()) == list(nn.calibrate(plain, x).values())
    torch.testing.assert_close(inner.state_dict(), plain.state_dict())
    assert "forward" not in vars(wrapped[0])


@pytest.mark.parametrize("derive", [prune.identity, parametrizations.weight_norm])
def test_calibration_refuses_weights_that_would_not_keep_their_scale(derive):
    with pytest.raises(ValueError, match="calibrate before pruning"):
        nn.calibrate(derive(nn.LIF(5, 6), "input_weight"), torch.ones(4, 2, 5))


@pytest.mark.parametrize("batch", [3, 6])
def test_batch_norm_normalises_units_even_when_the_batch_is_as_wide(batch):
    x = torch.randn(9, batch, 6) + torch.arange(6)
    expected = (x - x.mean((0, 1))) / (x.var((0, 1), correction=0) + 1e-5).sqrt()
    torch.testing.assert_close(nn.Sequential(torch.nn.BatchNorm1d(6))(x)[0], expected)


def test_numpy_scalars_serve_as_constants():
    x, outputs = torch.rand(9, 2, 6), []
    for number in (float, np.float32):
        layer = nn.LIF(None, 6, beta=number(0.5), surrogate=ff.surrogate.Boxcar(number(0.25)))
        outputs.append(listed(layer(x)[0]))
    assert torch.equal(*outputs)


def test_the_default_device_is_not_used():
    model = nn.Sequential(nn.DeltaGRU(5, 6), nn.LIF(6, 6, dropout=0.2, recurrent=True), nn.Readout(6, 2))
    x = torch.randn(9, 2, 5)
    torch.manual_seed(0)
    expected = model(x, lengths=[9, 4])[0]
    torch.manual_seed(0)
    with torch.device("meta"):
        found = model(x, lengths=[9, 4])[0]
    assert torch.equal(found, expected)


def test_a_trace_of_a_pruned_layer_follows_its_weights():
    layer, x = (
        prune.l1_unstructured(nn.Readout(4, 3, reduce="none"), "input_weight", 0.5),
        torch.ones(2, 1, 4),
    )
    layer.input_weight_orig.data.mul_(3)
    torch.testing.assert_close(layer.trace(x)[0], layer(x)[0])


@pytest.mark.parametrize("kind", [nn.LIF, nn.AdLIF, nn.EGRU, nn.DeltaGRU])
def test_a_layer_built_on_the_meta_device_takes_saved_weights(kind):
    saved, x = kind(5, 6), torch.randn(9, 2, 5)
    with torch.device("meta"):
        layer = kind(5, 6)
    layer.to_empty(device="cpu").load_state_dict(saved.state_dict())
    torch.testing.assert_close(as_dict(layer(x)[1]), as_dict(saved(x)[1]))
