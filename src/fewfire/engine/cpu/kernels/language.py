"""Teaches Numba raw pointers and the structures of `jobs`.

Unlike arrays these carry no reference counts and need no runtime, so the result can be stored as plain
machine code and loaded without Numba.
"""

import ctypes
import functools
import operator
from collections.abc import Callable
from typing import Any, get_type_hints

import numba
from llvmlite import binding, ir
from numba import types
from numba.core.imputils import lower_builtin, lower_getattr_generic
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global
from numba.extending import intrinsic, models, register_model

from fewfire.engine.cpu import ir_tools, jobs
from fewfire.engine.cpu.ir_tools import ADDRESS, I64

# Numba insists on linking its own copy of each function, which never runs, so any address will do.
binding.add_symbol("fewfire_access", 1)


class Pointer(types.Type):
    """Supports `p[i]`, `p[i] = x`, `p + i`, and `if p`."""

    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"fewfire.Pointer({element})")


class Structure(types.Type):
    """A pointer to a read-only structure. `s[i]` is one of several that lie in a row."""

    def __init__(self, layout: Any) -> None:
        self.layout = layout
        super().__init__(f"fewfire.{layout.__name__}")


@register_model(Pointer)
@register_model(Structure)
class _AddressModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ADDRESS)


_TYPES: dict[Any, Any] = {
    int: types.int64,
    bool: types.boolean,
    ctypes.c_int64: types.int64,
    jobs.Floats: Pointer(types.float32),
    jobs.Ints: Pointer(types.int32),
    jobs.Longs: Pointer(types.int64),
    jobs.Function: Pointer(types.uint8),
}


def _numba_type(kind: Any) -> Any:
    return _TYPES.get(kind) or Structure(getattr(kind, "item", kind))


def signature_of(function: Callable[..., Any]) -> tuple[Any, ...]:
    return tuple(_numba_type(kind) for name, kind in get_type_hints(function).items() if name != "return")


def helper(function: Callable[..., Any], inline: bool = False) -> Any:
    """Compiles a function for the types in its annotations, for kernels to call."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False, "forceinline": inline}
    return numba.njit([signature_of(function)], error_model="numpy", boundscheck=False, **options)(function)


inlined = functools.partial(helper, inline=True)


@infer_getattr
class _Fields(AttributeTemplate):
    key = Structure

    def generic_resolve(self, structure: Structure, name: str) -> Any:
        kind = dict(structure.layout._fields_).get(name)
        return kind and _numba_type(kind)


@lower_getattr_generic(Structure)
def _field(context: Any, builder: Any, structure: Structure, address: Any, name: str) -> Any:
    address = builder.gep(address, [I64(getattr(structure.layout, name).offset)])
    declared = dict(structure.layout._fields_)[name]
    kind = _TYPES.get(jobs.Function if hasattr(declared, "item") else declared)
    if kind is None:
        return address
    value = builder.load(builder.bitcast(address, context.get_value_type(kind).as_pointer()))
    value.set_metadata("invariant.load", builder.module.add_metadata([]))  # No store of ours can change it.
    return value


def operation(function: Any, *kinds: Any, returns: Callable[..., Any]) -> Callable[[Any], Any]:
    """Defines an operator on our types by its LLVM code. Quicker to compile than an overload."""

    class Template(AbstractTemplate):
        def generic(self, args: Any, _: Any) -> Any:
            if len(args) == len(kinds) and all(map(isinstance, args, kinds)):
                return returns(*args)(*(types.int64 if isinstance(a, types.Integer) else a for a in args))

    infer_global(function)(Template)
    return lower_builtin(function, *kinds)


@operation(operator.add, Pointer, types.Integer, returns=lambda pointer, _: pointer)
def _advance(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [builder.mul(args[1], I64(signature.args[0].element.bitwidth // 8))])


@operation(operator.getitem, Structure, types.Integer, returns=lambda structure, _: structure)
def _item(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [builder.mul(args[1], I64(ctypes.sizeof(signature.args[0].layout)))])


@operation(operator.getitem, Pointer, types.Integer, returns=lambda pointer, _: pointer.element)
def _get(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind = context.get_value_type(signature.return_type)
    return ir_tools.load(builder, _advance(context, builder, signature, args), kind)


@operation(operator.setitem, Pointer, types.Integer, types.Number, returns=lambda *_: types.none)
def _set(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    value = context.cast(builder, args[2], signature.args[2], signature.args[0].element)
    ir_tools.store(builder, _advance(context, builder, signature, args), value)
    return context.get_dummy_value()


@operation(bool, Pointer, returns=lambda _: types.boolean)
def _is_set(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.icmp_unsigned("!=", args[0], ADDRESS(None))


def _cast(kind: Any) -> Any:
    return intrinsic(lambda _, pointer: (_TYPES[kind](pointer), lambda c, b, s, args: args[0]))


as_floats, as_longs = _cast(jobs.Floats), _cast(jobs.Longs)


@intrinsic
def null_floats(_: Any) -> Any:
    return _TYPES[jobs.Floats](), lambda *_: ADDRESS(None)


@intrinsic
def count_bits(_: Any, number: Any) -> Any:
    return types.int64(types.int64), lambda c, builder, s, args: builder.ctpop(args[0])


@intrinsic
def atomic_add(_: Any, counter: Any, amount: Any) -> Any:
    """Returns the number before. A thread that reads the sum also sees all that this one wrote earlier."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.bitcast(args[0], I64.as_pointer()), args[1], "release")

    return types.int64(counter, types.int64), code


@intrinsic
def atomic_read(_: Any, counter: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(builder.bitcast(args[0], I64.as_pointer()), "acquire", 8)

    return types.int64(counter), code


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    return types.none(pointer), lambda c, builder, s, args: ir_tools.prefetch(builder, args[0])


@intrinsic
def call(_: Any, function: Any, arguments: Any) -> Any:
    """Calls a C function with a tuple of pointers and integers."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = [builder.extract_value(args[1], k) for k in range(len(arguments))]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.bitcast(args[0], kind.as_pointer()), values)
        return context.get_dummy_value()

    return types.none(function, arguments), code


@intrinsic
def call_cell(
    _: Any, cell: Any, row: Any, sample: Any, input: Any, recurrent: Any, emit: Any, listed: Any
) -> Any:
    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function, *fields = (
            _field(context, builder, cell, args[0], name) for name, _ in cell.layout._fields_
        )
        builder.call(builder.bitcast(function, ir_tools.CELL_TYPE.as_pointer()), [*fields, *args[1:]])
        return context.get_dummy_value()

    return types.none(cell, types.int64, types.int64, input, recurrent, emit, listed), code
