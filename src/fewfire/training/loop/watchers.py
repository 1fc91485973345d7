"""Who hears of each epoch, and who may end the run early."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fewfire.training.runs import folders
from fewfire.training.runs.progress import Progress

Log = Callable[[str], None]
Callback = Callable[[dict[str, Any]], bool | None]


class Watchers(NamedTuple):
    """What the caller of `train` passed. Only the leading process uses them."""

    log: Log | None = None
    callback: Callback | None = None


def out_of_patience(progress: Progress) -> bool:
    """It follows from the history alone, so a run that stopped early stays stopped when it is resumed."""
    return 0 < progress.recipe.train.patience <= len(progress.history) - progress.best_epoch


def check_tensorboard() -> None:
    try:
        import tensorboard  # noqa: F401
    except ImportError:
        raise ImportError("train.tensorboard needs TensorBoard: pip install 'fewfire[tensorboard]'") from None


@contextlib.contextmanager
def tensorboard_log(folder: Path, progress: Progress) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Gives a function that logs an epoch. The log is written anew from the history, so the two agree."""
    from torch.utils.tensorboard import SummaryWriter

    # With purge_step, TensorBoard hides what an earlier process logged here.
    with SummaryWriter(str(folder / folders.TENSORBOARD), purge_step=0) as writer:

        def log(entry: Mapping[str, Any]) -> None:
            for tag, value in _scalars(entry):
                if value is not None:
                    writer.add_scalar(tag, value, entry["epoch"])
            writer.flush()

        for entry in progress.history:
            log(entry)
        yield log


def _scalars(entry: Mapping[str, Any]) -> Iterator[tuple[str, float | None]]:
    for name, value in entry.items():
        split, _, figure = name.partition("_")
        if isinstance(value, Mapping):
            yield from ((f"{name}/{part}", each) for part, each in value.items())
        elif name != "epoch":
            yield f"{figure}/{split}" if split in ("train", "validation") else name, value
