import copy
import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree

from fewfire import Events
from fewfire.events import from_mask, lists
from tests.nn.trial import listed

SHAPES = st.tuples(st.integers(0, 5), st.integers(0, 4), st.sampled_from([1, 7, 65]))
ENDS = st.none() | st.integers(-7, 7)
SLICES = st.builds(slice, ENDS, ENDS)


def sparse(shape):
    return torch.randint(-4, 5, shape) * (torch.rand(shape) < 0.4).float()


def steps_of(events):
    """The step of each event, in order."""
    return torch.repeat_interleave(events.sum((1, 2)).long()).tolist()


@given(SHAPES)
def test_from_dense_lists_exactly_the_non_zeros(shape):
    x = sparse(shape[::-1]).permute(2, 1, 0)
    events = Events.from_dense(x)
    assert (events.shape, len(events), events.dtype, events.device) == (x.shape, len(x), x.dtype, x.device)
    assert torch.equal(events.to_dense(), x) and torch.equal(listed(events), x != 0)
    assert f"listed={int(x.count_nonzero())}" in repr(events)


@given(SHAPES, SLICES, SLICES)
def test_slices(shape, time, samples):
    x = sparse(shape)
    assert torch.equal(Events.from_dense(x)[time].to_dense(), x[time])
    assert torch.equal(Events.from_dense(x)[time, samples].to_dense(), x[time, samples])


@given(SHAPES, st.sampled_from([0, 1]), st.lists(st.integers(0, 3), min_size=1, max_size=3))
def test_cat(shape, dim, sizes):
    parts = [sparse((*shape[:dim], size, *shape[dim + 1 :])) for size in sizes]
    assert torch.equal(
        Events.cat([Events.from_dense(p) for p in parts], dim).to_dense(), torch.cat(parts, dim)
    )


@pytest.mark.parametrize("dim", [None, 0, 1, 2, -1, (0, 1), (0, 2), (2, 1), [0, 1, 2]])
@given(SHAPES)
def test_sum(dim, shape):
    x = sparse(shape)
    assert torch.equal(Events.from_dense(x).sum(dim), x.sum(dim))


def test_zeros_keep_their_gradient_through_every_operation():
    x, weights = sparse((5, 3, 4)).requires_grad_(), torch.randn(3, 4, dtype=torch.float64)
    events = Events.from_dense(x)
    events = Events.cat([events[:2], events[2:]])
    events = Events.cat([events[:, :1], events[:, 1:]], 1).to(torch.float64)
    assert events.requires_grad and not events.detach().requires_grad
    (events.sum(0) * weights).sum().backward()
    assert torch.equal(x.grad, weights.float().expand(5, 3, 4))


def test_counts_become_floats_and_nan_is_kept():
    for dtype in (torch.bool, torch.uint8, torch.int64):
        assert Events.from_dense(torch.ones(1, 1, 2, dtype=dtype)).dtype == torch.float32
    assert Events.from_dense(torch.full((1, 1, 1), math.nan)).to_dense().isnan().all()


def test_copies():
    x = sparse((4, 2, 5))
    events = Events.from_dense(x)
    for other in (
        copy.deepcopy(events),
        pickle.loads(pickle.dumps(events)),
        _pytree.tree_map(torch.clone, events),
        events.to("cpu", non_blocking=True),
    ):
        assert torch.equal(other.to_dense(), x)
    with pytest.raises(AttributeError):
        events.shape = (1, 1, 1)


def test_wide_inputs_keep_their_indices():
    events = Events.from_times([0, 1], [70_000, 2**31 - 2], size=2**31 - 1, dt=1)
    assert _pytree.tree_leaves(Events.cat([events, events], 1)[:, 1:])[1].tolist() == [70_000, 2**31 - 2]


ONES = Events.from_dense(torch.ones(2, 2, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Events.from_dense(torch.ones(2, 3)), ValueError, r"\[steps, batch, units\], got \[2, 3\]"),
        (lambda: Events.from_dense(np.ones((1, 1, 1))), TypeError, "expected a real tensor"),
        (lambda: ONES.sum(3), IndexError, "from -3 to 2"),
        (lambda: Events.cat([]), ValueError, "at least one part"),
        (lambda: Events.cat([ONES, ONES[:, :1]]), ValueError, "differ only in dimension 0"),
        (lambda: Events.cat([ONES, torch.ones(2, 2, 3)]), TypeError, "expected Events"),
        (lambda: Events.from_times([0], [3], 3, 1), ValueError, "from 0 to 2, got 3"),
        (lambda: Events.from_times([0], [-1], 3, 1), ValueError, "got -1"),
        (lambda: Events.from_times([0], [0.5], 3, 1), ValueError, "whole unit indices"),
        (lambda: Events.from_times([0, 1], [0], 3, 1), ValueError, "2 times and 1 units"),
        (lambda: Events.from_times([math.nan], [0], 3, 1), ValueError, "finite times"),
        (lambda: Events.from_times(["0"], [0], 3, 1), TypeError, "integers or floats"),
        (lambda: Events.from_times([[0]], [0], 3, 1), ValueError, "one dimension"),
        (lambda: Events.from_times([0], [0], 3, 0), ValueError, "positive, finite dt"),
        (lambda: Events.from_times([0], [0], 0, 1), ValueError, "size"),
        (lambda: Events.from_times([0], [0], 3, 1, steps=-1), ValueError, "steps"),
        (lambda: Events.from_times([1.7e15], [0], 3, 0.004), ValueError, "same unit"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 4))), st.integers(1, 300), st.integers(-50, 0))
def test_ticks_in_any_order_are_all_counted(pairs, dt, t0):
    expected = torch.zeros(max(((t - t0) // dt + 1 for t, _ in pairs), default=0), 1, 5)
    for t, unit in pairs:
        expected[(t - t0) // dt, 0, unit] += 1
    times, units = np.array(pairs, np.int64).reshape(-1, 2).T
    assert torch.equal(Events.from_times(times, units, 5, dt, t0).to_dense(), expected)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("t0", [0, 0.25, -1.3])
def test_an_event_on_an_edge_starts_the_next_step(dtype, t0):
    edges = np.array([float(Fraction(str(t0)) + Fraction(4 * k, 1000)) for k in range(1, 1000)])
    for shift, first in [(0, 1), (-2e-6, 0)]:
        events = Events.from_times((edges + shift).astype(dtype), np.zeros(999), 1, 0.004, t0)
        assert steps_of(events) == list(range(first, first + 999))


def test_float16_seconds_land_in_the_right_step():
    times = np.array([0.0, 0.0663, 1.2], np.float16)
    assert steps_of(Events.from_times(times, [0, 0, 0], 1, 0.004)) == [0, 16, 300]
    assert steps_of(Events.from_times(torch.from_numpy(times), [0, 0, 0], 1, 1e-5))[-1] == 120_019


def test_narrow_and_large_integers_do_not_overflow():
    events = Events.from_times(np.array([255], np.uint8), np.array([255], np.uint8), 700, dt=1, t0=-5)
    assert events.to_dense().nonzero().tolist() == [[260, 0, 255]]
    assert steps_of(Events.from_times([2**60 + 999, 2**60 + 1000], [0, 0], 1, 1000, t0=2**60)) == [0, 1]


def test_float16_unit_numbers_are_checked_exactly():
    events = Events.from_times([0], np.array([2048], np.float16), size=2049, dt=1)
    assert events.to_dense()[0, 0, 2048] == 1


def test_no_events():
    assert Events.from_times([], [], 3, 0.1).shape == (0, 1, 3)
    assert torch.equal(Events.from_times([], [], 3, 0.1, steps=4).to_dense(), torch.zeros(4, 1, 3))


def test_cropping_is_reported():
    with pytest.warns(UserWarning, match="cropped 2 of 4 events"):
        events = Events.from_times([0.99, 1.0, 1.29, 1.3], [0] * 4, 1, 0.1, t0=1, steps=3)
    assert steps_of(events) == [0, 2]


@pytest.mark.parametrize("dt", [np.float32(0.004), torch.tensor(0.004), np.array(0.004)])
def test_a_step_given_as_a_narrow_scalar_is_the_decimal_that_was_typed(dt):
    edges = np.arange(1000) * 4 / 1000
    assert (Events.from_times(edges, [0] * 1000, size=1, dt=dt).to_dense() == 1).all()


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16, torch.float32])
def test_the_origin_may_be_the_first_time_of_a_tensor(dtype):
    times = torch.tensor([108, 100, 103], dtype=dtype)
    events = Events.from_times(times, [0, 0, 0], size=1, dt=4, t0=times.min())
    assert events.to_dense().flatten().tolist() == [2, 0, 1]


def test_unsigned_frames_and_numpy_dimensions():
    frames = torch.from_numpy(np.array([[[0, 40_000]], [[3, 0]]], np.uint16))
    assert Events.from_dense(frames).sum(np.int64(0)).tolist() == [[3, 40_000]]


def test_what_is_no_dense_tensor_is_named():
    x = torch.ones(2, 1, 3)
    for wrong, name in [(x.numpy(), "ndarray"), (Events.from_dense(x), "Events"), (x.to_sparse(), "sparse")]:
        with pytest.raises(TypeError, match=name):
            Events.from_dense(wrong)
    with pytest.raises(TypeError, match="dt to be a number"):
        Events.from_times([1], [0], size=1, dt=None)


@pytest.mark.parametrize("lengths", [None, [5, 0, 3]])
def test_reversing_keeps_the_lists_and_their_gradients(lengths):
    dense = (torch.randn(5, 3, 4) * (torch.rand(5, 3, 4) < 0.3)).requires_grad_()
    mask, weights = (dense != 0) | (torch.rand(5, 3, 4) < 0.2), torch.randn(5, 3, 4)
    x, expected = from_mask(dense, mask), (dense * mask).clone()
    for b, length in enumerate(lengths or [5] * 3):
        expected[:length, b] = expected[:length, b].flip(0)
    for found in [x.reverse(lengths)] if lengths else [x.reverse(), x.flip(0), torch.flip(x, dims=[-3])]:
        assert len(lists(found).values) == mask.sum() and torch.equal(found.to_dense(), expected)
        both = (torch.autograd.grad((y * weights).sum(), dense, retain_graph=True) for y in (found, expected))
        torch.testing.assert_close(*both)
    assert torch.equal(x.flip(0, 2), x.to_dense().flip(0, 2))
    for wrong in ([5, 5], [1.0, 2, 3], [6, 0, 0], [-1, 0, 0]):
        with pytest.raises(ValueError, match="expected lengths"):
            x.reverse(wrong)
