# mypy: ignore-errors
"""The keys of `engine.noise`, for dropout, caps and the noise of cells."""

import triton
import triton.language as tl

# A rank is a tier above a 32-bit key. A cap keeps the lowest: NaN, then other non-zeros, then zeros.
ZERO = tl.constexpr(2 << 32)
UNLISTED = tl.constexpr(3 << 32)


@triton.jit
def _mix(x):
    x = x.to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return (x ^ (x >> 15)).to(tl.int64)


@triton.jit
def keys(seed, step, units):
    row_key = _mix(_mix(seed + step) + (seed >> 32))
    return _mix(row_key + units.to(tl.int64) * 0x61C88647)


@triton.jit
def uniform(low, high, unit, draw):
    first = _mix(low.to(tl.int64) + (draw.to(tl.int64) << 24))
    key = _mix(_mix(_mix(first + high.to(tl.int64)) + unit.to(tl.int64) * 0x61C88647) + first)
    return (key >> 8).to(tl.float32) * (1.0 / (1 << 24))


@triton.jit
def rank(value, listed, key):
    tier = (value == value).to(tl.int64) + (value == 0).to(tl.int64)
    return tl.where(listed, (tier << 32) + key, UNLISTED)


@triton.jit
def cut(ranks, limit, UNITS: tl.constexpr, TILE: tl.constexpr):
    """A rank with `limit` listed entries below it, or all if there are fewer. Bisects, as no ranks tie."""
    low = tl.full((), 0, tl.int64)
    high = tl.full((), UNLISTED, tl.int64)
    guess = high
    while low < high:
        below = 0
        for start in range(0, UNITS, TILE):
            units = start + tl.arange(0, TILE)
            below += tl.sum((tl.load(ranks + units, units < UNITS, other=UNLISTED) < guess).to(tl.int32))
        low = tl.where(below < limit, guess + 1, tl.where(below == limit, guess, low))
        high = tl.where(below < limit, high, guess)
        guess = (low + high) >> 1
    return high


@triton.jit(do_not_specialize=["batch", "units", "least"])
def dropout(kept, offsets, indices, seeds, steps, batch, units, least: tl.int64, TILE: tl.constexpr):
    """Writes 1 where the key is at least `least`, else 0. One program for each list or dense row."""
    row = tl.program_id(0).to(tl.int64)
    seed, step = tl.load(seeds + row % batch), tl.load(steps + row % batch) + row // batch
    if offsets is None:
        start, end = row * units, (row + 1) * units
    else:
        start, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    while start < end:
        entries = start + tl.arange(0, TILE)
        unit = (
            entries - row * units if offsets is None else tl.load(indices + entries, entries < end, other=0)
        )
        tl.store(kept + entries, (keys(seed, step, unit) >= least).to(tl.float32), entries < end)
        start += TILE
