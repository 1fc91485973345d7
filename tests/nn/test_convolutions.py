"""Convolutions, batch norm and pools, against float64 loops over torch's own operators."""

import copy
import pickle

import pytest
import torch
from torch.nn import functional

import fewfire as ff
from fewfire.connections import Conv1d, Conv2d
from fewfire.nn import EGRU, LIF, AvgPool2d, Learned, MaxPool2d, Readout, Sequential
from tests.nn import maps
from tests.nn.maps import check_against_loop, check_pieces, on_a_grid

BOTH = pytest.mark.usefixtures("on_backend")
GEOMETRIES = {
    "usual": (Conv2d((2, 7, 9), 3, padding=1), 32),
    "oblong": (Conv2d((3, 6, 37), (2, 5), padding=(0, 3)), 5),
    "strided": (Conv2d((3, 9, 11), (3, 4), stride=(2, 3), padding=(2, 1)), 17),
    "sparser than its stride": (Conv2d((2, 8, 8), 1, stride=3), 4),
    "dilated": (Conv2d((2, 9, 12), 3, stride=(1, 2), padding=3, dilation=(2, 3)), 6),
    "grouped": (Conv2d((6, 5, 6), 3, padding=1, groups=3), 21),
    "depthwise": (Conv2d((5, 4, 4), 3, groups=5), 5),
    "same": (Conv2d((2, 5, 4), (4, 2), padding="same"), 3),
    "one position": (Conv2d((20, 3, 3), 3), 70),
    "line": (Conv1d((3, 41), 5, stride=2, padding=2), 9),
}


def block(shape=(2, 7, 9), channels=20, pool=MaxPool2d, window=(2,), **options):
    layer = LIF(Conv2d(shape, 3, padding=1), channels, beta=0.5, **options)
    return [on_a_grid(layer), pool(layer.out_shape, *window)]


@BOTH
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", GEOMETRIES)
def test_each_geometry_equals_the_loop(name):
    check_against_loop([on_a_grid(LIF(*GEOMETRIES[name], beta=0.5))], graded=True)


@BOTH
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("lengths", [(7, 0, 4), (7, 7)])
def test_blocks_with_norms_equal_the_loop(training, lengths):
    first = block(norm="batch")
    second = block(first[-1].out_shape, 33, norm="batch")
    head = [
        LIF(second[-1].out_features, 11, beta=0.5, norm="batch", bias=True),
        Readout(11, 3, reduce="none"),
    ]
    model = on_a_grid(Sequential(*first, *second, *head)).train(training)
    for layer in model[0], model[2], model[4]:
        layer.norm.running_mean.uniform_(-0.2, 0.2)
        layer.norm.running_var.uniform_(0.3, 1)
    check_against_loop(model, lengths=lengths)


@BOTH
@pytest.mark.parametrize(
    "beta",
    [
        Learned(0.5, 0, 1),
        Learned(torch.linspace(0.3, 0.8, 5), 0, 1),
        Learned(torch.linspace(0.3, 0.8, 90).view(5, 3, 6), 0, 1),
    ],
    ids=["layer", "channel", "neuron"],
)
def test_constants_are_learned_for_a_layer_a_channel_or_a_neuron(beta):
    threshold = torch.linspace(0.6, 1.1, 90).view(5, 3, 6)
    layer = LIF(Conv2d((2, 3, 6), 3, padding=1), 5, beta=beta, threshold=threshold, bias=True, norm="batch")
    check_against_loop([on_a_grid(layer)])


def test_learn_gives_each_channel_its_own():
    layer = ff.nn.AdLIF(Conv2d((2, 4, 4), 3), 5, threshold=torch.ones(5, 2, 2), learn=True)
    assert layer.tau_u.raw.shape == (5,) and layer.threshold.raw.shape == (20,)
    assert (layer.out_shape, layer.out_features, layer.channels) == ((5, 2, 2), 20, 5)


@BOTH
@pytest.mark.parametrize(
    "make",
    [
        lambda: LIF(Conv2d((2, 5, 6), 3, padding=1), 7, beta=0.5, recurrent=True, norm="batch"),
        lambda: LIF(11, 3, beta=0.5, recurrent=Conv1d((3, 8), 5, padding=2)),
        lambda: EGRU(Conv2d((2, 5, 6), 3), 6),
        lambda: EGRU(Conv2d((4, 5, 6), 3, groups=2), 6, recurrent=False, norm="batch"),
        lambda: Readout(Conv2d((2, 5, 6), 3, stride=2), 3, reduce="none", bias=True),
    ],
    ids=["recurrent", "only recurrent", "egru", "graded", "readout"],
)
def test_other_layers_equal_the_loop(make):
    check_against_loop([on_a_grid(make())])


@BOTH
@pytest.mark.parametrize("pool", [MaxPool2d, AvgPool2d])
@pytest.mark.parametrize("window", [(2,), ((3, 1),), (3, 2, 1), ((2, 3), (3, 1), (1, 0)), ((7, 9),)], ids=str)
def test_pools_give_torchs_values_and_gradients_with_ties(pool, window):
    check_against_loop([pool((3, 7, 9), *window)], lengths=(7, 7), share=0.5, graded=True)
    check_against_loop(block(pool=pool, window=window))


@BOTH
def test_a_maximum_is_listed_only_if_the_first_largest_unit_is():
    dense = torch.tensor([0.0, 0, 0, 0, -1, 0, 0, 1]).view(1, 1, 8)
    listed = torch.tensor([0, 1, 1, 0, 1, 0, 1, 1]).bool().view(1, 1, 8)
    y, _ = MaxPool2d((1, 1, 8), (1, 2))(ff.events.from_mask(dense, listed))
    assert ff.events.lists(y).indices.tolist() == [1, 3] and y.to_dense().tolist() == [[[0, 0, 0, 1]]]


@BOTH
def test_pieces_equal_the_whole():
    first = block(norm="batch", learn="beta")
    recurrent = on_a_grid(LIF(Conv2d(first[-1].out_shape, 2), 4, beta=0.5, recurrent=True))
    check_pieces(Sequential(*first, recurrent).eval())


@pytest.mark.parametrize("schedule", [ff.checkpoint.Standard(3), "tape"], ids=["standard", "tape"])
def test_checkpointed_needs_frozen_statistics_and_then_changes_nothing(schedule):
    model = Sequential(*block(norm="batch", dropout=0.2), *block((20, 3, 4), 4), Readout(8, 3))
    x, long = maps.events(10, 2, 126)[0].detach(), ff.nn.Checkpointed(model, schedule)
    with pytest.raises(ValueError, match="freeze its running statistics"):
        long(x)
    model[0].norm.eval()
    found = []
    for each in model, long:
        torch.manual_seed(1)
        found.append(maps.outcome(model, each(x, lengths=[10, 6])[0], [], x))
    maps.assert_same(*found)


@pytest.mark.parametrize("options", [{"cap": 9}, {"track_activity": True}, {"dropout": 0.3}], ids=str)
def test_options_agree_between_backends(options):
    model, x, found = Sequential(*block(**options)), maps.events(6, 2, 126)[0].detach(), []
    for name in "reference", "cpu":
        torch.manual_seed(1)
        with ff.backend(name):
            y, state = model(x, lengths=[6, 3])
            traces = model[0].trace(x, lengths=[6, 3])[1]
            found.append(maps.outcome(model, y, [*state[0].values(), traces["u"]], x))
    maps.assert_same(*found)


@BOTH
def test_a_dense_image_may_keep_its_axes():
    model, image = Sequential(*block()), (torch.rand(4, 2, 2, 7, 9) * 8).round() / 8
    expected, _ = maps.run(model, image.flatten(2), torch.tensor([4, 4]))
    assert torch.equal(model(image)[0].to_dense(), expected) and expected.any()
    assert torch.equal(
        model[1](image.repeat(1, 1, 10, 1, 1))[0][0, 0, :12],
        functional.max_pool2d(image[0, 0], 2)[0].flatten(),
    )


@BOTH
@pytest.mark.parametrize("shape", [(0, 2), (3, 0)])
def test_an_empty_call_leaves_the_statistics_alone(shape):
    model = Sequential(*block(norm="batch"))
    y, state = model(ff.Events.from_dense(torch.zeros(*shape, 126)))
    (y.sum() + state[0]["u"].sum()).backward()
    assert y.shape == (*shape, 240) and model[0].norm.num_batches_tracked == 0
    assert not model[0].input_weight.grad.any()


@BOTH
@pytest.mark.parametrize("where", ["input", "weight"])
def test_a_nan_is_never_silence(where):
    model, dense = Sequential(*block()), torch.ones(2, 1, 126)
    (dense[1, 0] if where == "input" else model[0].input_weight.data.view(-1))[4] = torch.nan
    expected, _ = maps.run(model[:1], dense, torch.tensor([2])), None
    spoiled = functional.max_pool2d(expected[1][0].view(20, 7, 9), 2).isnan().flatten()
    found = model(ff.Events.from_dense(dense))[0].to_dense()[1, 0].isnan()
    assert spoiled.any() and not spoiled.all() and found[spoiled].all() and not found[12:].all()


def test_calibrate_rescales_the_norm_and_keeps_its_statistics():
    model, x = Sequential(*block(norm="batch"), *block((20, 3, 4))), maps.events(20, 4, 126)[0].detach()
    weight = model[0].input_weight.clone()
    assert all(0.025 < rate < 0.035 for rate in ff.nn.calibrate(model, x, 0.03).values())
    assert torch.equal(model[0].input_weight, weight) and not model[0].norm.running_mean.any()
    assert 0.025 < model[0](x)[0].mean() < 0.035


def test_every_layer_of_a_deep_network_fires_and_learns_from_the_start():
    modules, shape = [], (2, 32, 32)
    for _ in range(4):
        layer = LIF(Conv2d(shape, 3, padding=1), 8)
        modules += [layer, MaxPool2d(layer.out_shape, 2)]
        shape = modules[-1].out_shape
    model = Sequential(*modules, Readout(32, 2))
    with ff.profile(model) as profile:
        model(torch.rand(20, 2, 2048) < 0.03)[0].square().sum().backward()
    assert all(0.005 < profile.layers[name].firing_rate < 0.4 for name in "0246")
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_profile_counts_a_kernel_for_each_spike():
    model, x = Sequential(*block()), maps.events(5, 2, 126)[0].detach()
    with ff.profile(model) as profile:
        y, _ = model(x)
    counted = profile.layers["0"]
    assert counted.forward.dense == 10 * 63 * 20 * 18 and counted.forward.accumulates == x.sum() * 9 * 20
    assert counted.firing_rate == pytest.approx(model[0](x)[0].mean().item())
    assert torch.equal(y.to_dense(), model(x)[0].to_dense())


def test_a_model_can_be_saved_and_copied():
    model, fresh = (Sequential(*block(norm="batch", learn=True)).eval() for _ in range(2))
    x = maps.events(5, 2, 126)[0].detach()
    model.train()(x)
    fresh.load_state_dict(model.eval().state_dict())
    for each in fresh, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(each(x)[1][0]["u"], model(x)[1][0]["u"])
    assert "Conv2d((2, 7, 9), kernel=(3, 3), padding=(1, 1)), 20" in repr(model)


def test_a_cell_may_still_have_constants_with_the_names_of_new_attributes():
    def step(state, currents, p):
        return ff.cells.Step({}, outputs=(currents.total() * p.norm + p.channels,))

    layer = ff.nn.Layer(ff.cells.Cell(step, ()), None, 2, norm=3.0, channels=torch.ones(2))
    assert layer(torch.ones(1, 1, 2))[0].tolist() == [[[4, 4]]] and LIF(2, 2).norm is None


def test_several_ranks_refuse_batch_statistics_except_in_a_pipeline(monkeypatch):
    layer, x = LIF(4, 3, norm="batch"), torch.rand(5, 2, 4)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with pytest.raises(ValueError, match=r"several ranks.*norm\.eval"):
        layer(x)
    model = Sequential(layer, Readout(3, 2))
    twin, labels = copy.deepcopy(model), torch.tensor([0, 1])
    sgd = lambda parameters, delay: torch.optim.SGD(parameters, 0.1)  # noqa: E731
    pipeline = ff.distributed.Pipeline(model, [1, 1], functional.cross_entropy, sgd, simulate=True)
    pipeline.step(x, labels)
    pipeline.drain()
    monkeypatch.undo()
    functional.cross_entropy(twin(x)[0], labels).backward()
    sgd(twin.parameters(), 0).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: block()[0](torch.zeros(1, 1, 2, 9, 7)), r"2, 7, 9\].*126\].*\[1, 1, 2, 9, 7\]"),
        (lambda: block()[1](torch.zeros(1, 1, 5)), r"20, 7, 9\].*\[1, 1, 5\]"),
        (
            lambda: Sequential(*block(), *block((20, 4, 3)))(torch.zeros(1, 1, 126)),
            r"\(20, 4, 3\).*\(20, 3, 4\)",
        ),
        (lambda: Sequential(*block(), Readout(7, 2))(torch.zeros(1, 1, 126)), r"\(7,\).*\(20, 3, 4\)"),
        (lambda: block(recurrent=Conv2d((20, 9, 7), 1)), r"\(20, 7, 9\).*\(20, 9, 7\)"),
        (lambda: block(recurrent=Conv2d((20, 7, 9), 3)), r"\(20, 7, 9\).*\(20, 5, 7\)"),
        (lambda: block(threshold=torch.ones(7, 9)), r"\[20\], \[20, 7, 9\].*\[7, 9\]"),
        (lambda: block(norm="layer"), "'batch' or None"),
        (lambda: LIF(3, 3, norm="batch")(torch.zeros(1, 1, 3)), "more than one value"),
        (lambda: Conv2d((2, 3, 3), 5), r"\(5, 5\).*\(2, 3, 3\)"),
        (lambda: Conv2d((3, 3), 1), "channels, height, width"),
        (lambda: Conv2d((3, 4, 4), 1, groups=2), "groups"),
        (lambda: LIF(Conv2d((4, 4, 4), 1, groups=2), 3), "groups"),
        (lambda: Conv2d((3, 4, 4), 1, stride=0), "stride"),
        (lambda: Conv2d((3, 4, 4), 3, stride=2, padding="same"), "stride of 1"),
        (lambda: Conv2d((2, 2**15, 2**15), 1), r"2\*\*30"),
        (lambda: MaxPool2d((1, 4, 4), 2, padding=2), "half the kernel"),
    ],
)
def test_what_does_not_fit_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
