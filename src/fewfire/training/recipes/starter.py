"""A first recipe for a user's own recordings."""

import dataclasses
import math
import os
import warnings
from collections.abc import Mapping, Set
from typing import Any

from fewfire import data, tasks
from fewfire.training.recipes import task_settings
from fewfire.training.recipes.model_settings import ModelSettings
from fewfire.training.recipes.recipe import RECIPES, PathLike, Recipe, with_full_keys
from fewfire.training.recipes.settings import TrainSettings

# A small data set needs about as many updates as a large one, so it gets small batches and more epochs.
_BATCH_SIZE, _UPDATES, _EPOCHS = 16, 2000, (20, 200)
# Overlapping windows are many, and each epoch already sees every step several times.
_MANY_WINDOWS, _WINDOW_BATCH_SIZE, _LEAST_WINDOW_EPOCHS = 1000, 32, 5
_SCENES_A_WORD, _LEAST_SCENES = 120, 400
_TIMING = {"dt", "steps", "max_steps"}  # Who sets one of these wants steps of a fixed length.
_LONGEST_WORD = 1.2  # Seconds, for the median clip. A dozen frames would blur anything longer.
_LEAST_SIDE = 24  # In pixels. Two pools leave too little of a smaller picture.
_UNBALANCED = 3  # Classes are weighted where the largest has this many times the samples of the smallest.


def propose_recipe(path: PathLike, changes: Mapping[str, Any] | None = None) -> Recipe:
    """Looks at your recordings, and proposes the recipe that `fewfire recipe` would write.

    Args:
        path: A folder of recordings, a CSV that lists them, or a table.
        changes: Keys to set, such as `{"time_unit": "us"}`.

    Returns:
        The `Recipe`.

    Example:
        >>> ff.training.propose_recipe("clips", {"epochs": 20}).write("clips.toml")
    """
    named = with_full_keys(changes)
    given = {key.removeprefix("data."): named.pop(key) for key in list(named) if key.startswith("data.")}
    given.pop("path", None)
    for key in given.keys() & {"background", "other"}:
        given[key] = os.fspath(given[key]) if isinstance(given[key], os.PathLike) else given[key]
    if "task.kind" in named:
        given["target_type"] = task_settings.from_values({"kind": named["task.kind"]}).reads
    settings, where = data.propose(path, **given), {"data.path": os.fspath(path)}
    if settings.is_spotting:
        return _spotter(settings, path).replace(
            where | {f"data.{k}": given[k] for k in given.keys() & {"background", "other", "scenes"}} | named
        )
    if settings.source in RECIPES:
        given.pop("target_type", None)
        return Recipe.read(settings.source).replace(
            where | {f"data.{k}": v for k, v in given.items()} | named
        )
    if not settings.is_clips:
        return _for_task(settings, path).replace(where | named)
    return _for_clips(settings, path, given.keys(), named.keys()).replace(where | named)


def _for_clips(settings: data.Settings, path: PathLike, given: Set[str], named: Set[str]) -> Recipe:
    """The network of the built-in recipe whose data is most like this. The `given` data settings stay."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "exclude leaves out")  # The proposal has just said why.
        samples = data.load(settings, path).train
    steps = int(samples.lengths.median())
    encoding: dict[str, Any] = {}
    like = "speech-commands" if settings.is_audio else "nmnist"
    # The other networks are made for their own cell and widths, and for a few frames.
    is_free = not named & {"model.cell", "model.hidden"} and not given & _TIMING
    if is_free and settings.is_audio and steps * settings.dt <= _LONGEST_WORD:
        like, encoding = "fsdd-speakers", _for_words(settings)
    elif is_free and len(settings.shape) == 3 and min(settings.shape[1:]) >= _LEAST_SIDE:
        like = "nmnist-conv"
        frames = Recipe.read(like).data.frames
        if steps > 2 * frames:  # Fewer are a file's own frames. `dt` remains as the measure of `shift`.
            encoding = {"frames": frames, "dt": float(f"{settings.dt * steps / frames:.2g}")}
    settings = dataclasses.replace(settings, **{key: encoding[key] for key in encoding.keys() - given})
    epochs = min(max(_UPDATES // math.ceil(len(samples) / _BATCH_SIZE), _EPOCHS[0]), _EPOCHS[1])
    sized = {"train.batch_size": _BATCH_SIZE, "train.epochs": epochs, "train.keep": "loss"}
    return dataclasses.replace(Recipe.read(like), data=settings).replace(sized)


def _for_words(settings: data.Settings) -> dict[str, Any]:
    """The front end and the augmentation that carry over to new speakers and microphones.

    `pause` is left out, since a class may lie in a second sound.
    """
    words = Recipe.read("fsdd-speakers").data
    keys = ["floor", "trim", "center", "frames", "stretch", "jitter", "colour", "noise", "gain", "drop"]
    keys += ["differences"] * (settings.encoding == "dense")
    keys += ["bands"] * (settings.sample_rate <= words.sample_rate)
    return {key: getattr(words, key) for key in keys}


def _spotter(settings: data.Settings, path: PathLike) -> Recipe:
    """The recipe keywords, with fewer scenes for fewer words."""
    like = Recipe.read("keywords")
    if settings.source == like.data.source and not settings.classes:
        settings = dataclasses.replace(settings, classes=like.data.classes)
    classes = data.load(settings, path, only=("train",)).classes
    scenes = min(max(_SCENES_A_WORD * len(classes), _LEAST_SCENES), settings.scenes)
    return dataclasses.replace(like, data=settings).replace({"classes": classes, "scenes": scenes})


def _for_task(settings: data.Settings, path: PathLike) -> Recipe:
    """A Delta GRU, which takes signals, audio and events alike, with about a minute's worth of updates."""
    splits = data.load(settings, path)
    task = next(kind() for kind in tasks.KINDS.values() if kind.reads == settings.target_type)
    # The rest of what was fitted is left to the run, so that the recipe still suits data that has grown.
    settings = dataclasses.replace(settings, split_in_time=splits.settings.split_in_time)
    batch_size = _WINDOW_BATCH_SIZE if len(splits.train) >= _MANY_WINDOWS else _BATCH_SIZE
    epochs = min(max(_UPDATES * batch_size // max(len(splits.train), 1), _LEAST_WINDOW_EPOCHS), _EPOCHS[1])
    changes = {"model.cell": "delta-gru", "model.hidden": [64], "model.readout_beta": 0.0}
    changes |= {"train.epochs": epochs, "train.batch_size": batch_size, "train.learning_rate": 0.01}
    if settings.target_type == "numbers":  # A number is only as exact as the changes that are sent.
        changes |= {"model.threshold": 0.02}
    elif len(splits.train):
        counts = splits.train.labels[splits.train.labels >= 0].bincount()
        changes |= {"task.balance": True} if counts.max() > _UNBALANCED * counts.min() else {}
    if settings.per_step and settings.window_steps:
        changes |= {
            "task.warmup_steps": min(settings.window_steps // 8, settings.window_steps - settings.stride)
        }
    return Recipe(settings, ModelSettings(), TrainSettings(), task=task).replace(changes)
