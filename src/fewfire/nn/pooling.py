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
        """Pools the map of each step.

        Args:
            x: `Events` or a tensor of `[T, B, in_features]`, or a tensor with the axes of the map.
            state: Ignored, since a pool has none.
            lengths: Ignored, since padding stays zero.

        Returns:
            `[T, B, out_features]`, as `Events` for `Events`, and an empty state.
        """
        who = type(self).__name__
        x = base.check_input(who, base.flattened(who, x, self.in_shape), self.in_features, None)
        y = engine.pool(x, self._pool(), self)
        base.check_backward_hooks(self, y)
        return y, ()

    def extra_repr(self) -> str:
        return f"{self.in_shape}, kernel={self.kernel}, stride={self.stride}, padding={self.padding}"


class MaxPool2d(Pool2d):
    """Takes the largest value in each window of a map, and keeps events sparse.

    Its gradient goes to the first of the largest values, as in torch. `out_shape` is the pooled map's shape.

    Args:
        shape: The `(channels, height, width)` of the input, such as the `out_shape` of a layer.
        kernel: The size of the window, as one number or a pair.
        stride: The distance between windows. The default is the kernel.
        padding: The margin on each side, which is at most half the kernel.

    Example:
        >>> pool = ff.nn.MaxPool2d((4, 8, 8), 2)
        >>> y, _ = pool(ff.Events.from_dense(torch.rand(5, 2, 256) < 0.1))
        >>> pool.out_shape, y.shape
        ((4, 4, 4), torch.Size([5, 2, 64]))
    """

    _averages = False


class AvgPool2d(Pool2d):
    """Takes the mean of each window of a map, and keeps events sparse.

    Padding counts as zeros. `out_shape` is the pooled map's shape.

    Args:
        shape: The `(channels, height, width)` of the input, such as the `out_shape` of a layer.
        kernel: The size of the window, as one number or a pair.
        stride: The distance between windows. The default is the kernel.
        padding: The margin on each side, which is at most half the kernel.

    Example:
        >>> y, _ = ff.nn.AvgPool2d((1, 2, 2), 2)(torch.tensor([[[1.0, 0.0, 0.0, 0.0]]]))
        >>> y
        tensor([[[0.2500]]])
    """

    _averages = True
