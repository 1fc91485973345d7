"""Convolutions over the units of a step, which lie on a map in the order of `flatten()`."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fewfire.connections.dense import at_full_precision
from fewfire.connections.protocol import Connection, Shape, Shapes, Tensors
from fewfire.connections.windows import MOST_UNITS, Sizes, map_shape, sizes, window_counts
from fewfire.events import Events, as_dense


@dataclass(frozen=True, init=False, repr=False)
class Convolution(Connection):
    shape: Shape
    kernel: Shape
    stride: Shape
    padding: Shape  # Before the first unit of each axis.
    dilation: Shape
    groups: int
    overhang: Shape  # More padding after the last unit, which "same" needs for a kernel of even extent.
    out_size: Shape
    axes: ClassVar[int]

    def __init__(
        self,
        shape: tuple[int, ...],
        kernel: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> None:
        who, axes = type(self).__name__, self.axes
        shape, [groups] = map_shape(who, shape, axes), sizes("groups", groups, 1)
        given = {"kernel": kernel, "stride": stride, "dilation": dilation}
        own = {name: sizes(name, value, axes) for name, value in given.items()}
        extent = tuple(d * (k - 1) + 1 for k, d in zip(own["kernel"], own["dilation"], strict=True))
        if padding == "same" and max(own["stride"]) == 1:
            margins = tuple(each - 1 for each in extent)
        elif isinstance(padding, str) and padding != "valid":
            raise ValueError(f"{who} expected padding as numbers, 'valid', or 'same' with a stride of 1")
        else:
            margins = tuple(2 * p for p in sizes("padding", 0 if padding == "valid" else padding, axes, 0))
        if shape[0] % groups:
            raise ValueError(f"{who} expected its {groups} groups to divide the channels of {shape}")
        own |= {"padding": tuple(m // 2 for m in margins), "overhang": tuple(m % 2 for m in margins)}
        own["out_size"] = window_counts(who, shape, extent, own["stride"], margins)
        vars(self).update(own, sources=math.prod(shape), shape=shape, groups=groups)

    def __repr__(self) -> str:
        options = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        plain = {"stride": 1, "padding": 0, "dilation": 1}
        shown: dict[str, object] = {k: v for k, v in options.items() if set(v) != {plain[k]}}
        shown |= {"padding": "same"} if any(self.overhang) else {}
        shown |= {"groups": self.groups} if self.groups > 1 else {}
        rest = "".join(f", {name}={value!r}" for name, value in shown.items())
        return f"{type(self).__name__}({self.shape}, kernel={self.kernel}{rest})"

    @property
    def in_shape(self) -> Shape:
        return self.shape

    def out_shape(self, channels: int) -> Shape:
        return channels, *self.out_size

    def recurrence(self, channels: int) -> Connection:
        return type(self)(self.out_shape(channels), kernel=3, padding=1)

    def channels(self, width: int) -> int:
        return width // math.prod(self.out_size)

    def parameters(self, width: int) -> Shapes:
        if (channels := self.channels(width)) % self.groups:
            raise ValueError(f"expected the {self.groups} groups of {self} to divide its {channels} channels")
        if width >= MOST_UNITS:
            raise ValueError(f"expected fewer than 2**30 currents, got the shape {self.out_shape(channels)}")
        return {"weight": (channels, self.shape[0] // self.groups, *self.kernel)}

    def currents(
        self, x: Events | Tensor, parameters: Tensors, state: Tensors, lengths: Tensor | None
    ) -> tuple[Tensor, Tensors]:
        (steps, batch, _), weight = x.shape, parameters["weight"]
        maps = as_dense(x).reshape(steps * batch, *self.shape)
        if any(self.overhang):
            maps = torch.nn.functional.pad(maps, [n for each in reversed(self.overhang) for n in (0, each)])
        convolve = torch.conv2d if self.axes == 2 else torch.conv1d
        options = self.stride, self.padding, self.dilation, self.groups
        found = at_full_precision(convolve(maps, weight, None, *options))
        return found.reshape(steps, batch, found.shape[1:].numel()), state

    def fan_out(self, width: int) -> float:
        """As a dense convolution is counted, with the taps that fall on padding."""
        return self.fan_in(width) * width / self.sources

    def fan_in(self, width: int) -> float:
        return self.shape[0] // self.groups * math.prod(self.kernel)

    def balance(self, weight: Tensor, scale: Tensor | float) -> None:
        if weight[0].numel() > 1:  # A net weight would keep a channel always on or always off.
            weight.sub_(weight.mean(list(range(1, weight.dim())), keepdim=True))
        scale = torch.as_tensor(scale)
        weight.copy_(self.scaled(weight, scale) if scale.shape == weight.shape[:1] else weight * scale.mean())

    def scaled(self, weight: Tensor, scale: Tensor) -> Tensor:
        return weight * scale.view(-1, *[1] * (weight.dim() - 1))


class Conv2d(Convolution):
    """A convolution of the `(channels, height, width)` map of each step.

    The size of the layer that takes it counts channels. The weight has the layout of `torch.nn.Conv2d`. Each
    size below is one number, or a pair for the height and the width.

    Args:
        shape: The `(channels, height, width)` of the input at one step.
        kernel: The size of the window.
        stride: The distance between windows.
        padding: The zeros on each side, or "valid" for none, or "same" with a stride of 1.
        dilation: The distance between the taps of a window.
        groups: The number of groups that the channels are split into, each of which is convolved alone.

    Example:
        >>> conv = ff.nn.LIF(ff.connections.Conv2d((2, 8, 8), kernel=3, padding=1), 4, norm="batch")
        >>> conv.out_shape
        (4, 8, 8)
        >>> spikes, state = conv(torch.rand(5, 2, 2, 8, 8) < 0.1)  # [T, B, channels, height, width]
        >>> spikes.shape
        torch.Size([5, 2, 256])
    """

    axes = 2


class Conv1d(Convolution):
    """A convolution of the `(channels, length)` map of each step, such as the bands of a cochlea.

    Time is not convolved. The size of the layer that takes it counts channels, and the weight has the layout
    of `torch.nn.Conv1d`.

    Args:
        shape: The `(channels, length)` of the input at one step.
        kernel: The size of the window.
        stride: The distance between windows.
        padding: The zeros on each side, or "valid" for none, or "same" with a stride of 1.
        dilation: The distance between the taps of a window.
        groups: The number of groups that the channels are split into, each of which is convolved alone.

    Example:
        >>> ff.nn.LIF(ff.connections.Conv1d((1, 32), kernel=5, stride=2), 8).out_shape
        (8, 14)
    """

    axes = 1
