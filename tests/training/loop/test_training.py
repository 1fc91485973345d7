import copy
import dataclasses
import re
import shutil

import pytest
import torch
from torch.nn.functional import cross_entropy

import fewfire as ff
from fewfire.training import load_run, train
from fewfire.training.loop import fit
from fewfire.training.loop.optimizer import Optimizer, flatten_state, learning_rate, parameter_groups
from fewfire.training.loop.trainer import Trainer, _prefetched, run_epoch
from fewfire.training.recipes.model_settings import CELLS
from tests.training import toy


def start(folder, **changes):
    recipe = toy.recipe(folder, **changes)
    splits = ff.data.load(recipe.data, folder)
    recipe = dataclasses.replace(recipe, data=splits.settings)
    with ff.backend("reference"):
        return Trainer(recipe, fit.initial_model(recipe, splits)), splits.train


@pytest.mark.parametrize("cell", CELLS)
def test_every_cell_learns_and_loads_again(cell, folder, tmp_path):
    run = train(toy.recipe(folder, cell=cell, epochs=5, dropout=0.1), tmp_path)
    assert run.metrics["test_accuracy"] > 0.9
    assert load_run(tmp_path, backend="reference").evaluate().loss == run.metrics["test_loss"]


def test_the_fast_backend_learns_as_the_reference_does(folder, tmp_path):
    slow, fast = (train(toy.recipe(folder, backend=name), tmp_path / name) for name in ("reference", "cpu"))
    assert (slow.metrics["backend"], fast.metrics["backend"]) == ("reference", "cpu")
    for key in ("train_loss", "validation_loss"):
        expected = [entry[key] for entry in slow.metrics["history"]]
        assert [entry[key] for entry in fast.metrics["history"]] == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(fast.model.state_dict(), slow.model.state_dict(), atol=1e-4, rtol=1e-3)


def test_an_update_is_that_of_a_plain_loop(folder):
    changes = {"optimizer": "sgd", "momentum": 0, "weight_decay": 0.1, "clip": 0.01, "rate_penalty": 2}
    trainer, samples = start(folder, **changes)
    batch, parameters = samples.batch(range(0, 24, 3)), list(trainer.model.parameters())
    with ff.backend("reference"):
        spikes, _ = trainer.model[0](batch.x, lengths=batch.lengths)
        logits, _ = trainer.model[1](spikes, lengths=batch.lengths)
        rates = spikes.to_dense().sum((0, 1)) / batch.lengths.sum()
        loss = cross_entropy(logits, batch.labels, label_smoothing=0.1) + 2 * rates.square().mean()
        gradients = torch.autograd.grad(loss, parameters)
        scale = 0.01 / torch.cat([gradient.flatten() for gradient in gradients]).norm()
        assert scale < 1
        pairs = zip(parameters, gradients, strict=True)
        expected = [p - 0.5 * (scale * g + 0.1 * p * (p.dim() > 1)) for p, g in pairs]
        trainer.step(batch, range(8), 0.5)
    torch.testing.assert_close(parameters, expected)
    assert trainer.drain().loss.item() == pytest.approx(8 * loss.item())


@pytest.mark.parametrize(("name", "momentum"), [("adamw", 0.8), ("sgd", 0.8), ("sgd", 0)])
def test_the_optimiser_is_torchs_bit_for_bit(name, momentum):
    settings = toy.recipe(optimizer=name, momentum=momentum, weight_decay=0.1).train
    ours = torch.nn.Linear(4, 3)
    theirs = copy.deepcopy(ours)
    optimizer, groups = (
        Optimizer(ours.parameters(), settings),
        parameter_groups(theirs.parameters(), settings),
    )
    if name == "sgd":
        oracle = torch.optim.SGD(groups, 0.05, momentum)
    else:
        oracle = torch.optim.AdamW(groups, 0.05, (momentum, 0.999), fused=True)
    for x in torch.randn(3, 4):
        for model, each in (ours, optimizer), (theirs, oracle):
            each.zero_grad()
            model(x).square().sum().backward()
        optimizer.step(0.05)
        oracle.step()
    states = [
        model.state_dict() | flatten_state([each], dict(model.named_parameters()))
        for model, each in ((ours, optimizer), (theirs, oracle))
    ]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_prefetching_keeps_the_order_of_batches(trained):
    samples, groups = trained.samples(), [[0, 11], [5], [9, 4, 1]]
    assert [batch.labels.tolist() for batch in _prefetched(samples, groups)] == [[0, 2], [1], [2, 1, 0]]


def test_the_rate_rises_and_then_follows_a_cosine():
    settings = toy.recipe(learning_rate=2, warmup=0.2).train
    rates = [learning_rate(settings, update, 10) for update in (0, 1, 2, 6, 9)]
    assert rates == pytest.approx([1, 2, 2, 1, 0.0761205])


def test_the_test_set_has_no_say_in_the_model(folder, tmp_path):
    data = shutil.copytree(folder, tmp_path / "data")
    honest = train(toy.recipe(data), tmp_path / "honest")
    for old, new in [("ant", "spare"), ("bee", "ant"), ("cat", "bee"), ("spare", "cat")]:
        (data / "test" / old).rename(data / "test" / new)
    shuffled = train(toy.recipe(data), tmp_path / "shuffled")
    assert shuffled.metrics["test_accuracy"] < 0.2 < 0.8 < honest.metrics["test_accuracy"]
    assert (
        toy.contents(shuffled.folder)["model.safetensors"] == toy.contents(honest.folder)["model.safetensors"]
    )


@pytest.mark.parametrize("keep", ["loss", "accuracy"])
def test_the_epoch_kept_is_the_best_on_validation_data(keep, folder, tmp_path):
    data = shutil.copytree(folder, tmp_path / "data")
    for old, new in [("ant", "spare"), ("bee", "ant"), ("spare", "bee")]:  # Learning now makes it worse.
        (data / "validation" / old).rename(data / "validation" / new)
    run = train(toy.recipe(data, epochs=6, learning_rate=0.02, keep=keep), tmp_path / "run")
    by_loss = sorted(run.metrics["history"], key=lambda entry: entry["validation_loss"])
    best = by_loss[0] if keep == "loss" else max(by_loss, key=lambda entry: entry["validation_accuracy"])
    assert run.metrics["best_epoch"] == best["epoch"] < 6
    saved = load_run(run.folder, backend="reference")
    assert saved.evaluate(saved.samples("validation")).loss == best["validation_loss"]


def test_data_without_validation_or_test_samples(folder, tmp_path):
    with pytest.warns(UserWarning, match="keeps its last epoch"):
        run = train(toy.recipe(folder / "train", validation=0, test=0), tmp_path)
    assert (run.metrics["best_epoch"], run.metrics["test_accuracy"]) == (3, None)
    with pytest.raises(ValueError, match="no samples"):
        run.evaluate()


def test_calibration_sets_the_first_firing_rate(folder):
    trainer, samples = start(folder, calibrate=0.2, hidden=[16, 16])
    batch = samples.batch(range(len(samples)))
    with ff.backend("reference"), ff.profile(trainer.model) as counted:
        trainer.model(batch.x, lengths=batch.lengths)
    assert [counted.layers[name].firing_rate for name in "01"] == pytest.approx([0.2, 0.2], rel=0.05)


def test_the_cutoff_halves_its_distance_with_each_batch_across_epochs(folder):
    trainer, samples = start(folder, surrogate="superspike", cutoff=0.1)
    cuts = []
    trainer.model[0].register_forward_pre_hook(lambda layer, _: cuts.append(layer.surrogate.below))
    with ff.backend("reference"):
        for epoch in range(2):
            run_epoch(trainer, samples, epoch)
    assert cuts == pytest.approx([0.1 + 99.9 / 2**batch for batch in range(6)])
    assert trainer.model[0].surrogate.below == 0.1


@pytest.mark.parametrize(("cell", "key"), [("lif", "rate_penalty"), ("delta-gru", "delta_penalty")])
def test_a_penalty_lowers_activity(cell, key, folder, tmp_path):
    free, taxed = (train(toy.recipe(folder, cell=cell, **{key: n}), tmp_path / str(n)) for n in (0, 30))
    assert taxed.metrics["layers"]["0"]["firing_rate"] < 0.7 * free.metrics["layers"]["0"]["firing_rate"]


def test_a_memory_budget_changes_no_result(folder, tmp_path):
    recipe = toy.recipe(folder, hidden=[128], steps=1000, batch_size=24, epochs=2, dropout=0.1, backend="cpu")

    def trained_within(size):
        """The weights, and the most steps that the hidden layer ran at once with a gradient."""
        spans = []

        def watch(module, inputs):
            if isinstance(module, ff.nn.LIF) and module.training and torch.is_grad_enabled():
                spans.append(len(inputs[0]))

        with torch.nn.modules.module.register_module_forward_pre_hook(watch):
            run = train(recipe, tmp_path / f"{size}.", changes={"memory": size})
        return run.model.state_dict(), max(spans)

    with pytest.raises(ValueError, match="the least budget is") as refusal:
        trained_within("1kB")
    least = ff.checkpoint.parse_size(re.search(r"least budget is ([\d.]+\w+)", str(refusal.value))[1])
    (pieces, piece), (whole, steps) = trained_within(f"{1.1 * least:.0f}B"), trained_within("")
    assert piece < steps == 1000
    torch.testing.assert_close(pieces, whole, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("gain", "fault"), [(0.0, "silent"), (5.0, "saturated")])
def test_a_silent_or_saturated_layer_is_named_once(gain, fault, folder, tmp_path, monkeypatch):
    def broken(recipe):
        model = ff.training.build_model(recipe)
        torch.nn.init.constant_(model[1].input_weight, gain)
        return model

    monkeypatch.setattr(fit, "build_model", broken)
    with pytest.warns(UserWarning) as caught:
        train(toy.recipe(folder, hidden=[16, 16], calibrate=0, learning_rate=1e-4), tmp_path)
    assert [str(warning.message).split(":")[0] for warning in caught] == [f"layer 1 (LIF) is {fault}"]


@pytest.mark.parametrize(("place", "layer"), [("weight", 1), ("output", 2), ("gradient", 1)])
def test_a_value_that_is_not_finite_names_its_layer_and_changes_nothing(place, layer, folder):
    trainer, samples = start(folder, hidden=[16, 16])
    weight = trainer.model[layer].input_weight
    if place == "gradient":
        weight.register_hook(lambda gradient: gradient * torch.nan)
    else:
        torch.nn.init.constant_(weight, torch.nan if place == "weight" else 3e38)
    before = trainer.model[0].input_weight.clone()
    with ff.backend("reference"), pytest.raises(FloatingPointError, match=f"{place} of layer {layer} "):
        run_epoch(trainer, samples, 0)
    assert torch.equal(trainer.model[0].input_weight, before)


def test_training_leaves_the_random_generator_alone(folder, tmp_path):
    before = torch.get_rng_state()
    train(toy.recipe(folder, epochs=1, dropout=0.1), tmp_path)
    load_run(tmp_path)
    assert torch.equal(torch.get_rng_state(), before)
