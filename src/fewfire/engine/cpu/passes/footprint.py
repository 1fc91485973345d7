"""The memory that calls take, read off the layouts that they would have on a long sequence."""

from collections import Counter
from collections.abc import Sequence

from fewfire.engine.call import Call, Footprint
from fewfire.engine.cpu.passes.backward_layout import backward_layout
from fewfire.engine.cpu.passes.forward_layout import forward_layout
from fewfire.engine.cpu.passes.function import describe
from fewfire.engine.cpu.passes.record import records
from fewfire.engine.cpu.passes.stack import rounded
from fewfire.engine.cpu.runtime import pool

_LONG = 1 << 16  # Steps, at which every block has its full size.
_TOUCHED = 0.25  # The share of the room for the longest possible lists that is taken to be in use.


def footprint(calls: Sequence[Call]) -> Footprint:
    settings, tensors = describe(calls)
    stack, record = settings.stack, records(settings.stack)[1]
    stack = stack._replace(steps=_LONG, entries=stack.entries * _LONG // max(stack.steps, 1))
    passes = [forward_layout(stack)[:2]]
    if stack.differentiable:
        wanted = tuple(name for name, tensor in tensors.items() if tensor.requires_grad)
        slots = [stack.rows * layer.units for layer in stack.layers]
        listed = tuple(rounded(int(_TOUCHED * most), most) for most in slots)
        passes.append(backward_layout(stack, (), wanted, listed)[:2])
    # The passes take turns with the same scratch. Staged events are counted by the entry instead.
    weights = rows = block_steps = 0.0
    for memory, span in passes:
        sizes: Counter[str] = Counter()
        for _, size, purpose in memory.pieces:
            sizes[purpose] += size
        weights = max(weights, sizes["weights"])
        if (block := sizes["rows"] + _TOUCHED * sizes["lists"]) > rows:
            rows, block_steps = block, span.block_steps
    # An entry is an index and a value. It is staged before it is returned, and has a gradient later.
    return Footprint(8 * pool.SLACK, 8 + 4 * pool.SLACK, weights, rows / block_steps, block_steps, record)
