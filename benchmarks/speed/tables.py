"""The tables and the plot of the stored results of `speed`."""

import json

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.speed import RESULTS

GROUPS = json.loads(RESULTS.read_text())["groups"]
STAGES = {
    "Forward": ["add_rows", "forward_steps"],
    "Time loop, backward": ["backward_steps"],
    "Input's gradient": ["dot_rows", "dot_all_rows"],
    "Weight gradients": ["add_gradient_rows"],
    "Lists and packing": [
        "read_nonzeros",
        "replay_listed",
        "replay_nonzeros",
        "sort_by_source",
        "drop",
        "pack",
    ],
}


def rows(group):
    return GROUPS[group]["rows"]


def table(head, body):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [head, ["---"] * len(head), *body])


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def spread(ms, scale=1):
    median, low, high = (number(ms[key] * scale) for key in ("median", "low", "high"))
    return f"{median} ({low}-{high})"


def fastest_peer(row):
    return min((name for name in row["ms"] if name != "fewfire"), key=lambda name: row["ms"][name]["median"])


def speedup(row):
    return row["ms"][fastest_peer(row)]["median"] / row["ms"]["fewfire"]["median"]


def ratio(row):
    return f"**{speedup(row):.1f}x**"


def beside_fastest(row):
    peer = fastest_peer(row)
    return spread(row["ms"]["fewfire"]), f"{spread(row['ms'][peer])}, {peer}", ratio(row)


def network(row):
    return row["name"] + ", cut-off" * (row["surrogate"] == "cutoff") + ", batch 1" * (row["batch"] == 1)


def activity(row):
    return f"{row['firing']:.1%}, {row['listed']:.0%}"


def machine():
    described = {json.dumps(group["machine"]) for group in GROUPS.values()}
    text = "{processor}, {threads} threads; Python {python}, torch {torch}, llvmlite {llvmlite}, JAX {jax}, "
    text += "snnTorch {snntorch}, SpikingJelly {spikingjelly}."
    return "\n".join(text.format(**json.loads(each)) for each in sorted(described))


def spiking():
    contenders = list(rows("spiking")[0]["ms"])
    return table(
        ["Network", "Steps, batch, input", "Firing, listed", *contenders, "Against the fastest"],
        [
            [network(row), f"{row['steps']}, {row['batch']}, {row['input_rate']:.1%}", activity(row)]
            + [spread(row["ms"][name]) if name in row["ms"] else "-" for name in contenders]
            + [ratio(row)]
            for row in rows("spiking")
        ],
    )


def ceiling():
    body = []
    for row in rows("spiking"):
        shares = [sum(row["kernels"].get(kernel, 0) for kernel in kernels) for kernels in STAGES.values()]
        reached = row["operations"] / row["ms"]["fewfire"]["median"] * 1e3 / row["ceiling"]
        counts = f"{row['operations'] / 1e9:.3g} G", f"{row['ceiling'] / 1e9:.0f} G/s"
        body.append(
            [network(row), *counts, *(f"{share:.0%}" for share in (reached, *shares, 1 - sum(shares)))]
        )
    return table(["Network", "Operations", "Ceiling", "Reached", *STAGES, "Python, torch and waiting"], body)


def dense():
    return table(
        ["Network", "Case", "Firing, listed", "fewfire", "Fastest peer", "Ratio"],
        [
            [network(row), case, activity(row), *beside_fastest(row)]
            for group, case in [("busy", "50% firing"), ("uncut", "uncut surrogate")]
            for row in rows(group)
        ],
    )


def pairs(group, head, describe, scale=1):
    """A table of fewfire beside its one peer."""
    contenders = list(rows(group)[0]["ms"])
    body = [
        [*describe(row), *(spread(row["ms"][name], scale) for name in contenders), ratio(row)]
        for row in rows(group)
    ]
    return table([*head, *contenders, "Ratio"], body)


def growth():
    sized = [row for row in rows("scaling") if "saved_bytes" in row]
    body = [[r["name"], spread(r["ms"]["fewfire"]), f"{r['saved_bytes'] / 2**20:.1f}"] for r in sized]
    return table(["700-256-256 recurrent LIF", "Time", "MiB kept for the backward pass"], body)


def threads():
    timed = [(row["name"], *row["ms"].values()) for row in rows("scaling") if "saved_bytes" not in row]
    body = [
        [name, spread(one), spread(all_), f"{one['median'] / all_['median']:.2f}x"]
        for name, one, all_ in timed
    ]
    return table(["Network", "One thread", "All threads", "Ratio"], body)


def plot(path):
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = [
        (
            "activity",
            lambda row: 100 * row["rate"],
            "Input and firing rate (%)",
            "700-256-256, 250 steps, batch 64",
        ),
        ("width", lambda row: row["widths"][1], "Neurons", "700-N at 2% firing, 50 steps, batch 32"),
    ]
    for axes, (group, position, label, title) in zip(figure.subplots(1, 2), panels, strict=True):
        xs = [position(row) for row in rows(group)]
        for name in rows(group)[0]["ms"]:
            median, low, high = (
                [row["ms"][name][key] for row in rows(group)] for key in ("median", "low", "high")
            )
            axes.loglog(xs, median, marker="o", label=name)
            axes.fill_between(xs, low, high, alpha=0.2)
        axes.set(xlabel=label, ylabel="Forward and backward (ms)", title=title)
        axes.set_xticks(xs, [f"{x:g}" for x in xs])
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_yticks([], minor=True)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=110)


def sweep_ratios():
    rates = ", ".join(f"{ratio(row)} at {row['rate']:.1%}" for row in rows("activity"))
    widths = ", ".join(f"{ratio(row)} at {row['widths'][1]:,}" for row in rows("width"))
    return f"By activity: {rates}.\n\nBy width: {widths}.".replace("*", "")


SECTIONS = {
    "machine": machine,
    "spiking": spiking,
    "ceiling": ceiling,
    "dense": dense,
    "sweeps": sweep_ratios,
    "growth": growth,
    "threads": threads,
    "delta": lambda: pairs(
        "delta",
        ["Layer", "Steps, batch", "Sparsity"],
        lambda row: [row["name"], f"{row['steps']}, {row['batch']}", f"{row['sparsity']:.0%}"],
    ),
    "streaming": lambda: pairs("streaming", ["Layer"], lambda row: [row["name"]], scale=1000),
    "start": lambda: table(
        ["First pass", "Seconds"], [[r["name"], f"{r['seconds']:.2f}"] for r in rows("start")]
    ),
}
