"""The arguments of each kernel, as C structures. Kernels read the same classes, field by field.

Every field is one 64-bit word. Strides count elements. A row is one step of one sample, numbered
`step * batch + sample`.
"""

import ctypes
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, get_type_hints

TILE = 64  # Columns whose sums fit in registers, and whose weights fit in one core's cache.
SYMBOL_SHIFT = 52  # Above this bit, a word of a template names the number to add to it. See `layout`.

if TYPE_CHECKING:
    Floats = Any
    Ints = Any
    Longs = Any
    Function = Any
    _Item = TypeVar("_Item")
    Array: TypeAlias = Any | list[_Item]
else:

    class Floats(ctypes.c_void_p): ...

    class Ints(ctypes.c_void_p): ...

    class Longs(ctypes.c_void_p): ...

    class Function(ctypes.c_void_p): ...

    class Array(ctypes.c_void_p):
        """`Array[X]` points at structures of type X."""

        def __class_getitem__(cls, item):
            return type("Array", (cls,), {"item": item})


def structure(cls: Any) -> Any:
    """Makes a structure's fields from its annotations."""
    cls._fields_ = [
        (name, {int: ctypes.c_int64}.get(kind, kind)) for name, kind in get_type_hints(cls).items()
    ]
    return cls


@structure
class Task(ctypes.Structure):
    """`kernel(job, round, part, parts, worker)`, once in each round."""

    kernel: Function
    job: Function
    part: int
    parts: int


@structure
class Queue(ctypes.Structure):
    """The tasks of one launch. Consumers read what all other tasks wrote in the same round."""

    tasks: Array[Task]
    count: int
    first_consumer: int
    last_consumer: int
    lead: int  # The rounds by which the others may be ahead of the consumers: one less than their buffers.
    first_round: int
    last_round: int
    counters: Longs  # A cache line apart: the tasks taken, then the rounds that each has finished.
    pause: Function  # Lets another thread have the core.


@structure
class Relocation(ctypes.Structure):
    template: Longs
    words: int
    target: Longs


@structure
class Table(ctypes.Structure):
    """A matrix whose [row, tile * TILE + c] is at `row * row_stride + tile * tile_stride + c`."""

    data: Floats
    row_stride: int
    tile_stride: int
    rows: int
    width: int
    prefetch: int  # 1 for weights that outgrow the cache.
    buffers: int  # So many such matrices lie one after another.
    buffer_stride: int


@structure
class Lists(ctypes.Structure):
    offsets: Longs
    indices: Ints
    values: Floats


@structure
class Room(ctypes.Structure):
    """Space for several sets of lists: one for each worker, say."""

    lists: Lists
    offsets_stride: int
    entries_stride: int


@structure
class NonzeroRoom(ctypes.Structure):
    copies: Room
    marks: Longs  # For each worker, as many bytes as its copies have entries.


@structure
class Span(ctypes.Structure):
    steps: int
    batch: int
    block_steps: int
    blocks: int
    lengths: Longs  # Null if every sample takes every step.


@structure
class Carried(ctypes.Structure):
    """A `[batch, units]` matrix that a time loop updates, and where it starts from; null is zero."""

    target: Floats
    source: Floats
    source_stride: int


@structure
class CellCall(ctypes.Structure):
    function: Function
    streams: Longs  # (address, bytes from one row or sample to the next); see `cell_code.streams`.
    scalars: Floats
    units: int


@structure
class Check(ctypes.Structure):
    lists: Lists
    rows: int
    entries: int
    units: int
    damaged: Longs  # Set to 1 if the lists are.


@structure
class Pack(ctypes.Structure):
    source: Floats  # Contiguous.
    transposed: int
    target: Table


@structure
class InputSums(ctypes.Structure):
    span: Span
    groups: int  # Of samples.
    inputs: Lists
    weight: Table
    currents: Table  # For a group's samples at a block's steps.
    room: NonzeroRoom


@structure
class Staging(ctypes.Structure):
    """Holds a launch's lists until their total is known. Workers take chunks of it as they need them."""

    chunks: Ints  # Each is so many indices, then as many values. Null if the cell emits nothing.
    chunk_entries: int
    first_block: int
    places: Longs  # For each row since that block: where its list starts, and its length.
    counters: Longs  # A cache line apart: the chunks taken, then each worker's next place and its room there.
    total: Longs


@structure
class Cap(ctypes.Structure):
    limit: int  # 0 for none.
    seed: Longs
    step: Longs
    dropped: Longs
    keys: Longs  # [workers, units]


@structure
class ForwardSteps(ctypes.Structure):
    sums: InputSums  # With no inputs, its currents are those of all rows.
    fused: int  # 1 if each task makes its own input sums, in its worker's buffer and not its group's.
    cell: CellCall
    carried: Array[Carried]
    carried_count: int
    weight: Table  # Recurrent; null if there is none.
    together: int  # The samples that take the recurrent product together, a tile at a time.
    emitted: Floats  # [batch, units], among the carried.
    rows: Floats  # For each worker: emitted values, listing bits, and those samples' recurrent currents.
    rows_stride: int
    active: Room  # Each sample's last non-zeros; `offsets` holds their count.
    staging: Staging
    cap: Cap


@structure
class Collect(ctypes.Structure):
    span: Span
    staging: Staging
    last_block: int
    collected: int  # The entries of earlier launches.
    events: Lists


@structure
class Dots(ctypes.Structure):
    """An event gradient."""

    weight: Table  # With a row for each source, or a column if the product is dense.
    dense_stride: int  # Of the dense product's rows, which take the place of the room's indices. 0 if sparse.
    room: Room


@structure
class BackwardSteps(ctypes.Structure):
    span: Span
    cell: CellCall
    carried: Array[Carried]
    carried_count: int
    grad_currents: Floats  # [rows, width], if that is a result.
    grad_input: Table  # Of a block's currents, in tiles. Null if no product needs it.
    grad_recurrent: Table  # Likewise. Null too if it equals `grad_input`, which then serves both.
    events: Lists  # The layer's own, if any, with the gradients of their values, if any.
    grad_emitted: Floats  # [batch, units], of the last step's events; may be null.
    dots: Dots  # What the recurrence, if any, sends back to the step before. Each group of samples has room.
    event_rows: Table  # For each worker: a dense row of event gradients.
    input_rows: Table  # For each sample, or each worker if there is no recurrence: what the cell last wrote.
    recurrent_rows: Table


@structure
class WeightGradient(ctypes.Structure):
    span: Span
    events: Lists
    delay: int  # 1 if a step is fed by the lists of the step before.
    room: NonzeroRoom
    columns: Room  # For each buffer of `grad_currents` and each source: the rows at which it is not zero.
    grad_currents: Table
    sums: Table  # Of the blocks so far, in tiles.
    result: Floats
    transposed: int


@structure
class WeightGradients(ctypes.Structure):
    products: Array[WeightGradient]
    count: int


@structure
class InputGradient(ctypes.Structure):
    span: Span
    inputs: Lists  # With room for the gradients of their values.
    grad_currents: Table
    dots: Dots  # Each worker has room.


@structure
class Dropout(ctypes.Structure):
    rows: int
    batch: int
    units: int
    scale: Lists  # Written to `values`. Without offsets, every unit of every row is an entry.
    seed: Longs
    step: Longs
    least_key: int
    kept: Floats  # The one value that kept entries get.


# Python calls these, as kernel(job, worker) for every worker.
ENTRIES = ("relocate", "run_queue")
TASKS = (
    "check_lists",
    "pack",
    "input_sums",
    "forward_steps",
    "collect_lists",
    "backward_steps",
    "list_columns",
    "weight_gradients",
    "input_gradient",
    "dropout_scale",
)
