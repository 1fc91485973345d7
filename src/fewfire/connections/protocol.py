"""What a connection says about itself."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fewfire.events import Events

Shapes = dict[str, tuple[int, ...]]
Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Connection(abc.ABC):
    """Turns the activity of `sources` units into currents. It is a value, and holds no tensors.

    The layer holds those, under the names that it gives them: "weight" becomes `input_weight` or
    `recurrent_weight`. Each method is told the `width` of the currents, which is the layer's gates x units.
    """

    sources: int

    @abc.abstractmethod
    def parameters(self, width: int) -> Shapes:
        """The shape of each parameter. One is named "weight", and the currents are proportional to it."""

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
    def fan_out(self, width: int) -> int:
        """The operations that one active source costs."""

    def fan_in(self, width: int) -> float:
        """The weights that reach one current."""
        return self.sources * self.fan_out(width) / width

    def initialise(self, parameters: Tensors, width: int) -> None:
        """Sets the parameters other than the weight, which the layer draws to suit its cell."""
        for name in parameters.keys() - {"weight"}:
            parameters[name].zero_()

    def balance(self, weight: Tensor, scale: Tensor | float) -> None:
        """Adjusts a weight that has just been drawn, to give currents of a `scale`: one, or one for each."""
        weight.mul_(torch.as_tensor(scale).mean())
