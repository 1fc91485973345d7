"""Reuses large buffers, because faulting in fresh pages costs as much as a sparse layer's arithmetic."""

import collections
import contextlib
import math
import mmap
import threading
import weakref
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

SLACK = 1.125  # A new block is so much larger than asked for, as the next batch will differ a little.
_CPU = torch.device("cpu")
_SMALL = 1 << 17  # Below this the C allocator reuses memory well.
_HUGE_PAGE = 1 << 21
# Idle memory saves page faults, and counts against the process. When a new block is mapped, as much may stay
# idle as is in use, but no less than the floor and never more than the limit.
_IDLE_FLOOR = 8 << 20
_IDLE_LIMIT = 1 << 30
_IDLE_REQUESTS = 1024  # A block that sits out so many requests is freed.
_TRIM_PERIOD = 61  # At least one in so many requests looks for idle blocks to free.
_REMEMBERED = 64  # Freed blocks, to notice when one of them is missed.
_DTYPES = {torch.float32: np.float32, torch.int32: np.int32, torch.int64: np.int64, torch.uint8: np.uint8}


# Scratch is given back within a call, so calls of very different sizes can share a block. Sparse scratch is
# room for a worst case, of which only the touched pages should become resident.
Use = Literal["result", "scratch", "sparse scratch"]
_OVERSIZE: dict[Use, int] = {"result": 2, "scratch": 16, "sparse scratch": 16}


class _Block(NamedTuple):
    memory: mmap.mmap
    use: Use
    last_request: int


class Pool:
    """Tensors from here give their memory back when their last view dies."""

    def __init__(self) -> None:
        self._idle: list[_Block] = []
        self._loans: dict[int, tuple[weakref.ref[np.ndarray], _Block]] = {}  # By the id of the reference.
        # A dying array only appends here: Python code would need the lock, and could swallow a Ctrl-C.
        self._returned: collections.deque[weakref.ref[np.ndarray]] = collections.deque()
        self._lent = self._requests = 0
        self._freed: collections.deque[tuple[int, Use]] = collections.deque(maxlen=_REMEMBERED)
        self._regretted = 0  # Bytes that were freed and soon needed again. So much more may stay idle.
        self._lock = threading.Lock()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, use: Use = "result") -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALL:
            return torch.empty(*shape, dtype=dtype, device=_CPU)  # Torch parses this spelling fastest.
        with self._lock:
            block = self._take(size, use)
        array = np.ndarray(shape, _DTYPES[dtype], block.memory)
        if len(block.memory) <= _IDLE_LIMIT:
            reference = weakref.ref(array, self._returned.append)
            self._loans[id(reference)] = reference, block
        return torch.from_numpy(array)

    def _take(self, size: int, use: Use) -> _Block:
        self._requests += 1
        while self._returned:
            if loan := self._loans.pop(id(self._returned.popleft()), None):  # An interrupt may have lost it.
                self._idle.append(loan[1])
                self._lent -= len(loan[1].memory)
        # A training loop asks for the same sizes again and again, which needs no search for the best fit.
        exact = int(size * SLACK)
        for position in range(len(self._idle) - 1, -1, -1):
            memory, kind, _ = self._idle[position]
            if len(memory) == exact and kind == use and self._requests % _TRIM_PERIOD:
                del self._idle[position]
                self._lent += exact
                return _Block(memory, use, self._requests)
        largest = _OVERSIZE[use] * size
        fitting = [b for b in self._idle if b.use == use and size <= len(b.memory) <= largest]
        if fitting:
            block = min(reversed(fitting), key=lambda b: len(b.memory))  # The latest is likeliest in cache.
            self._idle.remove(block)
            self._trim(_IDLE_LIMIT)
        else:
            if use != "result":  # The new block will do their work.
                outgrown = range(size // 8, size)
                self._idle = [b for b in self._idle if b.use != use or len(b.memory) not in outgrown]
            if missed := [f for f in self._freed if f[1] == use and size <= f[0] <= largest]:
                self._freed.remove(missed[-1])
                self._regretted += missed[-1][0]
            self._trim(min(max(_IDLE_FLOOR, self._lent) + self._regretted, _IDLE_LIMIT))
            block = _Block(_map(exact, use == "sparse scratch"), use, 0)
        if len(block.memory) <= _IDLE_LIMIT:
            self._lent += len(block.memory)
        return _Block(block.memory, use, self._requests)

    def _trim(self, limit: int) -> None:
        idle = sum(len(block.memory) for block in self._idle)
        while self._idle and (idle > limit or self._idle[0].last_request < self._requests - _IDLE_REQUESTS):
            block = self._idle.pop(0)
            idle -= len(block.memory)
            if block.last_request < self._requests - _IDLE_REQUESTS:
                self._regretted = max(self._regretted - len(block.memory), 0)
            else:
                self._freed.append((len(block.memory), block.use))


def _map(size: int, sparse: bool) -> mmap.mmap:
    private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    try:
        memory = mmap.mmap(-1, size, **private)
    except OSError as error:
        raise MemoryError(f"fewfire could not allocate {size / 2**20:,.0f} MiB: {error.strerror}") from None
    if size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # Only a hint, and not every kernel has it.
            memory.madvise(mmap.MADV_NOHUGEPAGE if sparse else mmap.MADV_HUGEPAGE)
    return memory


empty = Pool().empty
