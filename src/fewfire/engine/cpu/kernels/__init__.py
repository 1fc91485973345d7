"""The shared time loop and the three products, in Numba. Imported only to compile them.

They know no cell, call one through a pointer, and trust their arguments: `workspace` checks those.
"""

import numba
from numba import types

from fewfire.engine.cpu import jobs
from fewfire.engine.cpu.kernels import backward, dropout, forward, gradients, queue, staging, tables
from fewfire.engine.cpu.kernels.language import signature_of


def kernel_modules() -> dict[str, tuple[str, str]]:
    """For each kernel, its LLVM IR and its name there."""
    compiled = {
        name: numba.cfunc(
            types.void(*signature_of(function)), error_model="numpy", boundscheck=False, _nrt=False
        )(function)
        for module in (queue, tables, forward, staging, backward, gradients, dropout)
        for name, function in vars(module).items()
        if name in jobs.ENTRIES + jobs.TASKS
    }
    return {name: (kernel.inspect_llvm(), kernel.native_name) for name, kernel in compiled.items()}
