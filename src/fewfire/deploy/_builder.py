"""Adds operations to a plan: traced cells, and the product of each kind of connection."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewfire import engine
from fewfire.cells import Cell, Step
from fewfire.connections import Connection, Convolution, Delays, Matrix, Tensors
from fewfire.deploy._plan import (
    Buffer,
    Convolve,
    Elementwise,
    Operation,
    Part,
    Product,
    Rows,
    Scatter,
    Window,
)
from fewfire.engine import Kernel, Node, Slot

MOST_ELEMENTS = 2**31 - 1  # Of one array, so that a 32-bit `long` can index it.
_SHARES_AT_ONCE = 2**22  # All the taps of all delays, most of them zeros, may not fit in memory.


def array_of(name: str, tensor: Tensor) -> np.ndarray:
    if tensor.dtype != torch.float32:
        raise ValueError(f"its {name} is {tensor.dtype}, and a step computes in float32; call model.float()")
    if not tensor.isfinite().all():
        raise ValueError(f"its {name} is not finite")
    check_size(name, tensor.numel())
    return np.array(tensor.numpy(force=True), order="C")


def check_size(name: str, size: int) -> None:
    if size > MOST_ELEMENTS:
        raise ValueError(f"its {name} has {size:,} values, and the limit is {MOST_ELEMENTS:,}")


def gates_of(currents: Buffer, gates: int, units: int) -> list[Part]:
    if currents.size != gates * units:
        raise ValueError(f"it needs {gates * units} currents, and its weights give {currents.size}")
    return [Part(currents, gate * units) for gate in range(gates)]


def _check_weight(role: str, weight: Tensor, shape: Sequence[int]) -> None:
    """A weight can be replaced by one of any shape, and the kernels check nothing."""
    if weight.shape != tuple(shape):
        raise ValueError(f"expected its {role} of shape {list(shape)}, got {list(weight.shape)}")


class Builder:
    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.prefix, self.seeds = "", itertools.count()
        self._names: set[str] = set()

    def name(self, wanted: str) -> str:
        """An identifier that nothing else has, whatever a user has called a module or a constant."""
        plain = "".join(
            c if c.isascii() and c.isalnum() else "_" for c in f"{self.prefix}_{wanted.lstrip('_')}"
        )
        choices = itertools.chain([plain], (f"{plain}_{k}" for k in itertools.count(2)))
        self._names.add(name := next(choice for choice in choices if choice not in self._names))
        return name

    def buffer(self, name: str, size: int, is_state: bool = False) -> Buffer:
        check_size(name, size)
        return Buffer(self.name(name), size, "state" if is_state else "scratch")

    def constant(self, name: str, tensor: Tensor) -> Buffer:
        values = array_of(name, tensor).ravel()
        return Buffer(self.name(name), len(values), "constant", values)

    def cell(
        self,
        name: str,
        cell: Cell,
        constants: Mapping[str, Any],
        units: int,
        state: Mapping[str, Buffer],
        inputs: Sequence[Part],
        recurrent: Sequence[Part] = (),
        emitted: Buffer | None = None,
    ) -> Buffer | None:
        """Returns what the next layer reads, if anything. State that is a constant is only read."""
        signature, scalars, tensors = engine.split_constants(constants)
        try:
            program = engine.program(cell, signature, bool(recurrent), False)
        except engine.UnsupportedOperator as error:
            raise ValueError(f"it cannot be traced as an elementwise step: {error}") from None
        if emitted and not program.emits:
            raise ValueError("expected the cell of a recurrent layer to emit events")
        names = {detail[0]: key for key, kind, detail in signature if kind == "param"}
        if wrong := [names.get(k, "surrogate") for k, t in enumerate(tensors) if units % t.numel()]:
            raise ValueError(f"its {wrong[0].lstrip('_')} does not fit its {units} units")
        loads = {Slot("state", k): Part(state[key]) for k, key in enumerate(cell.state)}
        loads |= {Slot("input", k): part for k, part in enumerate(inputs)}
        loads |= {Slot("recurrent", k): part for k, part in enumerate(recurrent)}
        loads |= {
            Slot("param", k): Part(self.constant(names.get(k, "surrogate"), t)) for k, t in enumerate(tensors)
        }
        stores = {
            Slot("state", k): state[key] for k, key in enumerate(cell.state) if state[key].kind != "constant"
        }
        nodes = dict(program.forward.stores)
        sent, result = Slot("emit" if program.emits else "output"), emitted
        if sent in nodes:  # Where it equals a state variable, as a readout's does, that buffer will do.
            result = result or next(
                (each for slot, each in stores.items() if nodes[slot] == nodes[sent]), None
            )
            if result not in stores.values():
                result = stores[sent] = result or self.buffer("out", units)
        self.operations.append(_bound(self.name(name), units, program.forward, loads, scalars, stores))
        return result

    def function(
        self, name: str, function: Callable[..., Tensor], *arguments: Buffer, into: Buffer | None = None
    ) -> Buffer:
        """Applies an elementwise torch function to buffers, of which the first gives the size."""
        cell = Cell(
            lambda _, currents, __: Step({}, outputs=(function(*currents.input),)), (), len(arguments)
        )
        result = self.cell(name, cell, {}, arguments[0].size, {}, [Part(each) for each in arguments])
        last = self.operations[-1]
        assert result is not None and isinstance(last, Elementwise)
        if into is not None:
            self.operations[-1] = replace(last, stores=(into,))
        return into or result

    def matrix(
        self, role: str, source: Buffer, weight: Tensor, held: Buffer | None = None, period: int = 0
    ) -> Buffer:
        """`weight` is `[sources, width]`."""
        _check_weight(f"{role} weight", weight, (source.size, weight.shape[-1]))
        target = self.buffer(f"{role}_{'sums' if held else 'currents'}", weight.shape[1], held is not None)
        rows = Rows(array_of(f"{role} weight", weight))
        self.operations.append(Product(self.name(role), source, target, rows, held, period))
        return target

    def connect(
        self, role: str, source: Buffer, connection: Connection, parameters: Tensors, width: int
    ) -> Buffer:
        """Returns the currents, of which there are `width`."""
        for name, shape in connection.parameters(width).items():
            _check_weight(f"{role} {name}", parameters[name], shape)
        if type(connection) is Matrix:
            return self.matrix(role, source, connection.by_source(parameters))
        if type(connection) is Delays:
            return self._delays(role, source, connection, parameters)
        if isinstance(connection, Convolution) and type(connection).currents is Convolution.currents:
            return self._convolution(role, source, connection, parameters["weight"])
        raise ValueError(f"only a matrix, a convolution and Delays can be stepped, not {connection}")

    def _convolution(self, role: str, source: Buffer, c: Convolution, weight: Tensor) -> Buffer:
        def pair(sizes: tuple[int, ...], neutral: int = 1) -> tuple[int, ...]:
            return (neutral, *sizes)[-2:]

        sizes = pair(c.out_size), pair(c.kernel), pair(c.stride), pair(c.padding, 0), pair(c.dilation)
        window = Window(c.shape[0], pair(c.shape[1:]), len(weight), *sizes, c.groups)
        rows = weight.flatten(2).unflatten(0, (c.groups, -1)).permute(0, 2, 3, 1).reshape(c.shape[0], -1)
        target = self.buffer(f"{role}_currents", torch.Size(c.out_shape(len(weight))).numel())
        weights = Rows(array_of(f"{role} weight", rows))
        self.operations.append(Convolve(self.name(role), source, target, weights, window))
        return target

    def _delays(self, role: str, source: Buffer, connection: Delays, parameters: Tensors) -> Buffer:
        weight, is_diagonal = parameters["weight"], connection.per == "source"
        array_of(f"{role} delay", parameters["delay"].clamp(0, connection.longest))
        first, shares = _taps_in_use(connection, parameters)
        rows = (shares if is_diagonal else shares * weight[..., None]).flatten(1)
        width = source.size if is_diagonal else weight.shape[1]
        pending = self.buffer(f"{role}_pending", (int(first.max()) + shares.shape[2]) * width, is_state=True)
        target, weights = self.buffer(f"{role}_arriving", width), Rows(array_of(f"{role} weight", rows))
        starts = first.numpy(force=True).astype(np.uint16, order="C")
        name = self.name(f"{role}_delays")
        self.operations.append(Scatter(name, source, target, weights, starts, pending, is_diagonal))
        return self.matrix(role, target, weight) if is_diagonal else target


def _taps_in_use(connection: Delays, parameters: Tensors) -> tuple[Tensor, Tensor]:
    """Each delay's first tap, `[sources, synapses]`, and the shares from there on, with one more axis.

    A whole delay reaches one tap, any other two, and one with a spread more.
    """
    delays, firsts, runs = parameters["delay"].reshape(connection.sources, -1), [], []
    reach = min(math.floor(2 * (1 + float(parameters["spread"]))), connection.longest) + 1
    for piece in delays.flatten().split(_SHARES_AT_ONCE // (connection.longest + 1)):
        shares = torch.nn.functional.pad(connection.taps({**parameters, "delay": piece}).T, (0, reach))
        firsts.append((shares != 0).byte().argmax(1))
        runs.append(shares.gather(1, firsts[-1][:, None] + torch.arange(reach, device=piece.device)))
    taps = int((shares := torch.cat(runs)).count_nonzero(1).max())
    return torch.cat(firsts).view(delays.shape), shares[:, :taps].reshape(*delays.shape, taps)


def _bound(
    name: str,
    units: int,
    kernel: Kernel,
    loads: Mapping[Slot, Part],
    scalars: Sequence[float],
    stores: Mapping[Slot, Buffer],
) -> Elementwise:
    """The part of the kernel that these stores need, with its slots numbered in the order of their use."""
    roots = [dict(kernel.stores)[slot] for slot in stores]
    needed = set(roots)
    for position in reversed(range(len(kernel.nodes))):
        needed.update(kernel.nodes[position].args if position in needed else ())
    places = {old: new for new, old in enumerate(sorted(needed))}
    nodes: list[Node] = []
    parts: list[Part] = []
    numbers: list[float] = []
    for node in (kernel.nodes[old] for old in places):
        if node.op == "load" and node.value.kind == "scalar":
            numbers.append(float(scalars[node.value.number]))
            node = node._replace(value=Slot("scalar", len(numbers) - 1))
        elif node.op == "load":
            parts.append(loads[node.value])
            node = node._replace(value=Slot("param", len(parts) - 1))
        nodes.append(node._replace(args=tuple(places[arg] for arg in node.args)))
    results = tuple((Slot("state", k), places[root]) for k, root in enumerate(roots))
    return Elementwise(
        name, units, Kernel(tuple(nodes), results), tuple(parts), tuple(numbers), tuple(stores.values())
    )
