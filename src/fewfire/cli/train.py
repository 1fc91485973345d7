"""fewfire train"""

import argparse
import os
from typing import Any

from fewfire.cli import _runs


def register(commands: Any) -> None:
    parser = _runs.add_command(commands, "train", _train, "train a model from a recipe")
    parser.add_argument(
        "recipe", metavar="RECIPE", help="a TOML file, or a name that `fewfire recipe` lists, such as digits"
    )
    parser.add_argument("--out", metavar="RUN", help="the run's folder (default: a new one under runs/)")
    _runs.add_changes(parser)
    parser.add_argument("--device", help="a torch device (default: the recipe's)")
    parser.add_argument("--workers", type=int, metavar="N", help="train on N local processes")
    parser.add_argument("--resume", action="store_true", help="continue the run from its last save")


def _train(arguments: argparse.Namespace) -> None:
    from fewfire.training import train

    options = {name: getattr(arguments, name) for name in ("epochs", "device", "workers")}
    changes = _runs.changes(arguments, path=arguments.data, **options)
    try:
        run = train(arguments.recipe, arguments.out, changes=changes, resume=arguments.resume, log=_runs.say)
    except KeyboardInterrupt:
        _runs.say("to continue from the last finished epoch, repeat the command with --resume")
        raise
    if run.recipe.parallel.workers == 1 or os.environ.get("RANK", "0") == "0":  # Once under torchrun.
        _runs.summarize(run)
