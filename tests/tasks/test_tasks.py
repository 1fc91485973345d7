import numpy as np
import pytest
import torch
from sklearn import metrics as oracle
from torch.nn.functional import cross_entropy

from fewfire.tasks import Classify, LabelSteps, Regress, Score, Setup, Task

STEPS = Setup(("a", "b", "c"), per_step=True)


def test_a_classifiers_loss_and_gradient_are_torchs_bit_for_bit():
    logits, labels = torch.randn(7, 3, requires_grad=True), torch.randint(3, (7,))
    ours = Classify().on(Setup(("a", "b", "c"), smoothing=0.1)).score(logits, labels).mean
    theirs = cross_entropy(logits, labels, label_smoothing=0.1)
    assert torch.equal(ours, theirs)
    assert torch.equal(*(torch.autograd.grad(loss, logits)[0] for loss in (ours, theirs)))


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_the_figures_of_classes_are_scikit_learns():
    logits, labels = torch.randn(60, 5), torch.tensor([0] * 40 + [1] * 15 + [2] * 5)
    logits[:, 4] = -9  # One class is predicted and never true, and one is neither.
    task, chosen = Classify().on(Setup(tuple("abcde"))), logits.argmax(1)
    tally = task.score(logits, labels).tally
    assert list(task.metrics(tally).values()) == pytest.approx(
        [
            oracle.accuracy_score(labels, chosen),
            oracle.balanced_accuracy_score(labels, chosen),
            oracle.f1_score(labels, chosen, average="macro"),
        ]
    )
    assert (
        task.details(tally)["confusion"] == oracle.confusion_matrix(labels, chosen, labels=range(5)).tolist()
    )


def test_the_figures_of_numbers_are_in_the_datas_units():
    task = Regress().on(Setup(("p", "q"), mean=(1e5, -3.0), deviation=(0.5, 20.0)))
    targets = torch.randn(50, 2)
    outputs = targets + 0.1 * torch.randn(50, 2)
    true, predicted = targets.double().numpy() * [0.5, 20] + [1e5, -3], task.decode(outputs).numpy()
    tally = task.score(outputs, targets).tally
    nmse = 10 * np.log10(np.square(true - predicted).sum() / np.square(true).sum())
    assert task.metrics(tally) == pytest.approx({"r2": oracle.r2_score(true, predicted), "nmse_db": nmse})
    assert task.details(tally)["targets"]["q"]["rmse"] == pytest.approx(
        np.square(true - predicted)[:, 1].mean() ** 0.5
    )


def test_a_target_that_never_changes_has_no_r2():
    task = Regress().on(Setup(("p",)))
    tally = task.score(torch.full((9, 1), 0.3), torch.full((9, 1), 0.3)).tally
    assert task.metrics(tally) == {"r2": None, "nmse_db": -300}


def steps_with_holes(task):
    holes = torch.rand(12, 4, 3) < 0.3
    if task.reads == "numbers":
        return torch.randn(12, 4, 3).masked_fill(holes, torch.nan)
    return torch.randint(3, (12, 4)).masked_fill(holes[..., 0], -1)


TASKS = [Regress(warmup_steps=5), LabelSteps(warmup_steps=5, class_weights=(1, 4, 0.5))]


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.kind)
def test_spans_and_samples_add_up_to_the_whole(task):
    task, outputs = task.on(STEPS._replace(smoothing=0.1)), torch.randn(12, 4, 3, requires_grad=True)
    targets = steps_with_holes(task)
    cuts = [(slice(t, t + 4), slice(b, b + 3)) for t in (0, 4, 8) for b in (0, 3)]
    whole = task.score(outputs, targets)
    pieces = sum((task.score(outputs[cut], targets[cut], cut[0].start) for cut in cuts), Score())
    assert pieces.weight == whole.weight == task.weight_of(targets)
    torch.testing.assert_close(
        *([s.mean, s.tally, torch.autograd.grad(s.mean, outputs)] for s in (pieces, whole))
    )


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.kind)
def test_the_warm_up_and_missing_targets_count_for_nothing(task):
    task, outputs = task.on(STEPS), torch.randn(12, 4, 3, requires_grad=True)
    targets = steps_with_holes(task)
    ignored = targets.isnan() if task.reads == "numbers" else (targets < 0)[..., None].repeat(1, 1, 3)
    ignored[:5] = True
    clean, spoilt = (task.score(y, targets) for y in (outputs, outputs.masked_fill(ignored, 1e9)))
    torch.testing.assert_close((clean.mean, clean.tally), (spoilt.mean, spoilt.tally), rtol=0, atol=0)
    assert torch.equal(torch.autograd.grad(clean.mean, outputs)[0] == 0, ignored)
    nothing = task.score(outputs[:5], targets[:5])
    assert nothing.weight == nothing.mean == 0 and not torch.autograd.grad(nothing.mean, outputs)[0].any()


def test_balance_gives_each_class_the_same_weight_in_all():
    task = LabelSteps(balance=True).on(STEPS).fitted(torch.tensor([0] * 8 + [1] * 3 + [2] + [-1] * 5))
    assert task.class_weights == pytest.approx([0.5, 4 / 3, 4], rel=1e-5)


class Unreduced(Task):
    def loss(self, outputs, targets):
        return cross_entropy(outputs, targets, reduction="none")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Classify(warmup_steps=2).on(Setup(("a", "b"))), "needs a target for each step"),
        (lambda: Classify(class_weights=[1, 2]).on(STEPS), "a weight for each of"),
        (lambda: Classify(class_weights=[1, -2]), "to be positive"),
        (lambda: Regress(warmup_steps=0.5), "task.warmup_steps to be a whole number"),
        (lambda: LabelSteps().score(torch.zeros(2, 3), torch.zeros(5, 2).long()), 'reduce="none"'),
        (
            lambda: Unreduced().score(torch.zeros(2, 3), torch.zeros(2).long()),
            "Unreduced.loss to give one number",
        ),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
