"""Arithmetic on the nodes of a graph."""

from __future__ import annotations

from typing import Any

from fewfire.engine.tracing.graph import Graph


class Value:
    """A node with arithmetic on it. Masks and floats convert into each other as tensors do."""

    def __init__(self, graph: Graph, node: int) -> None:
        self.graph, self.node = graph, node

    @property
    def is_mask(self) -> bool:
        return self.graph.nodes[self.node].is_mask

    def lift(self, other: Any) -> Value:
        return other if isinstance(other, Value) else Value(self.graph, self.graph.const(other))

    def real(self) -> Value:
        return self.where(1.0, 0.0) if self.is_mask else self

    def mask(self) -> Value:
        return self if self.is_mask else ~self.op("eq", 0.0)

    def op(self, name: str, *others: Any) -> Value:
        operands = [self, *map(self.lift, others)]
        nodes = [(each.mask() if name in ("and", "or", "not") else each.real()).node for each in operands]
        return Value(self.graph, self.graph.apply(name, *nodes))

    def where(self, yes: Any, no: Any) -> Value:
        nodes = self.mask().node, self.lift(yes).real().node, self.lift(no).real().node
        return Value(self.graph, self.graph.apply("where", *nodes))

    def isnan(self) -> Value:
        return ~self.op("eq", self)

    def equals(self, other: Any) -> Value:
        return self.op("eq", other)

    def __abs__(self) -> Value:
        return self.op("abs")

    def __neg__(self) -> Value:
        return self.op("neg")

    def __add__(self, other: Any) -> Value:
        return self.op("add", other)

    def __sub__(self, other: Any) -> Value:
        return self.op("sub", other)

    def __mul__(self, other: Any) -> Value:
        return self.op("mul", other)

    def __truediv__(self, other: Any) -> Value:
        return self.op("div", other)

    def __rsub__(self, other: Any) -> Value:
        return self.lift(other) - self

    def __rtruediv__(self, other: Any) -> Value:
        return self.lift(other) / self

    def __lt__(self, other: Any) -> Value:
        return self.op("lt", other)

    def __le__(self, other: Any) -> Value:
        return self.op("le", other)

    def __gt__(self, other: Any) -> Value:
        return self.lift(other).op("lt", self)

    def __ge__(self, other: Any) -> Value:
        return self.lift(other).op("le", self)

    def __and__(self, other: Any) -> Value:
        return self.op("and", other)

    def __or__(self, other: Any) -> Value:
        return self.op("or", other)

    def __invert__(self) -> Value:
        return self.op("not")
