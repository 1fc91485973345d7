"""exp, log, sin, cos, tanh and sigmoid on float32 vectors, each within 4 units in the last place, and noise.

exp saturates early: to 0 below -86.5, where the true value is under 3e-38. sin and cos keep that accuracy up
to a million, and beyond it stay within [-1, 1] and within 1e-16 of their argument's size.
"""

import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from fewfire.engine.cpu.compiler.ir_tools import BIT, F32, I32, I64, vector_intrinsic

_LN2_HIGH = 0.693359375  # Few enough bits that n times it is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # Adding it rounds to an integer, which lands in the low bits.
_DOUBLE_ROUNDER = 1.5 * 2**52
_PI_HIGH = round(math.pi * 2**26) / 2**26  # Likewise exact, for n up to 2^24.
_PI_LOW = (math.pi - _PI_HIGH) + math.sin(math.pi)  # The sine is what a double's pi lacks.


class VectorMath:
    def __init__(self, builder: Any, lanes: int) -> None:
        self.builder = builder
        self.floats, self.ints = ir.VectorType(F32, lanes), ir.VectorType(I32, lanes)

    def number(self, value: float) -> Any:
        return ir.Constant(self.floats, [value] * self.floats.count)

    def _integer(self, value: int) -> Any:
        return ir.Constant(self.ints, [value] * self.ints.count)

    def _fma(self, *args: Any) -> Any:
        operands = [self.number(arg) if isinstance(arg, float) else arg for arg in args]
        return vector_intrinsic(self.builder, "fmuladd", *operands)

    def _polynomial(self, x: Any, coefficients: Sequence[float]) -> Any:
        total = self.number(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = self._fma(total, x, coefficient)
        return total

    def _replace(self, x: Any, compare: str, limit: float, value: float, otherwise: Any) -> Any:
        """`value` where x compares so with the limit, which NaN never does."""
        beyond = self.builder.fcmp_ordered(compare, x, self.number(limit))
        return self.builder.select(beyond, self.number(value), otherwise)

    def _clamp(self, x: Any, low: float, high: float) -> Any:
        x = self._replace(x, "<", low, low, x)
        return self._replace(x, ">", high, high, x)

    def _split_exp(self, x: Any, shift: int = 0) -> tuple[Any, Any]:
        """(2^(n + shift), q) such that e^x = 2^n (1 + q)."""
        b = self.builder
        rounded = self._fma(x, 1 / math.log(2), _ROUNDER)
        n = b.fsub(rounded, self.number(_ROUNDER))
        r = self._fma(n, -_LN2_LOW, self._fma(n, -_LN2_HIGH, x))
        q = self._fma(b.fmul(r, r), self._polynomial(r, [1 / math.factorial(k) for k in range(2, 8)]), r)
        exponent = b.add(b.bitcast(rounded, self.ints), self._integer(127 + shift))
        return b.bitcast(b.shl(exponent, self._integer(23)), self.floats), q

    def exp(self, x: Any) -> Any:
        half_scale, q = self._split_exp(self._clamp(x, -86.5, 89.0), shift=-1)  # 2^128 itself would overflow.
        # The sum comes first. Without fused multiply-adds, a tiny scale times q would be flushed to zero.
        return self._replace(x, "<", -86.5, 0.0, self.builder.fmul(half_scale, self._fma(q, 2.0, 2.0)))

    def sigmoid(self, x: Any) -> Any:
        scale, q = self._split_exp(self._clamp(self.builder.fneg(x), -30.0, 88.0))
        one = self.number(1.0)
        return self.builder.fdiv(one, self.builder.fadd(one, self._fma(scale, q, scale)))

    def tanh(self, x: Any) -> Any:
        b = self.builder
        size = vector_intrinsic(b, "fabs", x)
        size = self._replace(size, ">", 10.0, 10.0, size)
        scale, q = self._split_exp(b.fadd(size, size))
        expm1 = self._fma(scale, q, b.fsub(scale, self.number(1.0)))  # Keeps its precision near zero.
        return vector_intrinsic(b, "copysign", b.fdiv(expm1, b.fadd(expm1, self.number(2.0))), x)

    def sin(self, x: Any, half_turns: float = 0.0) -> Any:
        """sin(x + half_turns pi) = +-sin(r), where r is what lies beyond the nearest multiple of pi."""
        b, lanes = self.builder, self.floats.count
        doubles = ir.VectorType(ir.DoubleType(), lanes)

        def double(value: float) -> Any:
            return ir.Constant(doubles, [value] * lanes)

        # A phase that has grown for many steps leaves few of a float's bits to r, so this takes doubles.
        wide = b.fpext(x, doubles)
        turns = b.fadd(b.fmul(wide, double(1 / math.pi)), double(half_turns))
        rounded = b.fadd(turns, double(_DOUBLE_ROUNDER))
        n = b.fsub(b.fsub(rounded, double(_DOUBLE_ROUNDER)), double(half_turns))
        r = b.fsub(b.fsub(wide, b.fmul(n, double(_PI_HIGH))), b.fmul(n, double(_PI_LOW)))
        r = self._clamp(b.fptrunc(r, self.floats), -1.625, 1.625)
        square, series = b.fmul(r, r), [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 7)]
        sine = self._clamp(self._fma(b.fmul(r, square), self._polynomial(square, series), r), -1.0, 1.0)
        odd = b.trunc(b.bitcast(rounded, ir.VectorType(I64, lanes)), ir.VectorType(BIT, lanes))
        return b.select(odd, b.fneg(sine), sine)

    def cos(self, x: Any) -> Any:
        return self.sin(x, half_turns=0.5)

    def uniform(self, *operands: Any) -> Any:
        """`noise.draw_keys`, whose sums and products wrap at 32 bits as these do."""
        b, integer = self.builder, self._integer
        low, high, unit, draw = (b.fptosi(operand, self.ints) for operand in operands)

        def mix(x: Any) -> Any:
            x = b.mul(b.xor(x, b.lshr(x, integer(16))), integer(0x21F0AAAD))
            x = b.mul(b.xor(x, b.lshr(x, integer(15))), integer(0x735A2D97))
            return b.xor(x, b.lshr(x, integer(15)))

        first = mix(b.add(low, b.shl(draw, integer(24))))
        keys = mix(b.add(mix(b.add(mix(b.add(first, high)), b.mul(unit, integer(0x61C88647)))), first))
        return b.fmul(b.sitofp(b.lshr(keys, integer(8)), self.floats), self.number(2.0**-24))

    def log(self, x: Any) -> Any:
        b = self.builder
        # x = 2^n m with m from sqrt(1/2) to sqrt(2), and log m = 2 atanh((m - 1) / (m + 1)).
        bits = b.bitcast(x, self.ints)
        n = b.ashr(b.sub(bits, self._integer(0x3F3504F3)), self._integer(23))
        m = b.bitcast(b.sub(bits, b.shl(n, self._integer(23))), self.floats)
        s = b.fdiv(b.fsub(m, self.number(1.0)), b.fadd(m, self.number(1.0)))
        log_m = b.fmul(s, self._polynomial(b.fmul(s, s), [2 / k for k in (1, 3, 5, 7, 9)]))
        n = b.sitofp(n, self.floats)
        result = self._fma(n, _LN2_HIGH, self._fma(n, _LN2_LOW, log_m))
        result = self._replace(x, "==", math.inf, math.inf, self._replace(x, "==", 0.0, -math.inf, result))
        return b.select(b.fcmp_unordered("<", x, self.number(0.0)), self.number(math.nan), result)
