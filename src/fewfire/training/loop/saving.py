"""Saves an epoch on another thread while the next one begins. Most of a save is hashing and waiting."""

import dataclasses
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from torch import Tensor

from fewfire.training.loop.trainer import BAR_DELAY
from fewfire.training.loop.watchers import Log
from fewfire.training.runs.progress import Progress
from fewfire.training.runs.run import save_model


def copied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}


class Saver:
    """Logs an epoch's line only once the epoch is on disk. Lines and errors come on the caller's thread."""

    def __init__(self, folder: Path, log: Log | None) -> None:
        self._folder, self._log = folder, log
        self._pending: Future[None] | None = None

    def start(self, progress: Progress, improved: bool, line: str) -> None:
        frozen = dataclasses.replace(
            progress, history=list(progress.history), trainer=copied(progress.trainer)
        )
        thread = ThreadPoolExecutor(1)
        self._pending, self._line = thread.submit(self._save, frozen, improved), line
        self._deadline = time.perf_counter() + BAR_DELAY / 2  # The line must come before the next bar does.
        thread.shutdown(wait=False)
        if progress.recipe.train.memory:  # The copies that a save makes must not add to a step's memory.
            self.finish()

    def poll(self) -> None:
        if self._pending and (self._pending.done() or time.perf_counter() > self._deadline):
            self.finish()

    def finish(self) -> None:
        if pending := self._pending:
            wait([pending])  # If Ctrl-C comes meanwhile, the save is still pending, and is waited for again.
            self._pending = None
            pending.result()
            if self._log:
                self._log(self._line)

    def _save(self, progress: Progress, improved: bool) -> None:
        progress.save(self._folder)
        if improved:
            save_model(self._folder, progress.best_recipe, progress.best)
