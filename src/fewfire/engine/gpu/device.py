"""Launches kernels, on a GPU or in Triton's interpreter."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from fewfire.events import Events

# Without fusion, a cell rounds alike whether or not it saves for a backward pass, so recomputing a span
# flips no spike. One stage keeps the compiler from moving a load ahead of the barrier that guards it.
# The hash of `draws` overflows on purpose.
OPTIONS = {"enable_fp_fusion": False, "num_stages": 1, "sanitize_overflow": False}


def check(operands: Sequence[Events | Tensor]) -> None:
    where = operands[0].device
    for operand in operands:
        if operand.dtype != torch.float32 or operand.device != where:
            raise TypeError(
                f"the triton backend expected torch.float32 on {where}, "
                f"got {operand.dtype} on {operand.device}"
            )
    # Triton's own functions are built for the compiler or for the interpreter when it is imported.
    interpreted = not isinstance(tl.sum, triton.JITFunction)
    if interpreted != triton.knobs.runtime.interpret:
        raise RuntimeError("TRITON_INTERPRET changed after Triton was imported; set it before Python starts")
    if where.type != "cuda" and not (interpreted and where.type == "cpu"):
        raise TypeError(
            f"the triton backend expected tensors on a CUDA device, got them on {where}. "
            "TRITON_INTERPRET=1 runs it on the CPU, very slowly, for tests"
        )


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """The first argument is a tensor on the device. Tensors that the kernel writes must be contiguous."""
    if 0 in grid:
        return
    arguments = tuple(each.contiguous() if isinstance(each, Tensor) else each for each in arguments)
    # The interpreter computes masked lanes with NumPy, which would warn about them.
    with torch.cuda.device_of(arguments[0]) if arguments[0].is_cuda else np.errstate(all="ignore"):
        kernel[grid](*arguments, **constants, **OPTIONS)
