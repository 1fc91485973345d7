"""fewfire listen"""

import argparse
import json
from typing import Any

from fewfire.cli import _runs


def register(commands: Any) -> None:
    parser = _runs.add_command(commands, "listen", _listen, "report a spotter's keywords as they are heard")
    parser.add_argument("folder", metavar="RUN", help="the folder of a run of the task spot")
    parser.add_argument(
        "source", metavar="FILE", help="an audio file of any length, or - for 16-bit samples from a pipe"
    )
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each report")
    parser.add_argument(
        "--rate", type=int, metavar="HZ", help="the rate of bare samples (default: the run's)"
    )
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="SCORE",
        help="the score that gives a report, from 0 to 1; higher reports less (default: the run's)",
    )
    parser.set_defaults(device="cpu", backend="auto")


def _listen(arguments: argparse.Namespace) -> int:
    try:
        run = _runs.load(arguments)
        for time, name, score in run.listen(
            arguments.source, rate=arguments.rate, threshold=arguments.threshold
        ):
            if arguments.json:
                print(
                    json.dumps({"time": round(time, 3), "class": name, "score": round(score, 4)}), flush=True
                )
            else:
                _runs.say(f"{time:.2f}", name, f"{score:.2f}")
    except KeyboardInterrupt:  # It is the usual way to end, and needs no message.
        return 130
    return 0
