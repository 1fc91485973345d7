"""Runs a kernel on torch's own threads, which obey `torch.set_num_threads` and are already awake."""

import ctypes
import functools
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

from fewfire.engine.backends import FallbackWarning

_WORK_FOR_A_THREAD = 100_000  # Multiply-adds: about the cost of waking one.
_OMP_PAUSE_SOFT = 1
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_callback = functools.cache(_Callback)


@functools.cache
def _parallel_for() -> Any:
    """From torch's stable C interface, found at run time: nothing is built against torch."""
    for path in (Path(torch.__file__).parent / "lib").glob("*torch_cpu.*"):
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
    return max(1, min(torch.get_num_threads(), most, work // _WORK_FOR_A_THREAD))


@functools.cache
def pause() -> int:
    """The address of the system's function that lets another thread have the core."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.pythonapi.sched_yield  # Any symbol of the process can be found there.
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def launch(kernel: int, workers: int, job: int) -> None:
    parallel_for = _parallel_for() if torch.get_num_threads() > 1 or workers > 1 else None
    if parallel_for is None or workers == 1:
        _callback(kernel)(0, workers, job)
    elif parallel_for(0, workers, 1, kernel, job):
        raise RuntimeError("torch_parallel_for failed to run a fewfire kernel")
