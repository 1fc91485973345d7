"""Starts and supervises the ranks of a job on this machine."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fewfire.distributed import _membership
from fewfire.distributed._channel import RankError
from fewfire.nn import check_size

Result = TypeVar("Result")

MAX_WORKERS = 256
_LOOPBACK = "127.0.0.1"
_SIGKILL = 9  # Windows has no such name.
_EXIT_SECONDS = 10  # For a worker that has sent its result to flush its files and end, before it is killed.

_to_launcher: multiprocessing.connection.Connection | None = None  # Set in workers.


def launch(
    function: Callable[..., Result],
    workers: int,
    *args: Any,
    timeout: float = _membership.TIMEOUT,
    start_method: str = "spawn",
) -> list[Result]:
    """Runs a function in new processes on this machine, which have joined one job.

    Each gets an equal share of torch's threads, and they talk on the loopback interface only. None outlives
    the call. A script that calls this needs an `if __name__ == "__main__":` guard.

    Args:
        function: What each rank runs, as `function(*args)`. It must be possible to pickle it.
        workers: The number of processes, at most 256.
        *args: The arguments, of which each rank gets its own copy.
        timeout: The seconds that one rank may keep another waiting.
        start_method: How `multiprocessing` starts the processes.

    Returns:
        The result of each rank, in the order of the ranks.

    Raises:
        RankError: A rank died or got stuck. An error that `function` raises is raised here as it is.

    Example:
        >>> ff.distributed.launch(torch.distributed.get_rank, 2)
        [0, 1]
    """
    return supervise(function, workers, args, timeout, start_method, listener=None)


def tell(message: Any) -> None:
    """Passes a message from a worker to the `listener` of `supervise`."""
    _send("message", message)


def supervise(
    function: Callable[..., Result],
    workers: int,
    args: Sequence[Any],
    timeout: float,
    start_method: str,
    listener: Callable[[Any], None] | None,
) -> list[Result]:
    if check_size("workers", workers) > MAX_WORKERS:
        raise ValueError(f"expected at most {MAX_WORKERS} local workers, got {workers}")
    _membership.check_timeout(timeout)
    # Pickled here, since multiprocessing would put tensors in memory that all the workers share.
    task = pickle.dumps((function, args))
    context: Any = multiprocessing.get_context(start_method)
    store, threads = _membership.host_store(_LOOPBACK, 0), max(torch.get_num_threads() // workers, 1)
    processes, pipes = [], []
    try:
        for rank in range(workers):
            pipe, other_end = context.Pipe()
            place = (rank, workers, store.port, threads, timeout)
            process = context.Process(target=_work, args=(other_end, *place), name=f"fewfire rank {rank}")
            process.start()
            other_end.close()
            processes.append(process)
            pipes.append(pipe)
        for pipe in pipes:
            with contextlib.suppress(ConnectionError):  # `_collect` reports a worker that died at once.
                pipe.send_bytes(task)
        results = _collect(processes, pipes, store, listener)
        for process in processes:
            process.join(_EXIT_SECONDS)
        return results
    finally:
        for process, pipe in zip(processes, pipes, strict=False):
            process.kill()
            process.join()
            pipe.close()


def _collect(
    processes: list[Any], pipes: list[Any], store: dist.Store, listener: Callable[[Any], None] | None
) -> list[Any]:
    results: dict[int, Any] = {}
    while len(results) < len(processes):
        errors = []
        for pipe in multiprocessing.connection.wait([p for r, p in enumerate(pipes) if r not in results]):
            rank = pipes.index(pipe)
            try:
                kind, value = pickle.loads(pipes[rank].recv_bytes())
            except (EOFError, ConnectionError):
                kind, value = "error", RankError(_cause_of_death(rank, processes[rank], store))
            if kind == "error":
                errors.append(value)
            elif kind == "result":
                results[rank] = value
            elif listener is not None:
                listener(value)
        if errors:  # A rank's own error is the cause of the others'.
            raise min(errors, key=lambda error: isinstance(error, RankError))
    return [results[rank] for rank in range(len(processes))]


def _cause_of_death(rank: int, process: Any, store: dist.Store) -> str:
    if store.check([_membership.VERDICT]):
        return store.get(_membership.VERDICT).decode()
    process.join(1)
    if (code := process.exitcode) is not None and code < 0:
        hint = ", perhaps for lack of memory" if -code == _SIGKILL else ""
        return f"rank {rank} died of signal {-code} ({signal.strsignal(-code)}){hint}"
    return f"rank {rank} died with exit status {code}"


def _work(pipe: Any, rank: int, workers: int, port: int, threads: int, timeout: float) -> None:
    global _to_launcher
    _to_launcher = pipe
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the launcher ends everyone, with one message.
    os.environ.update(GLOO_SOCKET_IFNAME=_loopback_interface(), LOCAL_RANK=str(rank))
    torch.set_num_threads(threads)
    reported = None
    try:
        function, args = pickle.loads(pipe.recv_bytes())
        with _membership.member(_membership.connect(_LOOPBACK, port), rank, workers, timeout):
            try:
                result = function(*args)
            except Exception as error:
                if not _membership.is_lost_contact(error):  # Before the other ranks report losing this one.
                    reported = _report(error, rank)
                raise
        _send("result", result)
    except Exception as error:
        if error is not reported:
            _report(error, rank)


def _loopback_interface() -> str:
    # Gloo goes by the name that Windows shows its users, which Python does not give.
    if sys.platform == "win32":
        return "Loopback Pseudo-Interface 1"
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")


def _report(error: Exception, rank: int) -> Exception:
    sent = error
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        sent = RuntimeError(f"{type(error).__name__}: {error}")
    sent.add_note(f"Raised on rank {rank}:\n{''.join(traceback.format_exception(error))}")
    with contextlib.suppress(ConnectionError):
        _send("error", sent)
    return error


def _send(kind: str, value: Any) -> None:
    assert _to_launcher is not None
    _to_launcher.send_bytes(pickle.dumps((kind, value)))
