"""Draws what a model predicts beside what it should, for targets that a confusion matrix cannot show."""

import functools

import torch

from fewfire.data import Batch, Samples
from fewfire.training import plots
from fewfire.training.recipes.models import to_device
from fewfire.training.report.drawing import PLOT, WIDE, image
from fewfire.training.runs.evaluation import in_batches, in_spans, outputs
from fewfire.training.runs.run import Run

_MOST_COLUMNS, _MOST_TIMELINES = 6, 3  # More would lengthen the page, and the time to draw it.
# More steps than these merge into a blur at the page's width. Labels change far less often than numbers.
_STEPS_OF_NUMBERS, _STEPS_OF_WORDS, _STEPS_OF_LABELS = 400, 1000, 20_000


def drawn(run: Run, samples: Samples) -> dict[str, str]:
    """Images by their captions."""
    task = run.task
    if task.reads != "numbers":
        return _timelines(run, samples) if task.setup.per_step else {}
    if task.setup.per_step:
        predicted, target = _start_of(run, samples, 0, task.warmup_steps + _STEPS_OF_NUMBERS)
    else:
        given = outputs(run.model, run.recipe, in_batches(samples, run.recipe))
        predicted, target = task.decode(torch.cat(given)), samples.labels
    size, where = (WIDE, f" in {samples.names[0]}") if task.setup.per_step else (PLOT, "")
    plot, target = functools.partial(plots.prediction, per_step=task.setup.per_step), task.in_units(target)
    names = task.setup.names[:_MOST_COLUMNS]
    return {name + where: image(size, plot, predicted[:, k], target[:, k]) for k, name in enumerate(names)}


def _timelines(run: Run, samples: Samples) -> dict[str, str]:
    images, names = {}, run.task.setup.names
    steps = _STEPS_OF_WORDS if run.task.reads == "words" else _STEPS_OF_LABELS
    for index in range(0, len(samples), -(-len(samples) // _MOST_TIMELINES)):
        predicted, target = _start_of(run, samples, index, steps)
        images[samples.names[index]] = image(WIDE, plots.timeline, predicted.argmax(1), target, names)
    return images


@torch.no_grad()
def _start_of(run: Run, samples: Samples, index: int, steps: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The predictions and the targets of one sample's first steps."""
    x, lengths, labels = samples.batch([index])
    batch = to_device(Batch(x[:steps], lengths.clamp(max=steps), labels), run.recipe)
    given = torch.cat([y[:, 0].cpu() for _, y in in_spans(run.model, batch)])
    return run.task.decode(given), labels[:steps, 0]
