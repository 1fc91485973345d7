import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy, normalize

import fewfire as ff
from fewfire.training import ICaRL, load_run, teach, train
from fewfire.training.incremental.icarl import _Distilling, herd
from tests.training import toy


@pytest.fixture
def examples(tmp_path):
    toy.write_class(tmp_path / "examples" / "dog", 3, 10)
    return tmp_path / "examples"


@given(st.integers(1, 12), st.integers(1, 14), st.integers(0, 1000))
def test_herding_follows_its_definition(rows, count, seed):
    features = torch.randn(rows, 5, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    picked = herd(features, count)
    assert len(set(picked)) == len(picked) == min(rows, count)
    for k, chosen in enumerate(picked):
        left = set(range(rows)) - set(picked[:k])
        errors = {row: (features[[*picked[:k], row]].mean(0) - features.mean(0)).norm() for row in left}
        assert errors[chosen] <= min(errors.values()) + 1e-12


def test_the_loss_adds_distillation_of_the_old_classes(trained):
    targets, logits, labels = torch.rand(5, 3), torch.randn(2, 4), torch.tensor([3, 0])
    p, q = logits[:, :3].sigmoid(), targets[[4, 1]]
    expected = (
        cross_entropy(logits, labels, label_smoothing=0.1) - (q * p.log() + (1 - q) * (1 - p).log()).mean()
    )
    torch.testing.assert_close(
        _Distilling(trained.recipe, trained.model, targets).score(logits, labels, [4, 1]).mean, expected
    )


def test_the_classifier_picks_the_nearest_mean_of_exemplars(folder, tmp_path):
    run = train(toy.recipe(folder, cell="delta-lstm", readout="last", readout_beta=0, epochs=1), tmp_path)
    learner = ICaRL(run.recipe, run.model, budget=10)
    learner.remember(run.samples("train"))
    assert learner.exemplars.labels.bincount().tolist() == [3, 3, 3]

    def last_hidden(samples):
        return normalize(torch.stack([run.model[0](x)[0][-1, 0] for x, _ in samples]))

    test = run.samples()
    batch = test.batch(range(len(test)))
    with ff.backend("reference"):
        means = normalize(last_hidden(learner.exemplars).view(3, 3, -1).mean(1))
        distances = torch.cdist(last_hidden(test), means)
        scores, _ = learner.classifier()(batch.x, lengths=batch.lengths)
    assert torch.equal(scores.argsort(1, descending=True), distances.argsort(1))


@pytest.mark.parametrize("batch_size", [1, 8])
def test_teaching_adds_a_class_and_leaves_the_old_run(batch_size, trained, examples, tmp_path):
    before, weights = toy.contents(trained.folder), trained.model[0].input_weight.clone()
    run = teach(
        trained, examples, tmp_path / "new", budget=13, changes={"batch_size": batch_size, "epochs": 3}
    )
    assert toy.contents(trained.folder) == before
    assert torch.equal(trained.model[0].input_weight, weights)
    assert (run.classes, run.metrics["exemplars"]) == (toy.CLASSES[:4], 12)
    result = load_run(run.folder, backend="reference").evaluate()
    assert [sum(row) for row in result.confusion] == [4, 4, 4, 2]
    assert result.accuracy == run.metrics["test_accuracy"] > 0.9


def test_a_taught_run_learns_on_without_its_data(examples, tmp_path):
    data = toy.write(tmp_path / "data")
    first = train(toy.recipe(data, cell="delta-gru", readout="max"), tmp_path / "run")
    second = teach(first, examples, budget=10, changes={"epochs": 2})
    shutil.rmtree(data)
    shutil.rmtree(examples)
    toy.write_class(examples / "eel", 4, 3)
    with pytest.warns(UserWarning) as caught:
        third = teach(second, examples, changes={"epochs": 2})
    assert "none of the 3 examples of 'eel' is held out" in str(caught[0].message)
    assert "first classes will not be tested" in str(caught[1].message)
    assert (second.folder.name, third.folder.name) == ("run-taught", "run-taught-2")
    assert third.metrics["exemplars"] == 10
    fresh = toy.write(tmp_path / "fresh", toy.CLASSES) / "test"
    assert third.predict(fresh / name / "3.npz" for name in toy.CLASSES).argmax(1).tolist() == [0, 1, 2, 3, 4]


def test_more_classes_of_the_same_data_set_keep_its_splits(tmp_path):
    data = toy.write(tmp_path / "data", toy.CLASSES)
    run = train(toy.recipe(data, classes=list(toy.FIRST)), tmp_path / "run")
    taught = teach(run, classes=["eel", "dog"], changes={"epochs": 1})
    assert taught.classes == (*toy.FIRST, "eel", "dog")
    assert sorted(taught.samples().names) == sorted(ff.data.load(toy.recipe().data, data).test.names)


def test_mistakes_write_nothing(trained, examples, tmp_path):
    for arguments, message in [
        ({"examples": examples, "budget": 3}, "each of 4 classes"),
        ({"examples": examples, "changes": {"hidden": [4]}}, "model.hidden is fixed"),
        ({"classes": ["ant"]}, "already knows"),
        ({}, "folder of examples"),
    ]:
        with pytest.raises(ValueError, match=message):
            teach(trained, out=tmp_path / "new", **arguments)
    assert not (tmp_path / "new").exists()
    with pytest.raises(FileExistsError):
        teach(trained, examples, trained.folder)
