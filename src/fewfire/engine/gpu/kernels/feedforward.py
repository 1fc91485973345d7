# mypy: ignore-errors
# ruff: noqa: RUF005  (Triton's tuples have no unpacking)
"""The time loops of a layer whose neurons never meet: one with no recurrence and no cap.

A thread takes one neuron through all its steps, with the state in its registers. Writing a list would make
the threads wait for each other at every step, so the events leave densely, and `entries.compact` lists all
steps at once afterwards. These loops have no barrier.
"""

import triton
import triton.language as tl

from fewfire.engine.gpu.kernels.tiles import load_each, load_scalars, store_each


@triton.jit(do_not_specialize=["steps"])
def forward_apart(
    currents,  # [T, B, GATES, N]
    first,  # [STATES, B, N]
    final,  # [STATES, B, N]
    constants,  # [PARAMS, N]
    scalars,
    lengths,
    outputs,  # [OUTPUTS, T, B, N]
    saved,  # [T, B, SAVED, N]
    flags,  # [T, B, FLAGS, N]
    # If the cell emits:
    values,  # [T, B, N], written only where listed
    listed,  # [T, B, N], bytes
    steps,
    STEP: tl.constexpr,
    UNITS: tl.constexpr,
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
    units = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask, own, plane = units < UNITS, sample * UNITS + units, batch * UNITS
    scalar, param = load_scalars(scalars, SCALARS, units), load_each(constants + units, UNITS, PARAMS, mask)
    state = load_each(first + own, plane, STATES, mask)

    row, end = sample, tl.load(lengths + sample) * batch
    while row < end:
        inputs = load_each(currents + row * (GATES * UNITS) + units, UNITS, GATES, mask)
        state, output, kept, flag, emission = STEP(state, inputs, (), param, scalar, TILE)
        store_each(outputs + row * UNITS + units, steps * plane, OUTPUTS, output, mask)
        store_each(saved + row * (SAVED * UNITS) + units, UNITS, SAVED, kept, mask)
        store_each(flags + row * (FLAGS * UNITS) + units, UNITS, FLAGS, flag, mask)
        if values is not None:
            tl.store(values + row * UNITS + units, emission[0], mask & emission[1])
            tl.store(listed + row * UNITS + units, emission[1].to(tl.uint8), mask)
        row += batch
    store_each(final + own, plane, STATES, state, mask)


@triton.jit(do_not_specialize=["steps"])
def backward_apart(
    grad_currents,  # [T, B, GATES, N]
    grad_final,  # [STATES, B, N]
    carried,  # [STATES + LEARNED, B, N]: gets those of the first state, then each sample's of the constants.
    constants,  # [PARAMS, N]
    scalars,
    lengths,
    grad_outputs,  # [OUTPUTS, T, B, N]
    saved,  # [T, B, SAVED, N]
    flags,  # [T, B, FLAGS, N]
    grad_emit,  # [T, B, N], if the cell emits
    steps,
    STEP: tl.constexpr,
    LEARNED: tl.constexpr,
    UNITS: tl.constexpr,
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
    units = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask, own, plane = units < UNITS, sample * UNITS + units, batch * UNITS
    scalar, param = load_scalars(scalars, SCALARS, units), load_each(constants + units, UNITS, PARAMS, mask)
    grad_state = load_each(grad_final + own, plane, STATES, mask)
    totals = ()
    for _ in tl.static_range(LEARNED):
        totals = totals + (tl.zeros((TILE,), tl.float32),)

    row = (tl.load(lengths + sample) - 1) * batch + sample
    while row >= 0:
        kept = load_each(saved + row * (SAVED * UNITS) + units, UNITS, SAVED, mask)
        flag = load_each(flags + row * (FLAGS * UNITS) + units, UNITS, FLAGS, mask)
        grad_output = load_each(grad_outputs + row * UNITS + units, steps * plane, OUTPUTS, mask)
        emit = () if grad_emit is None else load_each(grad_emit + row * UNITS + units, 0, 1, mask)
        grad_state, inputs, _recurrent, shares = STEP(
            grad_state, grad_output, emit, kept, flag, param, scalar, TILE
        )
        store_each(grad_currents + row * (GATES * UNITS) + units, UNITS, GATES, inputs, mask)
        sums = ()
        for k in tl.static_range(LEARNED):
            sums = sums + (totals[k] + shares[k],)
        totals = sums
        row -= batch
    store_each(carried + own, plane, STATES, grad_state, mask)
    store_each(carried + STATES * plane + own, plane, LEARNED, totals, mask)
