"""Runs a model over samples without training it, and scores what it gives."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fewfire import engine, nn
from fewfire.data import Batch, Samples, natural
from fewfire.tasks import Score, Task
from fewfire.training.recipes.capacity import explaining_memory
from fewfire.training.recipes.models import device_of, to_device, within_memory
from fewfire.training.recipes.recipe import Recipe

_LEAST_BATCH = 64  # Without gradients, a larger batch than training's costs little memory.
_MOST_BATCH_STEPS = 2**20  # Over all samples of a batch, padding included. Whole recordings can be long.
_SPAN = 2048  # Steps run at once. Longer spans save calls, and hold more outputs of the hidden layers.
_Z_95 = 1.959964  # A normal variable lies within this many deviations of its mean 95% of the time.


@dataclass(frozen=True)
class Evaluation:
    """How a model did on some samples, as `Run.evaluate` returns it.

    Attributes:
        accuracy: The share of right classes, or None for a task that has no such figure.
        loss: The task's mean loss.
        samples: The number of samples.
        classes: The names of the classes.
        confusion: `confusion[i][j]` counts the samples or steps of class i that were taken for class j. It is
            empty for other tasks.
        groups: The headline figures and the number of `"samples"` of each group, if `data.group` is set.
        metrics: The task's figures by name.
        details: Whatever else the task reports.
        per_step: Whether steps were scored, and not samples.

    Example:
        >>> result = ff.training.load_run("runs/digits").evaluate()
        >>> low, high = result.interval
        >>> low <= result.accuracy <= high
        True
    """

    accuracy: float | None
    loss: float
    samples: int
    classes: tuple[str, ...]
    confusion: list[list[int]]
    groups: dict[str, dict[str, Any]] = field(default_factory=dict)
    metrics: dict[str, float | None] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    per_step: bool = False

    @property
    def interval(self) -> tuple[float, float] | None:
        """Wilson's 95% interval for the accuracy, which unlike the normal one holds near 0 and 100%.

        Steps have none, since they are far from independent.
        """
        if self.accuracy is None or self.per_step:
            return None
        p, k = self.accuracy, _Z_95**2 / self.samples
        reach = math.sqrt(k * p * (1 - p) + k**2 / 4)
        return max((p + k / 2 - reach) / (1 + k), 0.0), min((p + k / 2 + reach) / (1 + k), 1.0)


@contextlib.contextmanager
def running(recipe: Recipe) -> Iterator[None]:
    """Selects the recipe's backend and seed, so that noise repeats, and leaves torch's generator alone."""
    device = device_of(recipe)
    devices = [] if device.type == "cpu" else [device]
    with (
        explaining_memory(recipe),
        torch.random.fork_rng(devices, device_type=device.type),
        engine.backend(recipe.train.backend),
    ):
        torch.default_generator.manual_seed(recipe.train.seed)
        yield


def in_batches(samples: Samples, recipe: Recipe) -> Iterator[Batch]:
    size = recipe.train.batch_size if recipe.train.memory else max(recipe.train.batch_size, _LEAST_BATCH)
    size = max(min(size, _MOST_BATCH_STEPS // int(samples.lengths.max())), 1) if len(samples) else size
    for start in range(0, len(samples), size):
        yield samples.batch(range(start, min(start + size, len(samples))))


@torch.no_grad()
def outputs(model: nn.Sequential, recipe: Recipe, batches: Iterable[Batch]) -> list[Tensor]:
    """Of a model that reduces over time."""
    network = within_memory(model, recipe).eval()
    with running(recipe):
        moved = (to_device(batch, recipe) for batch in batches)
        return [network(batch.x, lengths=batch.lengths)[0].cpu() for batch in moved]


def in_spans(model: torch.nn.Module, batch: Batch) -> Iterator[tuple[slice, Tensor]]:
    """The output of every step, a span at a time with the state carried, so that any length fits."""
    state, span = None, _SPAN
    if any(getattr(module, "bidirectional", False) for module in model.modules()):
        span = max(len(batch.x), 1)  # Its first step depends on the last.
    for start in range(0, len(batch.x), span):
        x = batch.x[start : start + span]
        y, state = model(x, state, lengths=(batch.lengths - start).clamp(0, len(x)))
        yield slice(start, start + len(x)), y


def score_within_memory(network: torch.nn.Module, task: Task, batch: Batch) -> tuple[Score, Any]:
    """Scores each step as a `Checkpointed` network reaches it, so that the whole output never exists."""
    so_far, collecting = Score(), True

    def loss(y: Tensor, span: slice) -> Tensor:
        nonlocal so_far
        score = task.score(y, batch.labels[span], span.start)
        # The planner tries out spans first, and the backward pass repeats them. The pass that counts is the
        # last one that starts at step 0 before the call returns.
        if collecting:
            so_far = so_far + score.detach() if span.start else score.detach()
        return score.loss

    total, state = network(batch.x, lengths=batch.lengths, loss=loss)
    collecting = False
    return Score(total, so_far.weight, so_far.tally), state


def evaluate(model: nn.Sequential, recipe: Recipe, samples: Samples) -> Evaluation:
    if len(samples) == 0:
        raise ValueError("there are no samples to evaluate; see data.test and data.validation in the recipe")
    task, members = recipe.task_for(training=False), defaultdict(list)
    for index, group in enumerate(samples.groups):
        members[group].append(index)
    with explaining_memory(recipe, samples):
        if task.setup.per_step:
            scores = {g: _score_steps(model, recipe, task, samples.subset(own)) for g, own in members.items()}
            whole = sum(scores.values(), Score())
        else:
            given, targets = torch.cat(outputs(model, recipe, in_batches(samples, recipe))), samples.labels
            scores = {g: task.score(given[own], targets[own]) for g, own in members.items() if g}
            whole = task.score(given, targets)
    if whole.weight == 0:
        raise ValueError(
            f"none of the {len(samples):,} samples, such as {samples.names[0]}, has a target to score"
            + f" after task.warmup_steps = {task.warmup_steps:,}" * bool(task.warmup_steps)
        )
    metrics, details = task.metrics(whole.tally), task.details(whole.tally)
    headlines = [figure.name for figure in task.shown(metrics) if figure.headline]
    groups = {}
    for group in sorted((g for g, score in scores.items() if g and score.weight), key=natural):
        own = task.metrics(scores[group].tally)
        groups[group] = {name: own[name] for name in headlines} | {"samples": len(members[group])}
    return Evaluation(
        metrics.get("accuracy"),
        whole.mean.item(),
        len(samples),
        samples.classes,
        details.pop("confusion", []),
        groups,
        metrics,
        details,
        task.setup.per_step,
    )


def _score_sequences(model: nn.Sequential, task: Task, batch: Batch) -> Score:
    """For a task that follows each sample through time, and so needs all of its outputs at once."""
    given, targets = torch.cat([y.cpu() for _, y in in_spans(model, batch)]), batch.labels.cpu()
    lengths = enumerate(batch.lengths.tolist())
    tallies = (task.tally_sequence(given[:steps, b], targets[:steps, b]) for b, steps in lengths)
    return sum((Score(tally=tally) for tally in tallies), task.score(given, targets))


@torch.no_grad()
def _score_steps(model: nn.Sequential, recipe: Recipe, task: Task, samples: Samples) -> Score:
    network, total = within_memory(model, recipe).eval(), Score()
    with running(recipe):
        for batch in (to_device(each, recipe) for each in in_batches(samples, recipe)):
            if type(task).tally_sequence is not Task.tally_sequence:
                total += _score_sequences(model, task, batch)
            elif recipe.train.memory:
                total += score_within_memory(network, task, batch)[0]
            else:
                for span, y in in_spans(network, batch):
                    total += task.score(y, batch.labels[span], span.start)
    return total
