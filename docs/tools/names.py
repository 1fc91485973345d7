"""What is public: the modules, the names in their `__all__`, and the members of those classes."""

import importlib
import inspect
from collections.abc import Iterator
from typing import Any

import fewfire

MODULES = [
    "fewfire",
    *(f"fewfire.{name}" for name in ("nn", "connections", "surrogate", "cells")),
    *(f"fewfire.{name}" for name in sorted((*fewfire._LAZY, "training.plots"))),
]
# Other packages of fewfire need these, so they have no underscore. They are no part of the reference.
_FOR_THE_PACKAGE = {
    "Events": "grad_fn data pin_memory",
    "Delays": "check_spread taps",
    "DeltaBase": "flatten_parameters",
    "Checkpointed": "batch_first",
    "Settings": "is_series is_clips per_step frame is_fitted is_augmented is_audio is_spotting vectors",
    "Spot": "targets tally_sequence",
    "Task": "replace present counted weight_of shown",
}
# A subclass that overrides a method of these only fills in a protocol that is not public.
_PRIVATE_BASES = {"Connection", "Convolution", "Schedule"}


def names_in(module: str) -> dict[str, Any]:
    home = importlib.import_module(module)
    found = {name: getattr(home, name) for name in sorted(home.__all__, key=str.lower)}
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


def members_of(cls: type) -> dict[str, Any]:
    """Its public methods and properties, as functions, with those that it has from a base that is not public.

    One that overrides a documented method and has no docstring of its own is left to that one.
    """
    found, hidden = {}, set()
    for owner in _documented_with(cls):
        hidden |= set(_FOR_THE_PACKAGE.get(owner.__name__, "").split())
        for name, member in vars(owner).items():
            function = getattr(member, "__func__", member)
            if name.startswith("_") or not (inspect.isfunction(function) or isinstance(member, property)):
                continue
            bases = [base for base in owner.__mro__[1:] if name in vars(base)]
            if bases and (not function.__doc__ or bases[-1].__name__ in _PRIVATE_BASES):
                continue
            found.setdefault(name, function)
    return {name: function for name, function in found.items() if name not in hidden}


def _documented_with(cls: type) -> Iterator[type]:
    public = [value for module in MODULES for value in names_in(module).values() if inspect.isclass(value)]
    yield cls
    for base in cls.__mro__[1:]:
        if base in public or base.__name__ in _PRIVATE_BASES or not base.__module__.startswith("fewfire"):
            return
        yield base
