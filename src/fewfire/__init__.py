"""Train spiking networks and Delta RNNs by paying only for the units that are active."""

import importlib
from types import ModuleType

from fewfire import cells, nn, surrogate
from fewfire.engine import FallbackWarning, backend
from fewfire.events import Events
from fewfire.nn.profiling import profile

__version__ = "0.1.0"
__all__ = ["Events", "FallbackWarning", "backend", "cells", "nn", "profile", "surrogate"]

_LAZY = ("checkpoint", "data", "distributed", "hardware", "interop", "optim", "training")


def __getattr__(name: str) -> ModuleType:
    if name in _LAZY:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
