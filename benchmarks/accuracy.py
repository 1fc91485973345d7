"""The tables of docs/results.md.

    python benchmarks/accuracy.py recipes    --data DIR   # the built-in recipes, over --seeds seeds
    python benchmarks/accuracy.py backends   --data DIR   # the fast backend beside the reference
    python benchmarks/accuracy.py surrogates --data DIR   # on validation data, since it picks a default
    python benchmarks/accuracy.py delta      --data DIR   # Delta RNNs: accuracy and operations
    python benchmarks/accuracy.py delta-time --data DIR   # the same models' time, sparse and dense

DIR holds the folders nmnist, fsdd and speech_commands. Runs are kept under --runs and reused, so a stopped
command goes on where it was. It fails if a target is missed.
"""

import argparse
import re
import statistics
import sys
import time
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

import fewfire as ff
from fewfire.training import Recipe, load_run, train

TARGETS = {"digits": 0.95, "nmnist": 0.90, "fsdd": 0.97}
SURROGATES = {
    "Boxcar(1, 0.5)": {},
    "Boxcar(0.5, 1)": {"surrogate": "boxcar", "surrogate_shape": [0.5, 1]},
    "Triangle(1, 1)": {"surrogate": "triangle"},
    "Cutoff(SuperSpike(10), 0.1)": {"surrogate": "superspike", "cutoff": 0.1},
    "ATan(2), uncut": {"surrogate": "atan"},
}
SURROGATE_EPOCHS = {"nmnist": 10, "fsdd": 6}
# Cell, threshold and seeds. The accuracy target compares the two rows that have three.
DELTA_ROWS = [
    ("lstm", None, 3),
    ("delta-lstm", 0.0, 1),
    ("delta-lstm", 0.1, 3),
    ("delta-lstm", 0.2, 1),
    ("delta-gru", 0.0, 1),
    ("delta-gru", 0.1, 1),
    ("delta-gru", 0.2, 1),
]


def finished(arguments, name, seed=0, **changes):
    """The run of a built-in recipe with these changes, trained unless it is there already."""
    folder = arguments.runs / re.sub(r"[^\w.]+", "-", f"{name} {changes} seed {seed}")
    recipe = Recipe.read(name).replace(changes | {"seed": seed, "path": arguments.data})
    if (folder / "report.html").exists():
        run = load_run(folder, backend=recipe.train.backend)
        if (run.recipe.model, run.recipe.train) == (recipe.model, recipe.train):
            return run
    return train(recipe, folder, resume=True)  # Raises if the folder holds another recipe's run.


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*names):
    row(*names)
    print("|---" * len(names) + "|")


def mean_of(runs, key):
    return statistics.mean(run.metrics[key] for run in runs)


def accuracies(runs, key="test_accuracy"):
    each = ", ".join(f"{100 * run.metrics[key]:.1f}" for run in runs)
    return f"{mean_of(runs, key):.1%}" + f" ({each})" * (len(runs) > 1)


def by_layer(run, key):
    return ", ".join(
        f"{layer[key]:.1%}" for layer in run.metrics["layers"].values() if layer[key] is not None
    )


def operations(layer, direction):
    """Done for one step of one sample."""
    return (layer[direction]["accumulates"] + layer[direction]["multiply_accumulates"]) / layer["steps"]


def recurrent_layer(run):
    return next(iter(run.metrics["layers"].values()))


def recipes(arguments):
    header("Recipe", "Epochs", "Test samples", "Test accuracy (seeds)", "Firing", "Listed")
    met = True
    for name, target in TARGETS.items():
        runs = [finished(arguments, name, seed) for seed in range(arguments.seeds)]
        metrics, rates = runs[0].metrics, (by_layer(runs[0], key) for key in ("firing_rate", "listed_share"))
        row(f"`{name}`", metrics["epochs"], metrics["samples"]["test"], accuracies(runs), *rates)
        met &= mean_of(runs, "test_accuracy") >= target
    return met


def backends(arguments):
    runs = [finished(arguments, "digits", epochs=5, backend=name) for name in ("cpu", "reference")]
    epochs = (1, 2, 5)
    header("Backend", *(f"Loss, epoch {epoch}" for epoch in epochs), "Test accuracy", "Firing")
    for run in runs:
        losses = (f"{run.metrics['history'][epoch - 1]['train_loss']:.4f}" for epoch in epochs)
        row(run.metrics["backend"], *losses, accuracies([run]), by_layer(run, "firing_rate"))
    return abs(runs[0].metrics["test_accuracy"] - runs[1].metrics["test_accuracy"]) <= 0.01


def surrogates(arguments):
    names = list(SURROGATE_EPOCHS)
    header("Surrogate", *(f"`{name}` {what}" for name in names for what in ("accuracy", "loss", "listed")))
    for label, changes in SURROGATES.items():
        cells = []
        for name in names:
            run = finished(
                arguments, name, epochs=SURROGATE_EPOCHS[name], rate_penalty=0, keep="accuracy", **changes
            )
            loss = run.metrics["history"][run.metrics["best_epoch"] - 1]["validation_loss"]
            cells += [accuracies([run], "validation_accuracy"), f"{loss:.2f}", by_layer(run, "listed_share")]
        row(label, *cells)
    return True


def keyword_run(arguments, cell, threshold, seed=0):
    changes = {} if threshold is None else {"threshold": threshold}
    return finished(arguments, "speech-commands", seed, cell=cell, **changes)


def delta(arguments):
    header(
        "Cell",
        "Threshold",
        "Test accuracy (seeds)",
        "Sparsity",
        "Forward",
        "Sparse backward",
        "Dense backward",
    )
    found = {}
    for cell, threshold, seeds in DELTA_ROWS:
        runs = [keyword_run(arguments, cell, threshold, seed) for seed in range(seeds)]
        layers = list(map(recurrent_layer, runs))
        sparsity = statistics.mean(layer["sparsity"] for layer in layers)
        counts = [
            statistics.mean(operations(layer, way) for layer in layers) for way in ("forward", "backward")
        ]
        counts.append(layers[0]["backward"]["dense"] / layers[0]["steps"])
        shown = "" if threshold is None else threshold
        row(f"`{cell}`", shown, accuracies(runs), f"{sparsity:.1%}", *(f"{count:,.0f}" for count in counts))
        found[cell, threshold] = mean_of(runs, "test_accuracy"), sparsity
    (accuracy, sparsity), (dense, _) = found["delta-lstm", 0.1], found["lstm", None]
    return accuracy >= max(0.85, dense - 0.01) and sparsity >= 0.8


def timed_step(model, batch, backend):
    """Milliseconds forward and backward, and the gradient."""
    with ff.backend(backend):
        start = time.perf_counter()
        loss = cross_entropy(model(batch.x, lengths=batch.lengths)[0], batch.labels)
        middle = time.perf_counter()
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        end = time.perf_counter()
    return 1e3 * (middle - start), 1e3 * (end - middle), torch.cat([g.flatten() for g in gradients])


def delta_time(arguments, rounds=9):
    """The reference backend multiplies densely and masks, so its backward pass is the dense one."""
    runs = {(cell, threshold): keyword_run(arguments, cell, threshold) for cell, threshold, _ in DELTA_ROWS}
    samples = runs["lstm", None].samples("validation")
    batch = samples.batch(range(0, 32 * (len(samples) // 32), len(samples) // 32))
    cases = [(key, name) for key in runs for name in (("cpu",) if key[1] is None else ("cpu", "reference"))]
    steps = {case: [] for case in cases}
    for _ in range(1 + rounds):  # In turns, so that a disturbance falls on all alike. The first warms up.
        for key, name in cases:
            steps[key, name].append(timed_step(runs[key].model, batch, name))

    def spread(case, direction):
        low, median, high = statistics.quantiles([step[direction] for step in steps[case][1:]])
        return f"{median:.1f} ± {(high - low) / 2:.1f}"

    print(f"{list(batch.x.shape)} on {torch.get_num_threads()} threads; ms, median ± half the IQR")
    header(
        "Cell", "Threshold", "Forward", "Backward", "Dense forward", "Dense backward", "Gradients differ by"
    )
    for cell, threshold in runs:
        fast, dense = (((cell, threshold), name) for name in ("cpu", "reference"))
        if threshold is None:
            row(f"`{cell}`", "", "", "", spread(fast, 0), spread(fast, 1), "")
            continue
        error = (steps[fast][0][2] - steps[dense][0][2]).norm() / steps[dense][0][2].norm()
        times = (spread(case, direction) for case in (fast, dense) for direction in (0, 1))
        row(f"`{cell}`", threshold, *times, f"{error:.0e}")
    return True


def parser_with_folders(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--runs", type=Path, default=Path("runs/results"))
    return parser


if __name__ == "__main__":
    tables = {t.__name__.replace("_", "-"): t for t in (recipes, backends, surrogates, delta, delta_time)}
    parser = parser_with_folders(__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    sys.exit(0 if tables[arguments.table](arguments) else "a target was missed")
