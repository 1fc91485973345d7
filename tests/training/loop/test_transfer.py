import dataclasses

import pytest
import torch

from fewfire.training import Recipe, build_model, load_run, train
from fewfire.training.loop.transfer import Origin
from tests.training import signals, toy


def test_a_run_starts_from_anothers_weights_and_keeps_its_head(trained, folder, tmp_path):
    run = train(toy.recipe(folder, start_from=trained.folder, epochs=1, learning_rate=0), tmp_path)
    torch.testing.assert_close(run.model.state_dict(), trained.model.state_dict(), rtol=0, atol=0)


def test_other_classes_get_a_new_head_on_frozen_layers(trained, tmp_path):
    data = toy.write(tmp_path / "data", toy.CLASSES[1:3])
    recipe = toy.recipe(data, start_from=trained.folder, freeze=[0], epochs=1)
    train(recipe, tmp_path / "run")
    run = train(recipe, tmp_path / "run", changes={"epochs": 4}, resume=True)
    assert torch.equal(run.model[0].input_weight, trained.model[0].input_weight)
    assert run.model[1].out_features == 2 and run.metrics["test_accuracy"] == 1


def test_the_inputs_are_scaled_as_the_first_run_scaled_them(tmp_path):
    first = train(signals.recipe(signals.write(tmp_path / "a")), tmp_path / "first")
    other = signals.write(tmp_path / "b", steps=(9,) * 6)
    second = train(
        signals.recipe(other, "label-steps", start_from=first.folder, freeze=0), tmp_path / "second"
    )
    assert second.recipe.data.signal_mean == first.recipe.data.signal_mean
    torch.testing.assert_close(second.model[0].state_dict(), first.model[0].state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="expected as many in that order"):
        train(signals.recipe(other, start_from=first.folder, signals=["b", "a"]), tmp_path / "swapped")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"hidden": [8]},
            r"0.input_weight is \[20, 16\], and this model's is \[20, 8\]; it has model.hidden",
        ),
        ({"dt": 0.002}, "encoded with data.dt = 0.001, not 0.002"),
        ({"freeze": [2]}, r"names layer 2, and the model has layer 0 \(LIF\), layer 1 \(Readout\)"),
        ({"start_from": "", "cell": "gru", "dropout": 0.1, "freeze": [1]}, "layer 1, which has no weights"),
        ({"freeze": [0, 1]}, "leaves nothing to train"),
        ({"start_from": "nowhere"}, "train.start_from: found no trained run"),
    ],
)
def test_a_start_that_cannot_be_is_named_and_leaves_no_run(changes, message, trained, folder, tmp_path):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        train(toy.recipe(folder, **{"start_from": trained.folder} | changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_frozen_layers_delays_are_not_smeared(folder, tmp_path):
    recipe, spreads = toy.recipe(folder, delays=4, readout_delays=4, freeze=[0], epochs=2), []

    def note(_):
        spreads.extend(layer.input_spread.item() for layer in load_run(tmp_path).model)
        return True

    train(recipe, tmp_path, callback=note)
    assert spreads == [0, 2]


def origin(recipe):
    return Origin("first", build_model(recipe).state_dict(), recipe.to_dict())


def test_a_classifier_and_a_spotter_exchange_layers_only_if_they_encode_alike(trained):
    spotter = Recipe.read("keywords").replace({"hidden": [4]})
    shared = {key: getattr(spotter.data, key) for key in ("classes", "dt", "window", "bands", "adapt")}
    classifier = Recipe.from_dict({"data": {"source": "speech-commands", **shared}, "model": {}})
    classifier = dataclasses.replace(classifier, model=spotter.model)
    first, model = origin(classifier), build_model(spotter)
    assert not first.load_into(model, spotter)
    assert torch.equal(model[0].weight_ih_l0, first.weights["0.weight_ih_l0"])
    with pytest.raises(ValueError, match=r"encoded with data\.normalize = False, not True"):
        origin(spotter).load_into(build_model(classifier), classifier.replace({"normalize": True}))
    with pytest.raises(ValueError, match="whose inputs were events, not audio"):
        origin(trained.recipe).scaled_alike(spotter)
