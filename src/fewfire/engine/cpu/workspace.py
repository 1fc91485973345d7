"""The memory of one pass. Every address that a kernel gets comes from here, and is checked here."""

import array
import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fewfire.engine.cpu import bounds, library, pool, threads
from fewfire.engine.cpu.layout import HEADER, Launch, Scratch
from fewfire.events import Lists

_SLABS: dict[pool.Use, int] = {"scratch": 2 << 20, "sparse scratch": 8 << 20}
# Small passes take turns with these, so their scratch is likely to be in cache.
_idle_slabs: list[list[Tensor]] = []


class Workspace:
    """A context manager. Scratch addresses are valid inside it."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch, self._kernels = scratch, library.kernels()
        self._kept: list[Any] = []
        self._regions: list[tuple[int, int]] = []
        self._result = ctypes.c_int64()

    def __enter__(self) -> "Workspace":
        try:
            self._slabs = _idle_slabs.pop()
        except IndexError:
            self._slabs = [pool.empty((size,), torch.uint8, use) for use, size in _SLABS.items()]
        dense, sparse = [
            slab if size <= _SLABS[use] else pool.empty((size,), torch.uint8, use)
            for slab, size, use in zip(self._slabs, self._scratch.bytes.values(), _SLABS, strict=True)
        ]
        self._kept += dense, sparse
        self._dense, self._sparse = dense.data_ptr(), sparse.data_ptr()
        if bounds.enabled:
            self._regions.append((ctypes.addressof(self._result), 8))
            for symbol, size in self._scratch.pieces:
                self._regions.append((self.resolve(symbol), size))
                ctypes.memset(self._regions[-1][0], 255, size)
        return self

    def __exit__(self, *_: object) -> None:
        _idle_slabs.append(self._slabs)

    def launch(self, launch: Launch | None, numbers: list[int], first: int = 0, last: int = 1) -> int:
        """Runs these rounds of the tasks, if there are any. Returns the number that they report."""
        if launch is None:
            return 0
        result, target = self._result, self._dense + launch.target
        result.value = 0
        header = *launch.template.buffer_info(), target, self._dense, self._sparse, first, last
        filled = array.array("q", [*header, ctypes.addressof(result), *numbers])
        if bounds.enabled:
            bounds.allow(
                self._regions + [(each.buffer_info()[0], 8 * len(each)) for each in (filled, launch.template)]
            )
        threads.launch(self._kernels["relocate"], 1, filled.buffer_info()[0])
        threads.launch(self._kernels["run_queue"], launch.workers, target)
        if bounds.enabled:
            bounds.verify(launch.name)
        return result.value

    def resolve(self, symbol: int) -> int:
        """The address of a piece of the scratch."""
        if symbol >= HEADER.sparse:
            return self._sparse + symbol - HEADER.sparse
        return self._dense + symbol - HEADER.dense

    def address(self, tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> int:
        """Of the tensor's data, or of a contiguous copy. None is null."""
        if tensor is None:
            return 0
        if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_cpu:
            raise ValueError(
                f"the cpu backend expected {dtype} of shape {list(shape)} on the CPU, "
                f"got {tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}"
            )
        if not tensor.is_contiguous() or tensor.is_neg():
            tensor = tensor.contiguous().resolve_neg()
        if not tensor.data_ptr() and tensor.numel():
            if not tensor._is_zerotensor():  # Some gradients are such zeros, with no memory behind them.
                raise ValueError(f"the cpu backend got a tensor of shape {list(shape)} that has no memory")
            tensor = torch.zeros(shape, dtype=dtype, device="cpu")
        self._kept.append(tensor)
        if bounds.enabled:
            self._regions.append((tensor.data_ptr(), tensor.nbytes))
        return tensor.data_ptr()

    def weight(self, weight: Tensor | None, rows: int, width: int, transposed: bool) -> int:
        if transposed and weight is not None:
            return self.address(weight.T, (width, rows))
        return self.address(weight, (rows, width))

    def rows(self, matrix: Tensor | None, rows: int, width: int) -> tuple[int, int]:
        """An address and a row stride."""
        if matrix is not None and rows > 1 and matrix.shape == (rows, width) and matrix.stride(0) == 0:
            return self.address(matrix[0], (width,)), 0
        return self.address(matrix, (rows, width)), width

    def lists(self, lists: Lists | None, rows: int) -> tuple[int, int, int, int]:
        """Their addresses and entries. The layout's first launch checks what they hold."""
        if lists is None:
            return 0, 0, 0, 0
        offsets, indices, values = lists
        shape = (indices.numel(),)
        return (
            self.address(offsets, (rows + 1,), torch.int64),
            self.address(indices, shape, torch.int32),
            self.address(values, shape),
            shape[0],
        )

    def floats(self, numbers: Sequence[float]) -> int:
        self._kept.append(held := array.array("f", numbers))
        if bounds.enabled:
            self._regions.append((held.buffer_info()[0], 4 * len(held)))
        return held.buffer_info()[0]

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        """For kernels to write. The caller keeps it alive."""
        tensor = pool.empty(shape, dtype)
        if bounds.enabled:
            tensor.view(-1).view(torch.uint8).fill_(255)
            self._regions.append((tensor.data_ptr(), tensor.nbytes))
        return tensor


def damage(*checked: tuple[Any, int]) -> Exception:
    """Says what is wrong, once a check of these lists and widths has failed."""
    for lists, units in checked:
        if lists is None:
            continue
        offsets, indices, _ = lists
        counts = offsets.diff()
        rising = (offsets[1:] >= offsets[:-1]).all() and (counts <= units).all()
        if not rising or offsets[0] != 0 or offsets[-1] != len(indices):
            return ValueError(
                f"expected the events' offsets to rise from 0 to {len(indices)}, by at most {units} a step"
            )
        if len(wrong := indices[(indices < 0) | (indices >= units)]):
            return IndexError(f"expected event indices from 0 to {units - 1}, got {int(wrong[0])}")
    return RuntimeError("the events changed while a layer was reading them")
