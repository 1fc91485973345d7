"""fewfire predict"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fewfire._atomic import replacing
from fewfire._spreadsheet import write_csv
from fewfire.cli import _runs

if TYPE_CHECKING:
    from fewfire.training import Run

_ROWS_AT_ONCE = 2**14  # As Python's numbers they take far more memory than in a tensor.


def register(commands: Any) -> None:
    parser = _runs.add_command(commands, "predict", _predict, "predict classes or numbers with a run's model")
    _runs.add_run(parser)
    parser.add_argument("files", metavar="FILE", nargs="+", help="recordings of the kind the run learnt from")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print a JSON list, with every class's probability")
    form.add_argument(
        "--out", metavar="CSV", help="write a table with a row for each step or window; - prints it"
    )


def _predict(arguments: argparse.Namespace) -> None:
    run, files, out = _runs.load(arguments), arguments.files, arguments.out
    if out and out != "-":
        _save(Path(out).expanduser(), _table(run, files))
    elif out or (run.task.setup.per_step and not arguments.json):
        write_csv(sys.stdout, _table(run, files))
    elif arguments.json:
        print(json.dumps([{"file": file, **_described(run, file)} for file in files]))
    else:
        for result in [{"file": file, **_described(run, file)} for file in files]:
            if run.classes:
                _runs.say(result["file"], result["class"], f"{result['probability']:.1%}")
            else:
                _runs.say(
                    result["file"], *(f"{name}={value:.7g}" for name, value in result["values"].items())
                )


def _described(run: "Run", file: str) -> dict[str, Any]:
    """Where each step has a prediction, every value is a list."""
    (values,), names = run.predict([file]), run.task.setup.names
    every = dict(zip(names, values.movedim(-1, 0).tolist(), strict=True))
    if not run.classes:
        return {"values": every}
    probability, best = (part.tolist() for part in values.max(-1))
    chosen = [names[k] for k in best] if run.task.setup.per_step else names[best]
    return {"class": chosen, "probability": probability, "probabilities": every}


def _table(run: "Run", files: list[str]) -> Iterator[list[Any]]:
    names, has_time = run.task.setup.names, bool(run.recipe.data.dt) and not run.recipe.data.is_clips
    for number, file in enumerate(files):
        values, steps, times = run.prediction(file)
        if number == 0:
            columns = ["class", *(f"p({name})" for name in names)] if run.classes else names
            yield ["file", "step", *["time"] * has_time, *columns]
        for start in range(0, len(values), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            clock = [] if times is None else times[rows].tolist()
            for k, (step, row) in enumerate(zip(steps[rows].tolist(), values[rows].tolist(), strict=True)):
                time = [float(f"{clock[k]:.15g}") if clock else ""] * has_time
                label = [names[row.index(max(row))]] if run.classes else []
                digits = ".4g" if run.classes else ".9g"
                yield [file, step, *time, *label, *(float(format(value, digits)) for value in row)]


def _save(path: Path, rows: Iterator[list[Any]]) -> None:
    if path.exists():
        raise FileExistsError(f"{path} already exists; choose another file with --out")
    path.parent.mkdir(parents=True, exist_ok=True)
    # Without the byte order mark, Excel reads the text in its own country's code page.
    with (
        replacing(path) as partial,
        open(partial, "w", encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        write_csv(file, rows)
    _runs.say(f"wrote {path}")
