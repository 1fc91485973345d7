"""The arguments of each kernel, as C structures. Kernels read the same classes, field by field.

Strides count elements. A row is one step of one sample, numbered `step * batch + sample`.
"""

import ctypes
from typing import TYPE_CHECKING, Any, get_type_hints

TILE = 64  # Columns whose sums fit in registers, and whose weights fit in one core's cache.
DOT_LISTS = 64  # Lists whose dot products are taken together.
QUAD_WORDS = 8  # Four indices, their list, and the place of their results.

if TYPE_CHECKING:
    Floats = Any
    Ints = Any
    Longs = Any
    Function = Any
else:

    class Floats(ctypes.c_void_p): ...

    class Ints(ctypes.c_void_p): ...

    class Longs(ctypes.c_void_p): ...

    class Function(ctypes.c_void_p): ...


def structure(cls: Any) -> Any:
    """Makes a structure's fields from its annotations."""
    cls._fields_ = [
        (name, {int: ctypes.c_int64}.get(kind, kind)) for name, kind in get_type_hints(cls).items()
    ]
    return cls


@structure
class Table(ctypes.Structure):
    """A matrix whose [row, tile * TILE + c] is at `row * row_stride + tile * tile_stride + c`."""

    data: Floats
    row_stride: int
    tile_stride: int
    rows: int
    width: int


@structure
class Lists(ctypes.Structure):
    offsets: Longs
    indices: Ints
    values: Floats


@structure
class Scratch(ctypes.Structure):
    """Room for each worker to hold lists of its own."""

    lists: Lists
    rows: int  # Offsets for each worker.
    entries: int


@structure
class DotRoom(ctypes.Structure):
    """Room for each worker to take the dot products of DOT_LISTS lists."""

    strip: int  # The columns to take at a time.
    ahead: int  # How many rows of the table to prefetch in advance; 0 for none.
    quads: Ints
    sums: Floats
    stride: int  # In quads.
    starts: Ints
    starts_stride: int


@structure
class Span(ctypes.Structure):
    """The block of steps that a kernel works on."""

    start: int
    stop: int
    batch: int
    lengths: Longs


@structure
class CellCall(ctypes.Structure):
    function: Function
    streams: Longs  # (address, bytes from one row or sample to the next); see `cell_code.streams`.
    scalars: Floats
    units: int


@structure
class Check(ctypes.Structure):
    workers: int
    lists: Lists
    rows: int
    entries: int
    found: Longs  # From each worker: its longest list (-1 for a wrong offset) and largest unsigned index.


@structure
class Pack(ctypes.Structure):
    workers: int
    source: Floats  # Contiguous.
    transposed: int
    target: Table


@structure
class InputSums(ctypes.Structure):
    workers: int
    span: Span
    inputs: Lists
    weight: Table
    currents: Table  # One row for each of the block's.
    scratch: Scratch


@structure
class ForwardSteps(ctypes.Structure):
    workers: int
    span: Span
    cell: CellCall
    currents: Table
    weight: Table  # Recurrent; null if there is none.
    group: int  # The samples that take the recurrent product together, a tile at a time.
    emitted: Floats  # [batch, units], carried between blocks; null if there is no recurrence.
    rows: Floats  # For each worker: emitted values, listing bits, and a group's recurrent currents.
    rows_stride: int
    active: Lists  # Each sample's last non-zeros; `offsets` holds their counts, a cache line apart.
    active_stride: int
    staged: Lists  # The block's lists, worker after worker; `offsets` holds each row's count.
    totals: Longs  # The entries that each worker staged.
    events: Lists  # Where `collect_lists` puts them.
    cap: int  # 0 for none.
    seed: Longs
    step: Longs
    dropped: Longs
    keys: Longs  # [workers, units]


@structure
class Columns(ctypes.Structure):
    """For each block and source, the rows at which the source is not zero."""

    workers: int
    span: Span  # All steps.
    block_steps: int
    delay: int  # 1 if a step is fed by the lists of the step before.
    events: Lists
    sources: int
    columns: Lists  # `offsets` is [blocks, sources + 2]; a block's entries lie where its events do.
    scratch: Scratch


@structure
class BackwardSteps(ctypes.Structure):
    workers: int
    span: Span
    cell: CellCall
    grad_input: Table  # Of the currents: one row for each of the block's.
    grad_recurrent: Table  # Likewise; often the same memory.
    weight: Table
    room: DotRoom
    events: Lists  # The layer's own, with the gradients of their values; null if it emits nothing.
    grad_emitted: Floats  # [batch, units], of the last step's events; may be null.
    pending: Floats  # [batch * units]: what the recurrence sends back to the lists of the step before.
    rows: Floats  # For each worker: a dense row of event gradients.
    rows_stride: int


@structure
class WeightGradient(ctypes.Structure):
    grad_currents: Table
    columns: Lists  # Of this block.
    grad_weight: Table  # Null if it is not needed.


@structure
class BackwardProducts(ctypes.Structure):
    workers: int
    span: Span
    tasks: Longs  # The number of tasks taken so far.
    accumulate: int  # 0 for the block that first writes the weight gradients.
    input: WeightGradient
    recurrent: WeightGradient
    inputs: Lists  # With room for the gradients of their values; null if those are not needed.
    weight: Table
    room: DotRoom


@structure
class Dropout(ctypes.Structure):
    workers: int
    rows: int
    batch: int
    units: int
    scale: Lists  # Written to `values`. Without offsets, every unit of every row is an entry.
    seed: Longs
    step: Longs
    least_key: int
    kept: Floats  # The one value that kept entries get.


# Each is called as kernel(job, worker), for every worker of the job.
KERNELS = (
    "check_lists",
    "pack",
    "input_sums",
    "forward_steps",
    "collect_lists",
    "list_columns",
    "backward_steps",
    "backward_products",
    "dropout_scale",
)
