"""Predicts the memory and time of one training step of a recipe, under each checkpoint schedule."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from fewfire import checkpoint, data, nn
from fewfire.checkpoint import forecasting
from fewfire.events import Events
from fewfire.training.loop.fit import calibrate, initial_model
from fewfire.training.recipes.cells import SPIKING
from fewfire.training.recipes.models import build_model, device_of
from fewfire.training.recipes.recipe import Recipe
from fewfire.training.recipes.wiring import count_weights
from fewfire.training.runs.evaluation import running

ASSUMED_ACTIVITY = 0.05
_ASSUMED_CLASSES = 10
_SAMPLE_STEPS = 128  # Of random input, which is repeated to make longer sequences.


class Forecast(NamedTuple):
    planner: checkpoint.Planner
    rows: list[forecasting.Row]
    chosen: checkpoint.Plan | None  # What the budget leads to; None without one, or if nothing fits.


def forecast(
    recipe: Recipe, steps: int, budget: int | None, device: forecasting.Device | None = None
) -> Forecast:
    """Measures the untrained model on the recipe's data if it names a folder, or else on random input."""
    if not 1 <= steps <= forecasting.MOST_STEPS:
        raise ValueError(f"expected from 1 to {forecasting.MOST_STEPS:,} steps, got {steps:,}")
    if recipe.model.has_norm:
        raise ValueError(
            'there is no schedule to plan: norm = "batch" needs all the steps of a batch at once, so '
            'none can be recomputed alone. Set norm = "none" to plan the model without it'
        )
    if recipe.model.has_both_directions:
        raise ValueError(
            "there is no schedule to plan: a bidirectional layer's steps depend on later ones, so none can "
            "be recomputed alone. Set bidirectional = false to plan the model without it"
        )
    with running(recipe):
        model, sample = _on_data(recipe) if recipe.path else _on_noise(recipe)
        source = checkpoint.Spans(lambda start, stop: _repeated(sample, stop - start), steps)
        problem = checkpoint.Problem(model.train(), source)
        planner = checkpoint.Budget(None, budget, None).planner(problem, None)
        timing = forecasting.measure_timing(model, lambda count: _repeated(sample, count), planner)
    if device is None:
        # Training chooses by nominal times, which unlike measured ones are the same in every run.
        chosen = planner.fastest(planner.candidates(), budget) if budget else None
        store = checkpoint.default_store(sample.device)
        remote = forecasting.measure_store(store, sample.device, planner.remote)
        planner = dataclasses.replace(planner, timing=timing, remote=remote)
    else:
        # The weights, and the tensors of their size that the optimiser keeps.
        copies = 3 if recipe.train.optimizer == "adamw" else 2
        planner = forecasting.on_device(dataclasses.replace(planner, timing=timing), device, copies)
        chosen = planner.fastest(planner.candidates(), budget) if budget else None
    weights = count_weights(recipe)
    rows = forecasting.compare(planner, budget, lambda widening: count_weights(recipe, widening) / weights)
    return Forecast(planner, rows, chosen)


def _on_data(recipe: Recipe) -> tuple[nn.Sequential, Events | Tensor]:
    splits = data.load(recipe.data, recipe.path, only=("train",))
    if len(splits.train) == 0:
        raise ValueError(f"expected training samples in {recipe.path}, got none")
    model = initial_model(dataclasses.replace(recipe, data=splits.settings), splits)
    batch = splits.train.batch(torch.randint(len(splits.train), (recipe.train.batch_size,)))
    return model, batch.x[: max(int(batch.lengths.median()), 1)].to(device_of(recipe))


def _on_noise(recipe: Recipe) -> tuple[nn.Sequential, Events | Tensor]:
    torch.manual_seed(recipe.train.seed)
    if recipe.task.reads != "numbers" and not recipe.data.classes:
        recipe = recipe.replace({"data.classes": list(range(_ASSUMED_CLASSES))})
    model = build_model(recipe).to(device_of(recipe))
    shape = (recipe.train.batch_size, recipe.data.inputs)
    sample: Events | Tensor
    if recipe.data.frame and recipe.data.encoding == "dense":  # Features that change slowly.
        sample = (0.1 * torch.randn(_SAMPLE_STEPS, *shape)).cumsum(0)
    else:
        sample = Events.cat(
            [Events.from_dense(torch.rand(1, *shape) < ASSUMED_ACTIVITY) for _ in range(_SAMPLE_STEPS)]
        )
    sample = sample.to(device_of(recipe))
    if SPIKING in recipe.model.cases and recipe.train.calibrate:
        calibrate(model, recipe, sample, None)
    return model, sample


def _repeated(sample: Events | Tensor, steps: int) -> Events | Tensor:
    copies = -(-steps // len(sample))
    return (Events.cat([sample] * copies) if isinstance(sample, Events) else sample.repeat(copies, 1, 1))[
        :steps
    ]
