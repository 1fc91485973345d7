"""Train spiking networks and Delta RNNs by paying only for the units that are active."""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fewfire import cells, connections, nn, surrogate
    from fewfire.engine import FallbackWarning, backend
    from fewfire.events import Events
    from fewfire.nn import profile

__version__ = "0.2.0"
__all__ = ["Events", "FallbackWarning", "backend", "cells", "connections", "nn", "profile", "surrogate"]

# Everything is imported on first use, so that `fewfire --help` does not wait for torch.
_HOMES = {"Events": "events", "FallbackWarning": "engine", "backend": "engine", "profile": "nn"}
_LAZY = ("checkpoint", "data", "deploy", "distributed", "hardware", "interop", "optim", "tasks", "training")

# Those who have waited for torch already can then open saved events and states with `torch.load`, since their
# modules tell it that they are safe.
if "torch" in sys.modules:
    importlib.import_module(".nn", __name__)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        home = importlib.import_module(f".{_HOMES[name]}", __name__)
        return globals().setdefault(name, getattr(home, name))
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f".{name}", __name__):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_LAZY})
