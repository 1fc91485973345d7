"""Tells a compiled cell where its operands are, and starts the state that it updates."""

from typing import Annotated, Any, NamedTuple

from fewfire.engine.cpu.compiler import cell_code
from fewfire.engine.cpu.compiler.language import Floats, Function, Longs
from fewfire.engine.cpu.passes.record import Record
from fewfire.engine.cpu.passes.stack import SCALARS, Stack
from fewfire.engine.cpu.runtime.jobs import Turn, clear, copy_words
from fewfire.engine.cpu.runtime.memory import Memory, Symbol
from fewfire.engine.cpu.runtime.tasks import Code
from fewfire.engine.tracing import Kernel, Slot

Streams = dict[Slot, tuple[Any, int]]  # An address, and the bytes from one row or sample to the next.


class Carried(NamedTuple):
    """A row for each sample, which a time loop updates, and where it starts from; null is zero."""

    target: Floats
    width: int
    source: Floats = 0
    source_stride: int = 0


class CellCall(NamedTuple):
    function: Function
    streams: Longs  # In the order of `cell_code.streams`.
    scalars: Floats
    units: int
    carried: Annotated[Any, Carried]
    carried_count: int


def cell_call(
    stack: Stack,
    number: int,
    memory: Memory,
    record: Record,
    kernel: Kernel,
    own: Streams,
    carried: list[Carried],
) -> CellCall:
    """Adds what the cell reads in both directions to the streams of one."""
    layer = stack.layers[number]
    streams = {
        Slot("param", k): (memory.operand((number, "param", k), (layer.units,)), 0)
        for k in range(layer.params)
    }
    for slot, start in cell_code.saved_layout(layer.program, layer.units)[0].items():
        streams[slot] = record.saved + start, record.row_bytes
    table = [(streams | own)[slot] for slot in cell_code.streams(kernel)]
    scalars = Symbol(SCALARS, 4 * sum(earlier.scalars for earlier in stack.layers[:number]))
    return CellCall(Code(kernel), table, scalars, layer.units, carried, len(carried))


def start_carried(cell: CellCall, turn: Turn) -> None:
    for number in range(0 if turn.round else cell.carried_count):
        each = cell.carried[number]
        for sample in range(turn.first, turn.last):
            if each.source:
                copy_words(
                    each.target + sample * each.width, each.source + sample * each.source_stride, each.width
                )
            else:
                clear(each.target + sample * each.width, each.width)
