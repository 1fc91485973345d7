"""The types and built-in functions of kernels, which are Python functions that `translate` compiles.

A kernel computes with 64-bit integers, 32-bit floats, raw pointers and the `vectors`. Its arguments are
structures: named tuples whose fields are each one 64-bit word, or another structure.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from llvmlite import ir

from fewfire.engine.cpu.compiler import ir_tools
from fewfire.engine.cpu.compiler.ir_tools import ADDRESS, F32, I8, I32, I64

# Pointers support `p[i]`, `p[i] = x`, `p + i`, `p - q` and `if p`. One to structures is `Annotated[Any,
# Structure]`.
Floats = Annotated[Any, F32]
Ints = Annotated[Any, I32]
Shorts = Annotated[Any, ir.IntType(16)]  # Unsigned.
Longs = Annotated[Any, I64]
Bytes = Annotated[Any, I8]
Function = Bytes  # A pointer can be called, with pointers and integers.


@dataclass(frozen=True)
class Pointer:
    address: Any
    element: Any  # An LLVM type, or a structure's class.


@dataclass(frozen=True)
class Vector:
    registers: tuple[Any, ...]


@dataclass(frozen=True)
class Intrinsic:
    write: Callable[..., Any]


def intrinsic(write: Callable[..., Any]) -> Any:
    """A function for kernels to call, which is given the `translate.Code` and writes its own IR."""
    return Intrinsic(write)


def pointed_at(annotation: Any) -> Any:
    """The element of a pointer type. None for an integer or a structure."""
    return get_args(annotation)[1] if get_origin(annotation) is Annotated else None


@functools.cache
def fields(structure: Any) -> dict[str, tuple[int, Any]]:
    """The offset in bytes and the annotation of each field."""
    found, offset = {}, 0
    for name, annotation in get_type_hints(structure, include_extras=True).items():
        found[name] = offset, annotation
        offset += size_of(annotation) if hasattr(annotation, "_fields") else 8
    return found


def size_of(element: Any) -> int:
    if not hasattr(element, "_fields"):
        return 4 if element == F32 else element.width // 8
    offset, last = list(fields(element).values())[-1]
    return offset + (size_of(last) if hasattr(last, "_fields") else 8)


@intrinsic
def cast(code: Any, pointer: Pointer, kind: Any) -> Pointer:
    return Pointer(pointer.address, pointed_at(kind))


@intrinsic
def in_a_register(code: Any, pointer: Pointer) -> Pointer:
    """Keeps LLVM from folding the pointer's sum into each access, which Intel's cores split in two again."""
    kind = ir.FunctionType(ADDRESS, [ADDRESS])
    return Pointer(code.builder.asm(kind, "", "=r,0", [pointer.address], side_effect=False), pointer.element)


@intrinsic
def write_field(code: Any, structure: Pointer, name: str, value: Any) -> None:
    """Fields are otherwise taken to be constant, so a kernel must not read one that it writes."""
    place = code.advance(structure, fields(structure.element)[name][0], size=1)
    code.builder.store(code.integer(value), _word(code, place))


@intrinsic
def count_bits(code: Any, number: Any) -> Any:
    return code.builder.ctpop(number)


@intrinsic
def prefetch(code: Any, pointer: Pointer) -> None:
    ir_tools.prefetch(code.builder, pointer.address)


@intrinsic
def atomic_add(code: Any, counter: Pointer, amount: Any) -> Any:
    """Returns the number before. A thread that reads the sum also sees all that this one wrote earlier."""
    return code.builder.atomic_rmw("add", _word(code, counter), code.integer(amount), "release")


@intrinsic
def atomic_read(code: Any, counter: Pointer) -> Any:
    return code.builder.load_atomic(_word(code, counter), "acquire", 8)


@intrinsic
def atomic_replace(code: Any, counter: Pointer, old: Any, new: Any) -> Any:
    """Whether the counter held `old`, and so now holds `new`."""
    return code.builder.extract_value(code.builder.cmpxchg(_word(code, counter), old, new, "acquire"), 1)


def _word(code: Any, pointer: Pointer) -> Any:
    return code.builder.bitcast(pointer.address, I64.as_pointer())
