"""Says which setting or recording is too large for the machine's memory."""

import contextlib
import os
import re
from collections.abc import Iterator

import torch

from fewfire.data import Samples
from fewfire.training.recipes.recipe import Recipe
from fewfire.training.recipes.wiring import count_weights, outline, size_key

# Saving an epoch holds the last weights, the best ones and the optimiser's state, each as a tensor, a copy
# and bytes. This is less than that, so that no model is refused which could be trained.
_COPIES_OF_WEIGHTS = 8
# Torch's words on Linux and macOS, on Windows, and on Apple's GPUs. Only CUDA's error has a type of its own.
_NO_MEMORY = re.compile("can't allocate|not enough memory|MPS backend out of memory")


class _Explained(MemoryError):
    """Its message names the settings already."""


def machine_memory() -> float:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else float("inf")


def _size(recipe: Recipe) -> str:
    return f"{size_key(recipe)} = {list(recipe.model.hidden) or outline(recipe)}"


def check_fits(recipe: Recipe) -> None:
    """Refuses a model that cannot be trained here, since Linux would grant the memory and then kill us."""
    weights = count_weights(recipe)
    needed = weights * torch.get_default_dtype().itemsize * _COPIES_OF_WEIGHTS
    if needed > machine_memory():
        raise MemoryError(
            f"{_size(recipe)} on {recipe.data.inputs:,} inputs makes {weights:,} "
            f"weights, which need over {needed / 1e9:,.0f} GB to train and save, and this machine has "
            f"{machine_memory() / 1e9:,.0f} GB; lower {size_key(recipe)}, or pool the input with data.resize"
        )


@contextlib.contextmanager
def explaining_memory(recipe: Recipe, *parts: Samples) -> Iterator[None]:
    """Turns a failed allocation, whoever made it, into an error that names what decides the size."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        failed = isinstance(error, MemoryError | torch.OutOfMemoryError) or _NO_MEMORY.search(str(error))
        if not failed or (isinstance(error, _Explained) and not parts):
            raise
        sizes = f"{_size(recipe)} and train.batch_size = {recipe.train.batch_size}"
        advice = f"lower one of them, or {'lower' if recipe.train.memory else 'set'} train.memory"
        lengths = [pair for part in parts for pair in zip(part.lengths.tolist(), part.names, strict=True)]
        if lengths:
            steps, name = max(lengths)
            key = "data.steps" if recipe.data.steps else "data.max_steps"
            advice += (
                f". The longest recording, {name}, has {steps:,} steps at data.dt = {recipe.data.dt:g}; "
                f"{key} crops it"
            )
        raise _Explained(f"out of memory with {sizes}; {advice}") from error
