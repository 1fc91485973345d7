"""Builds the network that a recipe describes."""

import dataclasses
import itertools
from typing import Any

import torch
from torch import Tensor

from fewfire import nn, surrogate
from fewfire._schema import meanings
from fewfire.data import Batch
from fewfire.events import Events
from fewfire.training.recipes.model_settings import DELTA, FIRING, SPIKING, ModelSettings
from fewfire.training.recipes.recipe import Recipe

MAX_WEIGHTS = 2**32
MAX_CLASSES = 2000  # The confusion matrix grows with the square.

_LAYERS: dict[str, Any] = {
    "lif": nn.LIF,
    "cuba-lif": nn.CubaLIF,
    "alif": nn.ALIF,
    "adlif": nn.AdLIF,
    "egru": nn.EGRU,
    "delta-lstm": nn.DeltaLSTM,
    "delta-gru": nn.DeltaGRU,
    "delta-rnn": nn.DeltaRNN,
    "lstm": torch.nn.LSTM,
    "gru": torch.nn.GRU,
}
_GATES = {"egru": 3, "delta-gru": 3, "gru": 3, "delta-lstm": 4, "lstm": 4}
_SURROGATES: dict[str, Any] = {
    "boxcar": surrogate.Boxcar,
    "triangle": surrogate.Triangle,
    "superspike": surrogate.SuperSpike,
    "atan": surrogate.ATan,
    "sigmoid": surrogate.Sigmoid,
}
# Keys that a layer takes under the same name.
_PASSED_ON = {"recurrent", "bias", "threshold", "reset", "learn"}
_PASSED_ON |= {"beta", "alpha", "rho", "kappa", "tau_u", "tau_w", "q"}


class Dense(nn.SequenceModule):
    """torch's own LSTM or GRU, as a baseline. It runs over the padding too, which the readout ignores."""

    def __init__(self, rnn: torch.nn.RNNBase) -> None:
        super().__init__()
        self.rnn = rnn

    def forward(
        self, x: Events | Tensor, state: Any = None, *, lengths: nn.Lengths = None
    ) -> tuple[Tensor, Any]:
        return self.rnn(x.to_dense() if isinstance(x, Events) else x, state)


def build_model(recipe: Recipe) -> nn.Sequential:
    """The hidden layers and a readout, with weights drawn from torch's generator.

    The recipe must list its classes, as the one in a run does.
    """
    settings, widths = recipe.model, widths_of(recipe)
    if not (task := recipe.task_for()).setup.names:
        raise ValueError(
            "expected the recipe to list data.classes or data.targets; fewfire.data.load finds them"
        )
    if (weights := count_weights(recipe)) > MAX_WEIGHTS:
        raise ValueError(
            f"layers of {widths} units need about {weights:,} weights, over the limit of "
            f"{MAX_WEIGHTS:,}; lower model.hidden, or pool the input with data.resize"
        )
    modules: list[torch.nn.Module] = []
    for inputs, units in itertools.pairwise(widths):
        modules.append(_hidden_layer(recipe, inputs, units))
        if settings.dropout and settings.cell not in FIRING:
            modules.append(torch.nn.Dropout(settings.dropout))
    return nn.Sequential(*modules, build_readout(settings, task.outputs, task.setup.per_step))


def build_readout(settings: ModelSettings, classes: int, per_step: bool = False) -> nn.Readout:
    if classes > MAX_CLASSES:
        raise ValueError(f"found {classes:,} classes, over the limit of {MAX_CLASSES:,}; check the labels")
    reduce = "none" if per_step else settings.readout
    return nn.Readout(settings.hidden[-1], classes, reduce=reduce, beta=settings.readout_beta, bias=True)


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
    return batch if recipe.train.device == "cpu" else Batch(*(part.to(recipe.train.device) for part in batch))


def _hidden_layer(recipe: Recipe, inputs: int, units: int) -> torch.nn.Module:
    settings, kind = recipe.model, _LAYERS[recipe.model.cell]
    options = {key: getattr(settings, key) for key in meanings(settings, settings.cell) if key in _PASSED_ON}
    if settings.cell in DELTA:
        return kind(inputs, units, track_activity=recipe.train.delta_penalty > 0, **options)
    if settings.cell not in FIRING:
        return Dense(kind(inputs, units))
    options |= {"dropout": settings.dropout, "cap": settings.cap or None}
    layer = kind(inputs, units, track_activity=recipe.train.rate_penalty > 0, **options)
    layer.surrogate = _surrogate(settings, layer.surrogate)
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


def widths_of(recipe: Recipe) -> list[int]:
    """Of the input and of each hidden layer."""
    return [recipe.data.inputs, *recipe.model.hidden]


def count_weights(recipe: Recipe, widening: float = 1) -> float:
    """About how many the hidden layers have, or would have if they were so many times wider."""
    settings = recipe.model
    recurrent, gates = settings.recurrent or settings.cell not in SPIKING, _GATES.get(settings.cell, 1)
    pairs = itertools.pairwise([recipe.data.inputs, *(widening * units for units in settings.hidden)])
    return sum((inputs + recurrent * units) * units * gates for inputs, units in pairs)


def label(model: nn.Sequential, name: str) -> str:
    module = model.get_submodule(name)
    return f"layer {name} ({type(getattr(module, 'rnn', module)).__name__})"
