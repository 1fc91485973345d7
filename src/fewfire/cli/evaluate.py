"""fewfire eval"""

import argparse
import dataclasses
import json
from typing import Any

from fewfire.cli import _runs


def register(commands: Any) -> None:
    about = "measure a run's accuracy"
    parser = commands.add_parser("eval", help=about, description=about)
    _runs.add_run(parser)
    parser.add_argument("--data", metavar="DIR", help="where the data set is (default: where it was)")
    parser.add_argument(
        "--split", choices=("test", "validation", "train", "all"), default="test", help="(default: test)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=_evaluate)


def _evaluate(arguments: argparse.Namespace) -> None:
    run, split = _runs.load(arguments), arguments.split
    result = run.evaluate(run.samples(split, arguments.data))
    if arguments.json:
        fields = dataclasses.asdict(result)
        print(json.dumps({f"{split}_{name}": fields.pop(name) for name in ("accuracy", "loss")} | fields))
        return
    _runs.say(f"{split} accuracy {result.accuracy:.2%} on {result.samples:,} samples, loss {result.loss:.3f}")
    width = max(map(len, result.classes))
    for index, (name, row) in enumerate(zip(result.classes, result.confusion, strict=True)):
        if total := sum(row):
            _runs.say(f"  {name:{width}}  {row[index] / total:6.1%} of {total:,}")
