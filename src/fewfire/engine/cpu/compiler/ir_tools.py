"""Small helpers for writing LLVM IR."""

from typing import Any

from llvmlite import ir

F32, BIT, I8, I32, I64 = ir.FloatType(), ir.IntType(1), ir.IntType(8), ir.IntType(32), ir.IntType(64)
ADDRESS = I8.as_pointer()


def declare(builder: Any, name: str, returns: Any, *args: Any) -> Any:
    """Calls a function or intrinsic by name."""
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(returns, [arg.type for arg in args]), name)
    return builder.call(function, args)


def suffix(vector_type: Any) -> str:
    """How the names of intrinsics spell a vector of floats or integers."""
    return f"v{vector_type.count}{'f32' if vector_type.element == F32 else 'i32'}"


def vector_intrinsic(builder: Any, name: str, *args: Any) -> Any:
    return declare(builder, f"llvm.{name}.{suffix(args[0].type)}", args[0].type, *args)


def shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def splat(builder: Any, scalar: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), ir.Undefined), scalar, I32(0))
    return shuffle(builder, one, one, [0] * lanes)


def prefetch(builder: Any, address: Any) -> None:
    """Starts to load a line into the second-level cache. Any address is allowed."""
    declare(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))


def first_lanes(builder: Any, count: Any, lanes: int, first: int = 0) -> Any:
    """The mask of the lanes, numbered from `first`, that are below `count`."""
    numbers = ir.Constant(ir.VectorType(I32, lanes), list(range(first, first + lanes)))
    return builder.icmp_signed("<", numbers, splat(builder, builder.trunc(count, I32), lanes))


def load(builder: Any, address: Any, kind: Any, mask: Any = None) -> Any:
    """Reads a value at any alignment. Lanes outside the mask are not read, and are zero."""
    pointer = builder.bitcast(address, kind.as_pointer())
    _check_bounds(builder, address, kind, mask)
    if mask is None:
        return builder.load(pointer, align=1, typ=kind)
    return declare(builder, f"llvm.masked.load.{suffix(kind)}.p0", kind, pointer, I32(4), mask, kind(None))


def store(builder: Any, address: Any, value: Any, mask: Any = None) -> None:
    pointer = builder.bitcast(address, value.type.as_pointer())
    _check_bounds(builder, address, value.type, mask)
    if mask is None:
        builder.store(value, pointer, align=1)
    else:
        name = f"llvm.masked.store.{suffix(value.type)}.p0"
        declare(builder, name, ir.VoidType(), value, pointer, I32(4), mask)


def _check_bounds(builder: Any, address: Any, kind: Any, mask: Any) -> None:
    """In the debugging mode, every access first calls the function that `bounds` defines."""
    if not builder.module.checks_bounds:
        return
    if mask is not None:
        bits = ir.IntType(kind.count)
        size = builder.mul(builder.zext(builder.ctpop(builder.bitcast(mask, bits)), I64), I64(4))
    elif isinstance(kind, ir.VectorType):
        size = I64(4 * kind.count)
    else:
        size = I64(4 if kind == F32 else kind.width // 8)
    declare(builder, "fewfire_access", ir.VoidType(), builder.ptrtoint(address, I64), size)
