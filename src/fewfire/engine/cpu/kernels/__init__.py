"""The shared time loop and the three sparse products, in Numba. Imported only to compile them.

They know no cell, call one through a pointer, and trust their arguments: `workspace` checks those.
"""

import numba
from numba import types

from fewfire.engine.cpu import jobs
from fewfire.engine.cpu.kernels import backward, dropout, forward, tables
from fewfire.engine.cpu.kernels.language import signature_of

_FUNCTIONS = (
    tables.check_lists,
    tables.pack,
    forward.input_sums,
    forward.forward_steps,
    forward.collect_lists,
    backward.list_columns,
    backward.backward_steps,
    backward.backward_products,
    dropout.dropout_scale,
)


def kernel_modules() -> dict[str, tuple[str, str]]:
    """For each kernel, its LLVM IR and the name there of `void kernel(job, worker)`."""
    compiled = {
        function.__name__: numba.cfunc(
            types.void(*signature_of(function)), error_model="numpy", boundscheck=False, _nrt=False
        )(function)
        for function in _FUNCTIONS
    }
    return {name: (compiled[name].inspect_llvm(), compiled[name].native_name) for name in jobs.KERNELS}
