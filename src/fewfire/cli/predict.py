"""fewfire predict"""

import argparse
import json
from typing import Any

from fewfire.cli import _runs


def register(commands: Any) -> None:
    parser = _runs.add_command(commands, "predict", _predict, "classify recordings with a run's model")
    _runs.add_run(parser)
    parser.add_argument("files", metavar="FILE", nargs="+", help="recordings of the kind the run learnt from")
    parser.add_argument(
        "--json", action="store_true", help="print a JSON list, with every class's probability"
    )


def _predict(arguments: argparse.Namespace) -> None:
    run, results = _runs.load(arguments), []
    for file, row in zip(arguments.files, run.predict(arguments.files), strict=True):
        every = dict(zip(run.classes, row.tolist(), strict=True))
        best = run.classes[int(row.argmax())]
        results.append({"file": file, "class": best, "probability": every[best], "probabilities": every})
    if arguments.json:
        print(json.dumps(results))
        return
    for result in results:
        _runs.say(result["file"], result["class"], f"{result['probability']:.1%}")
