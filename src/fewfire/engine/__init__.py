"""Runs cells and connections over a sequence, on one of the backends. Private to the package."""

# ruff: noqa: F401

import importlib
from typing import TYPE_CHECKING, Any

from fewfire.engine import noise
from fewfire.engine.agreement import TOLERANCE, compare, with_gradients
from fewfire.engine.backends import backend, requested_backend
from fewfire.engine.call import Call, Cap, Dropout, Footprint, Norm, Result, Synapses, running
from fewfire.engine.cell_noise import UNIT, draws_noise, with_noise
from fewfire.engine.dispatch import dropout, meters, observers, pool, run, run_stack
from fewfire.engine.lengths import lengths_within, on_host, to_device
from fewfire.engine.lowering import CURRENT
from fewfire.engine.pooling import Pool
from fewfire.engine.protocol import Backend, FallbackWarning
from fewfire.engine.tracing import Kernel, Node, Slot, UnsupportedOperator, program, split_constants
from fewfire.engine.vetting import describe as describe_gpu

# What other packages write kernels with. It is imported on first use, since it loads LLVM.
if TYPE_CHECKING:
    from fewfire.engine.cpu.compiler.arrays import run_on_arrays
    from fewfire.engine.cpu.compiler.cache import folder
    from fewfire.engine.cpu.compiler.language import Bytes, Floats, Ints, Longs, Shorts, cast, count_bits
    from fewfire.engine.cpu.compiler.machine import host
    from fewfire.engine.cpu.compiler.routine import Routine
    from fewfire.engine.cpu.compiler.vectors import counting, filled, fma, lanes, load, selected, store, where
_FOR_KERNELS = {
    "arrays": "run_on_arrays",
    "cache": "folder",
    "machine": "host",
    "language": "Bytes Floats Ints Longs Shorts cast count_bits",
    "routine": "Routine",
    "vectors": "counting filled fma lanes load selected store where",
}

__all__ = [
    "CURRENT",
    "TOLERANCE",
    "UNIT",
    "Backend",
    "Call",
    "Cap",
    "Dropout",
    "FallbackWarning",
    "Footprint",
    "Norm",
    "Pool",
    "Result",
    "Synapses",
    "backend",
    "compare",
    "describe_gpu",
    "draws_noise",
    "dropout",
    "lengths_within",
    "meters",
    "observers",
    "on_host",
    "pool",
    "requested_backend",
    "run",
    "run_stack",
    "running",
    "to_device",
    "with_gradients",
    "with_noise",
]


def __getattr__(name: str) -> Any:
    for module, names in _FOR_KERNELS.items():
        if name in names.split():
            return getattr(importlib.import_module(f"{__name__}.cpu.compiler.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
