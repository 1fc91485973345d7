"""The table of cells that a recipe can name. Nothing else in a recipe knows a cell by its name."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fewfire import nn
from fewfire._schema import suggest
from fewfire.events import Events

# The traits of a cell. A key that serves only some cells names, in its `only`, their traits or the cells.
FIRING = (
    "firing"  # It is an `nn.Layer` that emits events, so it takes any connection, a norm and a surrogate.
)
SPIKING = "spiking"  # It has a threshold to set, and a recurrence and a bias only on request.
LEAKY = "leaky"  # Its potential decays by beta, and is reset by a spike.
DELTA = "delta"  # It sends the changes of a dense state.


@dataclass(frozen=True)
class CellKind:
    """How to make the layers of one cell.

    Args:
        factory: gives a layer from `(inputs, units, **options)`.
        keys: those of [model] that are among the options, under their own names. A firing cell also gets
            the options of `nn.Layer`, and its inputs may be a connection.
        traits: decide which other keys of a recipe apply.
        gates: the currents that each unit receives, by which its weights are counted before they exist.
    """

    factory: Callable[..., torch.nn.Module]
    keys: tuple[str, ...] = ()
    traits: tuple[str, ...] = ()
    gates: int = 1


class Dense(nn.SequenceModule):
    """torch's own LSTM or GRU, as a baseline. It runs over the padding too, which the readout ignores."""

    wraps = "rnn"  # Tells `deploy` that it computes what this child does.

    def __init__(self, kind: Callable[[int, int], torch.nn.RNNBase], inputs: int, units: int) -> None:
        super().__init__()
        self.rnn = kind(inputs, units)

    def forward(
        self, x: Events | Tensor, state: Any = None, *, lengths: nn.Lengths = None
    ) -> tuple[Tensor, Any]:
        return self.rnn(x.to_dense() if isinstance(x, Events) else x, state)


_SPIKING_KEYS = ("recurrent", "bias", "threshold")
_LEAKY_KEYS = (*_SPIKING_KEYS, "reset", "beta", "learn")

CELLS: dict[str, CellKind] = {
    "lif": CellKind(nn.LIF, _LEAKY_KEYS, (FIRING, SPIKING, LEAKY)),
    "cuba-lif": CellKind(nn.CubaLIF, (*_LEAKY_KEYS, "alpha"), (FIRING, SPIKING, LEAKY)),
    "alif": CellKind(nn.ALIF, (*_LEAKY_KEYS, "rho", "kappa"), (FIRING, SPIKING, LEAKY)),
    "adlif": CellKind(nn.AdLIF, (*_SPIKING_KEYS, "tau_u", "tau_w", "q"), (FIRING, SPIKING)),
    "egru": CellKind(nn.EGRU, (), (FIRING,), gates=3),
    "delta-lstm": CellKind(nn.DeltaLSTM, ("threshold",), (DELTA,), gates=4),
    "delta-gru": CellKind(nn.DeltaGRU, ("threshold",), (DELTA,), gates=3),
    "delta-rnn": CellKind(nn.DeltaRNN, ("threshold",), (DELTA,)),
    "lstm": CellKind(functools.partial(Dense, torch.nn.LSTM), gates=4),
    "gru": CellKind(functools.partial(Dense, torch.nn.GRU), gates=3),
}


def kind_of(cell: Any) -> CellKind:
    if not isinstance(cell, str) or cell not in CELLS:
        raise ValueError(f"unknown model.cell {cell!r}; {suggest(cell, CELLS)}")
    return CELLS[cell]


def cases_of(cells: Iterable[str]) -> frozenset[str]:
    """The names and the traits of these cells."""
    return frozenset(case for cell in cells for case in (cell, *kind_of(cell).traits))
