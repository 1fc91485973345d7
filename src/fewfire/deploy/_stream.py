"""A model that takes one step at a time, in machine code."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from fewfire.deploy._lower import lower
from fewfire.deploy._machine import Machine


class Stream:
    """A frozen copy of a model that keeps its own state, and takes one step at a time without torch.

    Its output at a step is what the model, in evaluation mode, would return if the sequence ended there.
    `copy.deepcopy` gives an independent stream at the same point.

    Args:
        model: of fewfire's layers. What cannot be stepped exactly raises a `ValueError` that names the layer.

    Example:
        stream = ff.deploy.Stream(model)
        scores = stream.step(np.zeros(stream.inputs, np.float32))
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._machine = Machine(lower(model))
        self.inputs, self.outputs = len(self._machine.input), len(self._machine.output)
        self._shape = (self.inputs,)

    def step(self, frame: ArrayLike) -> np.ndarray:
        """Takes one step's `[inputs]` numbers, or its map, and returns a new float32 array of `[outputs]`."""
        machine = self._machine
        machine.input[...] = frame if getattr(frame, "shape", None) == self._shape else self._flat(frame)
        machine.run()
        return machine.output.copy()

    def reset(self) -> None:
        """Forgets everything, as before the first step."""
        self._machine.reset()

    def _flat(self, frame: Any) -> np.ndarray:
        array, shape = np.asarray(frame), self._machine.plan.in_shape
        if array.dtype.kind not in "biuf":
            raise TypeError(f"expected a step of real numbers, got {array.dtype}")
        if array.shape not in (self._shape, shape):
            wanted = f"[{self.inputs}]" + f" or {list(shape)}" * (len(shape) > 1)
            raise ValueError(f"expected one step of shape {wanted}, got {list(array.shape)}")
        return array.reshape(-1)

    def __repr__(self) -> str:
        return f"Stream(inputs={self.inputs}, outputs={self.outputs})"
