"""An export's own arithmetic behind the calling convention of a layer, so that a run can evaluate it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewfire import nn
from fewfire.deploy._lower import lower
from fewfire.deploy._machine import Machine
from fewfire.events import Events


class Stepped(nn.SequenceModule):
    """Steps each sample through a stream with weights of so many `bits`, and counts the work."""

    def __init__(self, model: nn.SequenceModule, bits: int) -> None:
        super().__init__()
        self._machine, self._reduces = Machine(lower(model).with_bits(bits)), model.reduces_time
        self._steps = 0

    @property
    def reduces_time(self) -> bool:
        return self._reduces

    @property
    def operations(self) -> float:
        """The products' multiply-adds in a mean step so far."""
        return int(self._machine.work[0]) / max(self._steps, 1)

    def forward(self, x: Events | Tensor, state: Any = None, *, lengths: nn.Lengths = None) -> Any:
        """A sample's state is the machine's, and its last output."""
        machine, (steps, batch, _) = self._machine, x.shape
        y, states = np.zeros((steps, batch, len(machine.output)), np.float32), []
        for b, length in enumerate([steps] * batch if lengths is None else map(int, lengths)):
            arrays, last = state[b] if state else ([0] * len(machine.state), np.zeros_like(machine.output))
            machine.restore(arrays)
            y[:length, b] = machine.outputs(x[:, b].numpy(force=True)[:length])
            states.append(([array.copy() for array in machine.state], y[length - 1, b] if length else last))
            self._steps += length
        return torch.from_numpy(np.array([last for _, last in states]) if self._reduces else y), states
