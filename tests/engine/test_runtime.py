"""The CPU backend's guards and fallbacks."""

import cProfile
import gc
import pstats
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

import fewfire as ff
from fewfire.engine.cpu.runtime import pool, threads
from fewfire.events import from_lists


@pytest.mark.parametrize(
    ("offsets", "indices", "message"),
    [
        ([0, 1, 2], [0, 5], "from 0 to 4, got 5"),
        ([0, 1, 2], [-1, 0], "from 0 to 4, got -1"),
        ([0, 3, 2], [0, 1], "offsets"),
        ([1, 1, 2], [0, 1], "offsets"),
        ([0, 1, 9], [0, 1], "offsets"),
        ([0, -(2**63), 2], [0, 1], "offsets"),
        ([0, 2], [0, 1], r"shape \[3\]"),
    ],
)
def test_damaged_lists_never_reach_a_kernel(offsets, indices, message):
    x = from_lists(torch.tensor(offsets), torch.tensor(indices, dtype=torch.int32), torch.ones(2), (2, 1, 5))
    with pytest.raises((ValueError, IndexError), match=message):
        ff.nn.LIF(5, 3)(x)


def test_a_weight_of_the_wrong_shape_never_reaches_a_kernel():
    layer = ff.nn.LIF(5, 3, recurrent=True)
    layer.recurrent_weight.data = torch.zeros(2, 3)
    with pytest.raises(ValueError, match=r"\[3, 3\].*\[2, 3\]"):
        layer(torch.ones(2, 1, 5))


def test_indices_beyond_16_bits():
    first, last = ff.nn.LIF(70_000, 2), ff.nn.LIF(2, 70_000)
    with torch.no_grad():
        first.input_weight.zero_()[69_999, 1] = 1.25
        last.input_weight.zero_()[1, 69_998] = 1.25
    y, _ = ff.nn.Sequential(first, last)(ff.Events.from_times([0], [69_999], size=70_000, dt=1))
    y.sum().backward()
    assert y.to_dense().nonzero().tolist() == [[0, 0, 69_998]]
    assert first.input_weight.grad.nonzero().tolist() == [[69_999, 1]]


def test_python_does_no_work_for_each_step(monkeypatch):
    model = ff.nn.Sequential(ff.nn.LIF(8, 16, recurrent=True, dropout=0.1), ff.nn.Readout(16, 2))

    def python_calls(steps):
        torch.manual_seed(0)
        x = ff.Events.from_dense(torch.rand(steps, 1, 8) < 0.3)
        with cProfile.Profile() as profile:
            model(x)[0].sum().backward()
        return pstats.Stats(profile).total_calls

    gc.collect()
    python_calls(2000)
    monkeypatch.setattr(pool.empty.__self__, "_idle", [])  # It would search the buffers of earlier tests.
    first_few, few, first_many, many = map(python_calls, (2001, 2001, 20_000, 20_000))
    assert first_many < first_few + 100 and many < few + 100
    assert few < first_few  # Calls of one shape share their layout.


def test_denormals_are_flushed_in_kernels_and_nowhere_else():
    x = torch.zeros(900, 1, 1)
    x[0] = 0.5
    _, state = ff.nn.LIF(None, 1)(x)
    assert 0 < 0.5 * 0.9**899 < torch.finfo(torch.float32).tiny
    assert state["u"].item() == 0
    assert (torch.tensor(1e-38) / 100).item() > 0


def test_python_threads_can_share_a_model():
    model = ff.nn.Sequential(ff.nn.LIF(30, 90, recurrent=True), ff.nn.Readout(90, 3))
    inputs = [ff.Events.from_dense(torch.rand(200, 8, 30) < 0.2) for _ in range(12)]

    def gradient(x):
        return torch.autograd.grad(model(x)[0].sum(), model[0].input_weight)

    with ThreadPoolExecutor(4) as executor:
        torch.testing.assert_close(list(executor.map(gradient, inputs)), [gradient(x) for x in inputs])


def test_second_derivatives_are_refused_by_name():
    layer = ff.nn.LIF(3, 3)
    with pytest.raises(NotImplementedError, match="reference"):
        torch.autograd.grad(layer(torch.ones(2, 1, 3))[0].sum(), layer.input_weight, create_graph=True)


def test_a_sparse_gradient_is_taken_and_batched_ones_are_refused_by_name():
    layer, x = ff.nn.Readout(None, 3, reduce="none"), torch.ones(4, 1, 3, requires_grad=True)
    y, given = layer(x)[0], torch.randn(4, 1, 3).relu()
    found = [torch.autograd.grad(y, x, each, retain_graph=True)[0] for each in (given, given.to_sparse())]
    assert found[0].any() and torch.equal(*found)
    with pytest.raises(NotImplementedError, match="batched gradients"):
        torch.autograd.functional.jacobian(lambda x: layer(x)[0], x, vectorize=True)


def test_torch_func_is_refused_by_name():
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda x: ff.nn.LIF(3, 3)(x)[0].sum())(torch.ones(2, 1, 3))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_transforms_that_would_miss_the_kernels_are_refused():
    layer, x = ff.nn.Readout(None, 3), torch.ones(2, 1, 3)
    if hasattr(torch.jit, "trace"):  # Torch 2.16 has none.
        with pytest.raises(NotImplementedError, match="traced"):
            torch.jit.trace(lambda x: layer(x)[0], x)
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(NotImplementedError, match="fake"):
        layer(x)
    with torch.no_grad(), forward_ad.dual_level():
        assert layer(x)[0].any()
        with pytest.raises(NotImplementedError, match="forward mode"):
            layer(forward_ad.make_dual(x, x))


def test_a_gradient_of_zeros_with_no_memory_is_zero():
    layer = ff.nn.Readout(4, 6, reduce="none")
    layer(ff.Events.from_dense(torch.ones(5, 3, 4)))[0].sgn().sum().backward()
    assert not layer.input_weight.grad.any()


def test_the_carried_events_hold_nothing_of_an_unlisted_unit():
    def step(state, currents, constants):
        u = 0.5 * state.u + currents.total()
        return ff.cells.Step({"u": u}, ff.cells.fire(u - 1, ff.surrogate.Boxcar()) * u.sqrt())

    layer = ff.nn.Layer(ff.cells.Cell(step, state=("u",)), None, 2, recurrent=True)
    _, state = layer(torch.tensor([[[-1.0, 4.0]]]))
    assert state["emitted"].tolist() == [[0.0, 2.0]]


def test_autocast_does_not_reach_the_backward_pass():
    layer, x = ff.nn.LIF(9, 20, recurrent=True), ff.Events.from_dense(torch.rand(8, 3, 9) < 0.4)
    gradients = []
    for enabled in (False, True):
        with torch.autocast("cpu", enabled=enabled):
            y, _ = layer(x, layer(x)[1])
            gradients.append(torch.autograd.grad(y.sum(), list(layer.parameters())))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_a_fallback_says_so_and_a_named_backend_raises():
    layer, x = ff.nn.LIF(3, 3).double(), torch.ones(2, 1, 3).double()
    with pytest.warns(ff.FallbackWarning, match="reference backend.*float64"):
        layer(x)
    with ff.backend("cpu"), pytest.raises(TypeError, match=r"expected torch\.float32"):
        layer(x)


def test_launches_run_alone_for_a_while_after_repeated_stalls():
    crowding = threads.Crowding()
    for start, seconds, was_late in [(0, 0.006, True), (1, 0.1, False), (2, 0.0005, True)]:
        crowding.note(start, start + seconds, was_late)
        assert not crowding.is_crowded(start + seconds)
    crowding.note(3, 3.006, True)
    assert crowding.is_crowded(3.01) and not crowding.is_crowded(3.1)
    for start in range(4, 20):
        crowding.note(start, start + 0.006, True)
    assert crowding.is_crowded(19.9) and not crowding.is_crowded(20.1)


def test_a_thread_that_comes_when_all_is_done_is_reported(monkeypatch):
    def one_after_the_other(first, last, grain, kernel, job):
        for worker in range(first, last):
            threads._callback(kernel)(worker, worker + 1, job)

    reports = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(threads, "_parallel_for", lambda: one_after_the_other)
    monkeypatch.setattr(threads, "crowding", threads.Crowding())
    monkeypatch.setattr(threads.crowding, "note", lambda start, stop, was_late: reports.append(was_late))
    ff.nn.Readout(20, 300)(ff.Events.from_dense(torch.rand(200, 6, 20) < 0.3))
    assert reports == [True]


def test_without_torchs_thread_pool_it_warns_and_runs_serially(monkeypatch):
    layer, x = ff.nn.LIF(20, 300), ff.Events.from_dense(torch.rand(200, 6, 20) < 0.3)

    def run():
        y, state = layer(x)
        return state, torch.autograd.grad(y.sum(), layer.input_weight)

    expected = run()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(threads.ctypes, "CDLL", lambda path: object())
    monkeypatch.setattr(threads, "_parallel_for", threads._parallel_for.__wrapped__)
    with pytest.warns(ff.FallbackWarning, match="one thread"):
        torch.testing.assert_close(run(), expected, rtol=0, atol=0)
