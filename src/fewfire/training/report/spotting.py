"""Draws what a spotter's threshold trades."""

from collections.abc import Mapping
from typing import Any

from fewfire.training.report.drawing import PLOT, image


def drawn(metrics: Mapping[str, Any]) -> dict[str, str]:
    """Images by their descriptions; none for another task."""
    if "curve" not in metrics or metrics.get("test_hits") is None:
        return {}
    return {
        "hits against false alarms an hour": image(PLOT, _against_false_alarms, metrics),
        "hits and other words by threshold": image(PLOT, _by_threshold, metrics),
    }


def _against_false_alarms(metrics: Mapping[str, Any], *, ax: Any) -> None:
    for name, label in ("false_alarms", "of every kind"), ("noise_alarms", "in noise alone"):
        (line,) = ax.plot(metrics["curve"][name], metrics["curve"]["hits"], label=label)
        ax.plot(metrics[f"test_{name}"], metrics["test_hits"], "o", color=line.get_color(), clip_on=False)
    ax.set_xscale("symlog", linthresh=1)
    ax.xaxis.set_major_formatter("{x:g}")
    _finish(ax, xlabel="false alarms an hour", ylabel="hits", xlim=(0, None))


def _by_threshold(metrics: Mapping[str, Any], *, ax: Any) -> None:
    for name in "hits", "other_words":
        if (chosen := metrics[f"test_{name}"]) is not None:
            (line,) = ax.plot(
                metrics["curve"]["threshold"], metrics["curve"][name], label=name.replace("_", " ")
            )
            ax.plot(metrics["test_threshold"], chosen, "o", color=line.get_color(), clip_on=False)
    _finish(ax, xlabel="threshold", ylabel="reported", xlim=(0, 1))


def _finish(ax: Any, **labels: Any) -> None:
    ax.set(ylim=(0, 1), **labels)
    ax.yaxis.set_major_formatter("{x:.0%}")
    ax.legend(frameon=False)
