"""Predicts the memory and time of one training step of a recipe, under each checkpoint schedule."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from fewfire import data, nn
from fewfire.checkpoint import Spans, _forecast
from fewfire.checkpoint._budget import Budget
from fewfire.checkpoint._forecast import Device, Row
from fewfire.checkpoint._planner import Plan, Planner
from fewfire.checkpoint._problem import Problem
from fewfire.checkpoint._stores import default_store
from fewfire.events import Events
from fewfire.training._loop import calibrate, initial_model
from fewfire.training._models import build_model, device_of
from fewfire.training._recipe import Recipe
from fewfire.training._run import running
from fewfire.training._settings import SPIKING

ASSUMED_ACTIVITY = 0.05
_ASSUMED_CLASSES = 10
_SAMPLE_STEPS = 128


class Forecast(NamedTuple):
    planner: Planner
    rows: list[Row]
    chosen: Plan | None  # What the budget leads to; None without one, or if nothing fits.


def forecast(recipe: Recipe, steps: int, budget: int | None, device: Device | None = None) -> Forecast:
    """Measures the untrained model on the recipe's data if it names a folder, or else on random input."""
    if not 1 <= steps <= _forecast.MOST_STEPS:
        raise ValueError(f"expected from 1 to {_forecast.MOST_STEPS:,} steps, got {steps:,}")
    with running(recipe):
        model, sample = _on_data(recipe) if recipe.path else _on_noise(recipe)
        source = Spans(lambda start, stop: _repeated(sample, stop - start), steps)
        planner = Budget(None, budget, None).planner(Problem(model.train(), source), None)
        timing = _forecast.measure_timing(model, lambda count: _repeated(sample, count), planner)
    if device is None:
        # Training chooses by nominal times, which unlike measured ones are the same in every run.
        chosen = planner.fastest(planner.candidates(), budget) if budget else None
        remote = _forecast.measure_store(default_store(sample.device), sample.device, planner.remote)
        planner = dataclasses.replace(planner, timing=timing, remote=remote)
    else:
        copies = 3 if recipe.train.optimizer == "adamw" else 2
        planner = _forecast.on_device(dataclasses.replace(planner, timing=timing), device, copies)
        chosen = planner.fastest(planner.candidates(), budget) if budget else None
    rows = _forecast.compare(planner, budget, lambda width: _weights(recipe, width) / _weights(recipe, 1))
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
    classes = recipe.data.classes or tuple(map(str, range(_ASSUMED_CLASSES)))
    model = build_model(recipe.replace({"data.classes": list(classes)})).to(device_of(recipe))
    shape = (recipe.train.batch_size, recipe.data.inputs)
    sample: Events | Tensor
    if recipe.data.is_audio and recipe.data.encoding == "dense":  # Features that change slowly.
        sample = (0.1 * torch.randn(_SAMPLE_STEPS, *shape)).cumsum(0)
    else:
        sample = Events.cat(
            [Events.from_dense(torch.rand(1, *shape) < ASSUMED_ACTIVITY) for _ in range(_SAMPLE_STEPS)]
        )
    sample = sample.to(device_of(recipe))
    if recipe.model.cell in SPIKING and recipe.train.calibrate:
        calibrate(model, recipe, sample, None)
    return model, sample


def _repeated(sample: Events | Tensor, steps: int) -> Events | Tensor:
    copies = -(-steps // len(sample))
    return (Events.cat([sample] * copies) if isinstance(sample, Events) else sample.repeat(copies, 1, 1))[
        :steps
    ]


def _weights(recipe: Recipe, width: float) -> float:
    """Up to a constant factor."""
    settings = recipe.model
    hidden = [width * units for units in settings.hidden]
    recurrent = settings.recurrent or settings.cell not in SPIKING
    pairs = zip([recipe.data.inputs, *hidden], hidden, strict=False)
    return sum((inputs + recurrent * units) * units for inputs, units in pairs)
