"""Pools that keep events sparse."""

import math
from typing import Any, ClassVar

from torch import Tensor

from fewfire import engine
from fewfire._eager import eager
from fewfire.connections import Sizes, map_shape, sizes, window_counts
from fewfire.events import Events
from fewfire.nn import base


class Pool2d(base.SequenceModule):
    _averages: ClassVar[bool]

    def __init__(
        self, shape: tuple[int, ...], kernel: Sizes, stride: Sizes | None = None, padding: Sizes = 0
    ) -> None:
        super().__init__()
        who = type(self).__name__
        self.in_shape, self.kernel = map_shape(who, shape, 2), sizes("kernel", kernel, 2)
        self.stride = self.kernel if stride is None else sizes("stride", stride, 2)
        self.padding = sizes("padding", padding, 2, least=0)
        margins = tuple(2 * each for each in self.padding)
        if any(margin > size for margin, size in zip(margins, self.kernel, strict=True)):
            raise ValueError(
                f"{who} expected padding of at most half the kernel {self.kernel}, got {padding}"
            )
        counts = window_counts(who, self.in_shape, self.kernel, self.stride, margins)
        self.out_shape = self.in_shape[0], *counts
        self.in_features, self.out_features = math.prod(self.in_shape), math.prod(self.out_shape)

    def _pool(self) -> engine.Pool:
        return engine.Pool(
            self._averages, self.in_shape, self.out_shape, self.kernel, self.stride, self.padding
        )

    def initial_state(self, batch: int) -> tuple[()]:
        return ()

    @eager
    def forward(
        self, x: Events | Tensor, state: Any = None, *, lengths: base.Lengths = None
    ) -> tuple[Events | Tensor, tuple[()]]:
        """Returns `[T, B, out_features]`, as events for events, and an empty state."""
        who = type(self).__name__
        x = base.check_input(who, base.flattened(who, x, self.in_shape), self.in_features, None)
        y = engine.pool(x, self._pool(), self)
        base.check_backward_hooks(self, y)
        return y, ()

    def extra_repr(self) -> str:
        return f"{self.in_shape}, kernel={self.kernel}, stride={self.stride}, padding={self.padding}"


class MaxPool2d(Pool2d):
    """The largest value in each window. Its gradient goes to the first of the largest, as in torch.

    Args:
        shape: the input's `(channels, height, width)`, such as a layer's `out_shape`.
        kernel, stride, padding: as in `torch.nn.MaxPool2d`.

    Example:
        model = ff.nn.Sequential(conv, ff.nn.MaxPool2d(conv.out_shape, 2))
    """

    _averages = False


class AvgPool2d(Pool2d):
    """The mean of each window, with padding counted as zeros. It takes the arguments of `MaxPool2d`."""

    _averages = True
