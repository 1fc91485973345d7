"""Declares settings as dataclasses, has pydantic check them, and puts its complaints in plain words."""

import dataclasses
import difflib
import functools
import numbers
import typing
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

# A list of names, in which 7 stands for "7", as a class of digits is often written.
Names = tuple[Annotated[str, BeforeValidator(lambda name: str(name) if isinstance(name, int) else name)], ...]
_MOST_CHOICES_SHOWN = 30
_MOST_NUMBERS = 64  # In a list whose numbers have a range. No model needs more layers or stages.


def key(
    default: Any, meaning: str, valid: tuple[Any, ...] = (), only: tuple[str, ...] = (), named: bool = False
) -> Any:
    """A setting, whose type is its field's annotation.

    Args:
        valid: the choices of a text, or the lowest and highest value of a number or of a list's numbers.
        only: the cells, traits of cells or kinds of data that it applies to; empty for all.
        named: it cannot be passed by position, and so does not move the settings after it.
    """
    metadata = {"meaning": meaning, "valid": valid, "only": only}
    return dataclasses.field(default=default, metadata=metadata, kw_only=named)


def keys(settings: Any) -> list[dataclasses.Field[Any]]:
    """The fields that `key` declared. A user's subclass may have others, which are its own affair."""
    return [field for field in dataclasses.fields(settings) if "meaning" in field.metadata]


def check(settings: Any, prefix: str = "") -> None:
    """Gives each field of a frozen dataclass its declared type, or raises a `ValueError` that names one."""
    fields = keys(settings)
    given = [getattr(settings, field.name) for field in fields]
    try:
        checked = _validator(settings.__class__).validate_python(_plain(given))
    except ValidationError as error:
        problem = error.errors()[0]
        index = int(problem["loc"][0])
        raise ValueError(_complaint(prefix, fields[index], given[index], problem)) from None
    for field, value in zip(fields, checked, strict=True):
        object.__setattr__(settings, field.name, value)


def meanings(settings: Any, *cases: str) -> dict[str, str]:
    """A line on each setting that applies in one of these cases: cells, their traits, or a kind of data."""
    declared = {field.name: field.metadata for field in keys(settings)}
    return {
        name: about["meaning"] for name, about in declared.items() if {*cases} & {*(about["only"] or cases)}
    }


def values(settings: Any, *cases: str) -> dict[str, Any]:
    """The settings that apply in one of these cases, as TOML and JSON hold them."""
    found = {name: getattr(settings, name) for name in meanings(settings, *cases)}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in found.items()}


def suggest(word: Any, choices: Iterable[str]) -> str:
    names = list(choices)
    if close := difflib.get_close_matches(str(word).lower(), names, n=1):
        return f"did you mean {close[0]!r}?"
    shown = ", ".join(map(repr, names[:_MOST_CHOICES_SHOWN]))
    return f"the choices are {shown}" + (", ..." if len(names) > _MOST_CHOICES_SHOWN else "")


@functools.cache
def _validator(section: Any) -> TypeAdapter[Any]:
    """Of a tuple with the value of each field. It is strict, so that neither "5" nor true passes for 5."""
    row = tuple(_narrowed(field.type, field.metadata["valid"]) for field in keys(section))
    return TypeAdapter(tuple[row], config=ConfigDict(strict=True))  # type: ignore[valid-type]


def _narrowed(hint: Any, valid: tuple[Any, ...]) -> Any:
    if not valid:
        return hint
    if hint is str:
        return Literal[valid]
    if hint in (int, float):
        return Annotated[hint, Field(ge=valid[0], le=valid[1])]
    item = _narrowed(typing.get_args(hint)[0], valid)
    one_for_a_list = BeforeValidator(lambda value: value if isinstance(value, tuple) else (value,))
    return Annotated[tuple[item, ...], Field(max_length=_MOST_NUMBERS), one_for_a_list]  # type: ignore[valid-type]


def _plain(value: Any) -> Any:
    """With tuples for lists and Python's numbers for NumPy's, which strict checking would refuse."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, numbers.Real) and not isinstance(value, int | float):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value


def _complaint(prefix: str, field: dataclasses.Field[Any], value: Any, problem: Any) -> str:
    name, valid, kind, hint = prefix + field.name, field.metadata["valid"], type(field.default), ""
    if kind is str and valid:
        return f"unknown {name} {value!r}; {suggest(value, filter(None, valid))}"
    if problem["type"] == "too_long":
        return f"expected {name} to have at most {_MOST_NUMBERS} items, got {len(value)}"
    if kind is tuple and valid:
        name, value, kind = f"each of {name}", problem["input"], type(valid[0])
        hint = "; write a list as [1, 2]" if isinstance(value, str) else ""
    if kind is int:
        wanted = f"a whole number from {valid[0]:,} to {valid[1]:,}"
    elif kind is float:
        wanted = f"a number from {valid[0]:g} to {valid[1]:g}"
    elif kind is tuple:
        lists: dict[Any, str] = {Names: "names", tuple[float, ...]: "numbers"}
        wanted = f"a list of {lists.get(field.type, 'whole numbers')}"
        hint = "; write a list in [ ], even of one" if isinstance(value, str | int) else ""
    else:
        wanted = "true or false" if kind is bool else f"text in quotes ({field.metadata['meaning']})"
    return f"expected {name} to be {wanted}, got {value!r}{hint}"
