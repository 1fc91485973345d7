"""Runs cells and connections over a sequence, on one of the backends. Private to the package."""

from fewfire.engine.backends import backend, requested_backend
from fewfire.engine.call import Call, Cap, Dropout, Footprint, Result, Synapses, running
from fewfire.engine.dispatch import dropout, meters, observers, run, run_stack
from fewfire.engine.lowering import CURRENT
from fewfire.engine.protocol import Backend, FallbackWarning

__all__ = [
    "CURRENT",
    "Backend",
    "Call",
    "Cap",
    "Dropout",
    "FallbackWarning",
    "Footprint",
    "Result",
    "Synapses",
    "backend",
    "dropout",
    "meters",
    "observers",
    "requested_backend",
    "run",
    "run_stack",
    "running",
]
