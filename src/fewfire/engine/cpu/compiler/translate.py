"""Compiles a kernel from its Python source to LLVM IR.

It walks the syntax tree as an interpreter would, but writes an instruction wherever a value is not known yet.
A call to another Python function is expanded in place, so constant arguments specialise it, and a `for` over
a tuple is unrolled. A general compiler of Python, such as Numba, takes several times as long over the same
kernels, and every new installation would wait for that.

Kernels may use assignments, `if`, `while`, `for` over a range, `break`, `min` and `max`. A `return` with a
value must be the last statement of its function.
"""

import ast
import collections
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, get_type_hints

from llvmlite import ir

from fewfire.engine.cpu.compiler.arithmetic import Code, is_constant
from fewfire.engine.cpu.compiler.ir_tools import ADDRESS, BIT, F32, I64
from fewfire.engine.cpu.compiler.language import Intrinsic, Pointer, Vector, pointed_at


def translate(kernel: Callable[..., None], module: Any, lanes: int) -> None:
    """Adds the function "kernel" to the module. Its parameters are integers, pointers or structures."""
    hints = get_type_hints(kernel, include_extras=True)
    kinds = [pointed_at(hint) or hint for name, hint in hints.items() if name != "return"]
    signature = ir.FunctionType(ir.VoidType(), [I64 if kind is int else ADDRESS for kind in kinds])
    function = ir.Function(module, signature, "kernel")
    entry, body = function.append_basic_block(), function.append_basic_block()
    ir.IRBuilder(entry).branch(body)
    code = Code(ir.IRBuilder(body), lanes)
    arguments = [x if kind is int else Pointer(x, kind) for x, kind in zip(function.args, kinds, strict=True)]
    _Frame(code, kernel, arguments).run()
    code.builder.ret_void()


@functools.cache
def _parse(function: Callable[..., Any]) -> tuple[Any, set[str]]:
    """The syntax tree, and the names that are given a value more than once."""
    [tree] = ast.parse(inspect.getsource(function)).body
    writes = collections.Counter(
        node.arg if isinstance(node, ast.arg) else node.id
        for node in ast.walk(tree)
        if isinstance(node, ast.arg) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    )
    return tree, {name for name, count in writes.items() if count > 1}


@dataclass(frozen=True)
class _Variable:
    """Stack slots, which LLVM turns into registers. Any other name stands for its one value."""

    like: Any
    slots: list[Any]

    @staticmethod
    def of(code: Code, value: Any) -> "_Variable":
        entry = ir.IRBuilder()
        entry.position_at_start(code.builder.function.entry_basic_block)
        if is_constant(value):
            value = {bool: BIT, int: I64, float: F32}[type(value)](value)
        return _Variable(value, [entry.alloca(part.type) for part in _parts(value)])

    def write(self, code: Code, value: Any) -> None:
        if isinstance(self.like, ir.Value):
            value = code.convert(value, self.like.type)
        for part, slot in zip(_parts(value), self.slots, strict=True):
            code.builder.store(part, slot)

    def read(self, code: Code) -> Any:
        parts = tuple(map(code.builder.load, self.slots))
        if isinstance(self.like, Pointer):
            return Pointer(parts[0], self.like.element)
        return Vector(parts) if isinstance(self.like, Vector) else parts[0]


def _parts(value: Any) -> Sequence[Any]:
    return value.registers if isinstance(value, Vector) else [getattr(value, "address", value)]


class _Frame:
    """One call of a function."""

    def __init__(self, code: Code, function: Any, arguments: Sequence[Any]) -> None:
        self.code, self.builder, self.globals = code, code.builder, function.__globals__
        self.tree, self.reassigned = _parse(function)
        self.names: dict[str, Any] = {}
        self.loop_ends: list[Any] = []
        self.end: Any = None
        bound = inspect.signature(function).bind(*arguments)
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            self.assign(ast.Name(name), value)

    def run(self) -> Any:
        *body, last = self.tree.body
        self.statements(body)
        if isinstance(last, ast.Return) and last.value is not None:
            return self.value(last.value)
        self.statements([last])
        if self.end is not None:
            self.jump(self.end, self.end)

    def block(self) -> Any:
        return self.builder.append_basic_block()

    def jump(self, target: Any, then: Any) -> None:
        self.builder.branch(target)
        self.builder.position_at_end(then)

    def statements(self, body: Sequence[ast.stmt]) -> None:
        for statement in body:
            self.statement(statement)

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(value):
                self.value(value)
            case ast.Assign(targets, value):
                result = self.value(value)
                for target in targets:
                    self.assign(target, result)
            case ast.AugAssign(target, op, value):
                self.assign(target, self.code.binary(type(op), self.value(target), self.value(value)))
            case ast.If(test, body, orelse):
                self.branch(self.value(test), lambda: self.statements(body), lambda: self.statements(orelse))
            case ast.While(test, body, []):
                self.loop(lambda: self.value(test), lambda: self.statements(body))
            case ast.For(target, ast.Call(ast.Name("range"), bounds), body, []):
                self.count(target, [self.value(each) for each in bounds], body)
            case ast.For(target, items, body, []):
                for item in self.value(items):
                    self.assign(target, item)
                    self.statements(body)
            case ast.Break():
                self.jump(self.loop_ends[-1], self.block())
            case ast.Return(None):
                self.end = self.end or self.block()
                self.jump(self.end, self.block())
            case _:
                raise SyntaxError(f"the kernel {self.tree.name} cannot use: {ast.unparse(node)}")

    def assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Tuple(targets):
                for each, part in zip(targets, value, strict=True):
                    self.assign(each, part)
            case ast.Subscript(pointer, index):
                self.code.set_item(self.value(pointer), self.value(index), value)
            case ast.Name(name) if name in self.reassigned:
                if name not in self.names:
                    self.names[name] = _Variable.of(self.code, value)
                self.names[name].write(self.code, value)
            case ast.Name(name):
                self.names[name] = value
            case _:
                raise SyntaxError(f"the kernel {self.tree.name} cannot assign to {ast.unparse(target)}")

    def branch(self, test: Any, yes: Callable[[], None], no: Callable[[], None]) -> None:
        if is_constant(test):
            return yes() if test else no()
        with self.builder.if_else(self.code.truth(test)) as (then, otherwise):
            with then:
                yes()
            with otherwise:
                no()

    def choose(self, test: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        """`yes() if test else no()`, of which only one is evaluated. The first gives the type."""
        if is_constant(test):
            return yes() if test else no()
        result: list[_Variable] = []

        def keep(value: Any) -> None:
            result[:] = result or [_Variable.of(self.code, value)]
            result[0].write(self.code, value)

        self.branch(test, lambda: keep(yes()), lambda: keep(no()))
        return result[0].read(self.code)

    def loop(self, test: Callable[[], Any], body: Callable[[], None]) -> None:
        head, inside, after = self.block(), self.block(), self.block()
        self.jump(head, head)
        self.builder.cbranch(self.code.convert(self.code.truth(test()), BIT), inside, after)
        self.builder.position_at_end(inside)
        self.loop_ends.append(after)
        body()
        self.jump(head, self.loop_ends.pop())

    def count(self, target: ast.expr, bounds: list[Any], body: Sequence[ast.stmt]) -> None:
        code, counter = self.code, _Variable.of(self.code, 0)
        start, stop, step = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
        before = ast.Gt if is_constant(step) and step < 0 else ast.Lt

        def turn() -> None:
            self.assign(target, number := counter.read(code))
            counter.write(code, code.binary(ast.Add, number, step))
            self.statements(body)

        counter.write(code, start)
        self.loop(lambda: code.compare(before, counter.read(code), stop), turn)

    def value(self, node: ast.expr) -> Any:
        code = self.code
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                found = self.names[name] if name in self.names else self.globals[name]
                return found.read(code) if isinstance(found, _Variable) else found
            case ast.Tuple(items):
                return tuple(map(self.value, items))
            case ast.Attribute(structure, name):
                return code.field(self.value(structure), name)
            case ast.Subscript(pointer, index):
                return code.item(self.value(pointer), self.value(index))
            case ast.BinOp(left, op, right):
                return code.binary(type(op), self.value(left), self.value(right))
            case ast.UnaryOp(ast.USub(), operand):
                return code.binary(ast.Sub, 0, self.value(operand))
            case ast.UnaryOp(ast.Not(), operand):
                return self.choose(self.value(operand), lambda: False, lambda: True)
            case ast.IfExp(test, yes, no):
                return self.choose(self.value(test), lambda: self.value(yes), lambda: self.value(no))
            case ast.BoolOp(op, [first, *others]):
                rest = functools.partial(
                    self.truth, others[0] if len(others) == 1 else ast.BoolOp(op, others)
                )
                if isinstance(op, ast.And):
                    return self.choose(self.value(first), rest, lambda: False)
                return self.choose(self.value(first), lambda: True, rest)
            case ast.Compare(left, [op], [right]):
                return code.compare(type(op), self.value(left), self.value(right))
            case ast.Compare(left, [op, *ops], [middle, *rights]):
                halves: list[ast.expr] = [ast.Compare(left, [op], [middle]), ast.Compare(middle, ops, rights)]
                return self.value(ast.BoolOp(ast.And(), halves))
            case ast.Call(ast.Name("min" | "max" as which), [left, right]):
                a, b = self.value(left), self.value(right)
                return self.choose(
                    code.compare(ast.Lt if which == "min" else ast.Gt, a, b), lambda: a, lambda: b
                )
            case ast.Call(callee, arguments, []):
                function, values = self.value(callee), [self.value(each) for each in arguments]
                if isinstance(function, Pointer):
                    return code.call(function, *values)
                if isinstance(function, Intrinsic):
                    return function.write(code, *values)
                return _Frame(code, function, values).run()
        raise SyntaxError(f"the kernel {self.tree.name} cannot use: {ast.unparse(node)}")

    def truth(self, node: ast.expr) -> Any:
        return self.code.truth(self.value(node))
