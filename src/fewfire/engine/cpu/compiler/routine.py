"""Links kernels and traced cells, with fixed arrays, into one call that runs them on the calling thread."""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from fewfire.engine.cpu.compiler import bounds, cell_code, library
from fewfire.engine.cpu.compiler.language import Bytes, Floats, Function, Longs
from fewfire.engine.cpu.compiler.modes import flush_denormals, restore_denormals
from fewfire.engine.tracing import Kernel, Slot


class _Entry(NamedTuple):
    kernel: Function
    job: Bytes


class _List(NamedTuple):
    length: int
    entries: Annotated[Any, _Entry]


class _CellJob(NamedTuple):
    cell: Function
    streams: Longs
    scalars: Floats
    units: int


def _run_list(job: _List) -> None:
    mode = flush_denormals()
    for k in range(job.length):
        job.entries[k].kernel(job.entries[k].job)
    restore_denormals(mode)


def _run_cell(job: _CellJob) -> None:
    unused = job.streams  # In the place of the rows of a time loop.
    job.cell(job.streams, job.scalars, job.units, 0, 0, unused, unused, unused, unused)


class Routine:
    """It keeps the address of each array, so an array must be contiguous and of its field's type."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []
        self._entries: list[int] = []

    def add(self, kernel: Callable[[Any], None], job: Sequence[Any]) -> None:
        """`job` is the kernel's one structure, with an array in each field that is a pointer."""
        self._entries += library.address(kernel), self._word(self._words(job))

    def add_cell(
        self, cell: Kernel, units: int, arrays: Mapping[Slot, np.ndarray], scalars: Sequence[float]
    ) -> None:
        """For a cell whose slots are all of the kinds "state", "param" and "scalar"."""
        streams = self._words([word for slot in cell_code.streams(cell) for word in (arrays[slot], 0)])
        self.add(_run_cell, _CellJob(library.address(cell), streams, np.array(scalars, np.float32), units))

    def linked(self) -> Callable[[], None]:
        """The call, which is valid while this routine lives.

        It keeps the interpreter's lock, so two threads are never in the same arrays at once. Giving the lock
        up would also cost more than a small step does, and 5 ms whenever another thread is busy.
        """
        job = self._word(self._words(_List(len(self._entries) // 2, self._words(self._entries))))
        function = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(library.address(_run_list))
        call = functools.partial(function, ctypes.c_void_p(job))
        return functools.partial(self._checked, call) if bounds.enabled else call

    def _checked(self, call: Callable[[], None]) -> None:
        bounds.allow([(array.ctypes.data, array.nbytes) for array in self._arrays])
        call()
        bounds.verify()

    def _words(self, values: Sequence[Any]) -> np.ndarray:
        return np.array([self._word(value) for value in values], np.int64)

    def _word(self, value: np.ndarray | int) -> int:
        if not isinstance(value, np.ndarray):
            return value
        assert value.flags.c_contiguous
        self._arrays.append(value)
        return value.ctypes.data
