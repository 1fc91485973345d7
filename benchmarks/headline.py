"""The README's picture: how many times as fast as the fastest peer a training step is."""

import json

from matplotlib.figure import Figure

from benchmarks.speed import RESULTS, tables


def _beside_peers(group, **wanted):
    return tables.speedup(next(row for row in tables.rows(group) if wanted.items() <= row.items()))


def _stored(name, row):
    return json.loads(RESULTS.with_stem(name).read_text())["tables"][0][row]["Against the fastest"]["median"]


def speedups():
    return {
        "Recurrent LIF, 700-256-256": _beside_peers("spiking", name="700-256-256 recurrent LIF", batch=64),
        "Feed-forward LIF, 2312-978-978-976": _beside_peers("spiking", name="2312-978-978-976 LIF"),
        "Convolutions, 34 x 34, 32 channels": _stored("conv", 0),
        "Convolutions, 128 x 128, 128 channels": _stored("conv", 2),
        "Learned delays, 140-256-256-20": _stored("delays", -1),
        "Delta LSTM, 256 units, 90% sparse": _beside_peers("delta", name="LSTM 256-256", batch=32),
    }


def plot(path):
    figure, found = Figure(figsize=(7.5, 2.5), layout="constrained"), speedups()
    axes = figure.subplots()
    bars = axes.barh(list(found), list(found.values()), height=0.62, color="#d9622b")
    axes.bar_label(bars, fmt="{:.1f}x", padding=4)
    axes.axvline(1, color="#333333", linewidth=1)
    axes.set(xlabel="Speed of a training step, where the fastest dense peer has 1", xmargin=0.08)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    figure.savefig(path, dpi=110)
