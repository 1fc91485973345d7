"""The CPU backend's guards, cache, memory and fallbacks."""

import cProfile
import gc
import pstats
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import pytest
import torch

import fewfire as ff
from fewfire.engine.cpu import cache, numba_settings, pool, threads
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


def test_python_does_no_work_for_each_step():
    model = ff.nn.Sequential(ff.nn.LIF(8, 16, recurrent=True, dropout=0.1), ff.nn.Readout(16, 2))

    def python_calls(steps):
        torch.manual_seed(0)
        x = ff.Events.from_dense(torch.rand(steps, 1, 8) < 0.3)
        with cProfile.Profile() as profile:
            model(x)[0].sum().backward()
        return pstats.Stats(profile).total_calls

    python_calls(10)
    first_few, few, first_many, many = map(python_calls, (11, 11, 1000, 1000))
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


def test_torch_func_is_refused_by_name():
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda x: ff.nn.LIF(3, 3)(x)[0].sum())(torch.ones(2, 1, 3))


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


def test_imports_stay_light_and_a_warm_start_needs_no_compiler():
    ff.nn.LIF(3, 3)(torch.ones(2, 1, 3))[0].sum().backward()
    script = """
import sys, torch, fewfire as ff
def loaded(*names): return [name for name in names if name in sys.modules]
print(loaded("numba", "llvmlite", "sklearn", "scipy", "h5py", "matplotlib", "soundfile", "triton"))
ff.nn.LIF(3, 3)(torch.ones(2, 1, 3))[0].sum().backward()
print(loaded("numba", "sympy", "torch._dynamo", "torch.utils.cpp_extension"))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("[]\n[]\n", "")


def test_compiling_leaves_numba_as_the_user_set_it(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", True)
    level = numba.config.OPT
    with numba_settings.for_kernels():
        assert numba.njit(lambda: 1).signatures == []  # A plain function would have none.
    assert (numba.config.OPT, numba.config.DISABLE_JIT, gc.isenabled()) == (level, True, True)


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWFIRE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b[:-1] + b"?", lambda b: b""])
def test_a_damaged_cache_entry_is_built_again(cache_folder, damage):
    assert cache.cached("key", lambda: b"first") == cache.cached("key", lambda: b"unused") == b"first"
    (entry,) = cache_folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.cached("key", lambda: b"second") == b"second"
    assert cache.cached("another key", lambda: b"third") == b"third"


def test_an_unwritable_cache_only_warns(cache_folder):
    cache_folder.write_text("a file in the folder's place")
    with pytest.warns(ff.FallbackWarning, match="FEWFIRE_CACHE"):
        assert cache.cached("key", lambda: b"code") == b"code"


def test_builders_that_race_leave_one_whole_entry(cache_folder):
    payload = bytes(1 << 20)
    with ThreadPoolExecutor(8) as executor:
        assert set(executor.map(lambda _: cache.cached("key", lambda: payload), range(32))) == {payload}
    assert len(list(cache_folder.iterdir())) == 1


def test_the_pool_reuses_memory_only_once_its_last_view_is_gone():
    buffers = pool.Pool()
    first = buffers.empty((1 << 18,), torch.float32)
    address, view = first.data_ptr(), first[5:].detach()
    del first
    second = buffers.empty((1 << 18,), torch.float32)
    assert second.data_ptr() != address
    del view
    assert buffers.empty((1 << 18,), torch.float32).data_ptr() == address


def test_the_pool_learns_a_repeating_cycle(monkeypatch):
    buffers, mapped, fresh = pool.Pool(), [], pool._map
    monkeypatch.setattr(pool, "_map", lambda *args: mapped.append(args) or fresh(*args))
    for _ in range(4):
        mapped.clear()
        for megabytes in (3, 9, 27):
            buffers.empty((megabytes << 20,), torch.uint8)
    assert not mapped


def test_scratch_of_different_sizes_ends_up_in_one_block():
    buffers = pool.Pool()
    for megabytes in (3, 5, 7):
        address = buffers.empty((megabytes << 20,), torch.uint8, "scratch").data_ptr()
    assert buffers.empty((1 << 20,), torch.uint8, "scratch").data_ptr() == address
    assert buffers.empty((7 << 20,), torch.uint8).data_ptr() != address
