"""Runs a cell over a sequence, on one of the backends. Private to the package."""

from fewfire.engine.backends import FallbackWarning, backend, requested_backend
from fewfire.engine.call import Call, Cap, Result
from fewfire.engine.dense import dense_product
from fewfire.engine.dispatch import dropout, observers, run

__all__ = [
    "Call",
    "Cap",
    "FallbackWarning",
    "Result",
    "backend",
    "dense_product",
    "dropout",
    "observers",
    "requested_backend",
    "run",
]
