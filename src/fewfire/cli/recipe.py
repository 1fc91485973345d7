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
        help="a folder or a list of recordings, a table of signals, or a built-in recipe's name; "
        "without it, list the built-in recipes",
    )
    parser.add_argument("--out", metavar="FILE", help="where to write it (default: NAME.toml)")
    parser.add_argument(
        "--time-unit", metavar="UNIT", help="the unit of files that state none: s, ms, us or ns"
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
    for key in "background", "other":
        if (folder := Path(getattr(recipe.data, key))).is_relative_to(home):
            moved: dict[str, Any] = {key: folder.relative_to(home).as_posix()}
            recipe = dataclasses.replace(recipe, data=dataclasses.replace(recipe.data, **moved))
    file.parent.mkdir(parents=True, exist_ok=True)
    recipe.write(file)
    _runs.say(f"wrote {file}: {recipe.data.source} data with {recipe.data.inputs:,} inputs")
    if recipe.data.is_spotting:
        _runs.say(f"task: spot, to report {', '.join(recipe.data.classes)}")
    elif not recipe.data.is_clips:
        _describe_task(recipe)
    if recipe.data.group:
        _runs.say(f"group = '{recipe.data.group}': each group stays on one side of the splits that are made")
    elif source.exists() and not recipe.data.split_in_time:
        _runs.say("if recordings share speakers or subjects, set data.group, or validation will flatter")
    _runs.say(f"next: fewfire train {shlex.quote(str(file))}")


def _describe_task(recipe: Any) -> None:
    """What was guessed, for the user to check."""
    data = recipe.data
    if data.signals:
        clock = "" if data.time_column == "none" else f", with the time in {data.time_column}"
        _runs.say(f"signals: {', '.join(data.signals[:12])}{', ...' * (len(data.signals) > 12)}{clock}")
    places = {"list": "for each recording", "columns": "from the same tables", "file": "from a second file"}
    targets = ", ".join(data.targets[:12]) or "a label"
    _runs.say(
        f"task: {recipe.task.kind}, to predict {targets} {places.get(data.targets_from, 'from intervals')}"
    )
    if data.window_steps:
        _runs.say(f"training is on windows of {data.window_steps:,} steps, cut after the data is split")
    if data.rotate:
        mirrored = f", and mirrors it by negating {', '.join(data.flip)}" * bool(data.flip)
        _runs.say(f"augmentation turns the sensor by up to {data.rotate:g} degrees{mirrored}")
    if data.split_in_time:
        _runs.say("the recordings are few, so the end of each is held out")
