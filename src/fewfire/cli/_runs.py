"""What the commands that make or use a run have in common."""

import argparse
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fewfire.training import Run


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="the folder of a trained run")
    parser.add_argument("--device", default="cpu", help="a torch device (default: cpu)")
    parser.add_argument("--backend", default="auto", help="auto (the default), cpu, triton or reference")


def load(arguments: argparse.Namespace) -> "Run":
    from fewfire.training import load_run

    return load_run(arguments.folder, device=arguments.device, backend=arguments.backend)


def add_changes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", metavar="DIR", help="where the data set is")
    parser.add_argument("--epochs", metavar="N", type=int, help="passes over the training data")
    add_set(parser)


def add_set(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="change a setting of the recipe, such as train.batch_size=64; can be repeated",
    )


def changes(arguments: argparse.Namespace, **options: Any) -> dict[str, Any]:
    """From --set, then from the options that were given."""
    from fewfire.training._toml import assignment

    return dict(map(assignment, arguments.set)) | {k: v for k, v in options.items() if v is not None}


def say(line: str) -> None:
    """Prints at once. Names cannot steer the terminal, nor fail in one that lacks their characters."""
    shown = "".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in line)
    encoding = sys.stdout.encoding or "utf-8"
    print(shown.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def summarize(run: "Run") -> None:
    metrics = run.metrics
    if metrics["test_accuracy"] is None:
        say("there is no test data")
    else:
        say(
            f"test accuracy {metrics['test_accuracy']:.2%} on {metrics['samples']['test']:,} samples "
            f"(epoch {metrics['best_epoch']}, {metrics['sparsity']:.0%} sparse, {metrics['backend']} backend)"
        )
    say(f"report: {run.folder / 'report.html'}")
