"""Python's operators on the values of a kernel, as LLVM IR."""

import ast
import operator
from typing import Any

from llvmlite import ir

from fewfire.engine.cpu.compiler import ir_tools
from fewfire.engine.cpu.compiler.ir_tools import ADDRESS, BIT, F32, I32, I64
from fewfire.engine.cpu.compiler.language import Pointer, Vector, fields, pointed_at, size_of

# For each operator: Python's, for constants, and LLVM's for integers and for floats. Kernels divide and
# shift only what is not negative, so these are the unsigned instructions, which are the cheaper ones.
_ARITHMETIC = {
    ast.Add: (operator.add, "add", "fadd"),
    ast.Sub: (operator.sub, "sub", "fsub"),
    ast.Mult: (operator.mul, "mul", "fmul"),
    ast.Div: (operator.truediv, None, "fdiv"),
    ast.FloorDiv: (operator.floordiv, "udiv", None),
    ast.Mod: (operator.mod, "urem", None),
    ast.BitAnd: (operator.and_, "and_", None),
    ast.BitOr: (operator.or_, "or_", None),
    ast.BitXor: (operator.xor, "xor", None),
    ast.LShift: (operator.lshift, "shl", None),
    ast.RShift: (operator.rshift, "lshr", None),
}
_COMPARISONS = {
    ast.Lt: (operator.lt, "<"),
    ast.LtE: (operator.le, "<="),
    ast.Gt: (operator.gt, ">"),
    ast.GtE: (operator.ge, ">="),
    ast.Eq: (operator.eq, "=="),
    ast.NotEq: (operator.ne, "!="),
    ast.Is: (operator.is_, None),
    ast.IsNot: (operator.is_not, None),
}


def is_constant(value: Any) -> bool:
    """Whether it is known while compiling. Python then does the arithmetic, and takes the branches."""
    return not isinstance(value, ir.Value | Pointer | Vector)


class Code:
    """A place in an LLVM function, at which operations are written."""

    def __init__(self, builder: Any, lanes: int) -> None:
        self.builder, self.lanes = builder, lanes

    def convert(self, value: Any, kind: Any) -> Any:
        b = self.builder
        if isinstance(kind, ir.VectorType):
            return ir_tools.splat(b, self.convert(value, kind.element), kind.count)
        if is_constant(value):
            return kind(float(value) if kind == F32 else int(value))
        if value.type == kind:
            return value
        if kind == F32:
            return b.sitofp(self.integer(value), F32)
        if value.type.width > kind.width:
            return b.trunc(value, kind)
        return b.sext(value, kind) if value.type == I32 else b.zext(value, kind)

    def integer(self, value: Any) -> Any:
        return self.convert(value, I64)

    def truth(self, value: Any) -> Any:
        if isinstance(value, Pointer):
            return self.builder.icmp_unsigned("!=", value.address, ADDRESS(None))
        if is_constant(value):
            return bool(value)
        return value if value.type == BIT else self.compare(ast.NotEq, value, 0)

    def binary(self, kind: Any, left: Any, right: Any) -> Any:
        in_python, for_integers, for_floats = _ARITHMETIC[kind]
        if is_constant(left) and is_constant(right):
            return in_python(left, right)
        if isinstance(right, Pointer):  # Their distance, in elements.
            to, start = (self.builder.ptrtoint(each.address, I64) for each in (left, right))
            return self.builder.sdiv(self.builder.sub(to, start), I64(size_of(right.element)))
        if isinstance(left, Pointer):
            return self.advance(left, right if kind is ast.Add else self.binary(kind, 0, right))
        is_float, pairs = self._operands(left, right)
        results = [
            getattr(self.builder, str(for_floats if is_float else for_integers))(*pair) for pair in pairs
        ]
        return Vector(tuple(results)) if isinstance(results[0].type, ir.VectorType) else results[0]

    def compare(self, kind: Any, left: Any, right: Any) -> Any:
        """Vectors give an integer with a bit for each lane. Their integers are unsigned."""
        in_python, symbol = _COMPARISONS[kind]
        if symbol is None or (is_constant(left) and is_constant(right)):
            return in_python(left, right)
        b = self.builder
        is_float, [pair] = self._operands(left, right)
        is_vector = isinstance(pair[0].type, ir.VectorType)
        if is_float:
            result = (b.fcmp_unordered if symbol == "!=" else b.fcmp_ordered)(symbol, *pair)
        else:
            result = (b.icmp_unsigned if is_vector else b.icmp_signed)(symbol, *pair)
        return self.integer(b.bitcast(result, ir.IntType(result.type.count))) if is_vector else result

    def _operands(self, *both: Any) -> tuple[bool, list[tuple[Any, ...]]]:
        """Whether they are floats, and the pairs of values of one type that the operation takes."""
        if vector := next((each for each in both if isinstance(each, Vector)), None):
            kind, count = vector.registers[0].type, len(vector.registers)
            sides = [x.registers if isinstance(x, Vector) else [self.convert(x, kind)] * count for x in both]
            return kind.element == F32, list(zip(*sides, strict=True))
        is_float = any(isinstance(each, float) or getattr(each, "type", None) == F32 for each in both)
        return is_float, [tuple(self.convert(each, F32 if is_float else I64) for each in both)]

    def advance(self, pointer: Pointer, count: Any, size: int | None = None) -> Pointer:
        offset = self.integer(self.binary(ast.Mult, count, size or size_of(pointer.element)))
        return Pointer(self.builder.gep(pointer.address, [offset]), pointer.element)

    def item(self, pointer: Pointer | tuple[Any, ...], index: Any) -> Any:
        if isinstance(pointer, tuple):
            return pointer[index]
        place = self.advance(pointer, index)
        if hasattr(pointer.element, "_fields"):
            return place
        value = ir_tools.load(self.builder, place.address, pointer.element)
        return value if pointer.element == F32 else self.integer(value)

    def set_item(self, pointer: Pointer, index: Any, value: Any) -> None:
        ir_tools.store(
            self.builder, self.advance(pointer, index).address, self.convert(value, pointer.element)
        )

    def field(self, structure: Pointer, name: str) -> Any:
        b = self.builder
        offset, annotation = fields(structure.element)[name]
        address, element = self.advance(structure, offset, 1).address, pointed_at(annotation)
        if hasattr(annotation, "_fields"):
            return Pointer(address, annotation)
        value = b.load(b.bitcast(address, (I64 if element is None else ADDRESS).as_pointer()))
        # No store of the kernel's can change it, so LLVM may keep it in a register throughout a loop.
        value.set_metadata("invariant.load", b.module.add_metadata([]))
        return value if element is None else Pointer(value, element)

    def call(self, function: Pointer, *arguments: Any) -> None:
        values = [each.address if isinstance(each, Pointer) else self.integer(each) for each in arguments]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        self.builder.call(self.builder.bitcast(function.address, kind.as_pointer()), values)
