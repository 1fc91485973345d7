"""What the forward pass writes down for the backward pass: one row of bytes for each layer, step and sample.

Beside the values that the cell saves, a row holds two bits for each unit, "listed" and "not zero", from which
its lists can be made again. Bits take less memory than the lists, their size is known beforehand, and no
damage to them can lead outside a layer. A spike's value is 1 or NaN, and the bits tell these apart: a NaN is
"not zero" without being "listed". Only graded events need their values written down as well.
"""

import math
from typing import NamedTuple

from fewfire.engine.cpu.compiler import cell_code
from fewfire.engine.cpu.compiler.language import Bytes, Floats, Ints, Longs, cast, count_bits
from fewfire.engine.cpu.compiler.vectors import counting, filled, lanes, load, load_bits, selected, store
from fewfire.engine.cpu.passes.stack import TAPE, Stack
from fewfire.engine.cpu.runtime.jobs import Lists, Turn, bounds_of, entries_of, length_of
from fewfire.engine.cpu.runtime.memory import Symbol, round_up

_NAN = math.nan


class Record(NamedTuple):
    units: int
    graded: int  # 0 for spikes.
    bits: Bytes = 0  # The two rows of bits, in whole 64-bit words. Null if nothing is written down.
    values: Bytes = 0  # Null for spikes, and if no weight gradient needs them.
    saved: Bytes = 0  # The cell's own.
    row_bytes: int = 0


def records(stack: Stack) -> tuple[list[Record], int]:
    """Those of each layer, and the size of the tape that holds them all."""
    found, size = [], 0
    for k, layer in enumerate(stack.layers):
        program, units = layer.program, layer.units
        if not stack.differentiable or k + 1 < stack.frozen:
            found.append(Record(units, not program.spikes))
            continue
        is_read = layer.recurrent is not None or k + 1 < len(stack.layers)
        values = 4 * round_up(units, 16) if program.emits and is_read and not program.spikes else 0
        saved, bits = round_up(cell_code.saved_layout(program, units)[1], 8), bit_bytes(units) * program.emits
        row, start = round_up(values + saved + bits, 64 if values or program.saved else 8), Symbol(TAPE, size)
        places = bits and start + values + saved, values and start, start + values
        found.append(Record(units, not program.spikes, *places, row))
        size += round_up(stack.rows * row, 64)
    return found, size


def bit_bytes(units: int) -> int:
    return 16 * words_for(units)


def words_for(units: int) -> int:
    return (units + 63) >> 6


def word_of(bits: Longs, word: int, units: int) -> int:
    """Nothing writes the bits beyond the last unit."""
    return bits[word] & -1 >> max(64 * word + 64 - units, 0)


def listed_bits(bits: Bytes, units: int, unit: int) -> int:
    either = load_bits(bits, unit) | load_bits(bits + 8 * words_for(units), unit)
    return either & (1 << min(units - unit, lanes())) - 1


def _append_units(indices: Ints, bits: Bytes, more: Bytes | None, units: int) -> int:
    """Lists the units that are set in one row of bits, or in either of two. Returns their number."""
    count, last = 0, units - 1 & -lanes()
    for unit in range(0, last, lanes()):
        chosen = load_bits(bits, unit) | (0 if more is None else load_bits(more, unit))
        store(indices + count, selected(counting(unit), chosen))
        count += count_bits(chosen)
    rest = (load_bits(bits, last) | (0 if more is None else load_bits(more, last))) & (1 << units - last) - 1
    store(indices + count, selected(counting(last), rest))
    return count + count_bits(rest)


def append_listed(indices: Ints, bits: Bytes, units: int) -> int:
    return _append_units(indices, bits, bits + 8 * words_for(units), units)


def append_nonzeros(indices: Ints, values: Floats, bits: Bytes, units: int, row: Floats, graded: int) -> int:
    """Lists the non-zeros of a row, which is read only if they are graded. Returns their number."""
    listed, words = cast(bits, Longs), words_for(units)
    count, nans = _append_units(indices, bits + 8 * words, None, units), 0
    if graded:
        for k in range(count):
            values[k] = row[indices[k]]
    else:
        store(values, filled(2 * lanes(), 1))  # This is enough for most lists, and spares them a branch.
        for k in range(2 * lanes(), count, lanes()):
            store(values + k, filled(lanes(), 1))
        for word in range(words):
            nans |= word_of(listed + words, word, units) & (listed[word] ^ -1)
        for k in range(count if nans else 0):
            values[k] = 1.0 if listed[indices[k] >> 6] >> (indices[k] & 63) & 1 else _NAN
    return count


def append_dense_nonzeros(indices: Ints, values: Floats, row: Floats, units: int) -> int:
    count = 0
    for unit in range(0, units, lanes()):
        vector = load(row + unit, lanes(), units - unit)
        store(indices + count, selected(counting(unit), vector != 0))
        store(values + count, selected(vector, vector != 0))
        count += count_bits(vector != 0)
    return count


def close_for_gradients(bounds: Longs, indices: Ints, values: Floats, at: int, count: int) -> int:
    """Pads a list as an event gradient needs it, and zeroes its values. Returns where the next one begins."""
    bounds[0], bounds[1] = at, at + count
    store(cast(indices + (at + count), Floats), filled(4, 0))
    for k in range(0, count, lanes()):
        store(values + (at + k), filled(lanes(), 0))
    return at + (count + 3 & -4)


class Replay(NamedTuple):
    record: Record
    lists: Lists
    lag: int = (
        0  # 1 for the lists that fed each step through the recurrence, which are those of the step before.
    )
    emitted: Floats = 0  # What that was before the first step. Null is silence.


def replay_listed(job: Replay, turn: Turn) -> None:
    record, at = job.record, 0
    indices, values = entries_of(job.lists, turn)
    for step in range(turn.start, turn.stop):
        for sample in range(turn.first, turn.last):
            bits = record.bits + (step * turn.span.batch + sample) * record.row_bytes
            count = append_listed(indices + at, bits, record.units) if step < length_of(turn, sample) else 0
            at = close_for_gradients(bounds_of(job.lists, turn, step, sample), indices, values, at, count)


def replay_nonzeros(job: Replay, turn: Turn) -> None:
    record, units, at = job.record, job.record.units, 0
    indices, values = entries_of(job.lists, turn)
    for step in range(turn.start - job.lag, turn.stop - job.lag):
        for sample in range(turn.first, turn.last):
            bounds, row = (
                bounds_of(job.lists, turn, step, sample),
                (step * turn.span.batch + sample) * record.row_bytes,
            )
            bounds[0] = at
            if step + job.lag < length_of(turn, sample):
                if step < 0:
                    if job.emitted:
                        at += append_dense_nonzeros(
                            indices + at, values + at, job.emitted + sample * units, units
                        )
                else:
                    bits, dense = record.bits + row, cast(record.values + row, Floats)
                    at += append_nonzeros(indices + at, values + at, bits, units, dense, record.graded)
            bounds[1] = at
