"""Renders a run as one HTML page that needs no other file."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fewfire import engine, nn
from fewfire.data import Batch, Samples
from fewfire.events import Events
from fewfire.tasks import Figure
from fewfire.training import plots
from fewfire.training.recipes.models import label
from fewfire.training.recipes.recipe import Recipe
from fewfire.training.recipes.wiring import outline
from fewfire.training.report import layer_plots, predictions, spotting
from fewfire.training.report.drawing import PLOT, fill, image
from fewfire.training.runs.run import Run

_INCHES_A_CLASS, _INCHES_A_LAYER, _LARGEST_MATRIX = 0.14, 0.5, 8


def followed(recipe: Recipe, entry: Mapping[str, Any]) -> list[Figure]:
    """The figures to show of each epoch: the task's headlines, and the one that chooses the epoch kept."""
    metrics = {name.removeprefix("train_"): v for name, v in entry.items() if name.startswith("train_")}
    del metrics["loss"]
    headlines = [figure for figure in recipe.task.shown(metrics) if figure.headline]
    return headlines + [f for f in recipe.task.figures if f.name == recipe.train.keep and not f.headline]


def render(run: Run, metrics: Mapping[str, Any], example: Batch, shown: Samples) -> str:
    """`shown` are the samples to draw from, and `example` is the start of the first."""
    history, layers, confusion = metrics["history"], metrics["layers"], metrics["confusion"]
    fires = any(layer["firing_rate"] is not None for layer in layers.values())
    headlines = followed(run.recipe, history[0])
    curves = [*headlines, "loss", *(["firing_rates"] if history[0].get("firing_rates") else [])]
    bars = [*([plots.activity] if fires else []), plots.operations]
    side = min(PLOT[0] + _INCHES_A_CLASS * len(run.classes), _LARGEST_MATRIX)
    tested = {name.removeprefix("test_"): v for name, v in metrics.items() if name.startswith("test_")}
    traffic = _traffic(run, example)
    has_class = run.task.reads == "class"
    return fill(
        "page.html",
        name=run.folder.absolute().name,
        recipe=run.recipe,
        task=run.task,
        outline=outline(run.recipe, run.task.outputs),
        metrics=metrics,
        figures=run.task.shown({name: v for name, v in tested.items() if name not in ("loss", "interval")}),
        headlines=[figure for figure in headlines if figure.headline],
        curves={
            getattr(each, "title", each): image(PLOT, plots.learning_curves, history, each) for each in curves
        },
        confusion=confusion and image((side, side), plots.confusion_matrix, confusion, run.classes),
        spotting=spotting.drawn(metrics),
        predictions=predictions.drawn(run, shown),
        bars={plot.__name__: image((5, 1.2 + _INCHES_A_LAYER * len(layers)), plot, layers) for plot in bars},
        rasters={name: image(PLOT, plots.raster, x) for name, x in traffic.items()},
        maps=layer_plots.maps(run, traffic),
        delays=layer_plots.delays(run),
        example={"name": shown.names[0], "label": has_class and run.classes[int(example.labels[0])]},
    )


@torch.no_grad()
def _traffic(run: Run, example: Batch) -> dict[str, Events | Tensor]:
    """The input, and what each hidden layer sends. A Delta layer's events are not in its output."""
    sent: dict[object, Events | None] = {}

    def observe(backend: str, call: engine.Call, result: engine.Result) -> None:
        sent[nn.module_and_pass(call.owner)[0]] = result.events

    x, traffic = example.x, {"input": example.x}
    engine.observers.append(observe)
    try:
        for name, layer in list(run.model.named_children())[:-1]:
            if isinstance(layer, nn.SequenceModule):
                x, _ = layer(x)
                events = None if getattr(layer, "bidirectional", False) else sent.get(layer)
                traffic[label(run.model, name)] = x if events is None else events
    finally:
        engine.observers.remove(observe)
    return traffic
