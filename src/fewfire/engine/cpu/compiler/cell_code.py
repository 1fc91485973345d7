"""Lowers a traced kernel to a vectorised LLVM function that steps one sample's neurons.

    cell(streams, scalars, units, row, sample, input, recurrent, emit, bits)

The last four point at rows that the time loop owns; backward, the first three hold gradients. `bits` gets
the two rows that `passes.record` describes. Everything else is found through `streams`. Products and sums are
not fused, so they round exactly as torch's do.
"""

from typing import Any

from llvmlite import ir

from fewfire.engine.cpu.compiler import ir_tools
from fewfire.engine.cpu.compiler.ir_tools import ADDRESS, BIT, F32, I8, I64
from fewfire.engine.cpu.compiler.vector_math import VectorMath
from fewfire.engine.tracing import Kernel, Node, Program, Slot

_BY_ROW = ("output", "grad_output", "saved", "flag")
_BY_SAMPLE = ("state", "grad_state", "param", "grad_param")
_NONZERO = Slot("nonzero")
_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_LOGIC = {"and": "and_", "or": "or_", "not": "not_", "where": "select"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "=="}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor"}


def streams(kernel: Kernel) -> list[Slot]:
    """The slots in the order of the `streams` table."""
    return [slot for slot in _slots(kernel) if slot.kind in _BY_ROW + _BY_SAMPLE]


def _slots(kernel: Kernel) -> list[Slot]:
    return sorted({node.value for node in kernel.nodes if node.op == "load"} | dict(kernel.stores).keys())


def saved_layout(program: Program, units: int) -> tuple[dict[Slot, int], int]:
    """Where each saved value starts within a row, and the row's size, in bytes."""
    padded = -(-units // 16) * 16
    starts = {Slot("saved", k): 4 * padded * k for k in range(program.saved)}
    starts |= {Slot("flag", k): 4 * padded * program.saved + padded // 8 * k for k in range(program.flags)}
    size = 4 * padded * program.saved + padded // 8 * program.flags
    return starts, -(-size // 64) * 64 if program.saved else size


def write(kernel: Kernel, module: Any, lanes: int) -> None:
    """Adds the function "kernel" to the module."""
    signature = ir.FunctionType(ir.VoidType(), [ADDRESS, ADDRESS, I64, I64, I64, *[ADDRESS] * 4])
    _Writer(ir.Function(module, signature, "kernel"), kernel, lanes).write()


class _Writer:
    def __init__(self, function: Any, kernel: Kernel, lanes: int) -> None:
        self.function, self.kernel, self.lanes = function, kernel, lanes
        self.builder = b = ir.IRBuilder(function.append_basic_block())
        self.math = VectorMath(b, lanes)
        table, scalars, self.units, row, sample, inputs, recurrent, emit, listed = function.args

        def read(base: Any, offset: int, kind: Any) -> Any:
            return ir_tools.load(b, b.gep(base, [I64(offset)]), kind)

        self.rows: dict[Slot, Any] = {Slot("emit"): emit, Slot("grad_emit"): emit, Slot("listed"): listed}
        words = b.lshr(b.add(self.units, I64(63)), I64(6))
        self.rows[_NONZERO] = b.gep(listed, [b.shl(words, I64(3))])
        self.ahead: dict[Slot, Any] = {}  # The next row comes from memory while this one is computed.
        for k, slot in enumerate(streams(kernel)):
            stride = read(table, 16 * k + 8, I64)
            offset = b.mul(stride, row if slot.kind in _BY_ROW else sample)
            if slot.kind in _BY_ROW and slot.kind != "flag":
                self.ahead[slot] = stride
            self.rows[slot] = b.inttoptr(b.add(read(table, 16 * k, I64), offset), ADDRESS)
        self.scalars = {}
        for slot in _slots(kernel):
            if slot.kind == "scalar":
                self.scalars[slot] = ir_tools.splat(b, read(scalars, 4 * slot.number, F32), lanes)
            elif slot not in self.rows:
                gates = inputs if slot.kind.endswith("input") else recurrent
                self.rows[slot] = b.gep(gates, [b.mul(self.units, I64(4 * slot.number))])

    def write(self) -> None:
        b = self.builder
        whole = b.and_(self.units, I64(-self.lanes))
        entry = b.block
        loop, tail = self.function.append_basic_block(), self.function.append_basic_block()
        b.cbranch(b.icmp_signed(">", whole, I64(0)), loop, tail)
        b.position_at_end(loop)
        unit = b.phi(I64)
        self._step(unit, None)
        following = b.add(unit, I64(self.lanes))
        unit.add_incoming(I64(0), entry)
        unit.add_incoming(following, loop)
        b.cbranch(b.icmp_signed("<", following, whole), loop, tail)
        b.position_at_end(tail)
        with b.if_then(b.icmp_signed("<", whole, self.units)):
            self._step(whole, ir_tools.first_lanes(b, b.sub(self.units, whole), self.lanes))
        b.ret_void()

    def _step(self, unit: Any, mask: Any) -> None:
        b, floats = self.builder, self.math.floats
        bits, masks = ir.IntType(self.lanes), ir.VectorType(BIT, self.lanes)

        def at(slot: Slot, is_mask: bool = False) -> Any:
            offset = b.lshr(unit, I64(3)) if is_mask else b.shl(unit, I64(2))
            return b.gep(self.rows[slot], [offset], source_etype=I8)

        for slot, stride in self.ahead.items():
            ir_tools.prefetch(b, b.gep(at(slot), [stride], source_etype=I8))
        values: list[Any] = []
        for node in self.kernel.nodes:
            if node.op == "const":
                values.append(
                    masks([node.value] * self.lanes) if node.is_mask else self.math.number(node.value)
                )
            elif node.op != "load":
                values.append(self._operate(node, [values[arg] for arg in node.args]))
            elif node.value.kind == "scalar":
                values.append(self.scalars[node.value])
            elif node.is_mask:
                values.append(b.bitcast(ir_tools.load(b, at(node.value, True), bits), masks))
            else:
                values.append(ir_tools.load(b, at(node.value), floats, mask))
                if node.value.kind == "grad_emit":  # The time loop scatters the next list into zeros.
                    ir_tools.store(b, at(node.value), floats(None))
        results = {slot: values[position] for slot, position in self.kernel.stores}
        if (emit := results.get(Slot("emit"))) is not None:
            listed = results[Slot("listed")]
            results[_NONZERO] = b.and_(listed, b.fcmp_unordered("!=", emit, floats(None)))
            results[Slot("listed")] = b.and_(listed, b.fcmp_ordered("==", emit, emit))
        for slot, value in results.items():
            if value.type == masks:
                ir_tools.store(
                    b, at(slot, True), b.bitcast(value if mask is None else b.and_(value, mask), bits)
                )
                continue
            if slot.kind == "grad_param":
                value = b.fadd(ir_tools.load(b, at(slot), floats, mask), value)
            ir_tools.store(b, at(slot), value, mask)

    def _operate(self, node: Node, args: list[Any]) -> Any:
        if method := _ARITHMETIC.get(node.op) or _LOGIC.get(node.op):
            return getattr(self.builder, method)(*args)
        if node.op in _COMPARISONS:
            return self.builder.fcmp_ordered(_COMPARISONS[node.op], *args)
        if node.op in _INTRINSICS:
            return ir_tools.vector_intrinsic(self.builder, _INTRINSICS[node.op], *args)
        return getattr(self.math, node.op)(*args)
