"""A plan's operations as C functions, with the tables and the state that they use."""

from typing import Any, NamedTuple

import numpy as np

from fewfire.deploy._noise import uniform_bits
from fewfire.deploy._plan import (
    Buffer,
    Convolve,
    Elementwise,
    Operation,
    Part,
    Plan,
    Pool,
    Product,
    Reduce,
    Scatter,
    Synaptic,
    Window,
    buffers_of,
)
from fewfire.deploy.c.text import Member, Table, number
from fewfire.engine import Node

_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "and": "&&",
    "or": "||",
}
_EXPRESSIONS = {name: f"{{}} {symbol} {{}}" for name, symbol in _OPERATORS.items()}
_EXPRESSIONS |= {name: f"{name}f({{}})" for name in ("sqrt", "floor", "exp", "log", "sin", "cos", "tanh")}
_EXPRESSIONS |= {"neg": "-{}", "not": "!{}", "abs": "fabsf({})", "where": "{} ? {} : {}"}
_EXPRESSIONS |= {"sigmoid": "1.0f / (1.0f + expf(-{}))", "uniform": "uniform({}, {}, {}, {})"}


class Function(NamedTuple):
    name: str
    lines: list[str]
    reads_input: bool


class Network:
    """`needs` names the fixed functions that it calls, since a compiler warns of any that is not called."""

    def __init__(self, plan: Plan) -> None:
        self.needs: set[str] = set()
        self.tables = [
            Table(f"{each.name}_values", np.asarray(each.values)) for each in plan.buffers("constant")
        ]
        self.windows: dict[str, list[int]] = {}
        self.members = [Member("float", each.name, each.size) for each in plan.buffers("state")]
        self._places, scratch = _share_scratch(plan)
        self.members += [Member("float", "scratch", scratch)] * bool(scratch)
        longest = max((op.first.max() for op in plan.operations if isinstance(op, Scatter)), default=0)
        self.has_long_delays, self._counters = longest > np.iinfo(np.uint8).max, 0
        self.functions = [
            Function(f"run_{op.name}", self._lines(op), plan.input in buffers_of(op))
            for op in plan.operations
        ]
        self.members += [Member("int", "counters", self._counters)] * bool(self._counters)
        self.output = self._item(Part(plan.output), plan.output.size)

    @staticmethod
    def uniform() -> list[str]:
        """The body of the function that draws noise."""
        lines: list[str] = []

        def write(symbol: str, left: str, right: str | int) -> str:
            lines.append(
                f"const unsigned long w{len(lines)} = {left} {symbol} {right}{'ul' * isinstance(right, int)};"
            )
            return f"w{len(lines) - 1}"

        bits, factor = uniform_bits(
            write, [f"(unsigned long){name}" for name in ("low", "high", "unit", "draw")]
        )
        return [*lines, f"return (float){bits} * {number(factor)};"]

    def _array(self, buffer: Buffer) -> tuple[str, int]:
        """The array that holds it, and where in that it starts."""
        if buffer.kind == "scratch":
            return "s->scratch", self._places[buffer]
        return {"input": "input", "state": f"s->{buffer.name}", "constant": f"{buffer.name}_values"}[
            buffer.kind
        ], 0

    def _pointer(self, buffer: Buffer) -> str:
        array, start = self._array(buffer)
        return f"{array} + {start}" if start else array

    def _item(self, part: Part, units: int) -> str:
        (array, start), size = self._array(part.buffer), part.buffer.size
        if size < units:
            return f"{array}[i / {units // size}]"
        return f"{array}[{start + part.start} + i]" if start + part.start else f"{array}[i]"

    def _call(self, function: str, *arguments: Any) -> str:
        self.needs.add(function)
        texts = (self._pointer(each) if isinstance(each, Buffer) else str(each) for each in arguments)
        return f"{function}({', '.join(texts)})"

    def _table(self, name: str, values: np.ndarray) -> str:
        self.tables.append(Table(name, values))
        return name

    def _window(self, name: str, window: Window) -> str:
        self.windows[f"{name}_window"] = window.numbers()
        return f"&{name}_window"

    def _counter(self) -> str:
        self._counters += 1
        return f"s->counters[{self._counters - 1}]"

    def _weights(self, op: Synaptic) -> list[str]:
        values, codes, scales = op.weights
        if codes is None or scales is None:
            return [self._table(f"{op.name}_weights", values)]
        return [self._table(f"{op.name}_codes", codes), self._table(f"{op.name}_scales", scales)]

    def _lines(self, op: Operation) -> list[str]:
        if isinstance(op, Elementwise):
            return self._cell(op)
        if isinstance(op, Reduce):
            return [self._call("reduce", op.source, op.target, op.target.size, int(op.is_sum)) + ";"]
        if isinstance(op, Pool):
            return [
                self._call("pool", op.source, op.target, self._window(op.name, op.window), op.divisor) + ";"
            ]
        if isinstance(op, Scatter):
            return self._delays(op)
        clear = self._call("clear", op.target, op.target.size) + ";"
        if isinstance(op, Convolve):
            window = self._window(op.name, op.window)
            return [clear, self._call("convolve", op.source, op.target, window, *self._weights(op)) + ";"]
        return self._product(op, clear)

    def _product(self, op: Product, clear: str) -> list[str]:
        rest = op.source.size, op.target, op.target.size, *self._weights(op)
        add = self._call("add_rows", op.source, *rest) + ";"
        if op.held is None:
            return [clear, add]
        age = self._counter()
        return [
            f"if (++{age} < {op.period}) {{",
            f"    {add}",
            "} else { /* Summing afresh keeps rounding errors from piling up. */",
            f"    {age} = 0;",
            f"    {clear}",
            f"    {self._call('add_rows', op.held, *rest)};",
            "}",
        ]

    def _delays(self, op: Scatter) -> list[str]:
        now, first = self._counter(), op.first.astype(np.uint16 if self.has_long_delays else np.uint8)
        ring, taps = (op.pending, op.target.size, op.rows), (self._table(f"{op.name}_first", first), op.taps)
        send = (
            ("delay_sources", op.source) if op.is_diagonal else ("delay_synapses", op.source, op.source.size)
        )
        return [
            self._call(*send, *ring, now, *taps, *self._weights(op)) + ";",
            f"{now} = {self._call('arrive', *ring, now, op.target)};",
        ]

    def _cell(self, op: Elementwise) -> list[str]:
        """Each operation is a statement of its own, which C99 lets no compiler fuse with the next."""
        lines = [
            f"const {'int' if node.is_mask else 'float'} v{k} = {self._expression(op, node)};"
            for k, node in enumerate(op.kernel.nodes)
        ]
        for slot, position in op.kernel.stores:
            buffer = op.stores[slot.number]
            value = self._call("flushed", f"v{position}") if buffer.kind == "state" else f"v{position}"
            lines.append(f"{self._item(Part(buffer), op.units)} = {value};")
        return [f"for (long i = 0; i < {op.units}; i++) {{", *(f"    {line}" for line in lines), "}"]

    def _expression(self, op: Elementwise, node: Node) -> str:
        if node.op == "const":
            return str(int(node.value)) if node.is_mask else number(node.value)
        if node.op != "load":
            self.needs |= {node.op} & {"uniform"}
            if node.op == "eq" and node.args[0] == node.args[1]:  # Compilers take this for a slip.
                return f"!isnan(v{node.args[0]})"
            return _EXPRESSIONS[node.op].format(*(f"v{arg}" for arg in node.args))
        if node.value.kind == "scalar":
            return number(op.scalars[node.value.number])
        return self._item(op.loads[node.value.number], op.units)


def _share_scratch(plan: Plan) -> tuple[dict[Buffer, int], int]:
    """Gives each scratch buffer the lowest place that is free for as long as it is used, and the size."""
    last = {buffer: k for k, op in enumerate(plan.operations) for buffer in buffers_of(op)}
    last[plan.output] = len(plan.operations)
    places: dict[Buffer, int] = {}
    for k, op in enumerate(plan.operations):
        for buffer in (each for each in buffers_of(op) if each.kind == "scratch" and each not in places):
            start = 0
            for taken, size in sorted((at, each.size) for each, at in places.items() if last[each] >= k):
                if start + buffer.size > taken:
                    start = max(start, taken + size)
            places[buffer] = start
    return places, max((start + buffer.size for buffer, start in places.items()), default=0)
