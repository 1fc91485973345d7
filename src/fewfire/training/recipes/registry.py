"""The names that a recipe can use for cells, connections and tasks, and the keys that each brings."""

import contextlib
import importlib.metadata
import inspect
import math
import numbers
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from fewfire._schema import suggest

ENTRY_POINTS = "fewfire.extensions"
REQUIRED = inspect.Parameter.empty
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,63}")
_BY_NAME = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
_WANTED = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text in quotes"}


@dataclass(frozen=True)
class Keyword:
    """A factory's keyword that a recipe can set. Its `kind` is None if any plain value will do."""

    default: Any
    kind: type | None

    @property
    def has_value(self) -> bool:
        """Whether a recipe that leaves it out can record what it was."""
        return self.default is not None and self.default is not REQUIRED

    def checked(self, name: str, given: Any) -> Any:
        value = _plain(given)
        kinds = (int, float) if self.kind is float else (self.kind,)
        if value is None or (self.kind is not None and type(value) not in kinds):
            wanted = _WANTED.get(self.kind or list, "a finite number, text, true or false, or a list of them")
            raise ValueError(f"expected {name} to be {wanted}, got {given!r}")
        return float(value) if type(self.default) is float else value


@dataclass(frozen=True)
class Entry:
    """What a name stands for.

    Args:
        factory: makes the layer, the connection or the task.
        keywords: the keys that it brings to a recipe.
        keys: those that the recipe itself declares, with their ranges, and that the factory is given too.
        traits: decide which other keys of a recipe apply to a cell.
        gates: the currents that each unit of a cell receives, by which its weights are counted beforehand.
    """

    factory: Callable[..., Any]
    keywords: Mapping[str, Keyword] = field(default_factory=dict)
    keys: tuple[str, ...] = ()
    traits: tuple[str, ...] = ()
    gates: int = 1

    def takes(self, name: str) -> bool:
        parameters = inspect.signature(self.factory).parameters
        return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


class Registry(dict[str, Entry]):
    """The entries of one kind, "cell", "connection" or "task", by name."""

    def __init__(self, kind: str, built_in: Mapping[str, Entry]) -> None:
        super().__init__(built_in)
        self.kind, self.built_in = kind, frozenset(built_in)
        REGISTRIES[kind] = self

    def add(self, name: str, entry: Entry) -> None:
        """A name can be registered again, as a notebook does, but an installed package displaces nothing."""
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError(f"expected the {self.kind}'s name in letters, digits and hyphens, got {name!r}")
        if name in self.built_in:
            raise ValueError(f"the {self.kind} {name!r} is built in; choose another name")
        if name not in self or not _Installed.is_loading:
            self[name] = entry

    def find(self, name: Any, key: str) -> Entry:
        """`key` is the one in the recipe that has this name for its value."""
        if isinstance(name, str) and name in (self if name in self.built_in else self.complete()):
            return self[name]
        hint = suggest(name, self)
        raise ValueError(
            f"unknown {key} {name!r}; {hint}{'' if hint.endswith(('?', '.')) else '.'} "
            "If it is your own, add --import with the file or module that calls "
            f"fewfire.training.register_{self.kind}({name!r}, ...), or import that first in Python"
        )

    def complete(self) -> "Registry":
        """With what installed packages register."""
        _Installed.load()
        return self

    def keywords(self) -> list[str]:
        return sorted({name for entry in self.complete().values() for name in entry.keywords})


REGISTRIES: dict[str, Registry] = {}


def keywords_of(
    factory: Any, positional: tuple[str, ...], reserved: Collection[str] = ()
) -> dict[str, Keyword]:
    """Those after the `positional` arguments whose defaults a recipe could hold, or that have none."""
    if not callable(factory):
        raise TypeError(f"expected a function or a class as the factory, got {factory!r}")
    signature = inspect.signature(factory)
    try:
        taken = signature.bind_partial(*positional).arguments
    except TypeError:
        raise TypeError(
            f"expected a factory of ({', '.join(positional)}, ...), got one of {signature}"
        ) from None
    found = {}
    for name, parameter in signature.parameters.items():
        default = parameter.default
        is_open = default is None or default is REQUIRED
        if name in taken or parameter.kind not in _BY_NAME or not (is_open or _plain(default) is not None):
            continue
        if name in reserved:
            raise ValueError(f"the factory's keyword {name!r} has another meaning in a recipe; rename it")
        default = default if is_open else _plain(default)
        kind = next((each for each in _WANTED if type(default) is each), None)
        if kind is int and parameter.annotation not in (int, "int"):  # As in threshold=1.
            kind = float
        found[name] = Keyword(default, kind)
    return found


def arguments(entry: Entry, values: Mapping[str, Any], section: str, name: str) -> dict[str, Any]:
    """Those of `values` that are the entry's keywords, and differ from their defaults."""
    for key, keyword in entry.keywords.items():
        if keyword.default is REQUIRED and key not in values:
            raise ValueError(f"{name!r} needs {section}.{key}, for which its factory has no default")
    keywords = entry.keywords.items()
    return {key: values[key] for key, each in keywords if key in values and values[key] != each.default}


def listed(value: Any) -> Any:
    """As TOML and JSON hold it."""
    return list(map(listed, value)) if isinstance(value, tuple) else value


def _plain(value: Any) -> Any:
    """In Python's own types, with tuples for lists. None if a recipe cannot hold it."""
    if isinstance(value, list | tuple):
        items = tuple(map(_plain, value))
        return None if None in items else items
    if isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else None


class _Installed:
    """Loads every entry point once, whatever a recipe names, so that no recipe chooses what is imported."""

    is_loading = is_loaded = False

    @classmethod
    def load(cls) -> None:
        if cls.is_loaded:
            return
        cls.is_loaded = True
        for point in importlib.metadata.entry_points(group=ENTRY_POINTS):
            with cls._loading(point):
                if callable(loaded := point.load()):
                    loaded()

    @classmethod
    @contextlib.contextmanager
    def _loading(cls, point: importlib.metadata.EntryPoint) -> Iterator[None]:
        cls.is_loading = True
        try:
            yield
        except Exception as error:  # One broken package must not stop the recipes that do not need it.
            warnings.warn(
                f"the installed extension {point.name} = {point.value} failed: {error!r}", stacklevel=1
            )
        finally:
            cls.is_loading = False
