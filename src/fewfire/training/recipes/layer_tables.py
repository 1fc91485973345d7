"""The entries of [[model.layers]], as a file gives them, and the keys that reach into them."""

import contextlib
import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from fewfire._schema import check, key, keys, suggest
from fewfire.training.recipes.registry import listed

_SIZE = (1, 2**20)


@dataclass(frozen=True)
class Conv:
    """Each size is one number, or [height, width] on a camera's maps."""

    channels: int = key(32, "the maps that the layer makes", _SIZE)
    kernel: tuple[int, ...] = key((3,), "the window's size", _SIZE)
    stride: tuple[int, ...] = key((1,), "the distance between windows", _SIZE)
    padding: tuple[int, ...] = key((0,), "zeros at each edge", (0, 2**20))
    dilation: tuple[int, ...] = key((1,), "the distance between a window's taps", _SIZE)
    groups: int = key(1, "parts of the channels that do not mix", _SIZE)

    def __post_init__(self) -> None:
        check(self, "conv.")


@dataclass(frozen=True)
class Pool:
    kernel: tuple[int, ...] = key((2,), "the window's size", _SIZE)
    kind: str = key("max", "max or average", ("max", "average"))
    """Whether it takes the largest value of each window, or the mean."""
    stride: tuple[int, ...] = key((), "the distance between windows; [] for the kernel", _SIZE)
    """The distance between windows. Empty takes the kernel."""
    padding: tuple[int, ...] = key((0,), "at each edge", (0, 2**20))
    """The margin at each edge."""

    def __post_init__(self) -> None:
        check(self, "pool.")


_Table = TypeVar("_Table", Conv, Pool)
_TABLES: dict[str, Any] = {"conv": Conv, "pool": Pool}


@dataclass(frozen=True)
class LayerTable:
    """A layer of `units` or a convolution, and then a pool; or a pool alone.

    `own` has the keys of [model] that this layer sets for itself, as (key, value) pairs.
    """

    units: int = key(0, "the layer's width", (0, 2**20))
    conv: Conv | None = None
    pool: Pool | None = None
    own: tuple[tuple[str, Any], ...] = ()

    def __post_init__(self) -> None:
        check(self)
        if self.units and self.conv:
            raise ValueError("expected units or conv, not both; a convolution's size is conv.channels")
        if not self.has_cell and (self.own or not self.pool):
            raise ValueError("expected units, such as units = 128, or conv, such as conv = { channels = 32 }")

    @staticmethod
    def of(values: Any, shared: Collection[str]) -> "LayerTable":
        """`shared` are the keys of [model] that a layer may set for itself."""
        if not isinstance(values, Mapping):
            raise ValueError(f"expected a table such as {{ units = 128 }}, got {values!r}")
        _check_names(values, ["units", *_TABLES, *shared])
        own = tuple((name, values[name]) for name in shared if name in values)
        conv, pool = _table(Conv, values.get("conv", 0)), _table(Pool, values.get("pool", 0))
        return LayerTable(values.get("units", 0), conv, pool, own)

    @property
    def has_cell(self) -> bool:
        return bool(self.units or self.conv)

    def to_dict(self) -> dict[str, Any]:
        size = {"conv": _brief(self.conv)} if self.conv else {"units": self.units} if self.units else {}
        own = {name: listed(value) for name, value in self.own}
        return size | own | ({"pool": _brief(self.pool)} if self.pool else {})


@contextlib.contextmanager
def naming_layer(index: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"model.layers.{index}: {error}") from None


def with_key(layers: Sequence[Mapping[str, Any]], path: Sequence[str], value: Any) -> list[Any]:
    """A copy of the layers with one value changed, where `path` is such as ["0", "conv", "kernel"]."""
    changed: list[Any] = copy.deepcopy(list(layers))
    name, (index, *within) = ".".join(["model.layers", *path]), path
    if not changed:
        raise ValueError(f"{name} needs a recipe with [[model.layers]], and this one has model.hidden")
    if not (index.isdecimal() and int(index) < len(changed)):
        raise ValueError(f"expected a layer's number, from 0 to {len(changed) - 1}, in {name}")
    layer = changed[int(index)]
    match within:
        case []:
            changed[int(index)] = value
        case [own]:
            layer[own] = value
        case [table, own] if table in _TABLES:
            layer[table] = _spelt_out(_TABLES[table], layer.get(table) or {}) | {own: value}
        case _:
            raise ValueError(f"unknown recipe key {name!r}; only a layer's conv and pool have keys")
    return changed


def _spelt_out(kind: type[_Table], given: Any) -> dict[str, Any]:
    """In the place of a table, a value stands for its first key."""
    return dict(given) if isinstance(given, Mapping) else {keys(kind)[0].name: given}


def _table(kind: type[_Table], given: Any) -> _Table | None:
    if given == 0:
        return None
    values = _spelt_out(kind, given)
    _check_names(values, [field.name for field in keys(kind)], f"{kind.__name__.lower()}.")
    return kind(**values)


def _brief(table: Conv | Pool) -> dict[str, Any]:
    """The first key, the kernel, and what differs from its default."""
    first = keys(table)[0].name
    values = {
        field.name: getattr(table, field.name)
        for field in keys(table)
        if field.name in (first, "kernel") or getattr(table, field.name) != field.default
    }
    return {k: (v[0] if len(v) == 1 else list(v)) if isinstance(v, tuple) else v for k, v in values.items()}


def _check_names(values: Mapping[str, Any], known: list[str], prefix: str = "") -> None:
    for name in values:
        if name not in known:
            hint = "did you mean 'units'?" if name == "hidden" else suggest(name, known)
            raise ValueError(f"unknown key {prefix + str(name)!r}; {hint}")
