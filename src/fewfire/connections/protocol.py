"""What a connection says about itself."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fewfire.events import Events

Shape = tuple[int, ...]
Shapes = dict[str, Shape]
Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Connection(abc.ABC):
    """Turns the activity of `sources` units into currents. It is a value, and holds no tensors.

    The layer holds those, under the names that it gives them: "weight" becomes `input_weight` or
    `recurrent_weight`. Each method is told the `width` of the currents, which is the layer's gates x units.
    """

    sources: int

    @property
    def in_shape(self) -> Shape:
        return (self.sources,)

    def out_shape(self, channels: int) -> Shape:
        """Of the units of a layer of this size. The units of a channel share a bias, a norm and constants."""
        return (channels,)

    def recurrence(self, channels: int) -> "Connection | None":
        """What `recurrent=True` means for a layer with this input. None is a matrix."""
        return None

    @abc.abstractmethod
    def parameters(self, width: int) -> Shapes:
        """The shape of each parameter. One is named "weight", and the currents are proportional to it."""

    def buffers(self) -> dict[str, float]:
        """Numbers that are saved and never trained, with their first values. They join the parameters."""
        return {}

    def state(self, width: int) -> Shapes:
        """The shape, for one sample, of all that it remembers between steps. It starts as zeros."""
        return {}

    @abc.abstractmethod
    def currents(
        self, x: Events | Tensor, parameters: Tensors, state: Tensors, lengths: Tensor | None
    ) -> tuple[Tensor, Tensors]:
        """`[T, B, width]` and the new state, in plain torch. This is what a backend's products must equal.

        x is `[T, B, sources]`, and zero past a sample's length, where its state must stand still.
        """

    @abc.abstractmethod
    def fan_out(self, width: int) -> float:
        """The operations that one active source costs."""

    def fan_in(self, width: int) -> float:
        """The weights that reach one current."""
        return self.sources * self.fan_out(width) / width

    def initialise(self, parameters: Tensors, width: int) -> None:
        """Sets the parameters other than the weight, which the layer draws to suit its cell."""
        for name in self.parameters(width).keys() - {"weight"}:
            parameters[name].zero_()

    def constrain(self, parameters: Tensors) -> None:  # noqa: B027
        """Before each call in training, puts back what an update took out of range. No current may change."""

    def balance(self, weight: Tensor, scale: Tensor | float) -> None:
        """Adjusts a weight that has just been drawn, to give currents of a `scale`: one, or one for each."""
        weight.mul_(torch.as_tensor(scale).mean())

    def scaled(self, weight: Tensor, scale: Tensor) -> Tensor:
        """The weight that makes each channel's currents so many times larger."""
        return weight * scale.repeat_interleave(weight.shape[-1] // len(scale))
