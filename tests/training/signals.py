"""Tables that a tiny network learns at once: `y` follows `a` and `b`, and `state` the sign of `a`."""

import numpy as np

from fewfire.training import Recipe

STATES = ("=1+1", "<b>up")  # Neither a spreadsheet nor a browser may act on them.


def write(folder, steps=(24, 17, 21, 24, 19, 22)):
    folder.mkdir(parents=True, exist_ok=True)
    for k, count in enumerate(steps):
        values = np.random.default_rng(k).normal(size=(count, 2)).round(3)
        rows = [
            f"{20 * t},{a},{b}," + ("," if (t + k) % 7 == 0 else f"{500 + 3 * a - b:.3f},{STATES[a > 0]}")
            for t, (a, b) in enumerate(values.tolist())
        ]
        (folder / f"s{k}.csv").write_text("\n".join(["time_ms,a,b,y,state", *rows]))
    return folder


def recipe(folder, kind="regress", **changes):
    data = {"source": "series", "path": str(folder), "signals": ["a", "b"], "group": r"s(\d)"}
    values = {
        "data": data | {"targets": ["y" if kind == "regress" else "state"], "validation": 0.3},
        "task": {"kind": kind, "warmup_steps": 1},
        "model": {"cell": "delta-rnn", "hidden": [6], "threshold": 0.01, "readout_beta": 0.0},
        "train": {"epochs": 1, "batch_size": 2, "learning_rate": 0.1, "backend": "reference"},
    }
    return Recipe.from_dict(values).replace(changes)
