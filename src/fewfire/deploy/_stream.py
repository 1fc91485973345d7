"""A model that takes one step at a time, in machine code."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from fewfire import data
from fewfire.deploy._machine import Machine
from fewfire.deploy._runs import RunLike, deployable


class Stream:
    """A frozen copy of a model that keeps its own state, and takes one step at a time without torch.

    Its output at a step is what the model, in evaluation mode, would return if the sequence ended there.
    `copy.deepcopy` gives a stream at the same point.

    Args:
        model: A model of fewfire's layers, or a `fewfire.training.Run`.
        time_unit: "s", "ms", "us" or "ns" for the events that `feed` gets, if it is not that of the run's
            data.

    Attributes:
        inputs: The width of a step's input.
        outputs: The width of its output.

    Raises:
        ValueError: A layer cannot be stepped exactly. The message names it.

    Example:
        >>> stream = ff.deploy.Stream(ff.nn.Sequential(ff.nn.LIF(8, 16), ff.nn.Readout(16, 3)))
        >>> stream.step(np.ones(8, np.float32)).shape
        (3,)
        >>> stream.reset()
    """

    def __init__(self, model: torch.nn.Module | RunLike, *, time_unit: str = "") -> None:
        self._source, self._time_unit = deployable(model), time_unit
        self._machine = Machine(self._source.plan)
        self._encoder: data.Live | None = None  # Made on demand, since `step` works where `feed` cannot.
        self.inputs, self.outputs = len(self._machine.input), len(self._machine.output)
        self._shape = (self.inputs,)

    def step(self, frame: ArrayLike) -> np.ndarray:
        """Takes one step.

        Args:
            frame: That step's `[inputs]` numbers, or its map.

        Returns:
            A new float32 array of `[outputs]`.
        """
        machine = self._machine
        machine.input[...] = frame if getattr(frame, "shape", None) == self._shape else self._flat(frame)
        machine.run()
        return machine.output.copy()

    def feed(self, chunk: Any, *, until: float | None = None) -> np.ndarray:
        """Encodes raw input as the run did, and takes the steps that it completes.

        Args:
            chunk: Input of any length. Audio is mono samples at the run's rate, as floats from -1 to 1 or as
                int16. Events are a structured array or a dict with the fields t, x and perhaps y and p. A
                series is `[rows, signals]` in the data's own units.
            until: For events, a time before which no more are to come. Otherwise a step is complete only when
                an event of a later step arrives.

        Returns:
            The outputs of those steps, `[steps, outputs]`. A run that predicts numbers gives them in their
            own units.

        Example:
            >>> run = ff.training.load_run("runs/words")
            >>> for scores in ff.deploy.Stream(run).feed(np.zeros(1600, np.int16)):
            ...     word = run.classes[scores.argmax()]
        """
        if self._source.settings is None:
            raise ValueError("only a stream made from a run takes raw input; call step, or use Stream(run)")
        encoder = self._encoder = self._encoder or data.live(self._source.settings, self._time_unit)
        if isinstance(encoder, data.LiveEvents):
            frames = encoder.push(chunk, until)
        elif until is None:
            frames = encoder.push(chunk)
        else:
            raise ValueError("until is for events, and this run takes samples at a fixed rate")
        return self._source.in_units(self._machine.outputs(frames))

    def reset(self) -> None:
        """Forgets everything, as before the first step."""
        self._machine.reset()
        self._encoder = None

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
