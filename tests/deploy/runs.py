"""Runs of each kind of data. None is trained, since a front end is tested as well by random weights."""

import functools
from pathlib import Path

import numpy as np
import torch

from fewfire.training import Recipe, Run, build_model

NAMES = ('"); exit(1); /* \\', "??/ */ é\n%s%n", "plain")  # None may break out of its string.
_AUDIO = {"source": "audio", "normalize": False, "sample_rate": 8000, "high": 4000, "bands": 10}
_AUDIO |= {"dt": 0.011, "window": 0.025, "mean": -40, "deviation": 9, "classes": NAMES}
_SERIES = {"source": "series", "signals": ["p", NAMES[0]], "dt": 0.1, "threshold": 0.3}
_SERIES |= {"signal_mean": [101325.125, -1], "signal_deviation": [0.01, 3]}
_NUMBERS = {"targets": ["y"], "target_mean": [500], "target_deviation": [3]}
DATA = {
    "audio": _AUDIO | {"adapt": 0.2},
    "audio-spikes": _AUDIO | {"encoding": "spikes", "window": 0.008, "bands": 5},
    "camera": {"source": "events", "sensor": [7, 5, 2], "resize": [3, 2], "time_unit": "us", "dt": 0.0041}
    | {"classes": NAMES},
    "series": _SERIES | _NUMBERS,
    "series-spikes": _SERIES | {"encoding": "spikes", "classes": NAMES},
    "series-features": _SERIES
    | {"signals": ["I", "Q"], "magnitudes": True, "lags": [3, 1], "classes": NAMES},
}


@functools.cache
def run_of(name, **changes):
    torch.manual_seed(0)
    values = {"data": DATA[name] | changes, "model": {"cell": "delta-rnn", "hidden": [7], "threshold": 0.0}}
    values |= {"task": {"kind": "regress"}} if name == "series" else {}
    recipe = Recipe.from_dict(values | {"train": {"backend": "reference"}})
    return Run(Path(), recipe, build_model(recipe).eval())


@functools.cache
def raw_of(name):
    """Thirty steps of input."""
    random = np.random.default_rng(0)
    if name.startswith("audio"):
        return (random.normal(0, 3000, 30 * 88) * np.sin(np.arange(30 * 88) / 300)).astype(np.int16)
    if name.startswith("series"):
        return random.normal(_SERIES["signal_mean"], _SERIES["signal_deviation"], (30, 2))
    times = (
        np.sort(np.append(random.integers(0, 20 * 4100, 200), [0, 4100, 30 * 4100 - 1]))
        + 1_700_000_000 * 10**6
    )
    return np.rec.fromarrays([times, *random.integers(0, [7, 5, 2], (len(times), 3)).T], names="t,x,y,p")
