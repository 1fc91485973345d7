"""Shortens a list that is longer than its layer's cap."""

from typing import NamedTuple

from fewfire.engine.cpu.compiler.language import Bytes, Floats, Ints, Longs, cast
from fewfire.engine.cpu.passes.record import append_listed, words_for
from fewfire.engine.cpu.runtime.jobs import Turn
from fewfire.engine.noise import KEYS, row_keys, unit_keys


class Cap(NamedTuple):
    limit: int
    units: int
    seed: Longs
    step: Longs
    dropped: Longs
    indices: Ints  # These two have a row for each worker.
    keys: Longs
    stride: int


def apply_cap(cap: Cap, turn: Turn, step: int, sample: int, emit: Floats, bits: Bytes) -> None:
    """Clears the bits of all but the entries of lowest key. NaN comes first, and then what is not zero."""
    indices, keys = cap.indices + turn.worker * cap.stride, cap.keys + turn.worker * cap.stride
    count = append_listed(indices, bits, cap.units)
    if count <= cap.limit:
        return
    row_key = row_keys(cap.seed[sample], cap.step[sample] + step)
    for k in range(count):
        value = emit[indices[k]]
        keys[k] = ((value == value) + (value == 0)) * KEYS + unit_keys(row_key, indices[k])
    low, high, limit, below = 0, 3 * KEYS, 0, 0
    while below != cap.limit:  # Keys are distinct, so some limit has exactly so many of them below it.
        limit, below = (low + high) >> 1, 0
        for k in range(count):
            below += keys[k] < limit
        if below < cap.limit:
            low = limit + 1
        else:
            high = limit
    for k in range(count):
        if keys[k] >= limit:
            word, others = cast(bits, Longs) + (indices[k] >> 6), (1 << (indices[k] & 63)) ^ -1
            word[0] &= others
            word[words_for(cap.units)] &= others
            cap.dropped[2 * sample + (emit[indices[k]] == 0)] += 1
