"""Class-incremental learning with exemplars: iCaRL (Rebuffi et al. 2017)."""

import copy
import dataclasses
import time
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, normalize

from fewfire import data, nn
from fewfire.data import Samples
from fewfire.tasks import Classify, Score
from fewfire.training.loop.trainer import Trainer, run_epoch
from fewfire.training.loop.watchers import Log
from fewfire.training.recipes.models import build_readout
from fewfire.training.recipes.recipe import Recipe
from fewfire.training.recipes.settings import ParallelSettings
from fewfire.training.recipes.wiring import features_of
from fewfire.training.report.results import epoch_line
from fewfire.training.runs.evaluation import in_batches, outputs, running

DEFAULT_BUDGET = 2000  # As in the paper. More exemplars forget less, and lengthen each epoch.
# The classifier's scores are about this times a sample's cosines with the class means. It changes no choice
# of class: a larger value only makes the probabilities more confident.
_SHARPNESS = 20.0


class ICaRL:
    """Teaches a copy of a trained model new classes, and keeps a few samples of all that it has seen.

    This is the method behind `teach`, and writes no files. Call `remember` with the model's training data,
    then `learn` for each lesson, and predict with `classifier()`.

    Args:
        recipe: The model's recipe. Its `[train]` section says how each lesson is trained, in one process.
        model: The trained model, which ends in a `Readout`.
        budget: The most samples to keep, of all classes together. These are the exemplars.

    Attributes:
        exemplars: The `Samples` that are kept. Their `classes` are in the order of the model's outputs.

    Example:
        >>> run = ff.training.load_run("runs/words")
        >>> learner = ff.training.ICaRL(run.recipe.replace({"epochs": 10}), run.model, budget=600)
        >>> learner.remember(run.samples("train"))
        >>> history = learner.learn(ff.data.load_examples("new-words", run.recipe.data))
        >>> model, classes = learner.classifier(), learner.exemplars.classes
    """

    def __init__(self, recipe: Recipe, model: nn.Sequential, budget: int = DEFAULT_BUDGET) -> None:
        if not isinstance(model[-1], nn.Readout):
            raise TypeError(f"expected the model to end in a Readout, got {type(model[-1]).__name__}")
        check_teachable(recipe)
        # Each class has as many exemplars as any other, so the weights of the first classes no longer apply.
        recipe = dataclasses.replace(recipe, parallel=ParallelSettings(), task=Classify())
        # Class means can stand in for the readout's weights only if it is linear.
        self.recipe = recipe if recipe.model.readout == "last" else recipe.replace({"readout": "mean"})
        self.model, self.budget = grown(model, self.recipe), budget
        self.exemplars: Samples | None = None

    def remember(self, samples: Samples) -> None:
        """Chooses the exemplars, with an equal share of the budget for each class.

        Args:
            samples: The model's training data, with samples of every class.
        """
        classes = self.recipe.data.classes
        if samples.classes != classes or len(samples.labels.unique()) != len(classes):
            raise ValueError(f"expected samples of every one of the classes {classes}, got {samples!r}")
        self.exemplars = self._chosen(samples, renewed=range(len(classes)))

    def learn(self, samples: Samples, log: Log | None = None) -> list[dict[str, Any]]:
        """Trains on new samples and the exemplars, and makes room among those for the new classes.

        Args:
            samples: The lesson, encoded as the model's training data was.
            log: A function that is given a line for each epoch.

        Returns:
            The history, with an entry for each epoch.
        """
        old = self._remembered()
        mixed = data.concat([old, samples])
        self._share(len(mixed.classes))  # A budget that is too small is refused before the training.
        targets = torch.cat(outputs(self.model, self.recipe, in_batches(mixed, self.recipe))).sigmoid()
        recipe = dataclasses.replace(
            self.recipe, data=dataclasses.replace(self.recipe.data, classes=mixed.classes)
        )
        trainer, history = _Distilling(recipe, grown(self.model, recipe), targets), []
        with running(recipe):
            for epoch in range(recipe.train.epochs):
                start = time.perf_counter()
                entry = run_epoch(trainer, mixed, epoch, bar=log is not None)
                history.append(entry | {"seconds": time.perf_counter() - start})
                if log:
                    log(epoch_line(history[-1], recipe))
        self.recipe, self.model = recipe, trainer.model
        self.exemplars = self._chosen(mixed, renewed=set(mixed.labels[len(old) :].tolist()))
        return history

    @torch.no_grad()
    def classifier(self) -> nn.Sequential:
        """Makes the model to predict with.

        Returns:
            A copy of the model whose highest score goes to the nearest normalised mean of exemplars.
        """
        exemplars, model = self._remembered(), copy.deepcopy(self.model).eval()
        features = self._features(exemplars)
        sums = features.new_zeros(len(exemplars.classes), features.shape[1])
        means = normalize(sums.index_add_(0, exemplars.labels, normalize(features)))
        readout: Any = model[-1]
        readout.input_weight.copy_(means.T * _SHARPNESS / features.norm(dim=1).mean().clamp(min=1e-6))
        readout.bias.zero_()
        if self.recipe.model.readout_delays:  # The means are of features that no delay has shifted.
            readout.input_delay.zero_()
        return model

    def _chosen(self, samples: Samples, renewed: Container[int]) -> Samples:
        """Exemplars are in order of merit, so a class that is not `renewed` keeps its first ones."""
        share, labels, kept = self._share(len(samples.classes)), samples.labels, []
        for label in range(len(samples.classes)):
            members = (labels == label).nonzero()[:, 0]
            if label in renewed:
                members = members[herd(normalize(self._features(samples.subset(members))), share)]
            kept += members[:share].tolist()
        return samples.subset(kept)

    def _features(self, samples: Samples) -> Tensor:
        """The last hidden layer, reduced over time as the readout would."""
        settings = self.recipe.model
        pool = nn.Readout(None, features_of(self.recipe), reduce=settings.readout, beta=settings.readout_beta)
        body = nn.Sequential(*list(self.model)[:-1], pool)
        return torch.cat(outputs(body, self.recipe, in_batches(samples, self.recipe)))

    def _remembered(self) -> Samples:
        if self.exemplars is None:
            raise ValueError("there are no exemplars yet; call remember() with the model's training data")
        return self.exemplars

    def _share(self, classes: int) -> int:
        if self.budget < classes:
            raise ValueError(
                f"expected a budget of one exemplar or more for each of {classes} classes, got {self.budget}"
            )
        return self.budget // classes


class _Distilling(Trainer):
    """Also holds the old classes' outputs near `targets`, which they had before the task."""

    def __init__(self, recipe: Recipe, model: nn.Sequential, targets: Tensor) -> None:
        super().__init__(recipe, model)
        if recipe.train.round_delays:  # Whole delays stay whole.
            self.delay_pace = 0.0
        self._targets = targets.to(recipe.train.device)

    def score(self, outputs: Tensor, targets: Tensor, indices: Sequence[int]) -> Score:
        before, score = self._targets[list(indices)], super().score(outputs, targets, indices)
        drift = binary_cross_entropy_with_logits(outputs[:, : before.shape[1]], before)
        return score + Score(drift.cpu().double() * score.weight)


def check_teachable(recipe: Recipe) -> None:
    if recipe.task.kind != Classify.kind:
        raise ValueError(
            f"only a classifier can be taught new classes, and this run's task is {recipe.task.kind!r}; "
            "train a new run with train.start_from set to this one"
        )


def herd(features: Tensor, count: int) -> list[int]:
    """Picks rows one by one, each so that the mean of those picked comes nearest the mean of all."""
    # `shortfall` is what the next row would have to be for the mean to be exact. The nearest row minimises
    # |row|^2 - 2 row . shortfall, and a picked row is ruled out by an infinite |row|^2.
    features = features.double()
    mean, squares = features.mean(0), features.square().sum(1)
    shortfall, picked = torch.zeros_like(mean), []
    for _ in range(min(count, len(features))):
        shortfall += mean
        best = int((squares - 2 * features @ shortfall).argmin())
        shortfall -= features[best]
        squares[best] = torch.inf
        picked.append(best)
    return picked


@torch.no_grad()
def grown(model: nn.Sequential, recipe: Recipe) -> nn.Sequential:
    """A copy with a readout for all of the recipe's classes. The new ones start at zero."""
    model = copy.deepcopy(model)
    with torch.random.fork_rng(devices=[]):
        readout = build_readout(recipe, len(recipe.data.classes)).to(recipe.train.device)
    for name, parameter in readout.named_parameters():
        parameter.zero_()
        if (old := getattr(model[-1], name)) is not None:
            parameter[..., : old.shape[-1]] = old
    model[-1] = readout
    return model
