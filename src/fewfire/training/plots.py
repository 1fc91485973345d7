"""The report's plots, for notebooks. Each draws on `ax`, or on a new pyplot figure, and returns the axes."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from fewfire.connections import Delays
from fewfire.events import Events, lists
from fewfire.nn import Layer, Profile
from fewfire.tasks import KINDS, Figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "activity",
    "activity_maps",
    "confusion_matrix",
    "delays",
    "dynamics",
    "learning_curves",
    "operations",
    "prediction",
    "raster",
    "timeline",
]

_BLUE, _ORANGE, _GREY = "#1f63b5", "#d9730d", "#c3c9d1"
# Beyond these, a confusion matrix has no room for the classes' names, for the counts, or for a whole name.
_MOST_NAMES, _MOST_COUNTS, _LONGEST_NAME = 40, 20, 24
_WIDEST_LINEAR_RANGE = 100  # A loss that falls by more lies flat on a linear axis for most of the run.
_FIGURES = {figure.name: figure for task in KINDS.values() for figure in task.figures}
_MOST_MAPS = 16  # More tiles would be too small to read.
Layers = Profile | Mapping[str, Mapping[str, Any]]


def learning_curves(
    history: Sequence[Mapping[str, Any]], metric: str | Figure = "accuracy", *, ax: Axes | None = None
) -> Axes:
    """Draws one figure of a run against the epochs, for training and validation.

    Args:
        history: `run.metrics["history"]`.
        metric: "loss", "firing_rates", or one of the task's figures, such as "accuracy".
        ax: The Matplotlib axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Example:
        >>> history = ff.training.load_run("runs/digits").metrics["history"]
        >>> ax = ff.training.plots.learning_curves(history, "loss")
    """
    figure = metric if isinstance(metric, Figure) else _FIGURES.get(metric, Figure(metric, metric))
    known = [
        "firing_rates",
        *(name.removeprefix("train_") for name in history[0] if name.startswith("train_")),
    ]
    if (metric := figure.name) not in known:
        raise ValueError(f"expected the metric to be one of {known}, got {metric!r}")
    ax, epochs = _axes(ax), [entry["epoch"] for entry in history]
    if metric == "firing_rates":
        curves = {f"layer {name}": [entry[metric][name] for entry in history] for name in history[0][metric]}
    else:
        splits = [
            split
            for split in ("train", "validation")
            if any(e.get(f"{split}_{metric}") is not None for e in history)
        ]
        curves = {split: [entry[f"{split}_{metric}"] for entry in history] for split in splits}
    for index, (name, values) in enumerate(curves.items()):
        colour = (_BLUE, _ORANGE)[index] if len(curves) <= 2 else None
        ax.plot(epochs, values, label=name, color=colour, marker="." if len(epochs) <= 30 else "")
    ax.set(xlabel="epoch", ylabel=figure.title.replace("_rates", " rate"))
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    if metric in ("loss", "firing_rates"):
        every = [value for values in curves.values() for value in values] or [0]
        if metric == "loss" and 0 < min(every) < max(every) / _WIDEST_LINEAR_RANGE:
            ax.set_yscale("log")
        elif min(every) >= 0:
            ax.set_ylim(0, 1.1 * max(every) or 1)
    if metric == "firing_rates" or "%" in figure.format:
        ax.yaxis.set_major_formatter(_percent)
    if curves:
        ax.legend(frameon=False, loc="lower right" if figure.higher and metric != "loss" else "upper right")
    return ax


def confusion_matrix(
    confusion: Sequence[Sequence[int]], classes: Sequence[str], *, ax: Axes | None = None
) -> Axes:
    """Draws a confusion matrix. Rows are true classes, and each is shaded by its own total.

    Args:
        confusion: The `[classes, classes]` counts, such as those of an `Evaluation`.
        classes: The names of the classes.
        ax: The Matplotlib axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Example:
        >>> ax = ff.training.plots.confusion_matrix([[9, 1], [2, 8]], ["no", "yes"])
    """
    ax, counts = _axes(ax), np.asarray(confusion)
    if counts.shape != (len(classes),) * 2:
        raise ValueError(f"expected {len(classes)} x {len(classes)} counts, got {list(counts.shape)}")
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    # The square root darkens small shares, so that a rare error can be seen.
    ax.imshow(np.sqrt(shares), cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    ax.set(xlabel="predicted", ylabel="true")
    if len(classes) <= _MOST_NAMES:
        names = [_short(name) for name in classes]
        style: dict[str, Any] = {"parse_math": False, "fontsize": "small" if len(names) > 12 else None}
        ax.set_xticks(range(len(names)), names, rotation=90 * (max(map(len, names)) > 2), **style)
        ax.set_yticks(range(len(names)), names, **style)
    if len(classes) <= _MOST_COUNTS:
        for row, column in zip(*counts.nonzero(), strict=True):
            colour = "white" if shares[row, column] > 0.35 else "black"
            ax.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, size=8)
    return ax


def prediction(predicted: Tensor, target: Tensor, *, per_step: bool = True, ax: Axes | None = None) -> Axes:
    """Draws one column of predicted numbers beside its target.

    Args:
        predicted: A vector with a number for each step or recording.
        target: A vector of the same length.
        per_step: Whether to draw both against the steps. Otherwise each recording is a dot, with its
            prediction against its target.
        ax: The Matplotlib axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Example:
        >>> target = torch.linspace(0, 10, 100).sin()
        >>> ax = ff.training.plots.prediction(0.9 * target, target)
    """
    if predicted.dim() != 1 or predicted.shape != target.shape:
        raise ValueError(
            f"expected two vectors of one length, got {list(predicted.shape)} and {list(target.shape)}"
        )
    ax, guessed, true = _axes(ax), predicted.numpy(force=True), target.numpy(force=True)
    if not per_step:
        ax.axline((float(guessed[0]),) * 2, slope=1, color=_GREY)
        ax.plot(true, guessed, ".", color=_BLUE)
        ax.set(xlabel="target", ylabel="predicted")
        return ax
    ax.plot(true, color=_GREY, lw=3, label="target")
    ax.plot(guessed, color=_BLUE, lw=1, label="predicted")
    ax.set(xlabel="step")
    ax.margins(x=0)
    ax.legend(frameon=False, ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
    return ax


def timeline(predicted: Tensor, target: Tensor, classes: Sequence[str], *, ax: Axes | None = None) -> Axes:
    """Draws each step's predicted class over its true one.

    Args:
        predicted: The index of a class for each step, `[T]`.
        target: The true indices, `[T]`. A missing one is negative.
        classes: The names of the classes.
        ax: The Matplotlib axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Example:
        >>> predicted, target = torch.tensor([0, 0, 0, 1]), torch.tensor([0, 0, 1, 1])
        >>> ax = ff.training.plots.timeline(predicted, target, ["sit", "walk"])
    """
    if predicted.dim() != 1 or predicted.shape != target.shape:
        raise ValueError(
            f"expected two vectors of one length, got {list(predicted.shape)} and {list(target.shape)}"
        )
    ax, guessed, true = _axes(ax), predicted.numpy(force=True), target.numpy(force=True)
    present = np.unique(np.concatenate([guessed, true[true >= 0]]))
    for labels, colour, height, name in [(true, _GREY, 0.8, "target"), (guessed, _BLUE, 0.3, "predicted")]:
        starts = np.flatnonzero(np.diff(labels, prepend=labels[0] - 1))
        widths, kept = np.diff(starts, append=len(labels)), labels[starts] >= 0
        rows = np.searchsorted(present, labels[starts[kept]])
        for row in np.unique(rows):
            runs = list(zip(starts[kept][rows == row], widths[kept][rows == row], strict=True))
            ax.broken_barh(runs, (row - height / 2, height), color=colour, lw=0.3, label=name)
            name = ""  # One entry in the legend for all rows.
    if len(present) <= _MOST_NAMES:
        ax.set_yticks(range(len(present)), [_short(classes[k]) for k in present], parse_math=False)
    ax.set(xlabel="step", xlim=(0, len(true)))
    ax.invert_yaxis()
    ax.legend(frameon=False, ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
    return ax


def raster(x: Events | Tensor, sample: int = 0, *, ax: Axes | None = None) -> Axes:
    """Draws one sample, with a dot for each event, which is orange if it is negative.

    Args:
        x: `Events` of `[T, B, N]`. A dense tensor is drawn as an image.
        sample: The sample's place in the batch.
        ax: The Matplotlib axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Example:
        >>> ax = ff.training.plots.raster(ff.Events.from_dense(torch.rand(50, 1, 8) < 0.2))
    """
    if len(x.shape) != 3 or not 0 <= sample < x.shape[1]:
        raise ValueError(f"expected [steps, batch, units] with a sample {sample}, got {list(x.shape)}")
    ax, (steps, _, units) = _axes(ax), x.shape
    x = x[:, sample : sample + 1].detach().to("cpu")
    if isinstance(x, Events):
        entries = lists(x)
        sent = entries.values != 0
        times, sources, values = (
            part[sent].numpy() for part in (entries.rows(), entries.indices, entries.values)
        )
        size = float(np.clip(160 / np.sqrt(len(times) + 1), 1.2, 4))  # More dots are smaller, or they merge.
        for chosen, colour in [(values > 0, _BLUE), (values < 0, _ORANGE)]:
            ax.plot(times[chosen], sources[chosen], ".", color=colour, ms=size, mew=0, rasterized=True)
    else:
        ax.imshow(x[:, 0].T.float().numpy(), aspect="auto", origin="lower", interpolation="nearest")
    ax.set(xlabel="step", ylabel="unit", xlim=(-0.5, steps - 0.5), ylim=(-0.5, units - 0.5))
    return ax


def activity_maps(
    x: Events | Tensor, shape: Sequence[int], sample: int = 0, *, ax: Axes | None = None
) -> Axes:
    """Draws one sample summed over time, with a tile for each channel.

    Of more than 16 maps it shows the most active. Channels of one row, as a `Conv1d` has, make one image.

    Args:
        x: `Events` or a tensor of `[T, B, N]`.
        shape: How the units lie, such as the `out_shape` of the layer that sent them.
        sample: The sample's place in the batch.
        ax: The Matplotlib axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Example:
        >>> ax = ff.training.plots.activity_maps(torch.rand(5, 1, 256), (4, 8, 8))
    """
    if len(x.shape) != 3 or not 0 <= sample < x.shape[1]:
        raise ValueError(f"expected [steps, batch, units] with a sample {sample}, got {list(x.shape)}")
    if len(shape) not in (2, 3) or math.prod(shape) != x.shape[2]:
        raise ValueError(
            f"expected a shape of channels and places with {x.shape[2]} units, got {tuple(shape)}"
        )
    ax, totals = _axes(ax), x[:, sample : sample + 1].detach().to("cpu").sum((0, 1)).reshape(*shape).numpy()
    if len(shape) == 2:
        picture = totals
        ax.set(xlabel="place", ylabel="channel")
    else:
        shown = np.sort(np.argsort(-np.abs(totals).sum((1, 2)), kind="stable")[:_MOST_MAPS])
        columns, (height, width) = math.ceil(math.sqrt(len(shown))), shape[1:]
        # What stays NaN is not drawn, and so parts the tiles.
        picture = np.full(
            (math.ceil(len(shown) / columns) * (height + 1) - 1, columns * (width + 1) - 1), np.nan
        )
        for tile, channel in enumerate(shown):
            top, left = tile // columns * (height + 1), tile % columns * (width + 1)
            picture[top : top + height, left : left + width] = totals[channel]
        ax.set(xticks=[], yticks=[], xlabel=f"{len(shown)} of {shape[0]} channels, each {height} x {width}")
        ax.set_frame_on(False)
    drawn = ax.imshow(picture, aspect="auto" if len(shape) == 2 else "equal", interpolation="nearest")
    ax.figure.colorbar(drawn, ax=ax, label="sum over time")
    return ax


def delays(layer: Layer, role: str = "input", *, ax: Axes | None = None) -> Axes:
    """Draws how a layer's delays lie, by their number and by the weight that they carry.

    Args:
        layer: A layer with `fewfire.connections.Delays`.
        role: Which of its connections to draw, "input" or "recurrent".
        ax: The Matplotlib axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Example:
        >>> ax = ff.training.plots.delays(ff.nn.LIF(ff.connections.Delays(8, longest=24), 16))
    """
    if not isinstance(connection := getattr(layer, f"{role}_connection", None), Delays):
        raise ValueError(f"expected a layer whose {role} connection is Delays, got {connection}")
    delay, weight = (getattr(layer, f"{role}_{name}").detach().cpu().double() for name in ("delay", "weight"))
    sizes = weight.abs() if delay.dim() == 2 else weight.abs().sum(1)
    ax, steps = _axes(ax), delay.clamp(0, connection.longest).flatten().numpy()
    edges = np.arange(connection.longest + 2) - 0.5
    counts, carried = (np.histogram(steps, edges, weights=w)[0] for w in (None, sizes.flatten().numpy()))
    ax.stairs(counts / counts.sum(), edges, fill=True, color=_GREY, label=f"of {connection.per}s")
    ax.stairs(carried / (carried.sum() or 1), edges, color=_BLUE, linewidth=1.5, label="of weight")
    ax.set(xlabel="delay in steps", ylabel="share")
    ax.locator_params(axis="x", integer=True)
    ax.yaxis.set_major_formatter(_percent)
    ax.legend(frameon=False, ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
    return ax


def dynamics(
    spikes: Events | Tensor,
    traces: Mapping[str, Tensor],
    units: Sequence[int] = (0,),
    sample: int = 0,
    *,
    axes: Sequence[Axes] | None = None,
) -> list[Axes]:
    """Draws one sample's raster, the traces of some units, and any gradients, on one time axis.

    Args:
        spikes: A layer's output, `[T, B, N]`.
        traces: Its `[T, B, N]` traces by name. Each gets a panel. Those that have a `grad` share a last one,
            of its norm over all units at each step, on a log scale.
        units: The neurons to draw. Their events take their colours in the raster.
        sample: The sample's place in the batch.
        axes: Matplotlib axes for each panel. The default is a new figure.

    Returns:
        The axes, from the top down.

    Example:
        >>> spikes, traces, _ = ff.nn.LIF(8, 16).trace(torch.rand(20, 1, 8))
        >>> raster, potentials = ff.training.plots.dynamics(spikes, traces, units=[3, 7])
    """
    for name, trace in traces.items():
        if not isinstance(trace, Tensor):
            raise TypeError(f"expected one layer's traces, such as traces[{name!r}], got those of a model")
        if trace.dim() != 3 or len(trace) != len(spikes) or not 0 <= sample < trace.shape[1]:
            raise ValueError(
                f"expected {name!r} as [{len(spikes)}, batch, units] with a sample {sample}, "
                f"got {list(trace.shape)}"
            )
        if not all(0 <= unit < trace.shape[2] for unit in units):
            raise ValueError(f"expected units from 0 to {trace.shape[2] - 1}, got {list(units)}")
    with warnings.catch_warnings(action="ignore"):  # Torch warns of a missing gradient that is no leaf's.
        gradients = {name: trace.grad for name, trace in traces.items() if trace.grad is not None}
    count = 1 + len(traces) + bool(gradients)
    if axes is None:
        from matplotlib import pyplot

        axes = list(
            pyplot.subplots(count, figsize=(8, 1 + 1.5 * count), squeeze=False, layout="constrained")[1].flat
        )
    if len(axes) != count:
        raise ValueError(f"expected {count} axes, one for each panel, got {len(axes)}")

    for line in raster(spikes, sample, ax=axes[0]).lines:
        line.set_color(_GREY)
    sent = spikes[:, sample].numpy(force=True) != 0
    for k, unit in enumerate(units):
        if isinstance(spikes, Events) and unit < sent.shape[1]:
            steps = np.flatnonzero(sent[:, unit])
            axes[0].plot(steps, np.full(len(steps), unit), "|", color=f"C{k}")
        for ax, (name, trace) in zip(axes[1:], traces.items(), strict=False):
            ax.plot(
                trace[:, sample, unit].double().numpy(force=True), color=f"C{k}", lw=1, label=f"unit {unit}"
            )
            ax.set_ylabel(name, parse_math=False)
    for k, (name, gradient) in enumerate(gradients.items()):
        sizes = gradient[:, sample].cpu().double().norm(dim=1).numpy(force=True)
        style = ("-", "--", ":", "-.")[k % 4]
        axes[-1].plot(np.where(sizes > 0, sizes, np.nan), style, color="black", lw=1, label=name)
        axes[-1].set(ylabel="gradient norm", yscale="log")
    for ax in axes[1:]:
        ax.sharex(axes[0])
        if ax.lines and (ax is axes[1] or (gradients and ax is axes[-1])):
            ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    for ax in axes:
        ax.set_xlabel("step" if ax is axes[-1] else "")
        ax.tick_params(labelbottom=ax is axes[-1])
    return list(axes)


def activity(layers: Layers, *, ax: Axes | None = None) -> Axes:
    """Draws the firing rate and the listed share of each layer.

    Args:
        layers: The result of `fewfire.profile`, or `run.metrics["layers"]`.
        ax: The Matplotlib axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Example:
        >>> ax = ff.training.plots.activity(ff.training.load_run("runs/digits").metrics["layers"])
    """
    firing = {name: layer for name, layer in _labelled(layers).items() if layer["firing_rate"] is not None}
    bars = {name: (layer["listed_share"], layer["firing_rate"]) for name, layer in firing.items()}
    ax = _paired_bars(_axes(ax), bars, ("listed for a gradient", "firing"), "{:.1%}")
    ax.set_xlabel("share of units in a step")
    ax.xaxis.set_major_formatter(_percent)
    return ax


def operations(layers: Layers, *, ax: Axes | None = None) -> Axes:
    """Draws the operations that each layer did beside a dense layer's, forward and backward together.

    Args:
        layers: The result of `fewfire.profile`, or `run.metrics["layers"]`.
        ax: The Matplotlib axes to draw on. The default is a new figure.

    Returns:
        The axes.

    Example:
        >>> ax = ff.training.plots.operations(ff.training.load_run("runs/digits").metrics["layers"])
    """
    bars = {}
    for name, layer in _labelled(layers).items():
        ways, steps = (layer["forward"], layer["backward"]), max(layer["steps"], 1)
        done = sum(way["accumulates"] + way["multiply_accumulates"] for way in ways)
        bars[name] = (sum(way["dense"] for way in ways) / steps, done / steps)
    ax = _paired_bars(_axes(ax), bars, ("dense", "done"), "{:,.0f}")
    ax.set_xlabel("operations for one step of one sample")
    ax.xaxis.set_major_formatter("{x:,.0f}")
    return ax


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def _labelled(layers: Layers) -> dict[str, Mapping[str, Any]]:
    counts = layers.to_dict() if isinstance(layers, Profile) else layers
    return {f"{name} {layer['kind']}".strip(): layer for name, layer in counts.items()}


def _paired_bars(
    ax: Axes, bars: Mapping[str, tuple[float, float]], names: tuple[str, str], form: str
) -> Axes:
    places = np.arange(len(bars))
    for side, colour in enumerate((_GREY, _BLUE)):
        values = [pair[side] for pair in bars.values()]
        drawn = ax.barh(places + 0.38 * side - 0.19, values, 0.36, color=colour, label=names[side])
        ax.bar_label(drawn, [form.format(value) for value in values], padding=3, size=8)
    ax.set_yticks(places, list(bars), parse_math=False)
    ax.locator_params(axis="x", nbins=4)
    ax.margins(x=0.2)
    ax.invert_yaxis()
    ax.legend(frameon=False, ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
    return ax


def _percent(value: float, _: Any) -> str:
    return f"{round(100 * value, 4):g}%"


def _short(name: str) -> str:
    name = "".join(character if character.isprintable() else " " for character in name)
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "\u2026"
