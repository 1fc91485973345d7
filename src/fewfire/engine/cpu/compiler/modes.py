"""Makes a thread flush denormal floats to zero while it runs kernels.

Decaying potentials reach denormals, with which a processor can be a hundred times slower.
"""

from typing import Any

from llvmlite import ir

from fewfire.engine.cpu.compiler.arithmetic import Code
from fewfire.engine.cpu.compiler.ir_tools import I32, I64, declare
from fewfire.engine.cpu.compiler.language import intrinsic

_X86_FLUSH = 0x8040  # In MXCSR: flush results to zero, and read denormal operands as zero.
_ARM_FLUSH = 1 << 24  # In FPCR.


@intrinsic
def flush_denormals(code: Code) -> Any:
    """Returns the mode before, for `restore_denormals`."""
    b = code.builder
    if b.module.triple.startswith("x86"):
        place = b.alloca(I32)
        declare(b, "llvm.x86.sse.stmxcsr", ir.VoidType(), place)
        before, flush = b.load(place), I32(_X86_FLUSH)
    elif b.module.triple.startswith(("aarch64", "arm64")):
        before, flush = declare(b, "llvm.aarch64.get.fpcr", I64), I64(_ARM_FLUSH)
    else:
        return None
    restore_denormals.write(code, b.or_(before, flush))
    return before


@intrinsic
def restore_denormals(code: Code, mode: Any) -> None:
    b = code.builder
    if b.module.triple.startswith("x86"):
        b.store(mode, place := b.alloca(I32))
        declare(b, "llvm.x86.sse.ldmxcsr", ir.VoidType(), place)
    elif mode is not None:
        declare(b, "llvm.aarch64.set.fpcr", ir.VoidType(), mode)
