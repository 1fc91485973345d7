# mypy: ignore-errors
# ruff: noqa: RUF005  (Triton's tuples have no unpacking)
"""The forward time loop of a recurrent or capped layer. A program takes one sample through all its steps."""

import triton
import triton.language as tl

from fewfire.engine.gpu.kernels import draws
from fewfire.engine.gpu.kernels.rows import weighted_sums
from fewfire.engine.gpu.kernels.tiles import load_each, load_scalars, spread, store_each


@triton.jit
def _append(indices, values, count, units, value, chosen):
    places = count + tl.cumsum(chosen.to(tl.int32), 0) - 1
    tl.store(indices + places, units, chosen)
    tl.store(values + places, value, chosen)
    return count + tl.sum(chosen.to(tl.int32))


@triton.jit
def _delayed(value, t, history, first, shares, taps, slots, units, UNITS: tl.constexpr):
    """What arrives in the next step of all that each neuron has emitted. `history` is a ring of steps."""
    mask, now = units < UNITS, (t % slots).to(tl.int32)
    lag, total, tap = tl.load(first + units, mask, other=0), tl.zeros_like(value), 0
    while tap < taps:
        slot = tl.where(lag > now, slots, 0) + now - lag
        earlier = tl.load(history + slot.to(tl.int64) * UNITS + units, mask & (lag > 0), other=0)
        total = tl.fma(tl.load(shares + units, mask, other=0), tl.where(lag > 0, earlier, value), total)
        lag, shares, tap = lag + 1, shares + UNITS, tap + 1
    tl.store(history + now.to(tl.int64) * UNITS + units, value, mask)
    return total


@triton.jit
def _emit(
    indices, values, count, at, sent_indices, sent_values, sent, sent_at, units, value, listed, leaving
):
    """Adds a tile to the step's list and, for a recurrence, the non-zeros of `leaving` to a shorter one."""
    if sent_indices is None:
        count = _append(indices + at, values + at, count, units, value, listed)
    else:
        fired = leaving != 0
        both = listed.to(tl.int32) + (fired.to(tl.int32) << 16)  # One scan across the warps serves both.
        before, totals = tl.cumsum(both, 0) - both, tl.sum(both)
        places, sent_places = at + count + (before & 0xFFFF), sent_at + sent + (before >> 16)
        tl.store(indices + places, units, listed)
        tl.store(values + places, value, listed)
        tl.store(sent_indices + sent_places, units, fired)
        tl.store(sent_values + sent_places, leaving, fired)
        count += totals & 0xFFFF
        sent += totals >> 16
    return count, sent


@triton.jit(do_not_specialize=["taps", "slots", "limit", "steps"])
def forward_loop(
    currents,  # [T, B, GATES, N]
    states,  # [2, STATES, B, N]: the initial state twice. The final one is left in the first half.
    constants,  # [PARAMS, N]
    scalars,
    lengths,
    outputs,  # [OUTPUTS, T, B, N]
    saved,  # [T, B, SAVED, N]
    flags,  # [T, B, FLAGS, N]
    counts,  # [1 + T * B]: a zero first, so that their running sums are offsets
    indices,  # [T, B, SPAN]
    values,
    # If the layer is recurrent:
    weight,  # [N, GATES, N]
    emitted,  # [B, N]: from the step before the first, replaced by the last step's
    sent_indices,  # [B, 2, N], scratch
    sent_values,
    # If that is through delays:
    due,  # [slots, B, GATES, N]: the currents of earlier calls' spikes
    history,  # [B, slots, N], scratch that starts as zeros
    first,  # [N]: the lag of each neuron's first tap
    shares,  # [taps, N]
    taps,
    slots,
    # If it has a cap:
    limit,
    seeds,
    steps_before,
    dropped,  # [B, 2]
    ranks,  # [B, N], scratch
    candidates,
    steps,
    STEP: tl.constexpr,
    IN_FLIGHT: tl.constexpr,
    UNITS: tl.constexpr,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
    GATES: tl.constexpr,
    STATES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SAVED: tl.constexpr,
    FLAGS: tl.constexpr,
    PARAMS: tl.constexpr,
    SCALARS: tl.constexpr,
):
    sample, batch = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    tile = tl.arange(0, TILE)
    own, plane = sample * UNITS, batch * UNITS
    length = tl.load(lengths + sample)
    scalar = load_scalars(scalars, SCALARS, tile)
    lost, lost_zeros = tl.full((), 0, tl.int64), tl.full((), 0, tl.int64)

    received = 0
    if weight is not None:
        at = 2 * own + (length & 1) * UNITS
        for start in range(0, SPAN, TILE):
            units = tile + start
            value = tl.load(emitted + own + units, units < UNITS, other=0)
            received = _append(sent_indices + at, sent_values + at, received, units, value, value != 0)
        tl.debug_barrier()  # Every thread reads the whole list.

    t = tl.full((), 0, tl.int64)
    while t < length:
        row, half = t * batch + sample, (length - t) & 1  # A step reads one half and writes the other.
        received_at, sent_at = 2 * own + half * UNITS, 2 * own + (1 - half) * UNITS
        ending = spread(t, tile) == length - 1
        count = 0
        sent = 0
        for start in range(0, SPAN, TILE):
            units = tile + start
            mask = units < UNITS
            # These loads come first so that they travel while the weight rows do.
            inputs = load_each(currents + row * (GATES * UNITS) + units, UNITS, GATES, mask)
            state = load_each(states + half * STATES * plane + own + units, plane, STATES, mask)
            param = load_each(constants + units, UNITS, PARAMS, mask)
            if weight is None:
                recurrent = ()
            else:
                sources, factors = sent_indices + received_at, sent_values + received_at
                recurrent = weighted_sums(
                    sources, factors, received, weight + units, mask, GATES * UNITS, GATES, IN_FLIGHT
                )
                if due is not None:
                    is_due = mask & (spread(t, tile) < slots)
                    earlier, sums = load_each(due + row * (GATES * UNITS) + units, UNITS, GATES, is_due), ()
                    for gate in tl.static_range(GATES):
                        sums = sums + (earlier[gate] + recurrent[gate],)
                    recurrent = sums

            new, output, kept, flag, emission = STEP(state, inputs, recurrent, param, scalar, TILE)

            store_each(states + (1 - half) * STATES * plane + own + units, plane, STATES, new, mask)
            store_each(outputs + row * UNITS + units, steps * plane, OUTPUTS, output, mask)
            store_each(saved + row * (SAVED * UNITS) + units, UNITS, SAVED, kept, mask)
            store_each(flags + row * (FLAGS * UNITS) + units, UNITS, FLAGS, flag, mask)
            listed = emission[1] & mask
            value = tl.where(listed, emission[0], 0.0)
            if ranks is None:
                leaving = value
                if due is not None:
                    ring = history + own * slots
                    leaving = _delayed(value, t, ring, first, shares, taps, slots, units, UNITS)
                count, sent = _emit(
                    indices, values, count, row * SPAN, sent_indices, sent_values, sent, sent_at,
                    units, value, listed, leaving,
                )  # fmt: skip
                if weight is not None:
                    tl.store(emitted + own + units, value, mask & ending)
            else:
                key = draws.keys(tl.load(seeds + sample), tl.load(steps_before + sample) + t, units)
                tl.store(ranks + own + units, draws.rank(value, listed, key), mask)
                tl.store(candidates + own + units, value, mask)

        if ranks is not None:
            tl.debug_barrier()  # The cut depends on the ranks of all tiles.
            cut = draws.cut(ranks + own, limit, UNITS, TILE)
            for start in range(0, SPAN, TILE):
                units = tile + start
                mask = units < UNITS
                rank = tl.load(ranks + own + units, mask, other=draws.UNLISTED)
                value = tl.load(candidates + own + units, rank < cut, other=0)
                lost += tl.sum(((rank >= cut) & (rank < draws.UNLISTED)).to(tl.int32))
                lost_zeros += tl.sum(((rank >= cut) & (rank >> 32 == draws.ZERO >> 32)).to(tl.int32))
                leaving = value
                if due is not None:
                    ring = history + own * slots
                    leaving = _delayed(value, t, ring, first, shares, taps, slots, units, UNITS)
                count, sent = _emit(
                    indices, values, count, row * SPAN, sent_indices, sent_values, sent, sent_at,
                    units, value, rank < cut, leaving,
                )  # fmt: skip
                if weight is not None:
                    tl.store(emitted + own + units, value, mask & ending)

        tl.store(counts + 1 + row, count)
        received = sent
        t += 1
        tl.debug_barrier()  # The next step reads the half that this one wrote, and overwrites the other.

    if ranks is not None:
        tl.store(dropped + 2 * sample, lost - lost_zeros)
        tl.store(dropped + 2 * sample + 1, lost_zeros)
