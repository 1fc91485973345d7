"""Runs a kernel on NumPy arrays, on the calling thread. It is for loops that are no part of a layer."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fewfire.engine.cpu.compiler import bounds, library
from fewfire.engine.cpu.compiler.ir_tools import F32
from fewfire.engine.cpu.compiler.language import fields, pointed_at, size_of

_callable = functools.cache(ctypes.CFUNCTYPE(None, ctypes.c_void_p))


def run_on_arrays(kernel: Callable[[Any], None], job: Any) -> None:
    """`job` is the kernel's one structure, with an array in each field that is a pointer.

    An array of another type or order is copied. So one that the kernel writes must have its field's type.
    """
    pairs = zip(job, _dtypes(job.__class__), strict=True)
    held = [np.ascontiguousarray(value, dtype) if dtype else value for value, dtype in pairs]
    words = np.array([each.ctypes.data if isinstance(each, np.ndarray) else each for each in held], np.int64)
    if bounds.enabled:
        bounds.allow([(a.ctypes.data, a.nbytes) for a in (words, *held) if isinstance(a, np.ndarray)])
    _callable(library.address(kernel))(words.ctypes.data)
    if bounds.enabled:
        bounds.verify()


@functools.cache
def _dtypes(structure: Any) -> list[str | None]:
    return [_dtype(pointed_at(annotation)) for _, annotation in fields(structure).values()]


def _dtype(element: Any) -> str | None:
    """None for an integer, which points at nothing. An array of structures has a row of words for each."""
    if element is None:
        return None
    if hasattr(element, "_fields"):
        return "i8"
    return "f4" if element == F32 else {1: "u1", 2: "u2", 4: "i4", 8: "i8"}[size_of(element)]
