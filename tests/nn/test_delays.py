"""Delayed synapses, against a float64 loop over their definition."""

import copy

import pytest
import torch

import fewfire as ff
from fewfire.connections import Delays
from fewfire.nn import EGRU, LIF, Readout, Sequential
from tests.nn import maps
from tests.nn.maps import check_against_loop, check_pieces, on_a_grid

BOTH = pytest.mark.usefixtures("on_backend")
EITHER = pytest.mark.parametrize("per", ["synapse", "source"])


def network(per, spread=0.0, units=19, **options):
    def delays(sources, longest):
        return Delays(sources, longest, per, spread)

    model = Sequential(
        LIF(delays(13, 5), units, beta=0.5, recurrent=delays(units, 2), **options),
        LIF(units, 8, beta=0.5, recurrent=delays(8, 1)),
        Readout(delays(8, 11), 3, reduce="none"),
    )
    for layer in model[
        :2
    ]:  # A net excitation keeps both layers firing, however far their spikes are smeared.
        layer.input_weight.data.div_(2).add_(2 / layer.in_features)
    # With a spread, whole quarters would lie on corners, where the loop's slope is another.
    return model if spread else on_a_grid(model)


@BOTH
@EITHER
@pytest.mark.parametrize("spread", [0.0, 0.4, 2.5, 30.0])
def test_it_equals_the_loop(per, spread):
    check_against_loop(network(per, spread), steps=14, lengths=(14, 0, 4, 13), graded=True)


@BOTH
@EITHER
def test_wide_layers_and_long_delays_equal_the_loop(per):
    check_against_loop([on_a_grid(LIF(Delays(9, 40, per), 150, beta=0.5))], steps=45, lengths=(45,))


@BOTH
@EITHER
@pytest.mark.parametrize("training", [True, False])
def test_a_norm_equals_the_loop(per, training):
    check_against_loop(network(per, norm="batch").train(training), steps=9, lengths=(9, 5))


@BOTH
@EITHER
def test_a_cell_with_gates_equals_the_loop(per):
    check_against_loop([on_a_grid(EGRU(Delays(7, 3, per), 6, recurrent=Delays(6, 2, per)))])


@BOTH
@EITHER
@pytest.mark.parametrize("spread", [0.0, 1.5])
def test_pieces_shorter_than_the_delay_equal_the_whole(per, spread):
    check_pieces(network(per, spread), cuts=(0, 1, 1, 3, 4, 16), lengths=(16, 0, 5, 2))


@EITHER
def test_pieces_give_the_same_bits(per):
    model, x = network(per, 0.3), maps.events(30, 3, 13)[0].detach()
    first, state = model(x[:7])
    assert torch.equal(torch.cat([first, model(x[7:], state)[0]]), model(x)[0])


@EITHER
@pytest.mark.parametrize("schedule", [ff.checkpoint.Standard(3), "tape"], ids=["standard", "tape"])
def test_checkpointed_changes_nothing(per, schedule):
    model, x, found = network(per, dropout=0.2), maps.events(20, 2, 13)[0].detach(), []
    for each in model, ff.nn.Checkpointed(model, schedule):
        torch.manual_seed(1)
        found.append(maps.outcome(model, each(x, lengths=[20, 8])[0], [], x))
    maps.assert_same(*found)


@EITHER
def test_a_pipeline_takes_the_plain_step(per):
    model, x, target = network(per), maps.events(9, 2, 13)[0].detach(), torch.rand(9, 2, 3)
    twin, loss = copy.deepcopy(model), torch.nn.functional.mse_loss
    pipeline = ff.distributed.Pipeline(
        model, [1, 2], loss, lambda p, _: torch.optim.SGD(p, 0.1), simulate=True
    )
    pipeline.step(x, target)
    pipeline.drain()
    loss(twin(x)[0], target).backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@BOTH
@EITHER
def test_without_delay_it_is_the_plain_layer(per):
    late, plain = LIF(Delays(13, 4, per), 19, recurrent=Delays(19, 3, per)), LIF(13, 19, recurrent=True)
    late.load_state_dict(on_a_grid(plain).state_dict(), strict=False)
    late.input_delay.data.zero_()
    late.recurrent_delay.data.zero_()
    x, found = maps.events(12, 2, 13)[0].detach(), []
    for layer in late, plain:
        y, state = layer(x)
        found.append(maps.outcome(layer, y, [state["u"]], x))
    maps.assert_same({name: found[0][name] for name in found[1]}, found[1])


@BOTH
@EITHER
def test_a_delay_beyond_its_range_is_clamped_and_a_nan_shows(per):
    layer, x = Readout(Delays(4, 3, per), 2, reduce="none").eval(), ff.Events.from_dense(torch.ones(6, 1, 4))
    delays = layer.input_delay.data.view(-1)
    delays[:4] = torch.tensor([0.0, 3, 3, 0])
    expected, _ = layer(x)
    delays[:4] = torch.tensor([-7.0, 1e30, torch.inf, -torch.inf])
    assert torch.equal(layer(x)[0], expected)
    layer.train()(x)
    assert delays[:4].tolist() == [0, 3, 3, 0]
    delays[0] = torch.nan
    assert layer(x)[0][-1, 0, 0].isnan()


@EITHER
def test_a_delay_is_learned_from_far_away_and_rounded(per):
    layer, x, target = (
        Readout(Delays(1, 12, per), 1, reduce="none", beta=0.5),
        torch.zeros(20, 1, 1),
        torch.zeros(20),
    )
    x[2], target[11:] = 1, 0.5 ** torch.arange(9)
    layer.input_weight.requires_grad_(False).fill_(1)
    layer.input_delay.data.fill_(2)
    optimizer = torch.optim.Adam([layer.input_delay], 0.15)
    for update in range(100):
        ff.nn.set_spread(layer, max(8 - update / 10, 0))
        optimizer.zero_grad()
        (layer(x)[0].flatten() - target).square().sum().backward()
        optimizer.step()
    ff.nn.round_delays(layer)
    assert layer.input_delay.item() == 9 and torch.equal(layer(x)[0].flatten(), target)


@BOTH
@EITHER
def test_frozen_delays_leave_the_other_gradients_as_they_were(per):
    model = network(per)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("delay" not in name)
    check_against_loop(model)


def test_the_spread_is_saved_and_profile_counts_each_synapse_once():
    model, fresh, x = network("synapse"), network("synapse"), maps.events(8, 2, 13)[0].detach()
    ff.nn.set_spread(model, 1.25)
    fresh.load_state_dict(model.state_dict())
    with ff.profile(model) as profile:
        assert torch.equal(model(x)[0], fresh(x)[0])
    assert profile.layers["2"].forward.accumulates == model[:2](x)[0].sum() * 3 > 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Delays(3, 0), "longest from 1"),
        (lambda: Delays(3, 10**6), "4,096"),
        (lambda: Delays(3, 2, per="neuron"), "'synapse' or 'source'"),
        (lambda: Delays(3, 2, spread=-1), "spread"),
        (lambda: ff.nn.set_spread(network("source"), float("nan")), "spread"),
        (lambda: ff.nn.round_delays(LIF(2, 2)), "a layer with Delays"),
        (lambda: LIF(3, 4, recurrent=Delays(3, 2)), "from 4 units"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
