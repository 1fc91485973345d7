"""fewfire eval"""

import argparse
import json
from typing import Any

from fewfire.cli import _runs


def register(commands: Any) -> None:
    parser = _runs.add_command(commands, "eval", _evaluate, "measure how well a run does its task")
    _runs.add_run(parser)
    parser.add_argument("--data", metavar="DIR", help="where the data set is (default: where it was)")
    splits, about = ("test", "validation", "train", "all"), "the part of the data to score (default: test)"
    parser.add_argument("--split", choices=splits, default="test", help=about)
    parser.add_argument("--whole", action="store_true", help="run whole recordings, and not their windows")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _evaluate(arguments: argparse.Namespace) -> None:
    run, split = _runs.load(arguments), arguments.split
    result = run.evaluate(run.samples(split, arguments.data, whole=arguments.whole))
    if arguments.json:
        figures = {**result.metrics, "loss": result.loss, "interval": result.interval}
        rest = {name: getattr(result, name) for name in ("samples", "classes", "confusion", "groups")}
        print(json.dumps({f"{split}_{name}": v for name, v in figures.items()} | rest | result.details))
        return
    headline = _runs.headline(split, run.task, result.metrics, result.samples, result.interval)
    _runs.say(f"{headline}, loss {result.loss:{'.3f' if abs(result.loss) >= 0.001 else '.2e'}}")
    shown = [figure for figure in run.task.shown(result.metrics) if figure.headline]

    def described(score: dict[str, Any]) -> str:
        return "  ".join(f"{f.title} " * (len(shown) > 1) + f"{f.show(score[f.name]):>6}" for f in shown)

    rows = enumerate(zip(result.classes, result.confusion, strict=False))
    _table({name: f"{row[k] / sum(row):6.1%} of {sum(row):,}" for k, (name, row) in rows if sum(row)})
    _table({name: described(score) for name, score in result.details.get("targets", {}).items()})
    words = {name: count for name, count in result.details.get("words", {}).items() if count["spoken"]}
    _table(
        {name: f"{n['reported'] / n['spoken']:6.1%} of {n['spoken']:,} reported" for name, n in words.items()}
    )
    if result.groups:
        _runs.say("by group:")
        _table({name: f"{described(score)} of {score['samples']:,}" for name, score in result.groups.items()})


def _table(rows: dict[str, str]) -> None:
    width = max(map(len, map(_runs.printable, rows)), default=0)
    for name, text in rows.items():
        _runs.say(f"  {_runs.printable(name):{width}}  {text}")
