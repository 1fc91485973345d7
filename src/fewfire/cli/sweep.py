"""fewfire sweep"""

import argparse
from typing import Any

from fewfire.cli import _runs


def register(commands: Any) -> None:
    about = "train a recipe over a grid of settings, seeds and folds, and rank them on validation data"
    parser = _runs.add_command(commands, "sweep", _sweep, about)
    parser.add_argument("recipe", metavar="RECIPE", help="a TOML file, or the name of a built-in recipe")
    about = 'values to try, such as cell=lif,adlif or "hidden=[64],[64,64]"; can be repeated'
    parser.add_argument("--grid", metavar="KEY=A,B", action="append", default=[], help=about)
    parser.add_argument("--seeds", metavar="N", type=int, default=1, help="runs of each setting (default: 1)")
    parser.add_argument(
        "--folds", metavar="N", type=int, default=0, help="test on each of N parts of the groups"
    )
    parser.add_argument(
        "--out", metavar="DIR", required=True, help="the sweep's folder; a sweep there is continued"
    )
    parser.add_argument("--jobs", metavar="N", type=int, help="runs at a time (default: one for each core)")
    _runs.add_changes(parser)
    parser.add_argument("--device", help="a torch device (default: the recipe's)")
    parser.add_argument("--resume", action="store_true", help=argparse.SUPPRESS)  # It always does.


def _sweep(arguments: argparse.Namespace) -> None:
    from fewfire.training import sweep

    grid = dict(map(_axis, arguments.grid))
    if len(grid) < len(arguments.grid):
        raise ValueError("expected each key in one --grid, with commas between its values")
    changes = _runs.changes(arguments, path=arguments.data, epochs=arguments.epochs, device=arguments.device)
    options = {name: getattr(arguments, name) for name in ("seeds", "folds", "jobs")}
    try:
        result = sweep(arguments.recipe, grid, arguments.out, changes=changes, log=_runs.say, **options)
    except KeyboardInterrupt:
        _runs.say("to continue the sweep, repeat the command")
        raise
    table = [list(map(_runs.printable, row)) for row in result.table()]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        _runs.say("  ".join(map(str.rjust, row, widths)))
    _runs.say(f"report: {result.folder / 'sweep.html'}")
    if failed := list(result.failed):
        more = f" and {len(failed) - 3:,} more" * (len(failed) > 3)
        raise ValueError(
            f"these runs failed, and each has a train.log in its folder: {'; '.join(failed[:3])}{more}"
        )


def _axis(text: str) -> tuple[str, list[Any]]:
    """Commas divide the values, except within brackets or quotes."""
    from fewfire.training import assignment

    key, equals, rest = text.partition("=")
    values, depth, quote = [""], 0, ""
    for character in rest:
        if quote or character in "'\"":
            quote = "" if character == quote else quote or character
        else:
            depth += (character in "[{") - (character in "]}")
        if character == "," and not depth and not quote:
            values.append("")
        else:
            values[-1] += character
    if not equals or depth or quote or not all(map(str.strip, values)):
        raise ValueError(f"expected --grid KEY=A,B with closed brackets and no empty value, got {text!r}")
    return key.strip(), [assignment(f"{key}={value}")[1] for value in values]
