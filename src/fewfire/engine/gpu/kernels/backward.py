# mypy: ignore-errors
"""The backward time loop, with the programs of the forward one."""

import triton
import triton.language as tl

from fewfire.engine.gpu.kernels.rows import dots, dots_apart, entry_block
from fewfire.engine.gpu.kernels.tiles import load_each, load_scalars, store_each


@triton.jit(do_not_specialize=["taps", "steps"])
def backward_loop(
    grad_currents,  # [T, B, GATES, N]
    carried,  # [2, STATES + LEARNED, B, N]: the final gradients twice. Those of step 0 end in the first half.
    constants,  # [PARAMS, N]
    scalars,
    lengths,
    grad_outputs,  # [OUTPUTS, T, B, N]
    saved,  # [T, B, SAVED, N]
    flags,  # [T, B, FLAGS, N]
    offsets,
    indices,
    grad_values,
    grad_emit,  # [B, 2, N], scratch that starts as zeros
    # If the layer is recurrent:
    weight,  # [N, GATES, N]
    grad_recurrent,  # [T, B, GATES, N]; the same as grad_currents unless APART
    grad_emitted,  # [B, N]
    # If that is through delays:
    lags,  # [N]: that of each neuron's first tap
    tap_shares,  # [taps, N]
    taps,
    steps,
    STEP: tl.constexpr,
    LEARNED: tl.constexpr,
    APART: tl.constexpr,
    DEPTH: tl.constexpr,
    WARPS: tl.constexpr,
    COLUMNS: tl.constexpr,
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
    WIDTH: tl.constexpr = GATES * UNITS
    sample, batch = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    tile = tl.arange(0, TILE)
    own, plane = sample * UNITS, batch * UNITS
    length = tl.load(lengths + sample)
    scalar = load_scalars(scalars, SCALARS, tile)
    places = tl.arange(0, TILE) if weight is None else entry_block(DEPTH, WARPS)

    t = length - 1
    while t >= 0:
        row, last = t * batch + sample, t == length - 1
        half = (t + 1) & 1  # A step reads one half and writes the other.
        source = carried + half * (STATES + LEARNED) * plane + own
        target = carried + (1 - half) * (STATES + LEARNED) * plane + own
        for start in range(0, SPAN, TILE):
            units = tile + start
            mask = units < UNITS
            # These loads come first so that they travel while the weight rows do.
            kept = load_each(saved + row * (SAVED * UNITS) + units, UNITS, SAVED, mask)
            flag = load_each(flags + row * (FLAGS * UNITS) + units, UNITS, FLAGS, mask)
            grad_output = load_each(grad_outputs + row * UNITS + units, steps * plane, OUTPUTS, mask)
            grad_state = load_each(source + units, plane, STATES, mask)
            totals = load_each(source + STATES * plane + units, plane, LEARNED, mask)
            param = load_each(constants + units, UNITS, PARAMS, mask)

            scattered = grad_emit + 2 * own + half * UNITS
            if start == 0:  # Gives each listed neuron its gradient, for all tiles.
                first, end = tl.load(offsets + row), tl.load(offsets + row + 1)
                while first < end:
                    entries = first + places
                    listed = entries < end
                    sources = tl.load(indices + entries, listed, other=0)
                    grad = tl.load(grad_values + entries, listed, other=0)
                    if weight is not None:
                        grad += tl.load(
                            grad_emitted + own + sources, entries < tl.where(last, end, 0), other=0
                        )
                        later = grad_recurrent + (row + batch) * WIDTH
                        if lags is None:
                            grad += dots(weight, sources, listed, later, t < length - 1, WIDTH, COLUMNS)
                        else:
                            lag, tap = tl.load(lags + sources, listed, other=0), 0
                            while tap < taps:
                                arrives = listed & (lag < length - 1 - t)
                                share = tl.load(tap_shares + tap * UNITS + sources, arrives, other=0)
                                rows = later + lag * batch * WIDTH
                                grad += share * dots_apart(weight, sources, share != 0, rows, WIDTH, COLUMNS)
                                lag, tap = lag + 1, tap + 1
                    tl.store(scattered + sources, grad, listed)
                    first += places.numel
                tl.debug_barrier()  # An entry's thread is not its neuron's.
            emit = (tl.load(scattered + units, mask, other=0),)
            tl.store(grad_emit + 2 * own + (1 - half) * UNITS + units, 0.0, mask)

            earlier, inputs, recurrent, shares = STEP(
                grad_state, grad_output, emit, kept, flag, param, scalar, TILE
            )

            store_each(target + units, plane, STATES, earlier, mask)
            for k in tl.static_range(LEARNED):
                tl.store(target + (STATES + k) * plane + units, totals[k] + shares[k], mask)
            store_each(grad_currents + row * WIDTH + units, UNITS, GATES, inputs, mask)
            if APART:
                store_each(grad_recurrent + row * WIDTH + units, UNITS, GATES, recurrent, mask)
        t -= 1
        tl.debug_barrier()  # The next step reads this one's gradients, and writes over the zeros.
