"""Says which layer is at fault when a network does not learn."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fewfire import nn, profile
from fewfire._torch import pytree
from fewfire.data import Batch
from fewfire.training.recipes.cells import SPIKING
from fewfire.training.recipes.models import label, spiking_layers
from fewfire.training.recipes.recipe import Recipe

SILENT = 1e-4  # Below this rate, hardly a neuron is near enough to its threshold to get a gradient.
SATURATED = 0.5  # Above it, sparse products save nothing.


@contextlib.contextmanager
def probing(model: nn.Sequential) -> Iterator[None]:
    """Evaluation mode, in which a norm that has no statistics yet takes the batch's, as training will."""
    for module in model.eval().modules():
        if isinstance(module, torch.nn.BatchNorm1d) and not module.num_batches_tracked:
            module.train()
    try:
        with nn.keeping_statistics(model), nn.whole_batches():
            yield
    finally:
        model.eval()


class Watch:
    """Follows the firing rates on one batch, and warns once of each layer that is silent or saturated."""

    def __init__(self, model: nn.Sequential, recipe: Recipe, batch: Batch) -> None:
        self._model, self._batch = model, batch
        uncalibrated = SPIKING in recipe.model.cases and not recipe.train.calibrate
        self._first_aid = "set train.calibrate, " if uncalibrated else ""
        self._spiking = spiking_layers(model, recipe)
        self._told: set[tuple[str, bool]] = set()

    @torch.no_grad()
    def check(self) -> dict[str, float]:
        """Returns the rate of each layer that emits events, by name."""
        with probing(self._model), profile(self._model) as counted:
            self._model(self._batch.x, lengths=self._batch.lengths)
        rates = {
            name: rate for name, layer in counted.layers.items() if (rate := layer.firing_rate) is not None
        }
        for name, rate in rates.items():
            silent, saturated = rate < SILENT, name in self._spiking and rate > SATURATED
            if (silent or saturated) and (name, silent) not in self._told:
                self._told.add((name, silent))
                warnings.warn(f"{label(self._model, name)} is {self._advice(rate)}", stacklevel=2)
        return rates

    def _advice(self, rate: float) -> str:
        if rate < SILENT:
            return (
                f"silent: it fires at {rate:.3%}, so the network can hardly learn. Check its input, or "
                f"{self._first_aid}lower the threshold, the learning rate or the penalty"
            )
        return (
            f"saturated: it fires at {rate:.0%}, which is slow and says little. To calm it, "
            f"{self._first_aid}raise train.rate_penalty or lower the learning rate"
        )


def blame(model: nn.Sequential, batch: Batch) -> str:
    """Where a value that is not finite first appears, following the order of the computation."""
    return next(_faults(model, batch), "every layer is finite, so the loss or the gradient's norm overflowed")


@torch.no_grad()
def _faults(model: nn.Sequential, batch: Batch) -> Iterator[str]:
    x = batch.x
    if not _is_finite(x):
        yield "the input is not finite"
    for name, module in model.named_children():
        for part, parameter in module.named_parameters():
            if not _is_finite(parameter):
                yield f"the {part} of {label(model, name)} is not finite"
        x, state = nn.Sequential(module)(x, lengths=batch.lengths)
        if not _is_finite((x, state)):
            yield f"the state or output of {label(model, name)} is not finite"
    for name, module in reversed(list(model.named_children())):
        if not _is_finite([parameter.grad for parameter in module.parameters()]):
            yield f"the gradient of {label(model, name)} is not finite"


def _is_finite(tree: Any) -> bool:
    return all(leaf.isfinite().all() for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor))
