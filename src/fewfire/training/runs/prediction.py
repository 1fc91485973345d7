"""What a model makes of a new file."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fewfire import data, nn
from fewfire.training.recipes.models import to_device
from fewfire.training.recipes.recipe import PathLike, Recipe
from fewfire.training.runs.evaluation import in_batches, in_spans, outputs, running


class Prediction(NamedTuple):
    """A row for each step, or for each window, or one for the whole file."""

    values: Tensor  # [rows, columns]: the probability of each class, or each number in its own units.
    steps: Tensor  # The step at which each row begins.
    times: Tensor | None  # That step's time, as the file's time column has it or in seconds; None if unknown.


@torch.no_grad()
def predict(model: nn.Sequential, recipe: Recipe, file: PathLike) -> Prediction:
    task = recipe.task_for()
    if recipe.data.is_clips:
        (scores,) = outputs(model, recipe, [data.collate([(data.encode(file, recipe.data), 0)])])
        return Prediction(task.decode(scores), torch.zeros(1, dtype=torch.int64), None)
    values, steps, times, before = [], [], [], 0
    for samples, spans, clock in data.unseen(file, recipe.data):
        if task.setup.per_step:
            with running(recipe):
                batch = to_device(samples.batch([0]), recipe)
                values += [task.decode(y[:, 0].cpu()) for _, y in in_spans(model.eval(), batch)]
        else:
            values += map(task.decode, outputs(model, recipe, in_batches(samples, recipe)))
        starts = np.array(spans[0] if task.setup.per_step else [span.start for span in spans])
        steps.append(torch.from_numpy(before + starts))
        times += [] if clock is None else [torch.from_numpy(clock[starts])]
        before += spans[-1].stop if clock is None else len(clock)
    return Prediction(torch.cat(values), torch.cat(steps), torch.cat(times) if times else None)
