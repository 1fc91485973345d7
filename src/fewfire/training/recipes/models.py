"""Builds the network that a recipe describes."""

import dataclasses
import functools
import inspect
import math
from typing import Any

import torch

from fewfire import nn, surrogate
from fewfire.connections import Delays, Matrix
from fewfire.data import MAX_CLASSES, Batch
from fewfire.training.recipes.cells import CELLS, DELTA, FIRING, SPIKING
from fewfire.training.recipes.connections import MATRIX
from fewfire.training.recipes.model_settings import ModelSettings
from fewfire.training.recipes.recipe import Recipe
from fewfire.training.recipes.registry import REQUIRED, arguments
from fewfire.training.recipes.wiring import Wired, count_weights, features_of, outline, size_key, wire

MAX_WEIGHTS = 2**32

_SURROGATES: dict[str, Any] = {
    "boxcar": surrogate.Boxcar,
    "triangle": surrogate.Triangle,
    "superspike": surrogate.SuperSpike,
    "atan": surrogate.ATan,
    "sigmoid": surrogate.Sigmoid,
}


def build_model(recipe: Recipe) -> nn.Sequential:
    """Builds a recipe's untrained model, with weights drawn from torch's generator.

    Args:
        recipe: A recipe that lists its classes or targets, as the one in a run does.

    Returns:
        A `fewfire.nn.Sequential` of the hidden layers and a readout.

    Example:
        >>> recipe = ff.training.Recipe.read("digits").replace({"classes": ["0", "1"], "hidden": [16]})
        >>> [layer.out_features for layer in ff.training.build_model(recipe)]
        [16, 2]
    """
    if not (task := recipe.task_for()).setup.names:
        raise ValueError(
            "expected the recipe to list data.classes or data.targets; fewfire.data.load finds them"
        )
    if (weights := count_weights(recipe)) > MAX_WEIGHTS:
        raise ValueError(
            f"the layers {outline(recipe)} need about {weights:,} weights, over the limit of "
            f"{MAX_WEIGHTS:,}; lower {size_key(recipe)}, or pool the input with data.resize"
        )
    modules: list[torch.nn.Module] = []
    for part in wire(recipe):
        if not isinstance(part, Wired):
            modules.append(part)
            continue
        modules.append(_hidden_layer(recipe, part))
        if part.settings.dropout and FIRING not in part.settings.cases:
            modules.append(torch.nn.Dropout(part.settings.dropout))
    return nn.Sequential(*modules, build_readout(recipe, task.outputs, task.setup.per_step))


def build_readout(recipe: Recipe, classes: int, per_step: bool = False) -> nn.Readout:
    if classes > MAX_CLASSES:
        raise ValueError(f"found {classes:,} classes, over the limit of {MAX_CLASSES:,}; check the labels")
    settings, features = recipe.model, features_of(recipe)
    inputs = (
        Delays(features, settings.readout_delays, settings.delays_per) if settings.readout_delays else None
    )
    reduce = "none" if per_step else settings.readout
    return nn.Readout(inputs or features, classes, reduce=reduce, beta=settings.readout_beta, bias=True)


def check_combines(recipe: Recipe) -> None:
    """Refuses a way to train that the layers would refuse later, in the recipe's own words."""
    model, mode = recipe.model, recipe.parallel.mode if recipe.parallel.workers > 1 else None
    if model.has_norm and (recipe.train.memory or mode in ("data", "shard")):
        what, instead = "train.memory", "lower train.batch_size in its place"
        if not recipe.train.memory:
            what, instead = f'parallel.mode = "{mode}"', 'use one worker or the mode "pipeline"'
        raise ValueError(
            f'norm = "batch" needs all the steps and samples of a batch at once, so it does not combine with '
            f'{what}; {instead}, or set norm = "none"'
        )
    if recipe.train.optimizer == "muon" and (mode == "shard" or recipe.parallel.mode == "pipeline"):
        raise ValueError(
            f'train.optimizer = "muon" does not combine with parallel.mode = "{recipe.parallel.mode}"; '
            'use the mode "data", or the optimizer "adamw"'
        )
    delays = dataclasses.replace(model, readout_delays=0).has_delays  # The readout is never split.
    if model.has_both_directions and (recipe.train.memory or mode == "shard"):
        raise ValueError(
            "a bidirectional layer needs all the steps at once and all its neurons in one process, so it "
            'does not combine with train.memory or parallel.mode = "shard"; lower train.batch_size, or use '
            'the mode "data" or "pipeline"'
        )
    if model.has_both_directions and recipe.data.is_spotting:
        raise ValueError(
            "a spotter reports words as it hears them, and a bidirectional layer needs the sound that is "
            "yet to come; set bidirectional = false"
        )
    others = any(kind == "connection" and name != MATRIX for kind, name in model.named)
    if mode == "shard" and (delays or others or any(table.conv for table in model.tables)):
        raise ValueError(
            'parallel.mode = "shard" splits only plain matrices; for convolutions or delays, use the mode '
            '"data" or "pipeline"'
        )


def within_memory(model: torch.nn.Module, recipe: Recipe) -> torch.nn.Module:
    """The module to call: the model, or a wrapper that shares its weights and keeps to `train.memory`."""
    return nn.Checkpointed(model, memory=recipe.train.memory) if recipe.train.memory else model


def device_of(recipe: Recipe) -> torch.device:
    try:
        device = torch.device(recipe.train.device)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).split("\n")[0].split(". ")[0]
        raise ValueError(f"cannot use the device {recipe.train.device!r}: {reason}") from None
    needed = {"cpu": "cpu", "triton": "cuda"}.get(recipe.train.backend, device.type)
    if device.type != needed:
        raise ValueError(f"the backend {recipe.train.backend!r} needs a {needed} device, got {device}")
    return device


def to_device(batch: Batch, recipe: Recipe) -> Batch:
    return batch if recipe.train.device == "cpu" else batch.to(recipe.train.device)


def _hidden_layer(recipe: Recipe, wired: Wired) -> torch.nn.Module:
    settings, train, kind = wired.settings, recipe.train, CELLS[wired.settings.cell]
    options = {key: getattr(settings, key) for key in kind.keys}
    if DELTA in kind.traits:
        options["track_activity"] = train.delta_penalty > 0
        if settings.input_threshold >= 0:
            options["input_threshold"] = settings.input_threshold
    if FIRING not in kind.traits:
        return kind.factory(wired.input.sources, wired.channels, **options)
    options |= {"dropout": settings.dropout, "cap": settings.cap or None}
    options |= {"track_activity": train.rate_penalty > 0}
    if settings.norm != "none":
        options["norm"] = settings.norm
    if settings.recurrent_delays or settings.recurrent_connection:
        options["recurrent"] = wired.recurrence
    if settings.bidirectional:
        options["bidirectional"] = True
    if settings.tau:
        del options["beta"]
        options["tau"] = nn.Learned(settings.tau) if settings.parametric else settings.tau
    elif settings.parametric:
        options["beta"] = nn.Learned(settings.beta, 0, 1)
    inputs = wired.input.sources if type(wired.input) is Matrix else wired.input
    make = kind.factory if settings.cell in CELLS.built_in else functools.partial(_registered, wired)
    layer: Any = make(inputs, wired.channels, **options)
    if settings.surrogate != "default" or settings.surrogate_shape or settings.cutoff:
        if not isinstance(getattr(layer, "surrogate", None), surrogate.Surrogate):
            raise ValueError(
                "model.surrogate, surrogate_shape and cutoff change a layer's constant named surrogate, "
                f"which the cell {settings.cell!r} does not have"
            )
        layer.surrogate = _surrogate(settings, layer.surrogate)
    return layer


def _registered(wired: Wired, inputs: Any, units: int, **options: Any) -> torch.nn.Module:
    """Calls a user's factory with what it takes, and checks that the layer is what the recipe asks for."""
    settings, entry = wired.settings, CELLS[name := wired.settings.cell]
    options = {"recurrent": settings.recurrent, "bias": settings.bias} | options
    given = {key: value for key, value in dict(settings.own).items() if key not in options}
    given = arguments(entry, given | options, "model", name)
    parameters = inspect.signature(entry.factory).parameters
    given |= {
        key: value for key, value in options.items() if key in parameters or (value and entry.takes(key))
    }
    if "surrogate" in parameters and parameters["surrogate"].default is REQUIRED:
        given["surrogate"] = nn.DEFAULT_SURROGATE
    layer = entry.factory(inputs, units, **given)
    if not isinstance(layer, nn.SequenceModule):
        raise ValueError(
            f"expected the factory of {name!r} to give a fewfire.nn.Layer, got {type(layer).__name__}"
        )
    has = {key: key in given for key in options}
    if isinstance(layer, nn.Layer):
        for key in ("dropout", "cap", "track_activity"):  # A layer can take these after it is made.
            if options[key]:
                setattr(layer, key, options[key])
        has = {"recurrent": layer.recurrent_weight is not None, "bias": layer.bias is not None}
        has |= {"norm": layer._has_norm, "bidirectional": layer.bidirectional}
    if lacking := [key for key, is_there in has.items() if options.get(key) and not is_there]:
        raise ValueError(
            f"the recipe asks for {lacking[0]}, which the factory of {name!r} does not give its layer; "
            "let it take **options, and pass them on to fewfire.nn.Layer"
        )
    if isinstance(layer, nn.Layer) and (sent := math.prod(layer._out_shape)) != math.prod(wired.out_shape):
        raise ValueError(
            f"expected the factory of {name!r} to give a layer with {math.prod(wired.out_shape):,} outputs, "
            f"got one with {sent:,}; for both directions, set model.bidirectional"
        )
    return layer


def _surrogate(settings: ModelSettings, default: surrogate.Surrogate) -> surrogate.Surrogate:
    chosen = default if settings.surrogate == "default" else _SURROGATES[settings.surrogate]()
    names = [field.name for field in dataclasses.fields(chosen)]
    if len(settings.surrogate_shape) > len(names):
        raise ValueError(
            f"expected model.surrogate_shape to be [{', '.join(names)}] for {type(chosen).__name__}, "
            f"got {list(settings.surrogate_shape)}"
        )
    chosen = dataclasses.replace(chosen, **dict(zip(names, settings.surrogate_shape, strict=False)))
    return surrogate.Cutoff(chosen, below=settings.cutoff) if settings.cutoff else chosen


def spiking_layers(model: nn.Sequential, recipe: Recipe) -> set[str]:
    """The names of those with a spiking cell."""
    names = [name for name, module in model.named_children() if not isinstance(module, torch.nn.Dropout)]
    parts = zip(names, wire(recipe), strict=False)
    return {name for name, part in parts if isinstance(part, Wired) and SPIKING in part.settings.cases}


def label(model: nn.Sequential, name: str) -> str:
    module = model.get_submodule(name)
    return f"layer {name} ({type(getattr(module, 'rnn', module)).__name__})"
