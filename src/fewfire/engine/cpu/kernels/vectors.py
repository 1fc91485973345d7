"""Explicit float32 vectors for Numba. LLVM splits each into the registers that the processor has."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from fewfire.engine.cpu import ir_tools, machine
from fewfire.engine.cpu.ir_tools import F32, I8, I32, I64, shuffle
from fewfire.engine.cpu.kernels.language import operation


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"fewfire.Vector({lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(F32, kind.lanes))


@operation(operator.add, Vector, Vector, returns=lambda a, _: a)
def _add(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.fadd(*args)


@intrinsic(prefer_literal=True)
def zeros(_: Any, lanes: Any) -> Any:
    return Vector(lanes.literal_value)(lanes), lambda *_: ir.VectorType(F32, lanes.literal_value)(None)


@intrinsic(prefer_literal=True)
def load(_: Any, pointer: Any, lanes: Any) -> Any:
    kind = ir.VectorType(F32, lanes.literal_value)
    return Vector(kind.count)(pointer, lanes), lambda c, builder, s, args: ir_tools.load(
        builder, args[0], kind
    )


@intrinsic(prefer_literal=True)
def load_first(_: Any, pointer: Any, lanes: Any, count: Any) -> Any:
    """Reads at most `count` lanes; the others are zero."""
    kind = ir.VectorType(F32, lanes.literal_value)

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return ir_tools.load(builder, args[0], kind, ir_tools.first_lanes(builder, args[2], kind.count))

    return Vector(kind.count)(pointer, lanes, types.int64), code


@intrinsic
def store(_: Any, pointer: Any, vector: Any) -> Any:
    return types.none(pointer, vector), lambda c, builder, s, args: ir_tools.store(builder, *args)


@intrinsic
def store_first(_: Any, pointer: Any, vector: Any, count: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        ir_tools.store(builder, args[0], args[1], ir_tools.first_lanes(builder, args[2], vector.lanes))

    return types.none(pointer, vector, types.int64), code


@intrinsic
def fma(_: Any, factor: Any, vector: Any, total: Any) -> Any:
    """factor * vector + total, where the factor is a float."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = ir_tools.splat(builder, args[0], vector.lanes)
        return ir_tools.vector_intrinsic(builder, "fmuladd", first, args[1], args[2])

    return vector(factor, vector, total), code


def _exchange(builder: Any, a: Any, b: Any, distance: int) -> tuple[Any, Any]:
    """Swaps a's lanes that have the bit `distance` set with b's that do not."""
    n = a.type.count
    low = [n + i - distance if i & distance else i for i in range(n)]
    return shuffle(builder, a, b, low), shuffle(builder, a, b, [lane + distance for lane in low])


def _piece(builder: Any, vector: Any, start: int, lanes: int) -> Any:
    return shuffle(builder, vector, vector, [*range(start, start + lanes)])


def _fold(builder: Any, vector: Any) -> Any:
    half = vector.type.count // 2
    return builder.fadd(_piece(builder, vector, 0, half), _piece(builder, vector, half, half))


@intrinsic
def fold(_: Any, vector: Any) -> Any:
    """The sum of the two halves."""
    return Vector(vector.lanes // 2)(vector), lambda c, builder, s, args: _fold(builder, args[0])


@intrinsic
def dot(_: Any, a: Any, b: Any) -> Any:
    """One register's lanes, which add up to the dot product."""
    lanes = machine.host().lanes

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first, *rest = ([_piece(builder, vector, k, 16) for vector in args] for k in range(0, a.lanes, 16))
        total = builder.fmul(*first)
        for factors in rest:
            total = ir_tools.vector_intrinsic(builder, "fmuladd", *factors, total)
        return total if lanes == 16 else _fold(builder, total)

    return Vector(lanes)(a, b), code


@intrinsic
def half_totals(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Eight lanes, of which k and k + 4 add up to the sum of the k-th vector. It shuffles within 128 bits."""
    n = a.lanes

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def merge(x: Any, y: Any, *, lanes: list[int]) -> Any:
            low = [start + lane for start in range(0, n, 4) for lane in lanes]
            return builder.fadd(
                shuffle(builder, x, y, low), shuffle(builder, x, y, [lane + 2 for lane in low])
            )

        pairs = [merge(*pair, lanes=[0, n, 1, n + 1]) for pair in (args[:2], args[2:])]
        totals = merge(*pairs, lanes=[0, 1, n, n + 1])
        return totals if n == 8 else _fold(builder, totals)

    return Vector(8)(a, b, c, d), code


@intrinsic
def transpose8(_: Any, target: Any, target_stride: Any, source: Any, source_stride: Any) -> Any:
    """Copies an 8 x 8 block, transposed."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def row(base: Any, stride: Any, k: int) -> Any:
            return builder.gep(base, [builder.mul(stride, I64(4 * k))])

        rows = [ir_tools.load(builder, row(args[2], args[3], k), ir.VectorType(F32, 8)) for k in range(8)]
        for distance in (4, 2, 1):
            for k in (k for k in range(8) if not k & distance):
                rows[k], rows[k + distance] = _exchange(builder, rows[k], rows[k + distance], distance)
        for k, vector in enumerate(rows):
            ir_tools.store(builder, row(args[0], args[1], k), vector)

    return types.none(target, types.int64, source, types.int64), code


def _lane_order(builder: Any, bits: Any) -> Any:
    """The numbers of eight lanes, with those that `bits` selects first."""
    orders = builder.module.globals.get("fewfire_lane_orders")
    if orders is None:
        table = bytearray(lane for k in range(256) for lane in sorted(range(8), key=lambda i: not k >> i & 1))
        orders = ir.GlobalVariable(builder.module, ir.ArrayType(I8, len(table)), "fewfire_lane_orders")
        orders.initializer, orders.global_constant = orders.value_type(table), True
        orders.linkage = "linkonce_odr"
    row = builder.gep(orders, [I64(0), builder.mul(builder.zext(bits, I64), I64(8))])
    narrow = builder.load(builder.bitcast(row, ir.VectorType(I8, 8).as_pointer()), align=1)
    return builder.zext(narrow, ir.VectorType(I32, 8))


def _permute(builder: Any, vector: Any, order: Any) -> Any:
    moved = vector
    for k in range(8):  # LLVM makes one permutation of this, where the processor has one.
        lane = builder.extract_element(vector, builder.extract_element(order, I32(k)))
        moved = builder.insert_element(moved, lane, I32(k))
    return moved


@intrinsic
def append_listed(_: Any, indices: Any, values: Any, row: Any, unit: Any, listed: Any) -> Any:
    """Appends those of eight units of a dense row whose bits are set. Writes up to eight entries."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        dense = ir_tools.load(
            builder, builder.gep(args[2], [builder.shl(args[3], I64(2))]), ir.VectorType(F32, 8)
        )
        bits = ir_tools.load(builder, builder.gep(args[4], [builder.lshr(args[3], I64(3))]), I8)
        order = _lane_order(builder, bits)
        ir_tools.store(
            builder, args[0], builder.add(order, ir_tools.splat(builder, builder.trunc(args[3], I32), 8))
        )
        ir_tools.store(builder, args[1], _permute(builder, dense, order))
        return builder.ctpop(builder.zext(bits, I64))

    return types.int64(indices, values, row, types.int64, listed), code


@intrinsic
def append_nonzeros(_: Any, indices: Any, values: Any, eight_indices: Any, eight_values: Any) -> Any:
    """Appends the non-zeros among eight entries, and returns a bit for each. Writes up to eight."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_unordered("!=", args[3], args[3].type(None)), I8)
        order = _lane_order(builder, bits)
        for out, vector in zip(args[:2], args[2:], strict=True):
            ir_tools.store(builder, out, _permute(builder, vector, order))
        return builder.zext(bits, I64)

    return types.int64(indices, values, eight_indices, eight_values), code
