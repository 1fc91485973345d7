"""What is taken from a run, which this package knows only by its attributes."""

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from fewfire import data
from fewfire.deploy._lower import lower
from fewfire.deploy._plan import Plan


class RunLike(Protocol):
    """A `fewfire.training.Run`."""

    @property
    def model(self) -> torch.nn.Module: ...
    @property
    def recipe(self) -> Any: ...
    @property
    def task(self) -> Any: ...


class Deployable(NamedTuple):
    """A model alone has only a plan."""

    plan: Plan
    settings: data.Settings | None = None
    names: tuple[str, ...] = ()  # Of the classes, or of the numbers that are predicted.
    units: np.ndarray | None = None  # [2, outputs]: a number in the data's units is [0] + [1] * output.
    detector: Any = None

    def in_units(self, outputs: np.ndarray) -> np.ndarray:
        return outputs if self.units is None else self.units[0] + self.units[1] * outputs


def deployable(source: torch.nn.Module | RunLike, bits: int = 32) -> Deployable:
    if isinstance(source, torch.nn.Module):
        return Deployable(lower(source).with_bits(bits))
    if not all(hasattr(type(source), "task") and hasattr(source, name) for name in ("model", "recipe")):
        raise TypeError(f"expected a model, or a run from ff.training.load_run, got {type(source).__name__}")
    plan, settings, task = lower(source.model).with_bits(bits), source.recipe.data, source.task
    if plan.input.size != settings.inputs:
        raise ValueError(
            f"the run's model takes {plan.input.size} inputs, and its data has {settings.inputs}"
        )
    units = None
    if task.setup.deviation:  # A task of the user's may have more outputs than targets.
        units = np.repeat(np.array([[0], [1]], np.float32), plan.output.size, 1)
        units[:, : len(task.setup.mean)] = task.setup.mean, task.setup.deviation
    return Deployable(plan, settings, task.setup.names, units, getattr(task, "detector", None))
