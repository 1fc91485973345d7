"""The table of cells that a recipe can name. Nothing else in a recipe knows a cell by its name."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fewfire import nn
from fewfire.events import Events, as_dense
from fewfire.training.recipes.registry import Entry, Registry, keywords_of

# The traits of a cell. A key that serves only some cells names, in its `only`, their traits or the cells.
FIRING = "firing"  # It is an `nn.Layer` that emits events, and takes any connection, norm and surrogate.
SPIKING = "spiking"  # It has a recurrence and a bias only on request, and its firing rate is calibrated.
THRESHOLD = "threshold"  # The potential at which it fires is the recipe's to set.
LEAKY = "leaky"  # Its potential decays by beta, and is reset by a spike.
DELTA = "delta"  # It sends the changes of a dense state.

# The keys that shape the model, whose names no factory's keyword may have.
OF_THE_RECIPE = frozenset(
    [
        "cell",
        "hidden",
        "layers",
        "units",
        "conv",
        "pool",
        "connection",
        "recurrent_connection",
        "cutoff",
        "surrogate_shape",
        "readout",
        "readout_beta",
        "readout_delays",
        "delays",
        "delays_per",
        "recurrent_delays",
        "recurrent_delays_per",
    ]
)
# What a firing cell's factory is given by the recipe's own keys, whether it names them or takes `**options`.
OPTIONS = "recurrent", "bias", "norm", "dropout", "cap", "bidirectional", "track_activity", "surrogate"


class Dense(nn.SequenceModule):
    """torch's own LSTM or GRU, as a baseline. It runs over the padding too, which the readout ignores."""

    wraps = "rnn"  # Tells `deploy` that it computes what this child does.

    def __init__(self, kind: Callable[[int, int], torch.nn.RNNBase], inputs: int, units: int) -> None:
        super().__init__()
        self.rnn = kind(inputs, units)

    def forward(
        self, x: Events | Tensor, state: Any = None, *, lengths: nn.Lengths = None
    ) -> tuple[Tensor, Any]:
        return self.rnn(as_dense(x), state)


_SPIKING = FIRING, SPIKING, THRESHOLD
_LEAKY = (*_SPIKING, LEAKY)
_SPIKING_KEYS = ("recurrent", "bias", "threshold")
_LEAKY_KEYS = (*_SPIKING_KEYS, "reset", "beta", "learn")

_BUILT_IN = {
    "lif": Entry(nn.LIF, {}, _LEAKY_KEYS, _LEAKY),
    "cuba-lif": Entry(nn.CubaLIF, {}, (*_LEAKY_KEYS, "alpha"), _LEAKY),
    "alif": Entry(nn.ALIF, {}, (*_LEAKY_KEYS, "rho", "kappa"), _LEAKY),
    "adlif": Entry(nn.AdLIF, {}, (*_SPIKING_KEYS, "tau_u", "tau_w", "q"), _SPIKING),
    "egru": Entry(nn.EGRU, {}, (), (FIRING,), gates=3),
    "delta-lstm": Entry(nn.DeltaLSTM, {}, ("threshold",), (DELTA,), gates=4),
    "delta-gru": Entry(nn.DeltaGRU, {}, ("threshold",), (DELTA,), gates=3),
    "delta-rnn": Entry(nn.DeltaRNN, {}, ("threshold",), (DELTA,)),
    "lstm": Entry(functools.partial(Dense, torch.nn.LSTM), gates=4),
    "gru": Entry(functools.partial(Dense, torch.nn.GRU), gates=3),
}
CELLS = Registry("cell", _BUILT_IN)


def register_cell(name: str, factory: Callable[..., torch.nn.Module]) -> None:
    """Lets a recipe name a cell, in [model] or among its [[model.layers]].

    Args:
        name: Any but those of the built-in cells. Registering it again replaces the factory.
        factory: Gives a layer from `(inputs, units, recurrent=..., **keys)`, where `inputs` is a width or a
            connection. Each of its keywords whose default is a number, text, a boolean, a list or None
            becomes a key of [model]. It should pass `**options` on to `fewfire.nn.Layer`.

    Example:
        >>> def diverse(inputs, units, *, slowest=20.0, **options):
        ...     return ff.nn.LIF(inputs, units, tau=torch.linspace(2, slowest, units), **options)
        >>> ff.training.register_cell("diverse", diverse)
        >>> recipe = ff.training.Recipe.read("digits").replace({"cell": "diverse", "slowest": 50})
    """
    keywords = keywords_of(factory, ("inputs", "units"), OF_THE_RECIPE)
    keywords = {
        key: keyword
        for key, keyword in keywords.items()
        if key not in OPTIONS or (keyword.has_value and key not in ("track_activity", "surrogate"))
    }
    CELLS.add(name, Entry(factory, keywords, traits=(FIRING, SPIKING)))


def kind_of(cell: Any) -> Entry:
    return CELLS.find(cell, "model.cell")


def cases_of(cells: Iterable[str]) -> frozenset[str]:
    """The traits of these cells, and the names of those that are built in; a user's may be called "delta"."""
    return frozenset(case for cell in cells for case in (*{cell} & CELLS.built_in, *kind_of(cell).traits))
