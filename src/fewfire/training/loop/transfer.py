"""Starts a run from another run's weights, and keeps chosen layers as they are."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fewfire import data, nn
from fewfire.training.recipes.models import label
from fewfire.training.recipes.recipe import Recipe
from fewfire.training.runs import storage
from fewfire.training.runs.run import read_model

# What a run learnt of its data, by the key that is empty until then.
# Weights only make sense on data that is scaled alike.
_OF_INPUTS = {"deviation": ("mean", "deviation"), "sensor": ("sensor",), "dt": ("dt",)}
_OF_INPUTS |= {"signal_deviation": ("signals", "signal_mean", "signal_deviation")}
_OF_TARGETS = ("target_mean", "target_deviation")
_SCALES = ("steps", "mean", "deviation", "signal_mean", "signal_deviation", *_OF_TARGETS, "target_type")


class Origin(NamedTuple):
    """The run that `train.start_from` names. Its task is not needed, and may be one that is unknown here."""

    folder: str
    weights: storage.Tensors
    values: dict[str, Any]  # Its recipe.

    @staticmethod
    def of(recipe: Recipe) -> "Origin | None":
        if not (folder := recipe.train.start_from):
            return None
        try:
            _, weights, info = read_model(Path(folder))
        except FileNotFoundError as error:
            raise FileNotFoundError(f"train.start_from: {error}") from None
        return Origin(folder, weights, info["recipe"])

    def scaled_alike(self, recipe: Recipe) -> Recipe:
        """With the scaling of the run's data, where the recipe would otherwise fit its own."""
        theirs, ours = self.values["data"], recipe.data.to_dict()
        if (kind := data.Settings(theirs["source"]).kind) != recipe.data.kind:
            raise ValueError(
                f"cannot start from {self.folder}, whose inputs were {kind}, not {recipe.data.kind}"
            )
        names = [name for key, each in _OF_INPUTS.items() if key in ours and not ours[key] for name in each]
        if (
            not recipe.train.new_head
            and not recipe.data.target_deviation
            and ours.get("targets") == theirs.get("targets")
        ):
            names += _OF_TARGETS
        taken = {
            name: theirs[name] for name in names if name in theirs and not (name == "signals" and ours[name])
        }
        # Another logger may have other names for the signals. One that both have must be the same input.
        new, old = ([name.lower() for name in each.get("signals", ())] for each in (ours, theirs))
        if new and (len(new) != len(old) or any(a != b and a in old for a, b in zip(new, old, strict=True))):
            raise ValueError(
                f"cannot start from {self.folder}, whose signals are {theirs.get('signals')}; expected as "
                f"many in that order, got {ours['signals']}"
            )
        return dataclasses.replace(recipe, data=dataclasses.replace(recipe.data, **taken))

    def load_into(self, model: nn.Sequential, recipe: Recipe) -> bool:
        """Copies the weights, and says whether the head's were among them."""
        ours, theirs = recipe.to_dict(), self.values
        # A key that the run left out, being older than it or having no use for it, was at its default.
        encoded = data.encoding_of(data.Settings(theirs["data"]["source"])) | theirs["data"]
        for name, value in data.encoding_of(recipe.data).items():
            if name not in _SCALES and encoded[name] != value:
                raise ValueError(
                    f"cannot start from {self.folder}, whose inputs were encoded with data.{name} = "
                    f"{encoded[name]!r}, not {value!r}"
                )
        alike = all(ours["data"].get(name) == theirs["data"].get(name) for name in ("classes", *_OF_TARGETS))
        head = max(map(_layer, self.weights))
        # The same classes may need another number of outputs, as a spotter has two more than a classifier.
        alike = alike and len(self.weights[f"{head}.bias"]) == recipe.task_for().outputs
        keeps_head = alike and not recipe.train.new_head
        wanted = {n: t for n, t in model.state_dict().items() if keeps_head or _layer(n) != len(model) - 1}
        found = {n: t for n, t in self.weights.items() if keeps_head or _layer(n) != head}
        for name in (*wanted, *found):
            shapes = [list(part[name].shape) if name in part else "none" for part in (found, wanted)]
            if shapes[0] != shapes[1]:
                changed = [k for k, v in theirs["model"].items() if ours["model"].get(k) != v]
                hint = f"; it has model.{changed[0]} = {theirs['model'][changed[0]]!r}" if changed else ""
                raise ValueError(
                    f"cannot start from {self.folder}: its {name} is {shapes[0]}, and this model's is "
                    f"{shapes[1]}{hint}"
                )
        model.load_state_dict(found, strict=keeps_head)
        return keeps_head


def _layer(name: str) -> int:
    return int(name.partition(".")[0])


def freeze(model: nn.Sequential, recipe: Recipe) -> None:
    for index in recipe.train.freeze:
        # Whoever names a pool or a dropout has counted the tables of the recipe, and means another layer.
        if index >= len(model) or not list(model[index].parameters()):
            layers = ", ".join(label(model, name) for name, _ in model.named_children())
            idle = ", which has no weights" * (index < len(model))
            raise ValueError(f"train.freeze names layer {index}{idle}, and the model has {layers}")
        model[index].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError(f"train.freeze = {list(recipe.train.freeze)} leaves nothing to train")


def start_training(model: nn.Sequential, recipe: Recipe) -> None:
    """Training mode, except that a frozen layer's batch norm keeps its statistics too."""
    model.train()
    for index in recipe.train.freeze:
        for module in model[index].modules():
            if isinstance(module, torch.nn.BatchNorm1d):
                module.eval()
