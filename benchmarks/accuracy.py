"""The tables of docs/how-it-works/accuracy.md.

    python -m benchmarks accuracy recipes    --data DIR   # the built-in recipes, over --seeds seeds
    python -m benchmarks accuracy speakers   --data DIR   # unheard speakers, with and without delays
    python -m benchmarks accuracy proposals  --data DIR   # what `fewfire recipe` proposes
    python -m benchmarks accuracy backends   --data DIR   # the fast backend beside the reference
    python -m benchmarks accuracy surrogates --data DIR   # on validation data, since it picks a default
    python -m benchmarks accuracy delta      --data DIR   # Delta RNNs: accuracy and operations
    python -m benchmarks accuracy delta-time --data DIR   # the same models' time, sparse and dense
    python -m benchmarks accuracy signals    --data DIR   # the amplifier and the smartwatch
    python -m benchmarks accuracy spotter    --data DIR   # the recipe keywords, against its floors

DIR holds the folders nmnist, fsdd, speech_commands, amplifier and watch, and for the spotter not_keywords
with words and noise. Runs are kept under --runs and reused, so a stopped command goes on where it was. It
fails if a target is missed.
"""

import csv
import functools
import re
import statistics
import time
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

import fewfire as ff
from fewfire.bench.timing import Spread, in_turn
from fewfire.training import Recipe, load_run, propose_recipe, train

TARGETS = {"digits": 0.95, "nmnist": 0.90, "nmnist-conv": 0.98, "fsdd": 0.97}
FOLDS = [["george", "nicolas"], ["jackson", "theo"], ["lucas", "yweweler"]]
NO_DELAYS = {
    "fsdd-speakers": {"delays": 0, "readout_delays": 0},
    "speech-commands-delays": {"layers.1.delays": 0, "layers.1.recurrent_delays": 0, "readout_delays": 0},
}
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
SPIKING_AMPLIFIER = {"cell": "lif", "hidden": [256], "beta": 0.5, "bias": True, "readout_beta": 0.5}
SPIKING_AMPLIFIER |= {"epochs": 6, "calibrate": 0.3, "learning_rate": 0.003}
SPIKING_WATCH = {"cell": "adlif", "hidden": [96], "recurrent": True, "readout_beta": 0.9, "epochs": 12}


def finished(arguments, name, seed=0, **changes):
    """The run of a built-in recipe with these changes, trained unless it is there already."""
    recipe = Recipe.read(name).replace(changes | {"seed": seed, "path": arguments.data})
    return trained(arguments, recipe, f"{name} {changes} seed {seed}")


def trained(arguments, recipe, title):
    folder = arguments.runs / re.sub(r"[^\w.]+", "-", title)
    if (folder / "report.html").exists():
        run = load_run(folder, backend=recipe.train.backend)
        if (run.recipe.model, run.recipe.train) == (recipe.model, recipe.train):
            return run
    return train(recipe, folder, resume=True)  # Raises if the folder holds another recipe's run.


def each_of(runs, key="test_accuracy"):
    return [run.metrics[key] for run in runs]


def by_layer(run, key):
    return [layer[key] for layer in run.metrics["layers"].values() if layer[key] is not None]


def operations(layer, direction):
    """Done for one step of one sample."""
    return (layer[direction]["accumulates"] + layer[direction]["multiply_accumulates"]) / layer["steps"]


def recurrent_layer(run):
    return next(iter(run.metrics["layers"].values()))


def recipes(arguments, output):
    shares = dict.fromkeys(["Test accuracy", "Seeds", "Firing", "Listed"], ".1%")
    add = output.table({"Recipe": "", "Epochs": "", "Test samples": ",", **shares})
    for name, target in TARGETS.items():
        runs = [finished(arguments, name, seed) for seed in range(arguments.seeds)]
        metrics, rates = runs[0].metrics, (by_layer(runs[0], key) for key in ("firing_rate", "listed_share"))
        accuracy = statistics.mean(each_of(runs))
        add(name, metrics["epochs"], metrics["samples"]["test"], accuracy, each_of(runs), *rates)
        output.target(f"{name} at {target:.0%}", accuracy >= target)


def speakers(arguments, output):
    figures = dict.fromkeys(["Test accuracy", "Seeds", "Without delays", "Their seeds"], ".1%")
    add, means = output.table({"Recipe": "", "Test speakers": "", **figures}), []
    cases = [("fsdd-speakers", {"test_groups": fold}) for fold in FOLDS] + [("speech-commands-delays", {})]
    for name, split in cases:
        late, prompt = (
            each_of(finished(arguments, name, seed, **split, **changes) for seed in range(arguments.seeds))
            for changes in ({}, NO_DELAYS[name])
        )
        means.append(statistics.mean(late))
        add(name, split.get("test_groups"), means[-1], late, statistics.mean(prompt), prompt)
    output.target("fsdd-speakers at 85% over the folds", statistics.mean(means[:-1]) >= 0.85)
    output.target("speech-commands-delays at 91%", means[-1] >= 0.91)


def proposed(arguments, source, seed=0, **changes):
    recipe = propose_recipe(source, changes | {"seed": seed})
    return trained(arguments, recipe, f"proposed for {source.stem} {changes} seed {seed}")


def listed_digits(arguments):
    """The spoken digits as a user would list them, so that `fewfire recipe` does not know the data set."""
    files = sorted(Path(arguments.data, "fsdd", "recordings").resolve().glob("*.wav"))
    arguments.runs.mkdir(parents=True, exist_ok=True)
    with (table := arguments.runs / "digits.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            [("path", "label", "speaker"), *((f, *f.stem.split("_")[:2]) for f in files)]
        )
    return table


def proposals(arguments, output):
    table = listed_digits(arguments)
    found = each_of(proposed(arguments, table, seed, test_groups=FOLDS[0]) for seed in range(arguments.seeds))
    add = output.table({"Test speakers": "", "Test accuracy": ".1%", "Seeds": ".1%"})
    add(FOLDS[0], statistics.mean(found), found)
    output.target("the proposal for audio at 78%", statistics.mean(found) >= 0.78)
    add = output.table({"Network for N-MNIST": "", "Validation accuracy": ".1%"})
    for name, changes in {"convolutional": {}, "matrices": {"hidden": [256, 128]}}.items():
        run = proposed(arguments, Path(arguments.data, "nmnist", "Train"), validation=0.4, test=0, **changes)
        add(name, run.metrics["validation_accuracy"])


def backends(arguments, output):
    runs = [finished(arguments, "digits", epochs=5, backend=name) for name in ("cpu", "reference")]
    epochs = (1, 2, 5)
    columns = {f"Loss, epoch {epoch}": ".4f" for epoch in epochs}
    add = output.table({"Backend": "", **columns, "Test accuracy": ".1%", "Firing": ".1%"})
    for run in runs:
        losses = (run.metrics["history"][epoch - 1]["train_loss"] for epoch in epochs)
        add(run.metrics["backend"], *losses, run.metrics["test_accuracy"], by_layer(run, "firing_rate"))
    fast, reference = each_of(runs)
    output.target("the same accuracy within a point", abs(fast - reference) <= 0.01)


def surrogates(arguments, output):
    figures = {"accuracy": ".1%", "loss": ".2f", "listed": ".1%"}
    columns = {f"{name} {figure}": spec for name in SURROGATE_EPOCHS for figure, spec in figures.items()}
    add = output.table({"Surrogate": "", **columns})
    for label, changes in SURROGATES.items():
        cells = []
        for name, epochs in SURROGATE_EPOCHS.items():
            run = finished(arguments, name, epochs=epochs, rate_penalty=0, keep="accuracy", **changes)
            loss = run.metrics["history"][run.metrics["best_epoch"] - 1]["validation_loss"]
            cells += [run.metrics["validation_accuracy"], loss, by_layer(run, "listed_share")]
        add(label, *cells)


def keyword_run(arguments, cell, threshold, seed=0):
    changes = {} if threshold is None else {"threshold": threshold}
    return finished(arguments, "speech-commands", seed, cell=cell, **changes)


def delta(arguments, output):
    shares = dict.fromkeys(["Test accuracy", "Seeds", "Sparsity"], ".1%")
    work = dict.fromkeys(["Forward", "Sparse backward", "Dense backward"], ",.0f")
    add = output.table({"Cell": "", "Threshold": "", **shares, **work})
    found = {}
    for cell, threshold, seeds in DELTA_ROWS:
        runs = [keyword_run(arguments, cell, threshold, seed) for seed in range(seeds)]
        layers = list(map(recurrent_layer, runs))
        sparsity = statistics.mean(layer["sparsity"] for layer in layers)
        counts = [
            statistics.mean(operations(layer, way) for layer in layers) for way in ("forward", "backward")
        ]
        counts.append(layers[0]["backward"]["dense"] / layers[0]["steps"])
        found[cell, threshold] = statistics.mean(each_of(runs)), sparsity
        add(cell, threshold, statistics.mean(each_of(runs)), each_of(runs), sparsity, *counts)
    (accuracy, sparsity), (dense, _) = found["delta-lstm", 0.1], found["lstm", None]
    output.target("85%, and within a point of the dense LSTM", accuracy >= max(0.85, dense - 0.01))
    output.target("80% sparsity", sparsity >= 0.8)


def timed_step(model, batch, backend):
    """Milliseconds forward and backward, and the gradient."""
    with ff.backend(backend):
        start = time.perf_counter()
        loss = cross_entropy(model(batch.x, lengths=batch.lengths)[0], batch.labels)
        middle = time.perf_counter()
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        end = time.perf_counter()
    return 1e3 * (middle - start), 1e3 * (end - middle), torch.cat([g.flatten() for g in gradients])


def delta_time(arguments, output, rounds=9):
    """The reference backend multiplies densely and masks, so its backward pass is the dense one."""
    runs = {(cell, threshold): keyword_run(arguments, cell, threshold) for cell, threshold, _ in DELTA_ROWS}
    samples = runs["lstm", None].samples("validation")
    batch = samples.batch(range(0, 32 * (len(samples) // 32), len(samples) // 32))
    cases = [(key, name) for key in runs for name in (("cpu",) if key[1] is None else ("cpu", "reference"))]
    passes = {(key, name): functools.partial(timed_step, runs[key].model, batch, name) for key, name in cases}
    in_turn(passes, 1)
    steps = in_turn(passes, rounds)

    def spreads(case):
        return [Spread.of_quartiles([step[direction] for step in steps[case]]) for direction in (0, 1)]

    print(f"{list(batch.x.shape)} on {torch.get_num_threads()} threads; median ms (quartiles)")
    times = dict.fromkeys(["Forward", "Backward", "Dense forward", "Dense backward"], ".1f")
    add = output.table({"Cell": "", "Threshold": "", **times, "Gradients differ by": ".0e"})
    for cell, threshold in runs:
        fast, dense = (((cell, threshold), name) for name in ("cpu", "reference"))
        if threshold is None:
            add(cell, None, None, None, *spreads(fast), None)
            continue
        error = (steps[fast][0][2] - steps[dense][0][2]).norm() / steps[dense][0][2].norm()
        add(cell, threshold, *spreads(fast), *spreads(dense), error.item())


def signals(arguments, output):
    def work(run):
        layers = run.metrics["layers"].values()
        return run.metrics["sparsity"], sum(operations(layer, "forward") for layer in layers)

    columns = {"Skipped": ".0%", "Operations": ",.0f"}
    add = output.table({"Network": "", "Test NMSE, dB": ".1f", "Test R2": ".4f", **columns})
    recipe = Recipe.read("amplifier").replace({"path": str(Path(arguments.data, "amplifier"))})
    for name, changes in {"Delta GRU of 48, the recipe": {}, "256 LIF neurons": SPIKING_AMPLIFIER}.items():
        run = trained(arguments, recipe.replace(changes), f"amplifier {name}")
        add(name, error := run.metrics["test_nmse_db"], run.metrics["test_r2"], *work(run))
        output.target("-31 dB with half skipped", bool(changes) or (error <= -31 and work(run)[0] >= 0.5))

    add = output.table({"Network": "", "Test accuracy": ".1%", "Seeds": ".1%", **columns})
    watch, networks = Path(arguments.data, "watch", "labels.csv"), {"Delta GRU of 64, as proposed": {}}
    for name, changes in (networks | {"96 recurrent AdLIF neurons": SPIKING_WATCH}).items():
        runs = [proposed(arguments, watch, seed, **changes) for seed in range(arguments.seeds)]
        add(name, accuracy := statistics.mean(each_of(runs)), each_of(runs), *work(runs[0]))
        output.target("the watch at 85%", bool(changes) or accuracy >= 0.85)


def spotter(arguments, output):
    negatives = Path(arguments.data, "not_keywords")
    folders = {"other": str(negatives / "words"), "background": str(negatives / "noise")}
    columns = {"Hits": ".1%", "Other words": ".1%", "An hour in noise": ".1f", "All false alarms": ".0f"}
    add = output.table({"Seed": "", **columns, "Delay": ".2f", "Threshold": ".2f", "Merit": ".3f"})
    for seed in range(arguments.seeds):
        run = finished(arguments, "keywords", seed, **folders)
        figures = [run.metrics[f"test_{figure.name}"] for figure in run.task.figures]
        add(seed, *figures)
        hits, others, alarms, *_ = figures
        output.target(f"seed {seed} within the floors", hits >= 0.75 and others <= 0.25 and alarms <= 12)


TABLES = {
    table.__name__.replace("_", "-"): table
    for table in (recipes, speakers, proposals, backends, surrogates, delta, delta_time, signals, spotter)
}


def add_folders(parser):
    parser.add_argument("--data", required=True)
    parser.add_argument("--runs", type=Path, default=Path("runs/results"))


def add_arguments(parser):
    add_folders(parser)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--seeds", type=int, default=3)


def run(arguments, output):
    TABLES[arguments.table](arguments, output)
