"""fewfire teach"""

import argparse
from typing import Any

from fewfire.cli import _runs


def register(commands: Any) -> None:
    about = "teach a trained run new classes, into a new run (incremental learning with iCaRL)"
    parser = _runs.add_command(commands, "teach", _teach, about)
    _runs.add_run(parser)
    parser.add_argument(
        "examples", metavar="EXAMPLES", nargs="?", help="a folder with a folder for each new class, or a CSV"
    )
    parser.add_argument(
        "--classes",
        metavar="NAME",
        nargs="+",
        default=(),
        help="in the place of EXAMPLES, more classes of the run's own data set",
    )
    parser.add_argument("--out", metavar="NEW", help="the new run's folder (default: RUN-taught)")
    parser.add_argument(
        "--budget", metavar="N", type=int, help="the most samples to keep (default: the run's, or 2000)"
    )
    parser.add_argument("--batch-size", metavar="N", type=int, help="samples in one update; 1 is allowed")
    _runs.add_changes(parser)


def _teach(arguments: argparse.Namespace) -> None:
    from fewfire.training import teach

    run = teach(
        _runs.load(arguments),
        arguments.examples,
        arguments.out,
        classes=arguments.classes,
        budget=arguments.budget,
        changes=_runs.changes(
            arguments, path=arguments.data, epochs=arguments.epochs, batch_size=arguments.batch_size
        ),
        log=_runs.say,
    )
    _runs.summarize(run)
