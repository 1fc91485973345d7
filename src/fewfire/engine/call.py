"""What every backend takes and returns."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewfire.cells import Cell
from fewfire.connections import Connection, Tensors
from fewfire.engine.pooling import Pool
from fewfire.events import Events
from fewfire.surrogate import Surrogate


class Synapses(NamedTuple):
    connection: Connection
    parameters: Tensors


class Cap(NamedTuple):
    """Keeps `limit` entries of each list: non-zeros first, then by lowest `noise.unit_keys`."""

    limit: int
    seed: Tensor  # int64, [B]
    step: Tensor  # int64, [B]: the steps that each sample has taken before this call


class Dropout(NamedTuple):
    """Zeroes the entries whose `noise.unit_keys` lie in the lowest share p."""

    p: float
    seed: Tensor
    step: Tensor

    @staticmethod
    def of(p: float, seed: Tensor, step: Tensor) -> "Dropout":
        return Dropout(p, ~seed, step)  # The complement keeps its draws apart from a cap's with that seed.


class Norm(NamedTuple):
    """Normalises each channel of the input currents by this call's own statistics, padding left out.

    The fields are the arguments of torch's `batch_norm`, and the running statistics are updated in place.
    """

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor
    momentum: float
    eps: float


class Call(NamedTuple):
    """One layer over one span of time. The caller has checked shapes, types and devices."""

    cell: Cell
    constants: Mapping[str, Any]  # floats, [N] or [channels] tensors, surrogates, or hashable settings
    units: int
    inputs: Events | Tensor | None  # [T, B, sources], or the currents if there is no input connection
    # The cell's is [B, N], or [N] for all samples. A connection's is under "input_..." or "recurrent_...".
    # What is missing or None is zero.
    state: Mapping[str, Tensor | None]
    input: Synapses | None = None
    recurrent: Synapses | None = None
    emitted: Tensor | None = None  # [B, N], from the step before this call; None is silence
    lengths: Tensor | None = None  # int64, [B], from 0 to T
    cap: Cap | None = None
    dropout: Dropout | None = None  # Of the output. The recurrence does not see it.
    unwanted: frozenset[str] = frozenset()  # State, "emitted" or "events" that a backend may leave out.
    owner: object = None  # For observers.
    norm: Norm | None = None
    pool: Pool | None = None  # Of the output, after the dropout.
    module: object = None  # The torch module that makes the call, where that is not the owner.
    # [T, B, N] zeros for each of the first state variables, which get the gradients that reach those.
    probes: tuple[Tensor, ...] = ()

    @property
    def width(self) -> int:
        return self.cell.gates * self.units

    @property
    def connections(self) -> list[Connection]:
        return [each.connection for each in (self.input, self.recurrent) if each is not None]

    def by_unit(self) -> "Call":
        """The same call, in which a constant for each channel has become one for each unit."""
        few = {k: x for k, x in self.constants.items() if isinstance(x, Tensor) and len(x) != self.units}
        spread = {name: x.repeat_interleave(self.units // len(x)) for name, x in few.items()}
        return self._replace(constants={**self.constants, **spread}) if few else self

    def full_state(self) -> dict[str, Tensor]:
        """The cell's, as `[B, N]` each."""
        assert self.inputs is not None
        zeros = torch.zeros(
            self.inputs.shape[1], self.units, dtype=self.inputs.dtype, device=self.inputs.device
        )
        given = {name: self.state.get(name) for name in self.cell.state}
        return {name: zeros if value is None else value.expand_as(zeros) for name, value in given.items()}


class Result(NamedTuple):
    """Past a sample's length nothing is listed, outputs are zero and its state stands still."""

    events: Events | None
    outputs: tuple[Tensor, ...]  # [T, B, N] each
    state: dict[str, Tensor]
    emitted: Tensor | None  # [B, N], the last step's events, if there is a recurrent connection
    dropped: Tensor | None  # int64, [B, 2]: the non-zero and the zero entries that a cap dropped
    is_pooled: bool = False  # Whether the backend has applied the call's pool itself.

    def output(self) -> Events | Tensor:
        """What the next layer reads."""
        if self.events is None and not self.outputs:
            raise ValueError("expected the cell to emit events or to return a dense output")
        return self.outputs[0] if self.events is None else self.events

    def with_output(self, output: Events | Tensor) -> "Result":
        if isinstance(output, Events):
            return self._replace(events=output)
        return self._replace(outputs=(output, *self.outputs[1:]))


class Footprint(NamedTuple):
    """The bytes that some calls keep, beside the floats that they return or save for autograd."""

    entry: float  # For each entry of the events that they return, while those live.
    passing_entry: float  # More for each, while the calls run forward or backward. So is the rest.
    weights: float = 0  # Copies of the weights and of their gradients.
    block_step: float = 0  # Scratch for each step, up to so many:
    block_steps: float = 0
    record: int = 0  # The one tensor of bytes that they save, if any. Unlike others, it gets no gradient.
    passing_step: float = 0  # Scratch for each step, however many there are.


def running(lengths: Tensor, steps: int) -> Tensor:
    """`[T, B]`: whether each step lies within its sample's length."""
    return torch.arange(steps, device=lengths.device)[:, None] < lengths


def map_numbers(constant: Any, convert: Callable[[float], Any]) -> Any:
    """Converts a number, or the numeric fields of a surrogate. Other constants stay as they are."""
    if isinstance(constant, Surrogate):
        converted = copy.copy(constant)
        vars(converted).update({name: map_numbers(field, convert) for name, field in vars(constant).items()})
        return converted
    return convert(constant) if is_number(constant) else constant


def is_number(constant: Any) -> bool:
    return isinstance(constant, int | float) and not isinstance(constant, bool)
