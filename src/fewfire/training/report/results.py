"""Tests a finished model, counts its work, and writes `metrics.json` and `report.html`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch

import fewfire
from fewfire._atomic import write_atomically
from fewfire.data import Batch, Samples, Splits
from fewfire.nn import Profile
from fewfire.training.recipes.models import to_device
from fewfire.training.recipes.recipe import Recipe
from fewfire.training.report import page
from fewfire.training.runs import folders
from fewfire.training.runs.evaluation import in_batches
from fewfire.training.runs.run import Run

VERSION = 1
PROFILED_SAMPLES = 128  # More would steady the counts of operations, and take longer.
_SMALL_LOSS = 0.01  # Below it, three decimals would hide the progress of a regression.
PROFILED_STEPS = 1000  # Counting runs without recomputation, so it must not see long sequences.


def write(
    run: Run, splits: Splits, history: Sequence[Mapping[str, Any]], best_epoch: int, **more: Any
) -> None:
    test = run.evaluate(splits.test) if len(splits.test) else None
    shown = spread(splits.test if test else splits.train, PROFILED_SAMPLES)
    counted = count_operations(run, shown)
    layers = counted.to_dict()
    kept = history[best_epoch - 1]
    figures = [name.removeprefix("train_") for name in kept if name.startswith("train_")]
    tested = {"loss": test.loss, **test.metrics} if test else {}
    metrics = {
        **{f"test_{name}": tested.get(name) for name in figures},
        "test_interval": test and test.interval,
        **{f"validation_{name}": kept.get(f"validation_{name}") for name in figures},
        "task": run.task.kind,
        "sparsity": 1 - counted.forward.effective / counted.forward.dense,
        "best_epoch": best_epoch,
        "epochs": len(history),
        "training_seconds": sum(entry["seconds"] for entry in history),
        "samples": {name: len(getattr(splits, name)) for name in ("train", "validation", "test")},
        **({"edition": splits.edition} if splits.edition else {}),
        "parameters": sum(parameter.numel() for parameter in run.model.parameters()),
        "backend": list(layers.values())[-1]["backend"],
        "device": run.recipe.train.device,
        "threads": torch.get_num_threads(),
        "version": VERSION,
        "fewfire": fewfire.__version__,
        "torch": str(torch.__version__),
        **more,
        "classes": run.classes,
        "layers": layers,
        "history": history,
        "confusion": (test and test.confusion) or None,
        **(test.details if test else {}),
        "groups": test.groups if test else {},
    }
    entries = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in metrics.items())
    write_atomically(run.folder / folders.METRICS, "{\n" + ",\n".join(entries) + "\n}\n")
    example = to_device(cropped(shown.batch([0])), run.recipe)
    write_atomically(run.folder / folders.REPORT, page.render(run, metrics, example, shown))


def count_operations(run: Run, samples: Samples) -> Profile:
    """Runs forward and backward as training does, and changes nothing."""
    recipe = run.recipe.replace({"batch_size": 1}) if run.recipe.train.memory else run.recipe
    with fewfire.profile(run.model) as counted:
        for whole in in_batches(samples, recipe):
            batch = to_device(cropped(whole), run.recipe)
            outputs, _ = run.model(batch.x, lengths=batch.lengths)
            run.task.score(outputs, batch.labels).mean.backward()
    run.model.zero_grad()
    return counted


def spread(samples: Samples, most: int) -> Samples:
    """Evenly spaced samples, since a data set is often sorted by class."""
    count = min(len(samples), most)
    return samples.subset(k * len(samples) // count for k in range(count))


def cropped(batch: Batch) -> Batch:
    per_step = batch.labels.dim() - batch.labels.is_floating_point() == 2  # Numbers have an axis of columns.
    labels = batch.labels[:PROFILED_STEPS] if per_step else batch.labels
    return Batch(batch.x[:PROFILED_STEPS], batch.lengths.clamp(max=PROFILED_STEPS), labels)


def epoch_line(entry: Mapping[str, Any], recipe: Recipe) -> str:
    epochs, loss = recipe.train.epochs, entry["train_loss"]
    digits = ".3f" if abs(loss) >= _SMALL_LOSS else ".2e"
    parts = [f"epoch {entry['epoch']:{len(str(epochs))}}/{epochs}", f"loss {loss:{digits}}"]
    figures = page.followed(recipe, entry)
    for split in ("train", "validation") if "validation_loss" in entry else ("train",):
        values = {figure.title: figure.show(entry[f"{split}_{figure.name}"]) for figure in figures}
        if split == "train" and all(entry[f"train_{figure.name}"] is None for figure in figures):
            continue
        if len(values) == 1:
            parts.append(f"{split} {values[figures[0].title]:>6}")
        elif values:
            parts.append(" ".join([split, *(f"{title} {value}" for title, value in values.items())]))
        elif split == "validation":
            parts.append(f"validation loss {entry['validation_loss']:{digits}}")
    if rates := entry.get("firing_rates"):
        parts.append("firing " + " ".join(f"{rate:.1%}" for rate in rates.values()))
    return "  ".join([*parts, f"{entry['seconds']:.1f} s"])
