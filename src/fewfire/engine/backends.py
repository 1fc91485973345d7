"""Chooses the backend that runs a call."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import torch

from fewfire._torch import backward_pass, in_custom_forward
from fewfire.engine import vetting
from fewfire.engine.incoming import missed_by_kernels
from fewfire.engine.protocol import Backend, FallbackWarning

_NAMES = ["auto", "reference", "cpu", "triton", "torch"]
# A name, and the backward pass in which it was asked for.
_requested: ContextVar[tuple[str, int]] = ContextVar("fewfire_backend", default=("auto", -1))
# For each module, the name under which it last ran in a way that a backward pass may repeat.
_to_repeat: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Chooses what runs the layers inside a `with` block. A named backend runs or raises.

    Args:
        name: "cpu" runs float32 in compiled kernels, and "triton" does so on CUDA. "torch" runs float32 on
            any device, in torch's dense operators. "reference" is a Python loop under autograd, which takes
            any type of float and gives second derivatives. "auto", the default outside any block, takes the
            fastest that can run a call.

    Returns:
        A context manager.

    Example:
        >>> layer = ff.nn.LIF(8, 16).double()
        >>> with ff.backend("reference"):
        ...     spikes, state = layer(torch.rand(5, 2, 8, dtype=torch.float64))
    """
    if name not in _NAMES:
        raise ValueError(f"expected the backend to be one of {_NAMES}, got {name!r}")
    token = _requested.set((name, backward_pass()))
    try:
        yield
    finally:
        _requested.reset(token)


def requested_backend(module: object = None) -> str:
    """The name under which a module is to run now.

    `torch.utils.checkpoint` calls modules again in the backward pass, and needs them to save what they saved
    before. By then the `with` block may have ended, and on a device the pass runs on autograd's own thread,
    which never was in that block. So there a module keeps its backend, unless the pass itself names one.
    """
    name, named_in = _requested.get()
    if not isinstance(module, torch.nn.Module):
        return name
    if backward_pass() not in (-1, named_in):
        return _to_repeat.get(module, name)
    if torch.is_grad_enabled() or in_custom_forward():  # The reentrant checkpoint is an autograd.Function.
        _to_repeat[module] = name
    return name


def choose(
    dtype: torch.dtype, device: torch.device, module: object = None, vet: Callable[[], bool] = lambda: False
) -> Backend:
    """`vet` says whether Triton can be trusted with the work, if "auto" finds it on a GPU."""
    name = requested_backend(module)
    if name == "auto":
        name = _automatic(dtype, device, vet)
    chosen = _load(name)
    if (reason := chosen.declines(dtype, device)) is not None:
        raise reason
    return chosen


def _automatic(dtype: torch.dtype, device: torch.device, vet: Callable[[], bool]) -> str:
    is_gpu = device.type in vetting.DEVICE_TYPES
    if dtype == torch.float32 and device.type == "cpu" and not is_gpu:
        return "cpu"
    if dtype != torch.float32 or missed_by_kernels("auto") is not None:
        name, what = "reference", "a slow Python loop"
    elif is_gpu:
        return "triton" if vet() else "torch"
    else:
        name, what = "torch", "which gains nothing from sparsity"
    warnings.warn(
        f"fewfire falls back to its {name} backend, {what}, for {dtype} on {device.type}. "
        f'Use float32 on the CPU or on CUDA, or choose this with fewfire.backend("{name}").',
        FallbackWarning,
        stacklevel=3,
    )
    return name


@functools.cache
def _load(name: str) -> Backend:
    """A backend's compiler is imported only when it is needed."""
    if name == "reference":
        from fewfire.engine import reference

        return reference
    if name == "torch":
        from fewfire.engine import portable

        return portable
    if name == "triton":
        from fewfire.engine import gpu

        return gpu
    from fewfire.engine import cpu

    return cpu
