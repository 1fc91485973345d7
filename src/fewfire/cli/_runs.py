"""What the commands that make or use a run have in common."""

import argparse
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fewfire._words import counted

if TYPE_CHECKING:
    from fewfire.tasks import Task
    from fewfire.training import Run


def add_command(
    commands: Any, name: str, run: Callable[[Any], int | None], about: str
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=about, description=about)
    parser.set_defaults(run=run)
    return parser


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="the folder of a trained run")
    parser.add_argument("--device", default="cpu", help="a torch device (default: cpu)")
    parser.add_argument(
        "--backend", default="auto", help="the backend: auto (the default), cpu, triton, torch or reference"
    )


def load(arguments: argparse.Namespace) -> "Run":
    from fewfire.training import load_run

    return load_run(arguments.folder, device=arguments.device, backend=arguments.backend)


def add_changes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", metavar="DIR", help="where the data set is")
    parser.add_argument("--epochs", metavar="N", type=int, help="passes over the training data")
    add_set(parser)


def add_set(parser: argparse.ArgumentParser) -> None:
    about = "change a setting of the recipe, such as train.batch_size=64; can be repeated"
    parser.add_argument("--set", metavar="KEY=VALUE", action="append", default=[], help=about)


def changes(arguments: argparse.Namespace, **options: Any) -> dict[str, Any]:
    """From --set, then from the options that were given."""
    from fewfire.training import assignment

    return dict(map(assignment, arguments.set)) | {k: v for k, v in options.items() if v is not None}


def printable(text: str) -> str:
    """With tabs, line breaks and control codes spelt out, so that a name stays in its row and column."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(*cells: str) -> None:
    """Prints a row at once, with tabs between cells, even where the terminal lacks their characters."""
    shown = "\t".join(map(printable, cells))
    encoding = sys.stdout.encoding or "utf-8"
    print(shown.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def headline(
    split: str, task: "Task", metrics: Mapping[str, Any], samples: int, interval: Sequence[float] | None
) -> str:
    """The task's figures in one line. Percentages get one more digit than they have in tables."""
    figures = [figure._replace(format=figure.format.replace(".1%", ".2%")) for figure in task.shown(metrics)]
    first = ", ".join(f"{f.title} {f.show(metrics[f.name])}" for f in figures if f.headline)
    noun = "sequence" if task.setup.per_step else "sample"  # In a signal, a sample would be one row.
    parts = [f"{split} {first or 'data'} on {counted(samples, noun)}"]
    parts += [f"95% interval {interval[0]:.1%} to {interval[1]:.1%}"] if interval else []
    return ", ".join(parts + [f"{f.title} {f.show(metrics[f.name])}" for f in figures if not f.headline])


def summarize(run: "Run") -> None:
    metrics = run.metrics
    if metrics["test_loss"] is None:
        say("there is no test data")
    else:
        figures = {figure.name: metrics[f"test_{figure.name}"] for figure in run.task.figures}
        say(
            headline("test", run.task, figures, metrics["samples"]["test"], metrics["test_interval"])
            + f" (epoch {metrics['best_epoch']}, {metrics['sparsity']:.0%} sparse, "
            f"{metrics['backend']} backend)"
        )
    say(f"report: {run.folder / 'report.html'}")
