"""Times whole commands of the working tree in turn with those of a git revision.

    python -m benchmarks commands --data DIR                  # every row, against the first release
    python -m benchmarks commands digits predict --rounds 3

DIR holds the folders nmnist, fsdd and speech_commands. Times are seconds from the start of a process to its
end. Each side has its own caches, and all modules have bytecode, as pip leaves them. Against the first
release, it fails if a gain is below its floor.
"""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.revision.run import NEW, RELEASE, add_comparison, one_of, use_cores
from benchmarks.revision.workers import unpack
from fewfire.bench.timing import Spread, clock, in_turn, machine

RECIPES = ("digits", "nmnist", "fsdd", "speech-commands")
# The least gain over `RELEASE`.
FLOORS = dict.fromkeys(RECIPES, 1.5) | {"first": 1.5, "predict": 1.0, "help": 1.0, "torch": None}
TITLES = {name: f"`train {name}`" for name in RECIPES} | {
    "first": "`train digits` on an empty cache",
    "predict": "`predict` of one clip with `fsdd`",
    "help": "`--help`",
    "torch": "`python -c 'import torch'`, for scale",
}
SHORT_ROUNDS = 3  # For each round of a training: a short command is cheap to repeat, and varies more.


def add_arguments(parser):
    parser.add_argument("rows", nargs="*", type=one_of(FLOORS), metavar="ROW", help=", ".join(FLOORS))
    parser.add_argument("--data", default=os.environ.get("FEWFIRE_DATA"), metavar="DIR")
    parser.add_argument("--rounds", type=int, default=1, help="of each training (default: %(default)s)")
    add_comparison(parser)


class Side:
    """One source tree, with a folder for its caches and runs."""

    def __init__(self, revision, folder, data):
        self.folder, self.data, self.source = folder, data, unpack(revision, folder)
        self.accuracies = {}

    def python(self, *arguments, cache="warm"):
        """Seconds."""
        environment = {name: v for name, v in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        environment.setdefault("PYTHONPYCACHEPREFIX", self.folder.parent / "bytecode")
        environment |= dict.fromkeys(("FEWFIRE_CACHE", "NUMBA_CACHE_DIR"), self.folder / cache)
        environment["PYTHONPATH"] = self.source

        def call():
            done = subprocess.run(
                [sys.executable, *arguments], env=environment, capture_output=True, text=True
            )
            if done.returncode:
                sys.exit(f"{' '.join(map(str, arguments))} failed:\n{done.stderr}")

        return clock(call) / 1e3

    def train(self, recipe, *options, cache="warm"):
        run = self.folder / "runs" / recipe
        shutil.rmtree(run, ignore_errors=True)
        data = () if recipe == "digits" else ("--data", self.data)
        seconds = self.python("-m", "fewfire", "train", recipe, "--out", run, *data, *options, cache=cache)
        self.accuracies[recipe] = json.loads((run / "metrics.json").read_text())["test_accuracy"]
        return seconds

    def time(self, row, warming_up=False):
        if row in RECIPES:
            return self.train(row, *("--epochs", "1") * warming_up)
        if row == "first":
            shutil.rmtree(self.folder / "empty", ignore_errors=True)
            return self.time("digits", True) if warming_up else self.train("digits", cache="empty")
        if row == "predict":
            if not (run := self.folder / "runs" / "fsdd").exists():
                self.time("fsdd", warming_up=True)
            return self.python("-m", "fewfire", "predict", run, min(Path(self.data, "fsdd").rglob("*.wav")))
        return self.python(*{"help": ("-m", "fewfire", "--help"), "torch": ("-c", "import torch")}[row])


def run(args, output):
    rows = args.rows or list(FLOORS)
    if not args.data and {*RECIPES[1:], "predict"} & set(rows):
        sys.exit("give --data, or set FEWFIRE_DATA")
    use_cores(args.threads)
    print("{processor}, {threads} threads; Python {python}, torch {torch}".format(**machine()))
    with tempfile.TemporaryDirectory() as folder:
        old, new = (
            Side(args.against, Path(folder, "old"), args.data),
            Side(None, Path(folder, "new"), args.data),
        )
        sides = {args.against: old, NEW: new}
        times = {f"{name}, s": ".3g" for name in sides}
        add = output.table({"Command": "", **times, "Gain": ".2f", "Floor": "g", "Test accuracies": ".1%"})
        for row in rows:
            recipe = "digits" if row == "first" else row
            for side in sides.values():
                side.time(row, warming_up=True)
            rounds = args.rounds * (1 if recipe in RECIPES else SHORT_ROUNDS)
            turns = in_turn({name: functools.partial(side.time, row) for name, side in sides.items()}, rounds)
            gain, floor = Spread.of_ratios(*turns.values()), FLOORS[row] if args.against == RELEASE else None
            accuracies = [side.accuracies[recipe] for side in sides.values() if recipe in RECIPES]
            add(TITLES[row], *map(Spread.of, turns.values()), gain, floor, accuracies)
            output.target(row, gain.median >= (floor or 0))
