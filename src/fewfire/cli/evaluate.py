"""fewfire eval"""

import argparse
import dataclasses
import json
from typing import Any

from fewfire.cli import _runs


def register(commands: Any) -> None:
    parser = _runs.add_command(commands, "eval", _evaluate, "measure a run's accuracy")
    _runs.add_run(parser)
    parser.add_argument("--data", metavar="DIR", help="where the data set is (default: where it was)")
    parser.add_argument(
        "--split", choices=("test", "validation", "train", "all"), default="test", help="(default: test)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _evaluate(arguments: argparse.Namespace) -> None:
    run, split = _runs.load(arguments), arguments.split
    result = run.evaluate(run.samples(split, arguments.data))
    if arguments.json:
        fields = dataclasses.asdict(result) | {"interval": result.interval}
        figures = {f"{split}_{name}": fields.pop(name) for name in ("accuracy", "loss", "interval")}
        print(json.dumps(figures | fields))
        return
    headline = _runs.accuracy(split, result.accuracy, result.samples, result.interval)
    _runs.say(f"{headline}, loss {result.loss:.3f}")
    rows = enumerate(zip(result.classes, result.confusion, strict=True))
    _table([(name, row[index] / sum(row), sum(row)) for index, (name, row) in rows if sum(row)])
    if result.groups:
        _runs.say("by group:")
        _table([(name, score["accuracy"], score["samples"]) for name, score in result.groups.items()])


def _table(rows: list[tuple[str, float, float]]) -> None:
    width = max(len(_runs.printable(name)) for name, _, _ in rows)
    for name, accuracy, samples in rows:
        _runs.say(f"  {_runs.printable(name):{width}}  {accuracy:6.1%} of {samples:,}")
