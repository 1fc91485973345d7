"""Explicit vectors for kernels. One of many lanes is a row of the processor's registers.

Arithmetic operators work on them, and a comparison gives an integer with a bit for each lane.
"""

import functools
from typing import Any

from llvmlite import ir

from fewfire.engine.cpu.compiler import ir_tools
from fewfire.engine.cpu.compiler.arithmetic import Code
from fewfire.engine.cpu.compiler.ir_tools import BIT, F32, I8, I32, shuffle
from fewfire.engine.cpu.compiler.language import Pointer, Vector, intrinsic


@intrinsic
def lanes(code: Code) -> int:
    """Of a register: 16 with AVX-512, and 8 elsewhere."""
    return code.lanes


@intrinsic
def filled(code: Code, size: int, value: Any) -> Vector:
    each = min(size, code.lanes)
    return Vector((code.convert(value, ir.VectorType(F32, each)),) * (size // each))


@intrinsic
def same_integer(code: Code, value: Any) -> Vector:
    return Vector((code.convert(value, ir.VectorType(I32, code.lanes)),))


@intrinsic
def counting(code: Code, first: Any) -> Vector:
    """A register of the integers from `first` on."""
    kind = ir.VectorType(I32, code.lanes)
    return Vector((code.builder.add(code.convert(first, kind), ir.Constant(kind, list(range(code.lanes)))),))


def _places(code: Code, pointer: Pointer, size: int, count: Any) -> list[tuple[Any, Any]]:
    """The address and the mask of each register."""
    b, each = code.builder, min(size, code.lanes)
    return [
        (
            code.advance(pointer, first).address,
            None if count is None else ir_tools.first_lanes(b, code.integer(count), each, first),
        )
        for first in range(0, size, each)
    ]


@intrinsic
def load(code: Code, pointer: Pointer, size: int, count: Any = None) -> Vector:
    """With a `count`, it reads only so many lanes, and the others are zero."""
    kind = ir.VectorType(pointer.element, min(size, code.lanes))
    places = _places(code, pointer, size, count)
    return Vector(tuple(ir_tools.load(code.builder, address, kind, mask) for address, mask in places))


@intrinsic
def store(code: Code, pointer: Pointer, vector: Vector, count: Any = None) -> None:
    places = _places(code, pointer, sum(each.type.count for each in vector.registers), count)
    for (address, mask), register in zip(places, vector.registers, strict=True):
        ir_tools.store(code.builder, address, register, mask)


@intrinsic
def load_bits(code: Code, bits: Pointer, unit: Any) -> Any:
    """From a row with a bit for each unit, those of a register's worth of units."""
    address = code.advance(bits, code.builder.lshr(unit, unit.type(3))).address
    return code.integer(ir_tools.load(code.builder, address, ir.IntType(code.lanes)))


def _mask(code: Code, bits: Any) -> Any:
    return code.builder.bitcast(code.convert(bits, ir.IntType(code.lanes)), ir.VectorType(BIT, code.lanes))


@intrinsic
def where(code: Code, bits: Any, yes: Vector, no: Any) -> Vector:
    [register] = yes.registers
    other = no.registers[0] if isinstance(no, Vector) else code.convert(no, register.type)
    return Vector((code.builder.select(_mask(code, bits), register, other),))


@intrinsic
def fma(code: Code, factor: Any, vector: Vector, total: Vector) -> Vector:
    """factor * vector + total, where the factor is one float."""
    multiply_add = functools.partial(ir_tools.vector_intrinsic, code.builder, "fmuladd")
    factors = [code.convert(factor, vector.registers[0].type)] * len(vector.registers)
    return Vector(tuple(map(multiply_add, factors, vector.registers, total.registers)))


@intrinsic
def dot(code: Code, a: Vector, b: Vector) -> Vector:
    """One register, whose lanes add up to the dot product."""
    first, *rest = zip(a.registers, b.registers, strict=True)
    total = code.builder.fmul(*first)
    for factors in rest:
        total = ir_tools.vector_intrinsic(code.builder, "fmuladd", *factors, total)
    return Vector((total,))


@intrinsic
def totals(code: Code, *four: Vector) -> Vector:
    """The sum of the lanes of each of four registers. Together they take a third of the shuffles."""
    b, n = code.builder, code.lanes

    def merge(x: Any, y: Any, pattern: list[int]) -> Any:
        """These shuffles stay within 128 bits, which makes them the fast ones."""
        low = [start + lane for start in range(0, n, 4) for lane in pattern]
        return b.fadd(shuffle(b, x, y, low), shuffle(b, x, y, [lane + 2 for lane in low]))

    w, x, y, z = (each.registers[0] for each in four)
    total = merge(merge(w, x, [0, n, 1, n + 1]), merge(y, z, [0, n, 1, n + 1]), [0, 1, n, n + 1])
    while (half := total.type.count // 2) >= 4:
        total = b.fadd(*(shuffle(b, total, total, [*range(k, k + half)]) for k in (0, half)))
    return Vector((total,))


@intrinsic
def transpose_square(code: Code, target: Pointer, target_stride: Any, source: Pointer, stride: Any) -> None:
    """Copies a block of as many rows and columns as a register has lanes, transposed."""
    b, n = code.builder, code.lanes

    def row(base: Pointer, stride: Any, k: int) -> Any:
        return code.advance(base, b.mul(code.integer(stride), code.integer(k))).address

    rows = [ir_tools.load(b, row(source, stride, k), ir.VectorType(F32, n)) for k in range(n)]
    # Each pass swaps the two off-diagonal quarters of every block of twice this size.
    for size in (8, 4, 2, 1)[n == 8 :]:
        low = [n + lane - size if lane & size else lane for lane in range(n)]
        for k in (k for k in range(n) if not k & size):
            pair = rows[k], rows[k + size]
            rows[k], rows[k + size] = shuffle(b, *pair, low), shuffle(b, *pair, [lane + size for lane in low])
    for k, register in enumerate(rows):
        ir_tools.store(b, row(target, target_stride, k), register)


@intrinsic
def selected(code: Code, vector: Vector, bits: Any) -> Vector:
    """The lanes whose bits are set, moved to the front. The others hold zeros or what was not selected."""
    b, [register] = code.builder, vector.registers
    if code.lanes == 16:
        name = f"llvm.x86.avx512.mask.compress.{ir_tools.suffix(register.type)}"
        return Vector(
            (ir_tools.declare(b, name, register.type, register, register.type(None), _mask(code, bits)),)
        )
    # Without an instruction for it, a table gives the order of the lanes for each pattern of bits.
    orders = b.module.globals.get("lane_orders")
    if orders is None:
        table = bytearray(lane for k in range(256) for lane in sorted(range(8), key=lambda i: not k >> i & 1))
        orders = ir.GlobalVariable(b.module, ir.ArrayType(I8, len(table)), "lane_orders")
        orders.initializer, orders.global_constant = orders.value_type(table), True
    row = b.gep(orders, [bits.type(0), b.shl(b.and_(bits, bits.type(255)), bits.type(3))])
    order = b.zext(b.load(b.bitcast(row, ir.VectorType(I8, 8).as_pointer()), align=1), ir.VectorType(I32, 8))
    moved = register
    for k in range(8):  # LLVM makes one permutation of this, where the processor has one.
        moved = b.insert_element(moved, b.extract_element(register, b.extract_element(order, I32(k))), I32(k))
    return Vector((moved,))


@intrinsic
def total(code: Code, vector: Vector) -> Any:
    """The sum of the lanes of one register."""
    b, [register] = code.builder, vector.registers
    while (half := register.type.count // 2) >= 1:
        register = b.fadd(*(shuffle(b, register, register, [*range(k, k + half)]) for k in (0, half)))
    return b.extract_element(register, I32(0))


@intrinsic
def gathered(code: Code, floats: Pointer, places: Pointer, size: int) -> Vector:
    """One register of short vectors, each from its own place. A gather instruction is often slower."""
    b, kind = code.builder, ir.VectorType(F32, size)
    starts = [code.advance(floats, code.item(places, k)) for k in range(code.lanes // size)]
    parts = [ir_tools.load(b, start.address, kind) for start in starts]
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [shuffle(b, low, high, [*range(2 * low.type.count)]) for low, high in pairs]
    return Vector(tuple(parts))


@intrinsic
def truncated(code: Code, vector: Vector) -> Vector:
    """The integers of one register of floats, which must be in their range."""
    return Vector((code.builder.fptosi(vector.registers[0], ir.VectorType(I32, code.lanes)),))


@intrinsic
def as_floats(code: Code, vector: Vector) -> Vector:
    return Vector((code.builder.sitofp(vector.registers[0], ir.VectorType(F32, code.lanes)),))
