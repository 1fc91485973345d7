"""Tests a finished model, counts its work, and writes `metrics.json` and `report.html`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.functional import cross_entropy

import fewfire
from fewfire._atomic import write_atomically
from fewfire.data import Batch, Samples, Splits
from fewfire.nn import Profile
from fewfire.training.recipes.models import to_device
from fewfire.training.report import page
from fewfire.training.runs import folders
from fewfire.training.runs.run import Run, in_batches

VERSION = 1
PROFILED_SAMPLES = 128  # More would steady the counts of operations, and take longer.
PROFILED_STEPS = 1000  # Counting runs without recomputation, so it must not see long sequences.


def write(
    run: Run, splits: Splits, history: Sequence[Mapping[str, Any]], best_epoch: int, **more: Any
) -> None:
    test = run.evaluate(splits.test) if len(splits.test) else None
    shown = spread(splits.test if test else splits.train, PROFILED_SAMPLES)
    counted = count_operations(run, shown)
    layers = counted.to_dict()
    metrics = {
        "test_accuracy": test and test.accuracy,
        "test_loss": test and test.loss,
        "test_interval": test and test.interval,
        "validation_accuracy": history[best_epoch - 1].get("validation_accuracy"),
        "sparsity": 1 - counted.forward.effective / counted.forward.dense,
        "best_epoch": best_epoch,
        "epochs": len(history),
        "training_seconds": sum(entry["seconds"] for entry in history),
        "samples": {name: len(getattr(splits, name)) for name in ("train", "validation", "test")},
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
        "confusion": test and test.confusion,
        "groups": test.groups if test else {},
    }
    entries = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in metrics.items())
    write_atomically(run.folder / folders.METRICS, "{\n" + ",\n".join(entries) + "\n}\n")
    example = to_device(cropped(shown.batch([0])), run.recipe)
    write_atomically(run.folder / folders.REPORT, page.render(run, metrics, example, shown.names[0]))


def count_operations(run: Run, samples: Samples) -> Profile:
    """Runs forward and backward as training does, and changes nothing."""
    recipe = run.recipe.replace({"batch_size": 1}) if run.recipe.train.memory else run.recipe
    with fewfire.profile(run.model) as counted:
        for whole in in_batches(samples, recipe):
            batch = to_device(cropped(whole), run.recipe)
            logits, _ = run.model(batch.x, lengths=batch.lengths)
            cross_entropy(logits, batch.labels).backward()
    run.model.zero_grad()
    return counted


def spread(samples: Samples, most: int) -> Samples:
    """Evenly spaced samples, since a data set is often sorted by class."""
    count = min(len(samples), most)
    return samples.subset(k * len(samples) // count for k in range(count))


def cropped(batch: Batch) -> Batch:
    return Batch(batch.x[:PROFILED_STEPS], batch.lengths.clamp(max=PROFILED_STEPS), batch.labels)


def epoch_line(entry: Mapping[str, Any], epochs: int) -> str:
    parts = [
        f"epoch {entry['epoch']:{len(str(epochs))}}/{epochs}",
        f"loss {entry['train_loss']:.3f}",
        f"train {entry['train_accuracy']:6.1%}",
    ]
    if "validation_accuracy" in entry:
        parts.append(f"validation {entry['validation_accuracy']:6.1%}")
    if rates := entry.get("firing_rates"):
        parts.append("firing " + " ".join(f"{rate:.1%}" for rate in rates.values()))
    return "  ".join([*parts, f"{entry['seconds']:.1f} s"])
