"""Joins a job, and ends it with the name of the rank at fault when one dies or is stuck.

A failed wait says little: the rank that was waited for may itself be waiting. So every rank keeps a
heartbeat in the job's store, and the first to fail takes a roll call there and posts a verdict for all.
"""

import contextlib
import ipaddress
import itertools
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from fewfire.distributed._channel import Channel, RankError

TIMEOUT = 300.0
VERDICT = "verdict"

# All in seconds.
_BEAT = 0.25  # Between heartbeats. A shorter time finds a fault sooner, and loads the store more.
_ROLL_CALL = 2.0  # A rank with no heartbeat in this time counts as dead, so a slow one must fit in it.
_GRACE = 3.0  # For a rank to leave by itself once the job is over.
_ARRIVAL = 120.0  # The least wait for all ranks to join, since they start at different speeds.

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_joins = itertools.count()


@contextlib.contextmanager
def join(timeout: float = TIMEOUT) -> Iterator[None]:
    """Sets up the default process group, on gloo, in a process that `torchrun` started.

    A rank that dies, raises, or keeps another waiting ends the job. The others raise a `RankError` that names
    it, and a process that is still inside the block after that is ended.

    Args:
        timeout: The seconds that one rank may keep another waiting.

    Returns:
        A context manager, inside which the process group exists.

    Example:
        >>> with ff.distributed.join(timeout=60):
        ...     rank = torch.distributed.get_rank()
    """
    check_timeout(timeout)
    if missing := [name for name in _VARIABLES if not os.environ.get(name)]:
        raise ValueError(
            f"expected torchrun to have started this process, but {', '.join(missing)} is not set; "
            "fewfire.distributed.launch starts local workers without it"
        )
    rank, size, port = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    address = os.environ["MASTER_ADDR"]
    hosts = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    store = host_store(address, port) if hosts else connect(address, port)
    # torchrun's store outlives both a restart and an earlier `join`.
    prefix = f"fewfire/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_joins)}"
    with member(dist.PrefixStore(prefix, store), rank, size, timeout, hosts):
        yield


def check_timeout(timeout: float) -> None:
    if not 0 < timeout < math.inf:
        raise ValueError(f"expected a positive, finite timeout in seconds, got {timeout!r}")


def host_store(address: str, port: int) -> dist.TCPStore:
    """Left to itself a store listens on every interface, even when its address is the loopback."""
    descriptor = None
    if address == "localhost" or _is_loopback(address):
        listener = socket.create_server((address, port))
        port, descriptor = listener.getsockname()[1], listener.detach()
    return _store(address, port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor)


def _store(address: str, port: int, **options: Any) -> dist.TCPStore:
    """Torch's wheels for Windows are built without the server that it takes by default."""
    return dist.TCPStore(address, port, use_libuv=sys.platform != "win32", **options)


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.IPv4Address(address).is_loopback
    except ValueError:
        return False


def connect(address: str, port: int) -> dist.TCPStore:
    try:
        return _store(address, port, timeout=timedelta(seconds=_ARRIVAL))
    except dist.DistError as error:
        raise RankError(f"cannot reach the job's store at {address}:{port}") from error


@contextlib.contextmanager
def member(store: dist.Store, rank: int, size: int, timeout: float, hosts: bool = False) -> Iterator[None]:
    _await_arrivals(store, rank, size, max(timeout, _ARRIVAL))
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout)
    )
    _calm_transport()
    watchdog = _Watchdog(store.clone(), rank, size, timeout, hosts)  # type: ignore[attr-defined]
    watchdog.start()
    try:
        yield
        dist.barrier()  # So that a rank stuck in its last piece of work is noticed too.
    except BaseException as error:
        if is_lost_contact(error):
            raise RankError(watchdog.conclude(None) or str(error)) from error
        watchdog.conclude(f"rank {rank} raised {type(error).__name__}: {error}")
        raise
    finally:
        watchdog.left.set()
        watchdog.join(_GRACE)
        dist.destroy_process_group()


def is_lost_contact(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):  # Gloo has no exception type of its own.
        return "gloo/transport" in str(error).replace("\\", "/") or "timeout caused pair closure" in str(
            error
        )
    return isinstance(error, RankError)


def _calm_transport() -> None:
    """On Linux, stops gloo's socket thread from preempting others when it wakes.

    It polls a lock that a sending thread holds. If it takes that thread's core, as happens when all cores
    are busy, a time slice is lost: we measured 2 ms for a message, against 0.2 ms with this.
    """
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError, AttributeError):  # Only speed depends on it.
            if name.read_text().startswith("gloo_tcp_loop"):
                os.sched_setscheduler(int(name.parent.name), os.SCHED_BATCH, os.sched_param(0))


def _await_arrivals(store: dist.Store, rank: int, size: int, seconds: float) -> None:
    keys = [f"rank/{r}" for r in range(size)]
    store.set(keys[rank], "0 working")
    try:
        store.wait(keys, timedelta(seconds=seconds))
    except dist.DistStoreError:
        absent = [r for r, key in enumerate(keys) if not store.check([key])]
        raise RankError(f"{_ranks(absent)} did not join within {seconds:g} s") from None


class _Watchdog(threading.Thread):
    """Does all the talking to the store, so that a store that hangs cannot hang the main thread."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float, hosts: bool) -> None:
        super().__init__(name="fewfire watchdog", daemon=True)
        self.left = threading.Event()
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._hosts = hosts
        self._failed, self._decided = threading.Event(), threading.Event()
        self._beats = itertools.count(1)
        self._confession: str | None = None
        self._verdict: str | None = None

    def conclude(self, confession: str | None) -> str | None:
        """The job's verdict: an earlier one, or else this rank's `confession`, or else a roll call's."""
        self._confession = confession
        self._failed.set()
        self._decided.wait(_ROLL_CALL + _GRACE)
        return self._verdict

    def run(self) -> None:
        try:
            while self._beat():
                if self._failed.is_set():
                    self._store.compare_set(VERDICT, "", self._confession or self._roll_call())
                elif self.left.wait(_BEAT):
                    return
            self._verdict = self._store.get(VERDICT).decode()
        except dist.DistError:
            self._verdict = "the job's store is gone: the launcher died, or rank 0 if it was the host"
        self._decided.set()
        with contextlib.suppress(dist.DistError):
            self._store.set(f"told/{self._rank}", "")
            if self._hosts:
                self._await_readers()
        if not self.left.wait(_GRACE):  # The main thread is stuck, or waits for a rank that is.
            print(f"fewfire: ending rank {self._rank}: {self._verdict}", file=sys.stderr, flush=True)
            os._exit(1)

    def _await_readers(self) -> None:
        """The store ends with its host, so the host stays until the living ranks have read the verdict."""
        keys, deadline = [f"told/{r}" for r in range(self._size)], time.monotonic() + _ROLL_CALL
        while not self._store.check(keys) and time.monotonic() < deadline:
            time.sleep(_BEAT / 5)

    def _beat(self) -> bool:
        """Returns whether the job goes on."""
        doing = "waiting" if self._failed.is_set() or Channel.blocked else "working"
        self._store.set(f"rank/{self._rank}", f"{next(self._beats)} {doing}")
        return not self._store.check([VERDICT])

    def _roll_call(self) -> str:
        keys = [f"rank/{r}" for r in range(self._size)]
        self.left.wait(_BEAT)  # Lets a last heartbeat arrive.
        before = self._store.multi_get(keys)
        for _ in range(round(_ROLL_CALL / _BEAT)):
            if self.left.wait(_BEAT) or not self._beat():
                break
        after = self._store.multi_get(keys)
        if silent := [r for r in range(self._size) if before[r] == after[r]]:
            return f"{_ranks(silent)} died or froze"
        if working := [r for r in range(self._size) if after[r].endswith(b"working")]:
            return (
                f"{_ranks(working)} got stuck, and kept the others waiting for {self._timeout:g} s; "
                "raise the timeout if that much work is normal"
            )
        return f"{_ranks(range(self._size))} were waiting for each other; check that they make the same calls"


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
