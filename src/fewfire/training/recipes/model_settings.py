"""The [model] section of a recipe: each key's default, meaning and range."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fewfire._schema import check, key, keys, meanings, values
from fewfire.connections import LONGEST
from fewfire.training.recipes.cells import CELLS, DELTA, FIRING, LEAKY, SPIKING, THRESHOLD, cases_of, kind_of
from fewfire.training.recipes.connections import CONNECTIONS, MATRIX
from fewfire.training.recipes.layer_tables import LayerTable, naming_layer
from fewfire.training.recipes.registry import REGISTRIES, Keyword, listed

SURROGATES = ("default", "boxcar", "triangle", "superspike", "atan", "sigmoid")
DELTA_THRESHOLD = 0.1  # That of Chen et al. A higher one sends fewer changes, and follows less closely.
MOST_LAYERS = 64
_FIRING, _SPIKING, _LEAKY = (FIRING,), (SPIKING,), (LEAKY,)
_PER, _STEPS = ("synapse", "source"), (0, LONGEST)
# A convolution is the layer's connection, so it has no delays, and no other.
_OF_MATRICES = {"delays": 0, "recurrent_delays": 0, "connection": MATRIX, "recurrent_connection": ""}
_STRUCTURE = "cell", "hidden", "layers", "connection", "recurrent_connection"


@dataclass(frozen=True)
class ModelSettings:
    """With `layers`, `hidden` is empty, and the other keys hold for each layer that does not set its own.

    `own` has the keys that registered cells and connections bring, as (key, value) pairs. They stay apart
    from any field of the same name, whose default and range are the built-in cells'. `stated` names the keys
    that were given, since one that was left out must take the default of whichever cell comes next.
    """

    cell: str = key("lif", ", ".join(CELLS) + ", or a registered cell")
    """The neuron of every hidden layer. `lstm` and `gru` are torch's dense ones, as baselines. It may also be
    a cell that you have registered."""
    hidden: tuple[int, ...] = key((128,), "the width of each hidden layer", (1, 2**20))
    recurrent: bool = key(False, "feed each layer's spikes back into it", only=_SPIKING)
    """Feeds each layer's spikes back into it. The other cells are always recurrent."""
    bias: bool = key(False, "add a learned current to each neuron", only=_SPIKING)
    """Adds a learned current to each neuron. The other cells always have one."""
    threshold: float = key(
        1.0, "the potential that fires, or the change that a Delta cell sends", (0.0, 1e6), (THRESHOLD, DELTA)
    )
    """The potential at which a spiking cell fires, or the change that a Delta cell sends, for which the
    default is 0.1. In a mix of both it is the spiking cells'. EGRU learns its own."""
    reset: str = key("subtract", '"subtract" the threshold, or go to "zero"', ("subtract", "zero"), _LEAKY)
    """Whether a spike subtracts the threshold from the potential, or sets that to zero."""
    beta: float = key(0.9, "share of the potential kept each step", (0.0, 1.0), _LEAKY)
    """The share of the potential that is kept in each step."""
    alpha: float = key(0.8, "share of the synaptic current kept each step", (0.0, 1.0), ("cuba-lif",))
    """The share of the synaptic current that is kept in each step."""
    rho: float = key(0.97, "share of the adaptation kept each step", (0.0, 1.0), ("alif",))
    """The share of the adaptation that is kept in each step."""
    kappa: float = key(0.2, "how much a spike raises the threshold", (0.0, 1e6), ("alif",))
    learn: bool = key(False, "train each neuron's decays and threshold", only=_LEAKY)
    tau_u: tuple[float, ...] = key(
        (5.0, 25.0), "range of the potential's time constant, in steps", (1e-3, 1e9), ("adlif",)
    )
    """The range within which the potential's time constant is drawn and learned, in steps."""
    tau_w: tuple[float, ...] = key((60.0, 300.0), "the same for the adaptation", (1e-3, 1e9), ("adlif",))
    """The range within which the adaptation's time constant is drawn and learned, in steps."""
    q: float = key(120.0, "the strength of the adaptation", (0.0, 1e6), ("adlif",))
    surrogate: str = key("default", ", ".join(SURROGATES), SURROGATES, _FIRING)
    """The slope that stands in for a spike's, where "default" is the cell's own. The last three give every
    neuron a gradient, which is slow, unless there is a `cutoff`."""
    surrogate_shape: tuple[float, ...] = key(
        (), "its arguments, such as [width, height]", (1e-6, 1e6), _FIRING
    )
    """The surrogate's arguments in order, such as `[width, height]`."""
    cutoff: float = key(0.0, "no gradient from this far below threshold; 0 for no cut", (0.0, 1e6), _FIRING)
    """A neuron gets no gradient from this far below its threshold. 0 is no cut."""
    cap: int = key(0, "the most entries in a step's list; 0 for no cap", (0, 2**31 - 1), _FIRING)
    """The most entries in a step's list, which makes results inexact. 0 is no cap."""
    dropout: float = key(0.0, "share of each layer's output dropped in training", (0.0, 0.99))
    """The share of each hidden layer's output that is dropped in training."""
    readout: str = key("mean", "mean, max, last or softmax, over time", ("mean", "max", "last", "softmax"))
    """How the readout reduces over time. With a target for each step it does not reduce."""
    readout_beta: float = key(0.9, "share of the readout's potential kept each step", (0.0, 1.0))
    """The share of the readout's potential that is kept in each step."""
    parametric: bool = key(False, "train one beta for each whole layer", only=_LEAKY)
    norm: str = key("none", '"batch" norm of the input currents, or "none"', ("none", "batch"), _FIRING)
    """With "batch", the input currents are normalised."""
    delays: int = key(0, "the longest learned delay of an input, in steps; 0 for none", _STEPS, _FIRING)
    """The longest learned delay of a layer's inputs, in steps. 0 is no delays."""
    delays_per: str = key("synapse", 'one delay for each "synapse" or "source"', _PER)
    """Whether those and the readout's have one delay for each synapse, or one for each source."""
    recurrent_delays: int = key(0, "a recurrence with delays of up to so many steps", _STEPS, _FIRING)
    """The longest learned delay of a recurrence, which this turns on. 0 is no delays."""
    recurrent_delays_per: str = key("source", "the same choice for those", _PER, _FIRING)
    """Whether the recurrence has one delay for each synapse, or one for each source."""
    readout_delays: int = key(0, "the longest delay of the readout's inputs; 0 for none", _STEPS)
    """The longest learned delay of the readout's inputs. 0 is no delays."""
    input_threshold: float = key(
        -1.0, "the change of an input that a Delta cell sends; -1 for threshold", (-1.0, 1e6), (DELTA,), True
    )
    """A Delta cell's threshold for its inputs alone. -1 follows `threshold`."""
    layers: tuple[LayerTable, ...] = ()
    tau: float = key(
        0.0, "the potential's time constant in steps, in the place of beta; 0 for none", (0.0, 1e9), _LEAKY
    )
    """The potential's time constant in steps, which takes the place of `beta` unless it is 0."""
    bidirectional: bool = key(
        False, "also read each sample backwards, with as many neurons again", only=_FIRING
    )
    """Adds as many neurons again, which read each sample backwards."""
    connection: str = key(MATRIX, ", ".join(CONNECTIONS) + ", or a registered connection", only=_FIRING)
    """The connection of each layer's inputs. It is "matrix", "conv", "delays" or one that you have
    registered."""
    recurrent_connection: str = key("", "the same for a recurrence, which this turns on", only=_FIRING)
    """The connection of a recurrence, which this turns on. It takes the same names."""
    own: tuple[tuple[str, Any], ...] = ()
    stated: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    def __post_init__(self) -> None:
        kind_of(self.cell)
        check(self, "model.")
        CONNECTIONS.find(self.connection, "model.connection")
        CONNECTIONS.find(self.recurrent_connection or MATRIX, "model.recurrent_connection")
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
    def named(self) -> list[tuple[str, str]]:
        """The cells and the connections that the layers name, each as ("cell" or "connection", name)."""
        return list(dict.fromkeys(each for table in self.tables for each in self._named_by(table)))

    def _named_by(self, table: LayerTable) -> list[tuple[str, str]]:
        if not table.has_cell:
            return []
        own = {name: getattr(self, name) for name in _STRUCTURE} | dict(table.own)
        has_choice = not table.conv and FIRING in kind_of(own["cell"]).traits
        connections = [own["connection"], own["recurrent_connection"]] if has_choice else []
        return [("cell", own["cell"]), *(("connection", name) for name in connections if name)]

    def keywords(self, table: LayerTable) -> list[tuple[str, Keyword]]:
        """Those that a layer's cell and connections bring."""
        entries = [REGISTRIES[kind][name] for kind, name in self._named_by(table)]
        return [pair for entry in entries for pair in entry.keywords.items()]

    def meanings(self) -> dict[str, str]:
        """A line on each key that applies."""
        brought = {
            k: f"of the {kind} {name}" for kind, name in self.named for k in REGISTRIES[kind][name].keywords
        }
        return brought | meanings(self, *self.cases)

    @property
    def thresholds_changes(self) -> bool:
        """Whether `threshold` is a Delta cell's. That and a spiking cell's share only a name."""
        brought = (name for table in self.tables for name, _ in self.keywords(table))
        return DELTA in self.cases and THRESHOLD not in self.cases and "threshold" not in brought

    @property
    def has_norm(self) -> bool:
        return any(self.of_layer(table).norm != "none" for table in self.tables if table.has_cell)

    @property
    def has_delays(self) -> bool:
        layers = [self.of_layer(table) for table in self.tables if table.has_cell]
        has_own = any(each.delays or each.recurrent_delays for each in layers)
        return bool(self.readout_delays) or has_own or ("connection", "delays") in self.named

    @property
    def has_both_directions(self) -> bool:
        return any(self.of_layer(table).bidirectional for table in self.tables if table.has_cell)

    def of_layer(self, table: LayerTable) -> "ModelSettings":
        """The settings of a model that has only this layer. What it has no use for is at its default."""
        own = dict(table.own)
        cases = cases_of([own.get("cell", self.cell)])
        used = {*meanings(self, *cases), *(name for name, _ in self.keywords(table))}
        shared = {name: value for name, value in self._values().items() if name in used}
        shared["hidden"] = table.conv.channels if table.conv else table.units
        if DELTA in cases and not self.thresholds_changes:
            shared["threshold"] = DELTA_THRESHOLD
        return _made(shared, _OF_MATRICES if table.conv else {}, own)

    def to_dict(self) -> dict[str, Any]:
        """The keys that apply, such that `ModelSettings.of(s.to_dict()) == s`."""
        found = self._values()
        if self.layers:
            del found["hidden"]
            found["layers"] = [table.to_dict() for table in self.layers]
        return found

    def to_change(self) -> dict[str, Any]:
        """As `to_dict`, without the defaults that were never stated."""
        defaults = {each.name: listed(each.default) for each in keys(self)}
        defaults["threshold"] = DELTA_THRESHOLD if self.thresholds_changes else defaults["threshold"]
        defaults |= {name: listed(value) for name, value in self.own}
        found = self.to_dict().items()
        return {name: value for name, value in found if name in self.stated or value != defaults.get(name)}

    def _values(self) -> dict[str, Any]:
        """A key that is left out, and whose default differs from layer to layer, has no value for all."""
        brought = {name for table in self.tables for name, _ in self.keywords(table)}
        declared = {name: value for name, value in values(self, *self.cases).items() if name not in brought}
        return declared | {name: listed(value) for name, value in self.own}

    def _checked(self, index: int, given: LayerTable | Mapping[str, Any]) -> LayerTable:
        with naming_layer(index):
            table = given if isinstance(given, LayerTable) else LayerTable.of(given, _keys_of_a_layer())
            own = dict(table.own)
            alone = _made({name: getattr(self, name) for name in ("cell", *_STRUCTURE[3:])}, own)
            if table.conv and FIRING not in alone.cases:
                raise ValueError(f"the cell {alone.cell!r} takes no convolution; a spiking cell or egru does")
            used = {*alone.meanings()} - {*(_OF_MATRICES if table.conv else ())}
            if idle := [name for name in own if name not in used]:
                what = (
                    "a convolution" if table.conv and idle[0] in _OF_MATRICES else f"the cell {alone.cell!r}"
                )
                raise ValueError(f"{what} has no use for {idle[0]}")
        checked = vars(alone) | dict(alone.own)
        return dataclasses.replace(table, own=tuple((name, checked[name]) for name in own))


def _made(*sources: Mapping[str, Any]) -> ModelSettings:
    """Of these keys, where a later source overrules an earlier one."""
    given = {name: value for source in sources for name, value in source.items()}
    bare = ModelSettings(**{name: given[name] for name in _STRUCTURE if name in given})
    own, applying = _brought(bare, given), meanings(bare, *bare.cases)
    # A value that is meant for a registered cell need not suit a field that no layer reads.
    foreign = {*CELLS.keywords(), *CONNECTIONS.keywords()} - applying.keys()
    fields = {name: value for name, value in (given | own).items() if name not in foreign}
    return ModelSettings(**fields, own=tuple(sorted(own.items())), stated=frozenset(given))


def _brought(bare: ModelSettings, given: Mapping[str, Any]) -> dict[str, Any]:
    """The value of each factory's keyword: as it was given, or else the default, if all layers have one."""
    keywords = [pair for table in bare.tables for pair in bare.keywords(table)]
    defaults = [(name, each.default if each.has_value else None) for name, each in keywords]
    for table in bare.tables if keywords else ():
        cases = cases_of([dict(table.own).get("cell", bare.cell)]) if table.has_cell else ()
        declared = meanings(bare, *cases).keys() - dict(bare.keywords(table)).keys()
        defaults += [(name, getattr(bare, name)) for name in declared]
    own = {}
    for name, keyword in keywords:
        if name in given:
            own[name] = keyword.checked(f"model.{name}", given[name])
        elif keyword.has_value and len({value for other, value in defaults if other == name}) == 1:
            own[name] = keyword.default
    return own


DECLARED = (*(each.name for each in keys(ModelSettings)), "layers")


def brought_keys() -> list[str]:
    """The other keys of [model], which registered cells and connections bring."""
    return sorted({*CELLS.keywords(), *CONNECTIONS.keywords()} - {*DECLARED})


def check_names(given: Mapping[str, Any]) -> None:
    """Comes before any check of keys, since those of an unknown cell would be taken for misspellings."""
    for name, registry in ("cell", CELLS), ("connection", CONNECTIONS), ("recurrent_connection", CONNECTIONS):
        if given.get(name) and isinstance(given[name], str):
            registry.find(given[name], f"model.{name}")
    for index, table in enumerate(layers if isinstance(layers := given.get("layers"), list | tuple) else ()):
        with naming_layer(index):
            check_names(
                {k: v for k, v in table.items() if k != "layers"} if isinstance(table, Mapping) else {}
            )


def _keys_of_a_layer() -> list[str]:
    declared = [
        name for name in DECLARED if name not in ("hidden", "layers") and not name.startswith("readout")
    ]
    return declared + brought_keys()
