"""The [model] section of a recipe: each key's default, meaning and range."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fewfire._schema import check, key, meanings, values
from fewfire.connections import LONGEST
from fewfire.training.recipes.cells import CELLS, DELTA, FIRING, LEAKY, SPIKING, cases_of, kind_of
from fewfire.training.recipes.layer_tables import LayerTable, naming_layer

SURROGATES = ("default", "boxcar", "triangle", "superspike", "atan", "sigmoid")
DELTA_THRESHOLD = 0.1  # That of Chen et al. A higher one sends fewer changes, and follows less closely.
MOST_LAYERS = 64
_FIRING, _SPIKING, _LEAKY = (FIRING,), (SPIKING,), (LEAKY,)
_PER, _STEPS = ("synapse", "source"), (0, LONGEST)
_OF_MATRICES = ("delays", "recurrent_delays")  # A convolution has no delays.


@dataclass(frozen=True)
class ModelSettings:
    """With `layers`, `hidden` is empty, and the other keys hold for each layer that does not set its own."""

    cell: str = key("lif", ", ".join(CELLS))
    hidden: tuple[int, ...] = key((128,), "the width of each hidden layer", (1, 2**20))
    recurrent: bool = key(False, "feed each layer's spikes back into it", only=_SPIKING)
    bias: bool = key(False, "add a learned current to each neuron", only=_SPIKING)
    threshold: float = key(
        1.0, "the potential that fires, or the change that a Delta cell sends", (0.0, 1e6), (SPIKING, DELTA)
    )
    reset: str = key("subtract", '"subtract" the threshold, or go to "zero"', ("subtract", "zero"), _LEAKY)
    beta: float = key(0.9, "share of the potential kept each step", (0.0, 1.0), _LEAKY)
    alpha: float = key(0.8, "share of the synaptic current kept each step", (0.0, 1.0), ("cuba-lif",))
    rho: float = key(0.97, "share of the adaptation kept each step", (0.0, 1.0), ("alif",))
    kappa: float = key(0.2, "how much a spike raises the threshold", (0.0, 1e6), ("alif",))
    learn: bool = key(False, "train each neuron's decays and threshold", only=_LEAKY)
    tau_u: tuple[float, ...] = key(
        (5.0, 25.0), "range of the potential's time constant, in steps", (1e-3, 1e9), ("adlif",)
    )
    tau_w: tuple[float, ...] = key((60.0, 300.0), "the same for the adaptation", (1e-3, 1e9), ("adlif",))
    q: float = key(120.0, "the strength of the adaptation", (0.0, 1e6), ("adlif",))
    surrogate: str = key("default", ", ".join(SURROGATES), SURROGATES, _FIRING)
    surrogate_shape: tuple[float, ...] = key(
        (), "its arguments, such as [width, height]", (1e-6, 1e6), _FIRING
    )
    cutoff: float = key(0.0, "no gradient from this far below threshold; 0 for no cut", (0.0, 1e6), _FIRING)
    cap: int = key(0, "the most entries in a step's list; 0 for no cap", (0, 2**31 - 1), _FIRING)
    dropout: float = key(0.0, "share of each layer's output dropped in training", (0.0, 0.99))
    readout: str = key("mean", "mean, max, last or softmax, over time", ("mean", "max", "last", "softmax"))
    readout_beta: float = key(0.9, "share of the readout's potential kept each step", (0.0, 1.0))
    parametric: bool = key(False, "train one beta for each whole layer", only=_LEAKY)
    norm: str = key("none", '"batch" norm of the input currents, or "none"', ("none", "batch"), _FIRING)
    delays: int = key(0, "the longest learned delay of an input, in steps; 0 for none", _STEPS, _FIRING)
    delays_per: str = key("synapse", 'one delay for each "synapse" or "source"', _PER)
    recurrent_delays: int = key(0, "a recurrence with delays of up to so many steps", _STEPS, _FIRING)
    recurrent_delays_per: str = key("source", "the same choice for those", _PER, _FIRING)
    readout_delays: int = key(0, "the longest delay of the readout's inputs; 0 for none", _STEPS)
    input_threshold: float = key(
        -1.0, "the change of an input that a Delta cell sends; -1 for threshold", (-1.0, 1e6), (DELTA,), True
    )
    layers: tuple[LayerTable, ...] = ()

    def __post_init__(self) -> None:
        kind_of(self.cell)
        check(self, "model.")
        if not isinstance(self.layers, list | tuple) or not all(
            isinstance(table, Mapping | LayerTable) for table in self.layers
        ):
            raise ValueError(
                f"expected model.layers to be tables, [[model.layers]], got {self.layers!r}; "
                "model.hidden takes a list of widths"
            )
        if len(self.layers) > MOST_LAYERS:
            raise ValueError(f"expected at most {MOST_LAYERS} model.layers, got {len(self.layers)}")
        if self.layers and self.hidden:
            raise ValueError("expected model.hidden or [[model.layers]], not both")
        object.__setattr__(self, "layers", tuple(self._checked(*each) for each in enumerate(self.layers)))
        if self.layers and not self.cells:
            raise ValueError("expected one of model.layers to have units or conv")
        if not self.cells:
            raise ValueError("expected model.hidden to list at least one width, such as [128]")

    @staticmethod
    def of(given: Mapping[str, Any]) -> "ModelSettings":
        """With the defaults that depend on other keys."""
        settings = _made({"hidden": ()} if given.get("layers") else {}, given)
        if "threshold" not in given and settings.thresholds_changes:
            return dataclasses.replace(settings, threshold=DELTA_THRESHOLD)
        return settings

    @property
    def tables(self) -> tuple[LayerTable, ...]:
        """The layers, in whichever form they were given."""
        return self.layers or tuple(LayerTable(units) for units in self.hidden)

    @property
    def cells(self) -> tuple[str, ...]:
        """Those that the layers use, each once."""
        return tuple(dict.fromkeys(dict(t.own).get("cell", self.cell) for t in self.tables if t.has_cell))

    @property
    def cases(self) -> frozenset[str]:
        """The names and traits of the cells, which decide the keys that apply."""
        return cases_of(self.cells)

    @property
    def thresholds_changes(self) -> bool:
        """Whether `threshold` is a Delta cell's. That and a spiking cell's share only a name."""
        return DELTA in self.cases and SPIKING not in self.cases

    @property
    def has_norm(self) -> bool:
        return any(self.of_layer(table).norm != "none" for table in self.tables if table.has_cell)

    @property
    def has_delays(self) -> bool:
        layers = [self.of_layer(table) for table in self.tables if table.has_cell]
        return bool(self.readout_delays) or any(each.delays or each.recurrent_delays for each in layers)

    def of_layer(self, table: LayerTable) -> "ModelSettings":
        """The settings of a model that has only this layer. What it has no use for is at its default."""
        own = dict(table.own)
        cases = cases_of([own.get("cell", self.cell)])
        shared = values(self, *cases) | {"hidden": table.conv.channels if table.conv else table.units}
        if DELTA in cases and not self.thresholds_changes:
            shared["threshold"] = DELTA_THRESHOLD
        return _made(shared, dict.fromkeys(_OF_MATRICES, 0) if table.conv else {}, own)

    def to_dict(self) -> dict[str, Any]:
        """The keys that apply, such that `ModelSettings.of(s.to_dict()) == s`."""
        found = values(self, *self.cases)
        if self.layers:
            del found["hidden"]
            found["layers"] = [table.to_dict() for table in self.layers]
        return found

    def _checked(self, index: int, given: LayerTable | Mapping[str, Any]) -> LayerTable:
        with naming_layer(index):
            table = given if isinstance(given, LayerTable) else LayerTable.of(given, _OF_A_LAYER)
            own = dict(table.own)
            alone = _made({"cell": self.cell}, own)
            if table.conv and FIRING not in alone.cases:
                raise ValueError(f"the cell {alone.cell!r} takes no convolution; a spiking cell or egru does")
            used = {*meanings(alone, *alone.cases)} - {*(_OF_MATRICES if table.conv else ())}
            if idle := [name for name in own if name not in used]:
                what = (
                    "a convolution" if table.conv and idle[0] in _OF_MATRICES else f"the cell {alone.cell!r}"
                )
                raise ValueError(f"{what} has no use for {idle[0]}")
        return dataclasses.replace(table, own=tuple((name, getattr(alone, name)) for name in own))


def _made(*sources: Mapping[str, Any]) -> ModelSettings:
    """Of these keys, where a later source overrules an earlier one."""
    return ModelSettings(**{name: value for source in sources for name, value in source.items()})


_OF_A_LAYER = tuple(
    name
    for name in ModelSettings.__dataclass_fields__
    if name not in ("hidden", "layers") and not name.startswith("readout")
)
