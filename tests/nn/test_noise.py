"""`rand_like` and its kin in a cell."""

import itertools

import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import fewfire as ff
from fewfire import nn
from fewfire.cells import Cell, Step
from fewfire.connections import Conv2d, Delays
from tests.nn.maps import on_a_grid
from tests.nn.noisy import DRAWS, check_against_loop, noisy


def test_spikes_and_gradients_are_those_of_a_float64_loop(on_backend):
    check_against_loop()


@pytest.fixture(scope="module")
def drawn():
    """Seeds that follow one another are the hardest case."""
    with torch.no_grad():
        return nn.Layer(DRAWS, None, 64).trace(torch.zeros(128, 32, 64), {"seed": torch.arange(32)})[1]


def test_distributions(drawn):
    assert 0 <= drawn["uniform"].min() < drawn["uniform"].max() < 1
    assert stats.kstest(drawn["uniform"].flatten(), "uniform").pvalue > 0.01
    assert stats.kstest(drawn["normal"].flatten(), "norm").pvalue > 0.01
    for hits, share in [(drawn["coin"], 0.25), (drawn["normal"].abs() > 3, 2 * stats.norm.sf(3))]:
        assert stats.binomtest(int(hits.sum()), hits.numel(), share).pvalue > 0.01


def test_steps_samples_units_and_draws_are_independent(drawn):
    x, normal = drawn["uniform"], torch.special.ndtr(drawn["normal"])
    pairs = [(x, normal), (x, drawn["coin"] / 2), (normal, drawn["coin"] / 2)]
    pairs += [(x, x.roll(lag, axis)) for axis in range(3) for lag in (1, 2, 7)]
    pairs += [(x, x.roll((1, -1), axes)) for axes in [(0, 1), (0, 2), (1, 2)]]
    for a, b in pairs:
        table = ((8 * a).long() * 8 + (8 * b).long()).flatten().bincount(minlength=64).view(8, 8)
        assert stats.chi2_contingency(table[:, table.any(0)]).pvalue > 0.01 / len(pairs)


def outcome(model, x, cuts=(0, 12), seed=1, **options):
    torch.manual_seed(seed)
    state, parts = None, []
    for start, stop in itertools.pairwise(cuts):
        y, state = model(x[start:stop], state, **options)
        parts.append(y.to_dense())
    y = torch.cat(parts)
    return y, torch.autograd.grad((y * torch.arange(y.shape[2]).sin()).sum(), [*model.parameters()])


def spikes(units, batch=3):
    return ff.Events.from_dense(torch.rand(12, batch, units) < 0.3)


@pytest.mark.parametrize("training", [True, False])
def test_the_seed_repeats_it_and_nothing_else_changes_it(training):
    model = nn.Sequential(noisy(5, 40, recurrent=True), noisy(40, 40, recurrent=True, dropout=0.1))
    model, x = model.train(training), spikes(5, batch=64)
    whole = outcome(model, x)
    assert not torch.equal(outcome(model, x, seed=2)[0], whole[0])
    assert_close(outcome(model, x, (0, 1, 1, 5, 12)), whole, rtol=1e-4, atol=1e-4)
    checkpointed = nn.Checkpointed(model, ff.checkpoint.Standard(chunk=5))
    assert_close(outcome(checkpointed, x), whole, rtol=1e-4, atol=1e-4)
    with ff.profile(model) as profile:
        assert torch.equal(outcome(model, x)[0], whole[0])
    assert {layer.backend for layer in profile.layers.values()} == {"cpu"}
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(threads % 2 + 1)
        assert torch.equal(outcome(model, x)[0], whole[0])
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "build",
    [
        lambda: noisy(Conv2d((2, 5, 4), kernel=3, padding=1), 3),
        lambda: noisy(Conv2d((2, 5, 4), kernel=3, padding=1), 3, recurrent=True),
        lambda: noisy(40, 7, recurrent=Delays(7, longest=2, per="source")),
    ],
    ids=["bands", "recurrent convolution", "delays"],
)
def test_every_connection_draws_as_the_reference_does(build):
    layer, x = on_a_grid(build()), spikes(40)
    found = outcome(layer, x, lengths=[12, 0, 7])
    with ff.backend("reference"):
        assert_close(found, outcome(layer, x, lengths=[12, 0, 7]), rtol=1e-4, atol=1e-4)


def test_a_restart_repeats_nothing():
    layer, x = nn.Layer(DRAWS, None, 8), torch.zeros(4, 2, 8)
    with ff.backend("reference"):
        first, state = layer(x)
        later = layer(x, nn.detach(state, restart=True))[0]
        assert torch.equal(later, layer(x, state)[0]) and not (later == first).any()


def _sometimes(state, currents, p):
    return Step({}, outputs=(torch.rand_like(currents.total()) if p.is_noisy else currents.total(),))


def test_a_cell_that_draws_nothing_has_no_seed_and_leaves_the_generator_alone():
    layer, x = nn.Layer(Cell(_sometimes, state=()), None, 3, is_noisy=False), torch.zeros(2, 1, 3).double()
    before = torch.get_rng_state()
    with ff.backend("reference"):
        assert layer(x)[1] == {} and torch.equal(torch.get_rng_state(), before)
        layer.is_noisy = True
        y, state = layer(x)
    assert state.keys() == {"seed", "step"} and y.dtype == torch.float64 and y.all()
