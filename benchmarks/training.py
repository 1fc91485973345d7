"""Times `fewfire train` on each built-in recipe that has data, from the start of the process to its end.

    python -m benchmarks training --data DIR                  # every recipe
    python -m benchmarks training digits fsdd --data DIR

DIR holds the folders that `accuracy` names. Each recipe trains once into --runs, on an empty cache of its
own, so the time includes reading the data, compiling, the test and the report.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import ROOT
from benchmarks.revision.run import one_of
from fewfire.bench.timing import clock

RECIPES = (
    *("digits", "nmnist", "nmnist-conv", "fsdd", "fsdd-speakers"),
    *("speech-commands", "speech-commands-delays", "amplifier", "keywords"),
)


def add_arguments(parser):
    parser.add_argument("recipes", nargs="*", type=one_of(RECIPES), metavar="RECIPE")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--runs", type=Path, default=Path("runs"))


def _data_options(recipe, data):
    negatives = data / "not_keywords"
    return {
        "digits": [],
        "amplifier": ["--data", data / "amplifier"],
        "keywords": [
            *("--data", data, "--set", f"other={negatives / 'words'}"),
            *("--set", f"background={negatives / 'noise'}"),
        ],
    }.get(recipe, ["--data", data])


def _seconds(*arguments):
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"FEWFIRE_CACHE": cache, "PYTHONPATH": str(ROOT / "src")}
        command = [sys.executable, "-m", "fewfire", *arguments]
        return clock(lambda: subprocess.run(command, env=environment, stdout=sys.stderr, check=True)) / 1e3


def run(args, output):
    add = output.table({"Recipe": "", "Epochs": "", "Whole command, s": ".0f", "Its epochs, s": ".0f"})
    for recipe in args.recipes or RECIPES:
        folder = args.runs / recipe
        seconds = _seconds("train", recipe, "--out", folder, *_data_options(recipe, args.data))
        metrics = json.loads((folder / "metrics.json").read_text())
        add(f"`{recipe}`", metrics["epochs"], seconds, metrics["training_seconds"])
