"""The kernels of convolutions, delays, pools and sums: in bounds, on any threads and at any vector width."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fewfire import events
from fewfire.connections import Conv2d, Delays
from fewfire.engine.cpu.bands import layout
from fewfire.engine.cpu.compiler import library, machine
from fewfire.engine.cpu.passes import backward_layout, forward_layout
from fewfire.engine.cpu.products import delays
from fewfire.engine.cpu.products.conv import lines
from fewfire.engine.cpu.runtime import pool, threads
from fewfire.nn import LIF, AvgPool2d, MaxPool2d, Readout, Sequential
from tests.engine.targets import SSE2, on_x86
from tests.nn import maps
from tests.nn.maps import check_against_loop, on_a_grid

pytestmark = pytest.mark.usefixtures("fresh_layouts")


def convolutions():
    first = LIF(Conv2d((2, 9, 21), 3, padding=1), 32, beta=0.5, norm="batch", learn="threshold")
    second = LIF(Conv2d((32, 4, 10), 3, stride=(1, 2), padding=1, groups=2), 18, beta=0.5, norm="batch")
    pools = MaxPool2d(second.out_shape, 3, 1, 1), AvgPool2d(second.out_shape, (2, 3), 2)
    return [first, MaxPool2d(first.out_shape, 2), second, *pools]


def delayed(per, spread):
    late = LIF(Delays(13, 5, per, spread), 70, beta=0.5, recurrent=Delays(70, 2, per, spread))
    return [late, Readout(Delays(70, 11, per, spread), 3, reduce="none")]


MODELS = {
    "convolutions": lambda: on_a_grid(Sequential(*convolutions())),
    "sources": lambda: on_a_grid(Sequential(*delayed("source", 0))),
    "synapses": lambda: on_a_grid(Sequential(*delayed("synapse", 0))),
    "spread sources": lambda: Sequential(*delayed("source", 1.3)),
    "spread synapses": lambda: Sequential(*delayed("synapse", 4.3)),
}
each_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture
def small_pieces(monkeypatch):
    """Cuts a small call into as many blocks, windows, chunks and parts as a large one."""
    monkeypatch.setattr(forward_layout, "BLOCK_ROWS", (16, 16))
    monkeypatch.setattr(backward_layout, "BLOCK_ROWS", (16, 16))
    monkeypatch.setattr(delays, "_WINDOW_STEPS", 3)
    monkeypatch.setattr(delays, "_SET_FLOATS", 2000)
    monkeypatch.setattr(layout, "_CHUNK_FLOATS", 256)
    monkeypatch.setattr(threads, "WORK_FOR_A_THREAD", 1)


@each_model
@pytest.mark.usefixtures("checked", "many_threads", "small_pieces")
def test_no_kernel_leaves_its_buffers_or_reads_poisoned_scratch(name):
    check_against_loop(MODELS[name](), steps=17, lengths=(17, 0, 4, 16), graded=True)


@pytest.mark.parametrize("fan_in", [0, 10**9], ids=["kept", "made again"])
def test_a_norms_currents_may_be_kept_or_made_again(fan_in, monkeypatch):
    monkeypatch.setattr(layout, "KEEPING_FAN_IN", fan_in)
    check_against_loop(MODELS["convolutions"]())


def test_rows_longer_than_the_sorts_buffer_equal_the_loop():
    layer = on_a_grid(LIF(Conv2d((3, 30, 30), 1), 2, beta=0.5))
    assert 0.8 * layer.in_features > 2 * lines._SORTED_AT_ONCE
    check_against_loop([layer], steps=2, lengths=(2,), share=0.9, graded=True)


@on_x86
@each_model
def test_eight_lanes_equal_the_loop(name, monkeypatch):
    monkeypatch.setattr(library, "target", lambda: SSE2)
    check_against_loop(MODELS[name](), steps=9, lengths=(9, 5))


@each_model
@pytest.mark.usefixtures("small_pieces")
def test_the_thread_count_changes_no_bit(name):
    model, results, original = MODELS[name](), [], torch.get_num_threads()
    x = maps.events(20, 5, model[0].in_features)[0]
    try:
        for count in 1, 2, 7:
            torch.set_num_threads(count)
            y, state = model(x, lengths=[20, 3, 19, 20, 11])
            loss = (y.to_dense() * torch.arange(y.shape[2]).sin()).sum()
            gradients = torch.autograd.grad(loss, [events.lists(x).values, *model.parameters()])
            results.append([y.to_dense(), *tree_leaves(state), *gradients])
    finally:
        torch.set_num_threads(original)
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


def test_they_compile_for_neon(compiled):
    for make in MODELS.values():
        model = make()
        x = maps.events(9, 3, model[0].in_features)[0]
        model(x)[0].sum().backward()
    target = machine.Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")
    own = [each for each in compiled if "passes" not in getattr(each, "__module__", "passes")]
    assert len(own) > 15
    assert all(library.object_code(source, target)[:4] == b"\x7fELF" for source in own)


@pytest.mark.parametrize(
    "make",
    [lambda: LIF(Conv2d((1, 2, 3), 1), 2), lambda: MaxPool2d((1, 2, 3), 2), lambda: AvgPool2d((1, 2, 3), 2)],
    ids=["convolution", "maximum", "average"],
)
@pytest.mark.parametrize(
    ("offsets", "indices", "message"),
    [
        ([0, 1, 2], [0, 6], "from 0 to 5, got 6"),
        ([0, 2, 2], [-1, 0], "from 0 to 5, got -1"),
        ([0, 2, 2], [0, -1], "from 0 to 5, got -1"),
        ([0, 2, 2], [4, 4], "indices of each step and sample to rise"),
        ([0, 3, 2], [0, 1], "offsets"),
        ([0, -(2**63), 2], [0, 1], "offsets"),
        ([0, 2], [0, 1], r"shape \[3\]"),
    ],
)
def test_damaged_lists_never_reach_a_kernel(make, offsets, indices, message):
    parts = torch.tensor(offsets), torch.tensor(indices, dtype=torch.int32), torch.ones(2)
    with pytest.raises((ValueError, IndexError), match=message):
        make()(events.from_lists(*parts, (2, 1, 6)))


@pytest.mark.usefixtures("checked", "many_threads")
@pytest.mark.parametrize("shares", [(0.2, 0.3), (0, 0.9), (1, 1), (0.5, 0)], ids=str)
def test_a_long_sum_lists_what_either_does(shares):
    parts = [maps.events(9, 4, 300, share, share / 2, graded=True) for share in shares]
    parts[0][2][3] = parts[1][2][3, :2] = False
    (one, other), weights = (events.from_mask(leaf, mask) for _, leaf, mask in parts), torch.rand(9, 4, 300)
    total = one - 2 * other
    expected = events.from_mask(one.to_dense() - 2 * other.to_dense(), parts[0][2] | parts[1][2])
    assert len(events.lists(total).values) > events._LONG_LIST
    assert all(map(torch.equal, events.lists(total), events.lists(expected)))
    (total.to_dense() * weights).sum().backward()
    for (_, leaf, mask), factor in zip(parts, (1, -2), strict=True):
        assert torch.equal(leaf.grad, factor * weights * mask)


def test_nothing_as_large_as_the_dense_input_is_built(monkeypatch):
    sizes, empty = [], pool.empty

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            found = function(*arguments, **options or {})
            sizes.extend(each.nbytes for each in tree_leaves(found) if torch.is_tensor(each))
            return found

    layer = LIF(Conv2d((16, 64, 64), 3, stride=4), 4, norm="batch")
    model = Sequential(AvgPool2d((16, 128, 128), 2), layer, MaxPool2d(layer.out_shape, 2))
    x = maps.events(40, 2, 16 * 128 * 128, share=0.002, listed=0.002)[0].detach()
    events.lists(x).values.requires_grad_()
    events.lists(model(x + x)[0]).values.sum().backward()  # This makes the slabs, whose size is fixed.
    monkeypatch.setattr(pool, "empty", lambda *given: empty(*given)[...])  # A view passes by the watch.
    with Watch():
        events.lists(model(x + x)[0]).values.sum().backward()
    dense_bytes = 4 * 40 * 2 * layer.in_features
    assert 0 < max(sizes) < dense_bytes / 8 and events.lists(x).values.grad.any()
