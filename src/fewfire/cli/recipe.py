"""fewfire recipe"""

import argparse
import dataclasses
import os
import shlex
from pathlib import Path
from typing import Any

from fewfire.cli import _runs


def register(commands: Any) -> None:
    about = "write a commented recipe for your own recordings, or copy a built-in one"
    parser = _runs.add_command(commands, "recipe", _recipe, about)
    parser.add_argument(
        "source",
        metavar="DATA",
        nargs="?",
        help="a folder with a folder for each class, a CSV of paths and labels, or a built-in recipe's name; "
        "without it, list the built-in recipes",
    )
    parser.add_argument("--out", metavar="FILE", help="where to write it (default: NAME.toml)")
    parser.add_argument(
        "--time-unit", metavar="UNIT", help="s, ms, us or ns, for event files that state none"
    )
    _runs.add_set(parser)


def _recipe(arguments: argparse.Namespace) -> None:
    from fewfire.training import RECIPES, Recipe, locate, propose_recipe

    if arguments.source is None:
        for name in RECIPES:
            about = locate(name).read_text("utf-8").splitlines()[0].removeprefix("# ")
            _runs.say(f"{name:{max(map(len, RECIPES))}} {about}")
        return
    source = Path(arguments.source).expanduser()
    changes = _runs.changes(arguments, time_unit=arguments.time_unit)
    file = Path(arguments.out or f"{source.resolve().stem}.toml").expanduser()
    if file.exists():
        raise FileExistsError(f"{file} already exists; choose another file with --out")
    if source.exists():
        recipe = propose_recipe(source, changes)
    elif arguments.source in RECIPES:
        recipe = Recipe.read(arguments.source).replace(changes)
    else:
        raise FileNotFoundError(f"{source} does not exist, and is none of the recipes {', '.join(RECIPES)}")
    home = os.path.abspath(file.parent)
    if recipe.path and Path(recipe.path).is_relative_to(home):  # The two can then move together.
        recipe = dataclasses.replace(recipe, path=Path(recipe.path).relative_to(home).as_posix())
    file.parent.mkdir(parents=True, exist_ok=True)
    recipe.write(file)
    _runs.say(f"wrote {file}: {recipe.data.source} data with {recipe.data.inputs:,} inputs")
    if recipe.data.group:
        _runs.say(f"group = '{recipe.data.group}': each group stays on one side of the splits that are made")
    elif source.exists():
        _runs.say("if recordings share speakers or subjects, set data.group, or validation will flatter")
    _runs.say(f"next: fewfire train {shlex.quote(str(file))}")
