"""One step of a model, as a short list of operations on flat float32 buffers.

`_lower` makes a plan from a model, and the stream, the C and the ONNX each carry out its six kinds of
operation. None of them knows a layer or a cell. All state starts as zeros.
"""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

import numpy as np

from fewfire.engine import Kernel

LARGEST_CODE = 127  # Of an 8-bit weight. Leaving out -128 keeps the two signs alike.


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str  # A valid identifier, and unique in its plan.
    size: int
    kind: Literal["input", "state", "scratch", "constant"]
    values: np.ndarray | None = field(default=None, repr=False)  # Of a constant.


class Part(NamedTuple):
    """Where an elementwise operation reads. A constant with fewer values than units has one for a channel."""

    buffer: Buffer
    start: int = 0


class Rows(NamedTuple):
    """Weights, with a row for each source or input channel. Rounded ones equal `scales[:, None] * codes`."""

    values: np.ndarray
    codes: np.ndarray | None = None
    scales: np.ndarray | None = None

    def rounded(self) -> "Rows":
        """A scale for each row costs one multiplication for each event, and none for each weight."""
        scales = np.abs(self.values).max(1, keepdims=True) / np.float32(LARGEST_CODE)
        codes = np.rint(np.divide(self.values, scales, np.zeros_like(self.values), where=scales > 0))
        codes = codes.clip(-LARGEST_CODE, LARGEST_CODE)
        return Rows(codes * scales, codes.astype(np.int8), scales[:, 0])


@dataclass(frozen=True)
class Elementwise:
    """A traced cell. Its loads are "param" and "scalar" slots, and its stores "state" slots, by number."""

    name: str
    units: int
    kernel: Kernel
    loads: tuple[Part, ...]
    scalars: tuple[float, ...]
    stores: tuple[Buffer, ...]


@dataclass(frozen=True)
class Synaptic:
    """Turns the units of `source` that are not zero into the currents `target`."""

    name: str
    source: Buffer
    target: Buffer
    weights: Rows

    @property
    def most_work(self) -> int:
        """The multiply-adds of a step in which no source is zero."""
        return self.weights.values.size

    def rounded(self) -> Self:
        return replace(self, weights=self.weights.rounded())


@dataclass(frozen=True)
class Product(Synaptic):
    """target = source @ weights.

    With `held`, the source is the change of that buffer and the target a running sum, equal to
    `held @ weights`. Every `period` steps it is computed afresh from that, so that rounding cannot pile up.
    """

    held: Buffer | None = None
    period: int = 0


class Window(NamedTuple):
    """The geometry of a convolution or a pool. Each pair is (height, width)."""

    channels: int
    size: tuple[int, ...]
    out_channels: int
    out_size: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]  # Before the first unit. That after the last follows from `out_size`.
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1

    def numbers(self) -> list[int]:
        return [number for each in self for number in (each if isinstance(each, tuple) else [each])]


@dataclass(frozen=True)
class Convolve(Synaptic):
    """An input channel's row is `[kernel height, kernel width, output channels of its group]`."""

    window: Window

    @property
    def most_work(self) -> int:
        """With the taps that fall on padding, as a dense convolution is counted."""
        return self.weights.values.size * self.target.size // self.window.out_channels


@dataclass(frozen=True)
class Scatter(Synaptic):
    """Delays. A source's row is `[synapses, taps]`, and tap k of a synapse arrives `first + k` steps on.

    With one synapse for each source, source j reaches target j alone. `pending` holds a row of currents for
    the present step and for each that a spike can wait.
    """

    first: np.ndarray  # uint16, [sources, synapses]
    pending: Buffer
    is_diagonal: bool

    @property
    def taps(self) -> int:
        return self.weights.values.size // self.first.size

    @property
    def rows(self) -> int:
        return self.pending.size // self.target.size

    def rounded(self) -> Self:
        return self if self.is_diagonal else super().rounded()  # Those are shares of a spike, and few.


@dataclass(frozen=True)
class Pool:
    """The largest of each window, or its sum over `divisor` if that is not zero."""

    name: str
    source: Buffer
    target: Buffer
    window: Window
    divisor: int


@dataclass(frozen=True)
class Reduce:
    """Fills `target` with the sum of all of `source`, or with its largest value."""

    name: str
    source: Buffer
    target: Buffer
    is_sum: bool


Operation = Elementwise | Product | Convolve | Scatter | Pool | Reduce


def buffers_of(operation: Operation) -> list[Buffer]:
    if isinstance(operation, Elementwise):
        return [*(part.buffer for part in operation.loads), *operation.stores]
    return [value for value in vars(operation).values() if isinstance(value, Buffer)]


@dataclass(frozen=True)
class Plan:
    input: Buffer
    output: Buffer
    operations: tuple[Operation, ...]
    in_shape: tuple[int, ...]  # That of the input as a map, if the first layer reads one.

    def buffers(self, *kinds: str) -> list[Buffer]:
        used = dict.fromkeys(buffer for each in self.operations for buffer in buffers_of(each))
        return [buffer for buffer in used if buffer.kind in kinds]

    @property
    def synaptic(self) -> list[Synaptic]:
        return [each for each in self.operations if isinstance(each, Synaptic)]

    def with_bits(self, bits: int) -> "Plan":
        if bits not in (8, 32):
            raise ValueError(f"expected bits to be 32 or 8, got {bits!r}")
        if bits == 32:
            return self
        rounded = (each.rounded() if isinstance(each, Synaptic) else each for each in self.operations)
        return replace(self, operations=tuple(rounded))
