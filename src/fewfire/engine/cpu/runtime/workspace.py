"""The memory of one call. Every address that a kernel gets comes from here, and is checked here."""

import array
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fewfire._torch import is_implicit_zero
from fewfire.engine.cpu.compiler import bounds
from fewfire.engine.cpu.runtime import pool, threads
from fewfire.engine.cpu.runtime.memory import DENSE, REPORTS, SPARSE, Memory, Name, Shape
from fewfire.engine.cpu.runtime.tasks import FIRST_ROUND, LAST_ROUND, LATE, TARGET, Launch

# Small passes take turns with slabs of these sizes, so their scratch is likely to be in cache.
_SLABS: dict[Any, tuple[pool.Use, int]] = {DENSE: ("scratch", 4 << 20), SPARSE: ("sparse scratch", 16 << 20)}
_idle_slabs: list[dict[Name, Tensor]] = []


class Workspace:
    """A context manager, which takes the operands that a `Memory` names, and makes its `results`."""

    def __init__(self, memory: Memory, operands: Mapping[Name, Tensor]) -> None:
        self._memory = memory
        self._kept: list[Any] = []
        self._reports = array.array("q", bytes(8 * len(memory.reports)))
        self.numbers: dict[Name, int] = {REPORTS: self._reports.buffer_info()[0]}
        self.results: dict[Name, Tensor] = {}
        for name, (shape, dtype) in memory.operands.items():
            self.bind(name, operands[name], shape, dtype)
        for name, (shape, dtype) in memory.results.items():
            self.make(name, shape, dtype)

    def __enter__(self) -> "Workspace":
        try:
            self._slabs = _idle_slabs.pop()
        except IndexError:
            self._slabs = {
                name: pool.empty((size,), torch.uint8, use) for name, (use, size) in _SLABS.items()
            }
        self._scratch = [self._borrow(region, size) for region, size in self._memory.sizes.items()]
        if bounds.enabled:
            for address, size in self._scratch_regions():
                bounds.poison(address, size)
        return self

    def __exit__(self, *_: object) -> None:
        _idle_slabs.append(self._slabs)

    def _borrow(self, region: Name, size: int) -> Tensor:
        use, slab_size = _SLABS[region]
        scratch = self._slabs[region] if size <= slab_size else pool.empty((size,), torch.uint8, use)
        self.numbers[region] = scratch.data_ptr()
        return scratch

    def bind(self, name: Name, tensor: Tensor, shape: Shape, dtype: torch.dtype = torch.float32) -> None:
        """Gives the name the address of the tensor's data, or of a contiguous copy."""
        if tensor.shape != shape or tensor.dtype is not dtype or not tensor.is_cpu:
            raise ValueError(
                f"the cpu backend expected {dtype} of shape {list(shape)} on the CPU, "
                f"got {tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}"
            )
        if not tensor.is_contiguous() or tensor.is_neg():
            tensor = tensor.contiguous().resolve_neg()
        if not (address := tensor.data_ptr()) and tensor.numel():
            if not is_implicit_zero(tensor):
                raise ValueError(f"the cpu backend got a tensor of shape {list(shape)} that has no memory")
            tensor = torch.zeros(shape, dtype=dtype, device="cpu")
            address = tensor.data_ptr()
        self._kept.append(tensor)
        self.numbers[name] = address

    def bind_floats(self, name: Name, floats: Sequence[float]) -> None:
        self._kept.append(held := array.array("f", floats))
        self.numbers[name] = held.buffer_info()[0]

    def make(self, name: Name, shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor:
        """An empty tensor for kernels to write."""
        tensor = self.results[name] = pool.empty(shape, dtype)
        self.numbers[name] = tensor.data_ptr()
        if bounds.enabled:
            bounds.poison(tensor.data_ptr(), tensor.nbytes)
        return tensor

    def reported(self, name: Name) -> int:
        return self._reports[self._memory.reports[name]] if name in self._memory.reports else 0

    def launch(self, launch: Launch, first_round: int = 0, last_round: int = 1) -> None:
        launch.link()
        numbers = self.numbers
        numbers[FIRST_ROUND], numbers[LAST_ROUND] = first_round, last_round
        numbers[TARGET] = target = numbers[DENSE] + launch.target
        relocation = (
            *launch.words.buffer_info(),
            launch.symbols.buffer_info()[0],
            len(launch.symbols) // 2,
            target,
        )
        job = array.array("q", [*relocation, *map(numbers.__getitem__, launch.names)])
        if bounds.enabled:
            held = [*self._kept, *self.results.values(), self._reports, job, launch.words, launch.symbols]
            bounds.allow([*map(_region, held), *self._scratch_regions()])
        threads.launch(launch.entries[0], 1, job.buffer_info()[0])
        if launch.workers > 1 and not threads.crowding.is_crowded(start := time.monotonic()):
            self._reports[self._memory.reports[LATE]] = 0
            threads.launch(launch.entries[1], launch.workers, target)
            threads.crowding.note(start, time.monotonic(), bool(self.reported(LATE)))
        else:
            threads.launch(launch.entries[1], 1, target)
        if bounds.enabled:
            bounds.verify()

    def _scratch_regions(self) -> list[tuple[int, int]]:
        return [(self.numbers[symbol.name] + symbol.offset, size) for symbol, size, _ in self._memory.pieces]


def _region(held: Any) -> tuple[int, int]:
    if isinstance(held, Tensor):
        return held.data_ptr(), held.nbytes
    return held.buffer_info()[0], held.itemsize * len(held)
