"""The triton backend: traced cells in a time loop that runs on the GPU.

docs/how-it-works/gpu-kernels.md has the design.
"""

from importlib.util import find_spec

if find_spec("triton") is None:
    raise ImportError("the triton backend needs Triton: pip install 'fewfire[gpu]'")

from fewfire.engine.gpu.entry import (
    declines,
    dropout_scale,
    footprint,
    fuses,
    has_products,
    prepare_dense,
    run,
)
from fewfire.engine.pooling import pool_events

__all__ = [
    "NAME",
    "declines",
    "dropout_scale",
    "footprint",
    "fuses",
    "has_products",
    "pool_events",
    "prepare_dense",
    "run",
]

NAME = "triton"
