"""Trains runs side by side. A run that fails, or whose process dies, takes no other with it."""

import contextlib
import multiprocessing
import os
import signal
import threading
import traceback
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from fewfire.training._train import train
from fewfire.training.recipes.imports import Registrations
from fewfire.training.sweeps.grid import Trial

LOG = "train.log"
_START_METHOD = "spawn"  # A fork would inherit the locks of torch's threads.
_GRACE = 10.0  # Seconds that a worker has to end by itself.


class Outcome(NamedTuple):
    error: str = ""
    warnings: tuple[str, ...] = ()


def train_all(
    trials: Sequence[Trial], home: Path, jobs: int, threads: int
) -> Iterator[tuple[Trial, Outcome]]:
    """In the order in which they end. A worker takes one run after another, and so imports torch once."""
    waiting: deque[Trial] = deque(trials)
    busy: dict[Any, tuple[_Worker, Trial]] = {}
    with contextlib.ExitStack() as stack:

        def hand_out(worker: "_Worker | None") -> None:
            if waiting:
                worker = worker or stack.enter_context(contextlib.closing(_Worker(threads)))
                busy[worker.pipe] = worker, waiting.popleft()
                worker.pipe.send((busy[worker.pipe][1], home))

        for _ in range(jobs):
            hand_out(None)
        while busy:
            for pipe in wait(list(busy)):
                worker, trial = busy.pop(pipe)
                try:
                    outcome = worker.pipe.recv()
                    hand_out(worker)
                except (EOFError, ConnectionError):
                    outcome = Outcome(worker.cause_of_death())
                    hand_out(None)
                yield trial, outcome


class _Worker:
    def __init__(self, threads: int) -> None:
        context: Any = multiprocessing.get_context(_START_METHOD)
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, threads, Registrations()))
        self._process.start()
        theirs.close()  # Otherwise the pipe would stay open when the worker dies.

    def cause_of_death(self) -> str:
        self._process.join(_GRACE)
        if (code := self._process.exitcode or 0) >= 0:
            guard = '`if __name__ == "__main__":`'
            return f"its process ended with status {code}; a script must call sweep under {guard}"
        name = signal.Signals(-code).name
        hint = ", perhaps for lack of memory; try fewer --jobs" if name == "SIGKILL" else ""
        return f"its process was ended by {name}{hint}"

    def close(self) -> None:
        """A run is safe to end at any moment, since each of its files is written whole or not at all."""
        self.pipe.close()
        self._process.terminate()
        self._process.join(_GRACE)


def _serve(pipe: Any, threads: int, _registrations: None) -> None:
    # Ctrl-C reaches every process, and the parent ends this one.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    # tqdm's own lock is a semaphore, which Python would report as leaked once the parent ends this process.
    tqdm.set_lock(threading.RLock())
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(train_one(*pipe.recv()))


def _end_with_parent() -> None:
    """If the sweep is killed, a worker that trained on would keep its run locked against the next sweep."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def train_one(trial: Trial, home: Path) -> Outcome:
    """Its lines and any traceback go into a log in its folder, and not into those of the other runs."""
    folder, error = home / trial.name, ""
    folder.mkdir(parents=True, exist_ok=True)
    with (
        open(folder / LOG, "a", encoding="utf-8", errors="replace", buffering=1) as log,
        contextlib.redirect_stderr(log),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", UserWarning)
        try:
            train(trial.recipe, folder, resume=True, log=lambda line: print(line, file=log))
        except Exception as failure:
            traceback.print_exc(file=log)
            error = str(failure) or type(failure).__name__
        told = tuple(dict.fromkeys(str(each.message) for each in caught))
        log.writelines(f"warning: {text}\n" for text in told)
    return Outcome(error, told)
