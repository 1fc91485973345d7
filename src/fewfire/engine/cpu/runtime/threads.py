"""Runs a kernel on torch's own threads, which obey `torch.set_num_threads` and are already awake."""

import collections
import ctypes
import functools
import math
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

from fewfire.engine.protocol import FallbackWarning

WORK_FOR_A_THREAD = 100_000  # Multiply-adds: about the cost of waking one.
_OMP_PAUSE_SOFT = 1
_TORCH_LIBRARIES = "libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll"
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_callback = functools.cache(_Callback)


@functools.cache
def _parallel_for() -> Any:
    """From torch's stable C interface, found at run time: nothing is built against torch."""
    paths = (Path(torch.__file__).parent / "lib" / name for name in _TORCH_LIBRARIES)
    for path in filter(Path.exists, paths):
        try:
            library = ctypes.CDLL(str(path))
            function = library.torch_parallel_for
        except (OSError, AttributeError):
            continue
        _survive_forks(library)
        function.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_void_p]
        return function
    warnings.warn(
        "fewfire falls back to one thread: this build of torch has no torch_parallel_for",
        FallbackWarning,
        stacklevel=1,
    )
    return None


def _survive_forks(torch_library: ctypes.CDLL) -> None:
    """A forked child inherits GNU OpenMP's record of its threads, but not the threads, and waits for them.

    So the threads end just before a fork, and parent and child each start their own when next they need them.
    The runtimes of LLVM and Intel see to this themselves.
    """
    if not hasattr(os, "register_at_fork") or hasattr(torch_library, "__kmpc_fork_call"):
        return
    if end_threads := getattr(torch_library, "omp_pause_resource_all", None):
        os.register_at_fork(before=functools.partial(end_threads, _OMP_PAUSE_SOFT))
    else:  # Before OpenMP 5 they cannot be ended.
        os.register_at_fork(after_in_child=functools.partial(torch.set_num_threads, 1))


def workers(work: int, most: int) -> int:
    """How many threads to give `work` multiply-adds that split into at most `most` parts."""
    return max(1, min(torch.get_num_threads(), most, work // WORK_FOR_A_THREAD))


@functools.cache
def pause() -> int:
    """The address of the system's function that lets another thread have the core."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.pythonapi.sched_yield  # Any symbol of the process can be found there.
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Crowding:
    """Notices when another process has taken a core, and then keeps launches on the calling thread.

    A launch ends only when all of torch's threads have come by, and they spin while they wait. So one thread
    without a core holds up every launch for a time slice of the scheduler, which can be many times the work.
    Running alone changes no result.
    """

    _SLICE_SECONDS = 2e-3  # A late thread that costs less than this was only asleep.
    # Each retry may lose two slices, but until it, a core that has come free goes unused. So the wait starts
    # at the first of these, and doubles for as long as the retries stall.
    _RETRY_SECONDS = 0.01, 1.0

    def __init__(self) -> None:
        self._stalls = collections.deque([False], maxlen=4)
        self._until, self._wait = -math.inf, self._RETRY_SECONDS[0]

    def is_crowded(self, now: float) -> bool:
        return now < self._until

    def note(self, start: float, stop: float, was_late: bool) -> None:
        """A single stall happens on any machine, so it takes two among the last few launches."""
        self._stalls.append(was_late and stop - start > self._SLICE_SECONDS)
        if not any(self._stalls):
            self._wait = self._RETRY_SECONDS[0]
        elif self._stalls[-1] and sum(self._stalls) > 1:
            self._until, self._wait = stop + self._wait, min(2 * self._wait, self._RETRY_SECONDS[1])


crowding = Crowding()


def launch(kernel: int, workers: int, job: int) -> None:
    parallel_for = _parallel_for() if torch.get_num_threads() > 1 or workers > 1 else None
    if parallel_for is None or workers == 1:
        _callback(kernel)(0, workers, job)
    elif parallel_for(0, workers, 1, kernel, job):
        raise RuntimeError("torch_parallel_for failed to run a fewfire kernel")
