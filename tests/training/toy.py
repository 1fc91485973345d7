"""A data set that a tiny network learns in a few updates: class k fires on its own four channels."""

import numpy as np

from fewfire.training import Recipe

CLASSES = ("ant", "bee", "cat", "dog", "eel")
FIRST = CLASSES[:3]
CHANNELS = 4 * len(CLASSES)


def write_class(folder, k, count, seed=0):
    folder.mkdir(parents=True)
    for index in range(count):
        random = np.random.default_rng([seed, k, index])
        x = np.concatenate([random.integers(4 * k, 4 * k + 4, 20), random.integers(0, CHANNELS, 5)])
        np.savez(folder / f"{index}.npz", t=random.integers(0, 6 + index % 3, len(x)), x=x)


def write(folder, classes=FIRST):
    for seed, (split, count) in enumerate({"train": 8, "validation": 3, "test": 4}.items()):
        for name in classes:
            write_class(folder / split / name, CLASSES.index(name), count, seed)
    return folder


def recipe(path="", **changes):
    """On the reference backend, so that nothing is compiled."""
    data = {"source": "events", "path": str(path), "sensor": [CHANNELS], "time_unit": "ms", "dt": 0.001}
    values = {
        "data": data | {"origin": "zero", "stretch": 0, "drop": 0},
        "model": {"hidden": [16], "readout_beta": 0.5},
        "train": {"epochs": 3, "batch_size": 8, "learning_rate": 0.05, "backend": "reference"},
    }
    return Recipe.from_dict(values).replace(changes)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if not file.name.startswith(".")}
