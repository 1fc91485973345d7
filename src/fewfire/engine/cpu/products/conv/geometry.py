"""Where a convolution's weights and currents lie, for the products in `taps`.

A position of the tile has the channels of each gate in turn, each padded to whole vectors. The packed weights
are [kernel row][input channel][phase][segment][channel]. Under a stride, a column meets only some of the taps
of a row, and which ones is its phase. Each of those is a segment, in the order of the positions that they
reach. Zeros fill up the phases that have fewer taps, and the vectors that a group fills only in part.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewfire.connections import Convolution
from fewfire.engine.cpu.products.conv.lines import Lines
from fewfire.engine.cpu.products.conv.taps import Taps
from fewfire.engine.cpu.runtime.memory import Memory, Name, round_up

_COLUMNS, _CHANNELS = "column table", "channel table"


class Geometry:
    """A convolution along one axis is taken as one with a single line."""

    def __init__(self, connection: Convolution, gates: int, channels: int) -> None:
        def both(sizes: tuple[int, ...], first: int = 1) -> tuple[int, ...]:
            return (first, *sizes)[-2:]

        self.in_shape = connection.shape[0], *both(connection.shape[1:])
        self.out_shape = channels, *both(connection.out_size)
        self.kernel, self.stride = both(connection.kernel), both(connection.stride)
        self.padding, self.dilation = both(connection.padding, 0), both(connection.dilation)
        self.padded = round_up(channels, 16)
        self.pitch = gates * self.padded
        self.is_plain = self.stride[1] == self.dilation[1] == connection.groups == 1

        outputs = np.arange(gates * channels)
        self.slots = outputs // channels * self.padded + outputs % channels  # Within a position.
        by_group = self.slots.reshape(connection.groups, -1)
        self.length = round_up(int((by_group[:, -1] + 1 - (by_group[:, 0] & -16)).max()), 16)
        starts = np.minimum(by_group[:, 0] & -16, self.pitch - self.length)
        phases, firsts, taps = self._lay_out_columns()

        self.channel_floats = self._phases * self.segments * self.length
        self.row_floats = self.in_shape[0] * self.channel_floats
        self.floats = self.kernel[0] * self.row_floats
        inputs = np.arange(self.in_shape[0]).reshape(connection.groups, 1, -1, 1, 1)
        places = (by_group - starts[:, None])[..., None, None, None] + inputs * self.channel_floats
        places = places + np.arange(self.kernel[0])[:, None] * self.row_floats + taps * self.length
        self._places = torch.from_numpy(places.ravel())
        columns = np.stack([phases * self.segments * self.length, firsts * self.pitch], 1)
        tables = {_COLUMNS: columns, _CHANNELS: starts.repeat(self.in_shape[0] // connection.groups)}
        self.tables: dict[Name, Tensor] = {name: torch.from_numpy(each) for name, each in tables.items()}
        self._origin = int(firsts[0]) * self.pitch

    def _lay_out_columns(self) -> tuple[Any, Any, Any]:
        """The phase of each input column and the first position that it reaches, and each tap's segment."""
        kernel, stride, dilation = self.kernel[1], self.stride[1], self.dilation[1]
        period, self.spacing = stride // math.gcd(stride, dilation), dilation // math.gcd(stride, dilation)
        self.segments, padded = -(-kernel // period), np.arange(self.in_shape[2]) + self.padding[1]
        # A phase is numbered by its first tap. Columns that meet no tap get one more phase, of zeros.
        phases = np.full(len(padded), min(period, kernel))
        for tap in range(min(period, kernel)):
            phases[(padded - tap * dilation) % stride == 0] = tap
        firsts = (padded - phases * dilation) // stride - (self.segments - 1) * self.spacing
        self.margin = max(-int(firsts.min()), 0)  # The positions before the first real one.
        reach = int(firsts.max()) + (self.segments - 1) * self.spacing + 1
        self.line_floats = (self.margin + max(reach, self.out_shape[2])) * self.pitch
        self._phases = max(int(phases.max()) + 1, min(period, kernel))
        taps = np.arange(kernel)
        return phases, firsts + self.margin, (taps % period + 1) * self.segments - 1 - taps // period

    def pack(self, weight: Tensor) -> Tensor:
        return weight.new_zeros(self.floats).index_copy_(0, self._places, weight.flatten())

    def unpack(self, packed: Tensor) -> Tensor:
        return packed.index_select(0, self._places)

    def apart(self, lines: int) -> int:
        """Bands of so many lines that lie this far apart read no input line in common."""
        extent = (lines - 1) * self.stride[0] + (self.kernel[0] - 1) * self.dilation[0] + 1
        return -(-extent // (lines * self.stride[0]))

    def taps(self, memory: Memory, lines: Lines, weights: Any, next_row: int, by_part: bool = False) -> Taps:
        vertical = self.kernel[0], self.stride[0], self.padding[0], self.dilation[0]
        sizes = self.row_floats, self.channel_floats, self.line_floats, self.pitch
        job = Taps(
            lines, weights, self.floats * by_part, next_row, *vertical, *sizes, self.segments * self.length, 0
        )
        if self.is_plain:
            return job._replace(origin=self._origin)
        columns, channels = (memory.operand(k, tuple(x.shape), torch.int64) for k, x in self.tables.items())
        job = job._replace(columns=columns, channels=channels)
        if self.spacing * self.pitch == self.length:  # The segments adjoin.
            return job
        return job._replace(length=self.length, segments=self.segments, spacing=self.spacing * self.pitch)


geometry_of = functools.lru_cache(maxsize=64)(Geometry)
