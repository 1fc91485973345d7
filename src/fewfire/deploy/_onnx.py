"""A plan as an ONNX graph of one step, whose state goes in and comes out."""

import itertools
import json
from typing import Any

import numpy as np
import torch

from fewfire import __version__
from fewfire.deploy._files import PathLike, check_free, named, write_files
from fewfire.deploy._noise import uniform_bits
from fewfire.deploy._plan import (
    Buffer,
    Convolve,
    Elementwise,
    Part,
    Plan,
    Pool,
    Product,
    Reduce,
    Scatter,
    Window,
)
from fewfire.deploy._runs import RunLike, deployable

OPSET, IR_VERSION = 18, 8
MOST_BYTES = 2**31 - 2**24  # Of the weights. A protocol buffer holds 2 GiB.
# The others have the same name in ONNX, with a capital.
_OPERATORS = {"lt": "Less", "le": "LessOrEqual", "eq": "Equal"}
_ON_INTEGERS = {"+": "Add", "*": "Mul", "&": "BitwiseAnd", "^": "BitwiseXor", ">>": "Div"}


def to_onnx(model: torch.nn.Module | RunLike, path: PathLike, *, overwrite: bool = False) -> None:
    """Writes one step of a model as an ONNX file. It needs the extra `onnx`.

    The graph takes `input`, `[batch, inputs]`, and `state`, `[batch, size]`, which starts as zeros. It gives
    `output`, `[batch, outputs]`, and `next_state`. All are float32, and its products are dense.

    Args:
        model: A model or a run, as for `Stream`. A run's front end is left out, and its settings go into the
            file's metadata.
        path: The file to write.
        overwrite: Whether it may exist already.

    Example:
        >>> ff.deploy.to_onnx(ff.nn.Sequential(ff.nn.LIF(8, 16), ff.nn.Readout(16, 3)), "model.onnx")
    """
    try:
        import onnx
    except ImportError:
        raise ImportError("ONNX needs its package: pip install 'fewfire[onnx]'") from None
    file = named(path)
    check_free(file.parent, [file.name], overwrite)
    found = deployable(model)
    proto = onnx.helper.make_model(
        _Graph(onnx, found.plan).finish(),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="fewfire",
        producer_version=__version__,
    )
    if found.settings is not None:
        onnx.helper.set_model_props(proto, {"data": json.dumps(found.settings.to_dict())})
    write_files(file.parent, {file.name: proto.SerializeToString()}, overwrite)


class _Graph:
    """A buffer is a `[batch, size]` tensor, with a new name each time that it is written."""

    def __init__(self, onnx: Any, plan: Plan) -> None:
        self._onnx, self._plan, self._numbers = onnx, plan, itertools.count()
        self._nodes: list[Any] = []
        self._arrays: dict[str, np.ndarray] = {}
        self._values = {plan.input: "input"}
        self._carried: list[Buffer] = []  # Those that are read before they are written.
        self._batch = self._node("Shape", "input", end=1)
        writers: dict[type, Any] = {Elementwise: self._cell, Product: self._product, Convolve: self._convolve}
        writers |= {Scatter: self._scatter, Pool: self._pool, Reduce: self._reduce}
        for op in plan.operations:
            self._within = op.name
            writers[type(op)](op)

    _within = "batch"  # The operation that is being written, after which its tensors are named.

    def finish(self) -> Any:
        helper, plan = self._onnx.helper, self._plan
        self._nodes.append(helper.make_node("Identity", [self._values[plan.output]], ["output"]))
        sizes = [buffer.size for buffer in self._carried]
        if sizes:
            before, after = (
                [each.name for each in self._carried],
                [self._values[each] for each in self._carried],
            )
            self._nodes.insert(0, helper.make_node("Split", ["state", self._name(sizes)], before, axis=1))
        self._nodes.append(helper.make_node("Concat", after if sizes else ["state"], ["next_state"], axis=1))
        needed, nodes = {"output", "next_state"}, []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        arrays = {name: array for name, array in self._arrays.items() if name in needed}
        if (size := sum(array.nbytes for array in arrays.values())) > MOST_BYTES:
            raise ValueError(f"the weights take {size:,} bytes, and an ONNX file holds {MOST_BYTES:,}")
        widths = {
            "input": plan.input.size,
            "state": sum(sizes),
            "output": plan.output.size,
            "next_state": sum(sizes),
        }
        ends = [
            helper.make_tensor_value_info(k, self._onnx.TensorProto.FLOAT, ["batch", n])
            for k, n in widths.items()
        ]
        weights = [self._onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
        return helper.make_graph(nodes[::-1], "step", ends[:2], ends[2:], weights)

    def _name(self, value: Any) -> str:
        """That of a tensor, or of a new constant. Python's floats become float32."""
        if isinstance(value, str):
            return value
        name = f"{self._within}/constant{next(self._numbers)}"
        with np.errstate(over="ignore"):
            self._arrays[name] = np.asarray(value, np.float32 if isinstance(value, float) else None)
        return name

    def _node(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        name = f"{self._within}/{kind}{next(self._numbers)}"
        self._nodes.append(
            self._onnx.helper.make_node(kind, list(map(self._name, inputs)), [name], name, **attributes)
        )
        return name

    def _read(self, buffer: Buffer) -> str:
        if buffer not in self._values:
            self._carried.append(buffer)
            self._values[buffer] = buffer.name
        return self._values[buffer]

    def _columns(self, value: str, start: int, stop: int) -> str:
        return self._node("Slice", value, [start], [stop], [1])

    def _spread(self, value: Any, size: int) -> str:
        return self._node("Expand", value, self._node("Concat", self._batch, [size], axis=0))

    def _load(self, part: Part, units: int) -> str:
        buffer, start = part
        if buffer.values is None:
            value = self._read(buffer)
            return value if buffer.size == units else self._columns(value, start, start + units)
        return self._name(np.repeat(buffer.values, units // buffer.size))

    def _cell(self, op: Elementwise) -> None:
        values: list[str] = []
        has_batch: list[bool] = []
        for node in op.kernel.nodes:
            has_batch.append(any(has_batch[arg] for arg in node.args))
            if node.op == "const":
                values.append(self._name(node.value))
            elif node.op == "uniform":
                values.append(self._uniform([values[arg] for arg in node.args]))
            elif node.op != "load":
                kind = _OPERATORS.get(node.op, node.op.title())
                values.append(self._node(kind, *(values[arg] for arg in node.args)))
            elif node.value.kind == "scalar":
                values.append(self._name(op.scalars[node.value.number]))
            else:
                values.append(self._load(part := op.loads[node.value.number], op.units))
                has_batch[-1] = part.buffer.values is None
        for slot, k in op.kernel.stores:
            self._values[op.stores[slot.number]] = (
                values[k] if has_batch[k] else self._spread(values[k], op.units)
            )

    def _uniform(self, arguments: list[str]) -> str:
        def write(symbol: str, left: str, right: Any) -> str:
            # ONNX shifts only unsigned types, which runtimes hardly multiply. No value here is negative.
            return self._node(_ON_INTEGERS[symbol], left, 1 << right if symbol == ">>" else right)

        types = self._onnx.TensorProto
        bits, factor = uniform_bits(write, [self._node("Cast", each, to=types.INT64) for each in arguments])
        return self._node("Mul", self._node("Cast", bits, to=types.FLOAT), factor)

    def _product(self, op: Product) -> None:
        """A dense product costs no more for the held values than for their changes, and cannot drift."""
        self._values[op.target] = self._node("MatMul", self._read(op.held or op.source), op.weights.values)

    def _slide(self, kind: str, op: Convolve | Pool, channels: int, *weights: Any, **attributes: Any) -> str:
        w = op.window
        maps = self._node("Reshape", self._read(op.source), [-1, channels, *w.size])
        geometry = {"kernel_shape": w.kernel, "strides": w.stride, "dilations": w.dilation, "pads": _pads(w)}
        return self._node(
            "Reshape", self._node(kind, maps, *weights, **geometry, **attributes), [-1, op.target.size]
        )

    def _convolve(self, op: Convolve) -> None:
        w = op.window
        grouped = op.weights.values.reshape(w.groups, w.channels // w.groups, *w.kernel, -1)
        weight = grouped.transpose(0, 4, 1, 2, 3).reshape(w.out_channels, -1, *w.kernel)
        self._values[op.target] = self._slide("Conv", op, w.channels, weight, group=w.groups)

    def _pool(self, op: Pool) -> None:
        if not op.divisor:
            self._values[op.target] = self._slide("MaxPool", op, op.window.channels)
            return
        # ONNX has no pool that sums, and its mean times the area would not give a count of spikes back.
        sums = self._slide("Conv", op, 1, np.ones((1, 1, *op.window.kernel), np.float32))
        self._values[op.target] = self._node("Div", sums, float(op.divisor))

    def _reduce(self, op: Reduce) -> None:
        result = self._node("ReduceSum" if op.is_sum else "ReduceMax", self._read(op.source), [1])
        self._values[op.target] = self._spread(result, op.target.size)

    def _scatter(self, op: Scatter) -> None:
        """The pending rows move up by one in each step, so a tap's place is fixed."""
        width = op.target.size
        targets = np.arange(width).reshape(-1, 1, 1) if op.is_diagonal else np.arange(width)[:, None]
        places = ((op.first[..., None].astype(np.int64) + np.arange(op.taps)) * width + targets).astype(
            np.int32
        )
        sent = self._node("Mul", self._node("Unsqueeze", self._read(op.source), [2]), op.weights.values)
        indices, updates = self._spread(places.ravel(), places.size), self._node("Flatten", sent)
        pending = self._node(
            "ScatterElements", self._read(op.pending), indices, updates, axis=1, reduction="add"
        )
        self._values[op.target] = self._columns(pending, 0, width)
        self._values[op.pending] = self._node("Pad", pending, [0, -width, 0, width])


def _pads(w: Window) -> list[int]:
    """Before each axis, and then after each."""
    axes = zip(w.size, w.out_size, w.kernel, w.stride, w.padding, w.dilation, strict=True)
    after = [max((out - 1) * s + (k - 1) * d + 1 - size - before, 0) for size, out, k, s, before, d in axes]
    return [*w.padding, *after]
