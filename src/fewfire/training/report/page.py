"""Renders a run as one HTML page that needs no other file."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fewfire import engine, nn
from fewfire.data import Batch
from fewfire.events import Events
from fewfire.training import plots
from fewfire.training.recipes.models import label
from fewfire.training.runs.run import Run

_PLOT = (3.4, 2.6)  # Inches, such that three plots fill the page's width.
_INCHES_A_CLASS, _INCHES_A_LAYER, _LARGEST_MATRIX = 0.14, 0.5, 8
_STYLE: Any = {
    "svg.fonttype": "none",  # The browser sets the text, and has glyphs for every script.
    "svg.hashsalt": "fewfire",  # Without it, the identifiers in an SVG differ each time.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def render(run: Run, metrics: Mapping[str, Any], example: Batch, example_name: str) -> str:
    import jinja2

    history, layers, confusion = metrics["history"], metrics["layers"], metrics["confusion"]
    fires = any(layer["firing_rate"] is not None for layer in layers.values())
    curves = ["accuracy", "loss", *(["firing_rates"] if history[0].get("firing_rates") else [])]
    bars = [*([plots.activity] if fires else []), plots.operations]
    side = min(_PLOT[0] + _INCHES_A_CLASS * len(run.classes), _LARGEST_MATRIX)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"percent": "{:.1%}".format, "whole": "{:,.0f}".format}
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    return template.render(
        name=run.folder.absolute().name,
        recipe=run.recipe,
        metrics=metrics,
        curves={name: _image(_PLOT, plots.learning_curves, history, name) for name in curves},
        confusion=confusion and _image((side, side), plots.confusion_matrix, confusion, run.classes),
        bars={plot.__name__: _image((5, 1.2 + _INCHES_A_LAYER * len(layers)), plot, layers) for plot in bars},
        rasters={name: _image(_PLOT, plots.raster, x) for name, x in _traffic(run, example).items()},
        example={"name": example_name, "label": run.classes[int(example.labels[0])]},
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
                events = sent.get(layer)
                traffic[label(run.model, name)] = x if events is None else events
    finally:
        engine.observers.remove(observe)
    return traffic


def _image(inches: tuple[float, float], plot: Callable[..., Any], *arguments: Any) -> str:
    """An SVG address for an <img>, in which a browser runs nothing."""
    from matplotlib import style
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import TightLayoutEngine

    content = io.BytesIO()
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(inches)
        plot(*arguments, ax=figure.subplots())
        # A figure that lays itself out is measured twice and drawn twice.
        TightLayoutEngine(pad=0.4).execute(figure)
        figure.savefig(content, format="svg", dpi=200, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(content.getvalue()).decode()
