"""Chooses the backend that runs a call."""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType

import torch

_MODULES = {"reference": "reference", "cpu": "cpu", "triton": "gpu"}
_requested: ContextVar[str] = ContextVar("fewfire_backend", default="auto")


class FallbackWarning(UserWarning):
    """fewfire is taking a slower path than usual, and says why."""


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Runs layers on "auto", "reference", "cpu" or "triton". A named backend runs or raises."""
    if name != "auto" and name not in _MODULES:
        raise ValueError(f"expected the backend to be one of {['auto', *_MODULES]}, got {name!r}")
    token = _requested.set(name)
    try:
        yield
    finally:
        _requested.reset(token)


def requested_backend() -> str:
    return _requested.get()


def choose(dtype: torch.dtype, device: torch.device) -> str:
    name = _requested.get()
    fits_cpu = dtype == torch.float32 and device.type == "cpu"
    if name == "cpu" and not fits_cpu:
        raise TypeError(f"the cpu backend expected torch.float32 on the CPU, got {dtype} on {device}")
    if name != "auto":
        return name
    if fits_cpu:
        return "cpu"
    advice = ' or opt in to GPU kernels with fewfire.backend("triton")' if device.type == "cuda" else ""
    warnings.warn(
        f"fewfire falls back to its reference backend, a slow Python loop, for {dtype} on {device.type}. "
        f'Use float32 on the CPU, choose this with fewfire.backend("reference"){advice}.',
        FallbackWarning,
        stacklevel=2,
    )
    return "reference"


@functools.cache
def load(name: str) -> ModuleType:
    """A backend is a module with `run`, `dropout_scale` and `prepare_dense`; see `reference`."""
    return importlib.import_module(f"fewfire.engine.{_MODULES[name]}")
