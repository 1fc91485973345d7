"""Carries out a plan in machine code, on arrays that it owns."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fewfire.deploy import _kernels as kernels
from fewfire.deploy._plan import (
    Buffer,
    Convolve,
    Elementwise,
    Operation,
    Part,
    Plan,
    Pool,
    Product,
    Reduce,
    Synaptic,
)
from fewfire.engine import Routine, Slot

_LINE = 64  # Bytes. A vector that straddles two lines of the cache takes two loads.


def _aligned(size: int) -> np.ndarray:
    room = np.zeros(size + _LINE // 4, np.float32)
    return room[-room.ctypes.data % _LINE // 4 :][:size]


def _copy(values: np.ndarray) -> np.ndarray:
    (array := _aligned(values.size))[:] = values.ravel()
    return array


class Machine:
    """`run()` takes one step from `input` to `output`. `state` lists all the arrays that it remembers."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._arrays = {each: _aligned(each.size) for each in (plan.input, *plan.buffers("state", "scratch"))}
        self.input, self.output = self._arrays[plan.input], self._arrays[plan.output]
        self.state = [self._arrays[buffer] for buffer in plan.buffers("state")]
        self.work = np.zeros(1, np.int64)  # The multiplications of all products so far.
        self._active = np.zeros(max(buffer.size for buffer in self._arrays) + kernels.SPARE, np.int32)
        self._routine = Routine()
        for operation in plan.operations:
            self._add(operation)
        self.run = self._routine.linked()

    def outputs(self, frames: Iterable[np.ndarray]) -> np.ndarray:
        """Takes a step for each frame."""

        def steps() -> Iterator[np.ndarray]:
            for frame in frames:
                self.input[...] = frame
                self.run()
                yield self.output

        return np.fromiter(steps(), np.dtype((np.float32, self.output.shape)))

    def reset(self) -> None:
        for array in self.state:
            array.fill(0)

    def restore(self, state: Sequence[Any]) -> None:
        for array, values in zip(self.state, state, strict=True):
            array[:] = values

    __setstate__ = restore

    def __reduce__(self) -> tuple[Any, ...]:
        """The machine code holds the addresses of these very arrays, so a copy must be linked anew."""
        return Machine, (self.plan,), self.state

    def _counter(self) -> np.ndarray:
        self.state.append(np.zeros(1, np.int64))
        return self.state[-1]

    def _add(self, op: Operation) -> None:
        arrays, add = self._arrays, self._routine.add
        if isinstance(op, Elementwise):
            self._add_cell(op)
        elif isinstance(op, Reduce):
            add(kernels.reduce, [arrays[op.source], arrays[op.target], op.target.size, op.is_sum])
        elif isinstance(op, Pool):
            add(kernels.pool, [arrays[op.source], arrays[op.target], op.divisor, *op.window.numbers()])
        elif isinstance(op, Product):
            add(
                kernels.product,
                [*self._synapses(op), arrays[op.held] if op.held else 0, op.period, self._counter()],
            )
        elif isinstance(op, Convolve):
            add(kernels.convolve, [*self._synapses(op), _aligned(op.target.size), *op.window.numbers()])
        else:
            ring = arrays[op.pending], op.rows, self._counter()
            add(kernels.scatter, [*self._synapses(op), op.first, op.taps, op.is_diagonal, *ring])

    def _synapses(self, op: Synaptic) -> kernels.Synapses:
        ends = self._arrays[op.source], op.source.size, self._arrays[op.target], op.target.size
        return kernels.Synapses(*ends, _copy(op.weights.values), self._active, self.work)

    def _add_cell(self, op: Elementwise) -> None:
        slots = {Slot("state", k): self._arrays[buffer] for k, buffer in enumerate(op.stores)}
        slots |= {Slot("param", k): self._read(part, op.units) for k, part in enumerate(op.loads)}
        self._routine.add_cell(op.kernel, op.units, slots, op.scalars)

    def _read(self, part: Part, units: int) -> np.ndarray:
        buffer: Buffer = part.buffer
        if buffer.values is not None:
            return _copy(np.repeat(buffer.values, units // buffer.size))
        return self._arrays[buffer][part.start : part.start + units]
