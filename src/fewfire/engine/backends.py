"""Chooses the backend that runs a call."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

import torch

from fewfire.engine.protocol import Backend, FallbackWarning

_NAMES = ["auto", "reference", "cpu", "triton"]
_requested: ContextVar[str] = ContextVar("fewfire_backend", default="auto")


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Runs layers on "auto", "reference", "cpu" or "triton". A named backend runs or raises."""
    if name not in _NAMES:
        raise ValueError(f"expected the backend to be one of {_NAMES}, got {name!r}")
    token = _requested.set(name)
    try:
        yield
    finally:
        _requested.reset(token)


def requested_backend() -> str:
    return _requested.get()


def choose(dtype: torch.dtype, device: torch.device) -> Backend:
    name = _requested.get()
    if name == "auto" and (dtype != torch.float32 or device.type != "cpu"):
        advice = ' or opt in to GPU kernels with fewfire.backend("triton")' if device.type == "cuda" else ""
        warnings.warn(
            f"fewfire falls back to its reference backend, a slow Python loop, for {dtype} on {device.type}. "
            f'Use float32 on the CPU, choose this with fewfire.backend("reference"){advice}.',
            FallbackWarning,
            stacklevel=2,
        )
        name = "reference"
    chosen = _load(name)
    if (reason := chosen.declines(dtype, device)) is not None:
        raise reason
    return chosen


@functools.cache
def _load(name: str) -> Backend:
    """A backend's compiler is imported only when it is needed."""
    if name == "reference":
        from fewfire.engine import reference

        return reference
    if name == "triton":
        from fewfire.engine import gpu

        return gpu
    from fewfire.engine import cpu

    return cpu
