"""What every backend takes and returns."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewfire.cells import Cell
from fewfire.events import Events
from fewfire.surrogate import Surrogate


class Cap(NamedTuple):
    """Keeps `limit` entries of each list: non-zeros first, then by lowest `noise.unit_keys`."""

    limit: int
    seed: Tensor  # int64, [B]
    step: Tensor  # int64, [B]: the steps that each sample has taken before this call


class Call(NamedTuple):
    """One layer over one span of time. The caller has checked shapes, types and devices."""

    cell: Cell
    constants: Mapping[str, Any]  # floats, [N] tensors, surrogates, or hashable settings
    inputs: Events | Tensor  # [T, B, K], or the currents [T, B, gates * N] if there is no input weight
    state: Mapping[str, Tensor]  # [B, N] each
    input_weight: Tensor | None = None  # [K, gates * N], contiguous or a transposed view
    recurrent_weight: Tensor | None = None  # [N, gates * N], likewise
    emitted: Tensor | None = None  # [B, N], from the step before this call; None is silence
    lengths: Tensor | None = None  # int64, [B], from 0 to T
    cap: Cap | None = None

    @property
    def units(self) -> int:
        currents = self.inputs if self.input_weight is None else self.input_weight
        return currents.shape[-1] // self.cell.gates


class Result(NamedTuple):
    """Past a sample's length nothing is listed, outputs are zero and its state stands still."""

    events: Events | None
    outputs: tuple[Tensor, ...]  # [T, B, N] each
    state: dict[str, Tensor]
    emitted: Tensor | None  # [B, N], the last step's events, if there is a recurrent weight
    dropped: Tensor | None  # int64, [B, 2]: the non-zero and the zero entries that a cap dropped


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
