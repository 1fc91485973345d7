"""A first recipe for a user's own recordings."""

import dataclasses
import math
import os
import warnings
from collections.abc import Mapping
from typing import Any

from fewfire import data
from fewfire.training.recipes.recipe import RECIPES, PathLike, Recipe, with_full_keys

# A small data set needs about as many updates as a large one, so it gets small batches and more epochs.
_BATCH_SIZE, _UPDATES, _EPOCHS = 16, 2000, (20, 200)


def propose_recipe(path: PathLike, changes: Mapping[str, Any] | None = None) -> Recipe:
    """Looks at a folder of classes or a CSV, and returns a recipe that suits it, with `changes`."""
    named = with_full_keys(changes)
    given = {key.removeprefix("data."): named.pop(key) for key in list(named) if key.startswith("data.")}
    given.pop("path", None)
    settings, where = data.propose(path, **given), {"data.path": os.fspath(path)}
    if settings.source in RECIPES:
        return Recipe.read(settings.source).replace(
            where | {f"data.{k}": v for k, v in given.items()} | named
        )
    like = Recipe.read("speech-commands" if settings.is_audio else "nmnist")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "exclude leaves out")  # The proposal has just said why.
        batches = math.ceil(len(data.load(settings, path).train) / _BATCH_SIZE)
    epochs = min(max(_UPDATES // batches, _EPOCHS[0]), _EPOCHS[1])
    sized = {"train.batch_size": _BATCH_SIZE, "train.epochs": epochs, "train.keep": "loss"}
    return dataclasses.replace(like, data=settings).replace(where | sized | named)
