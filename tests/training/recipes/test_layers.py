"""[[model.layers]]: what is built, how it is changed and stored, and what it combines with."""

import tomllib

import pytest
import torch

import fewfire as ff
from fewfire.connections import Conv1d, Conv2d, Delays
from fewfire.training import Recipe, build_model, load_run, outline, teach, train
from fewfire.training.recipes.wiring import count_weights
from tests.training import toy

TEXT = """
[data]
source = "events"
sensor = [12, 9, 2]
classes = ["a", "b", "c"]

[model]
beta = 0.5
norm = "batch"
delays = 3

[[model.layers]]
conv = { channels = 4, kernel = [3, 5], padding = 1 }
recurrent = true
pool = 2

[[model.layers]]
cell = "egru"
conv = { channels = 6, kernel = 2, groups = 2 }
norm = "none"

[[model.layers]]
pool = { kernel = [1, 2], kind = "average" }

[[model.layers]]
cell = "adlif"
units = 7
recurrent_delays = 2

[[model.layers]]
cell = "delta-gru"
units = 5
dropout = 0.1
"""
MIXED = Recipe.from_dict(tomllib.loads(TEXT))
ROW = [{"conv": {"channels": 3, "padding": 1}, "norm": "batch", "pool": 2}, {"units": 12, "delays": 2}]


def test_shapes_are_inferred_and_each_layer_takes_the_shared_keys_that_it_can_use():
    model = build_model(MIXED)
    conv, pool, egru, average, late, delta, dropout, readout = model
    assert conv.input_connection == Conv2d((2, 9, 12), (3, 5), padding=1)
    assert conv.recurrent_connection == Conv2d((4, 9, 10), 3, padding=1)
    assert (conv.beta, conv.norm.num_features, pool.out_shape) == (0.5, 4, (4, 4, 5))
    assert (type(egru), egru.norm, egru.out_shape) == (ff.nn.EGRU, None, (6, 3, 4))
    assert (type(average), average.out_shape) == (ff.nn.AvgPool2d, (6, 3, 2))
    assert (late.input_connection, late.recurrent_connection) == (Delays(36, 3), Delays(7, 2, "source"))
    assert (late.threshold, delta.input_threshold, dropout.p, readout.in_features) == (1, 0.1, 0.1, 5)
    assert outline(MIXED, 3) == "2x9x12-4x4x5-6x3x2-7-5-3 lif, egru, adlif, delta-gru with delays"
    counted = [p for name, p in model[:-1].named_parameters() if "_weight" in name or "_delay" in name]
    assert count_weights(MIXED) == sum(p.numel() for p in [*counted, delta.weight_ih_l0, delta.weight_hh_l0])
    with ff.backend("reference"):
        assert model(torch.rand(4, 2, 216))[0].shape == (2, 3)


def test_a_row_of_channels_is_convolved_and_pooled_along_its_length():
    conv, pool, *_ = build_model(toy.recipe(classes=["a", "b"], layers=ROW))
    assert (conv.input_connection, pool.out_shape) == (Conv1d((1, 20), 3, padding=1), (3, 1, 10))


def test_the_short_form_builds_what_its_layers_do():
    weights = []
    for form in {"hidden": [6, 4]}, {"layers": [{"units": 6}, {"units": 4}]}:
        torch.manual_seed(0)
        weights.append(build_model(toy.recipe(classes=["a", "b"], cell="gru", **form)).state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_the_gesture_network_is_the_published_one():
    recipe = Recipe.read("dvs-gesture-conv").replace({"classes": list(range(11))})
    assert outline(recipe, 11) == "2x128x128-128x64x64-128x32x32-128x16x16-128x8x8-128x4x4-512-11-11 lif"
    assert [layer.beta.raw.shape for layer in build_model(recipe)[:-1] if hasattr(layer, "beta")] == [()] * 7


@pytest.mark.filterwarnings("error")
def test_layers_survive_writing_and_set_reaches_their_keys():
    changes = {"layers.0.conv.channels": 8, "model.layers[3].tau_u": [1, 2], "layers.0.pool.kind": "average"}
    changed = MIXED.replace(changes | {"layers.1.pool": 1, "layers.4": {"units": 3}, "beta": 0.25})
    assert Recipe.from_dict(tomllib.loads(changed.to_toml())) == changed
    assert "[[model.layers]]\nconv = {channels = 8, kernel = [3, 5], padding = 1}" in changed.to_toml()
    assert outline(changed) == "2x9x12-8x4x5-6x3x2-7-3 lif, egru, adlif with delays"
    model = build_model(changed)
    assert (type(model[1]), model[0].beta, model[5].tau_u.high) == (ff.nn.AvgPool2d, 0.25, 2)
    assert len(changed.replace({"layers.0.pool": 0}).model.to_dict()["layers"][0]) == 2


def test_a_shared_threshold_is_a_delta_cells_only_where_nothing_spikes():
    recipe = toy.recipe(classes=["a", "b"], layers=[{"cell": "delta-gru", "units": 3}])
    assert build_model(recipe)[0].input_threshold == 0.1
    assert build_model(recipe.replace({"threshold": 0.3}))[0].input_threshold == 0.3
    assert build_model(MIXED.replace({"threshold": 2}))[5].input_threshold == 0.1


def test_keys_that_no_layer_uses_are_reported():
    with pytest.warns(UserWarning, match="this mix of cells has no use for model.kappa"):
        assert MIXED.replace({"kappa": 1}) == MIXED
    with pytest.warns(UserWarning, match="without delays, the cell 'lif' has no use for train.spread"):
        toy.recipe(spread=0.2)
    with pytest.warns(UserWarning, match="hidden takes the place of"):
        assert outline(MIXED.replace({"hidden": [4]})) == "216-4 lif with delays"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers.0.bta": 1}, "model.layers.0: unknown key 'bta'; did you mean 'beta'"),
        ({"layers.0.conv.kernal": 1}, "'conv.kernal'; did you mean 'kernel'"),
        ({"layers.3.tau_u": "x"}, "model.layers.3: expected each of model.tau_u to be a number"),
        ({"layers.3.beta": 0.5}, "the cell 'adlif' has no use for beta"),
        ({"layers.0.delays": 2}, "a convolution has no use for delays"),
        ({"layers.1.cell": "lstm"}, "'lstm' takes no convolution"),
        ({"layers.1.cell": ["lif"]}, "unknown model.cell"),
        ({"layers.0.units": 4}, "units or conv, not both"),
        ({"layers.2.beta": 0.5}, "model.layers.2: expected units"),
        ({"layers.0.pool": True}, "pool.kernel to be a whole number"),
        ({"layers.5.units": 4}, "from 0 to 4"),
        ({"layers.-1.units": 4}, "from 0 to 4"),
        ({"layers.0.norm.kind": 4}, "only a layer's conv and pool have keys"),
        ({"layers": [64, 32]}, "model.hidden takes a list of widths"),
        ({"layers": [{"pool": 2}]}, "one of model.layers to have units or conv"),
        ({"layers": [{"units": 1}] * 65}, "at most 64"),
        ({"layers.1.conv.kernel": 9}, r"model.layers.1: .*\(9, 9\).*\(4, 4, 5\)"),
        ({"layers.1.conv.channels": 5}, "model.layers.1: .*2 groups"),
        ({"layers.3.pool": [2, 2]}, r"one number for an input of shape \(7,\)"),
        ({"layers.3.units": 2**20}, "over the limit.*lower model.layers"),
    ],
)
def test_mistakes_name_the_layer_and_the_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        build_model(MIXED.replace(changes))


def test_a_file_has_one_form_or_the_other():
    with pytest.raises(ValueError, match="not both"):
        Recipe.from_dict(tomllib.loads(TEXT.replace("beta = 0.5", "hidden = [3]")))
    with pytest.raises(ValueError, match=r"needs a recipe with \[\[model.layers"):
        toy.recipe(**{"layers.0.units": 3})


@pytest.fixture(scope="module")
def layered(folder, tmp_path_factory):
    recipe = toy.recipe(folder, layers=ROW, readout_delays=2, round_delays=0.3, epochs=6)
    return recipe, train(recipe, tmp_path_factory.mktemp("layered") / "run", changes={"layers.1.units": 16})


def test_a_layered_run_learns_loads_and_remembers_its_changes(layered):
    recipe, run = layered
    assert run.metrics["test_accuracy"] > 0.9
    assert load_run(run.folder).evaluate().loss == run.metrics["test_loss"]
    assert train(recipe, run.folder, resume=True).model[2].out_features == 16


def test_a_layered_run_is_taught_and_its_whole_delays_stay(layered, tmp_path):
    run = layered[1]
    toy.write_class(tmp_path / "new" / "dog", 3, 10)
    taught = teach(run, tmp_path / "new", tmp_path / "taught", changes={"epochs": 2})
    assert taught.metrics["test_accuracy"] > 0.8
    assert torch.equal(taught.model[2].input_delay, run.model[2].input_delay)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"memory": "10MB"}, 'train.memory; lower train.batch_size in its place, or set norm = "none"'),
        ({"workers": 2}, 'mode = "data"; use one worker or the mode "pipeline"'),
        ({"workers": 2, "mode": "shard", "layers.0.norm": "none"}, "splits only plain matrices"),
    ],
)
def test_what_cannot_combine_is_refused_before_anything_is_written(changes, message, folder, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(toy.recipe(folder, layers=ROW), tmp_path / "run", changes=changes)
    assert not (tmp_path / "run").exists()


def test_a_memory_budget_changes_no_update(folder, tmp_path):
    recipe = toy.recipe(folder, layers=ROW, epochs=1).replace({"layers.0.norm": "none"})
    plain, within = (train(recipe, tmp_path / f"m{m}", changes={"memory": m}).model for m in ("", "2.3MB"))
    torch.testing.assert_close(within.state_dict(), plain.state_dict())


def test_a_pipeline_trains_norms_and_delays(folder, tmp_path):
    changes = {"mode": "pipeline", "workers": 2, "simulate": True, "stages": [2, 2], "round_delays": 0.3}
    run = train(toy.recipe(folder, layers=ROW, epochs=6), tmp_path / "run", changes=changes)
    assert run.metrics["test_accuracy"] > 0.8
    assert torch.equal(run.model[2].input_delay, run.model[2].input_delay.round())


def test_plan_and_hardware_take_layers_or_say_why_not(fewfire, folder, layered, tmp_path):
    toy.recipe(folder, layers=ROW, backend="cpu").write(tmp_path / "toy.toml")  # It times many steps.
    assert 'Set norm = "none"' in fewfire("plan", "toy.toml", fails=True)
    assert "bidirectional = false" in fewfire("plan", "digits", "--set", "bidirectional=true", fails=True)
    planned = fewfire("plan", "toy.toml", "--steps", 8, "--set", "layers.0.norm=none", "--chip", "ipu")
    assert "1x20-3x10-12 lif with delays" in planned
    assert "Delta" in fewfire("hardware", "replay", layered[1].folder, fails=True)
