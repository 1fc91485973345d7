"""The same kernels on other processors, with bounds checks, and on any number of threads."""

import platform

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fewfire as ff
from fewfire.engine import tracing
from fewfire.engine.cpu import (
    backward_layout,
    bounds,
    dots_layout,
    dropout,
    forward_layout,
    layout,
    library,
    machine,
    operands,
    threads,
)
from fewfire.engine.cpu.workspace import Workspace
from fewfire.events import lists
from tests.nn.cases import BY_NAME
from tests.nn.trial import Trial

each_case = pytest.mark.parametrize("case", BY_NAME.values(), ids=BY_NAME)
on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="runs x86 code")
SSE2 = machine.Target(machine.host().triple, "x86-64", "")


@pytest.fixture(autouse=True)
def _fresh_layouts():
    """They are cached, and depend on what these tests replace."""
    caches = forward_layout.forward_layout, backward_layout.backward_layout, dropout._layout
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


class Wide(machine.Target):
    """The vector width of AVX-512, in instructions that any x86 processor has."""

    lanes = 16

    def key(self):
        return SSE2.key()


@on_x86
@pytest.mark.parametrize("target", [SSE2, Wide(SSE2.triple, SSE2.cpu, "+sse2")], ids=["sse2", "16 lanes"])
@pytest.mark.parametrize("case", list(BY_NAME.values())[::4], ids=lambda case: case.name)
def test_other_vector_widths_match_the_oracle(case, target, monkeypatch):
    monkeypatch.setattr(library, "target", lambda: target)
    Trial(case, units=77).check("cpu")


@pytest.mark.parametrize(
    ("target", "elf_machine"),
    [
        (machine.Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), 183),
        (machine.Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f"), 62),
    ],
    ids=["neon", "avx512"],
)
def test_kernels_and_cells_compile_for(target, elf_machine):
    layer = ff.nn.EGRU(3, 3)
    program = tracing.program(layer.cell, tracing.split_constants(layer.constants()).signature, True, True)
    for code in (library.kernel_object(target), library.cell_object(program, target)):
        assert code[:4] == b"\x7fELF"
        assert int.from_bytes(code[18:20], "little") == elf_machine


@pytest.fixture
def many_threads(monkeypatch):
    """Splits even tiny jobs five ways."""
    monkeypatch.setattr(threads, "workers", lambda work, most: max(1, min(5, most)))


@pytest.fixture
def checked(monkeypatch):
    monkeypatch.setattr(bounds, "enabled", True)


@each_case
def test_no_kernel_leaves_its_buffers_or_reads_poisoned_scratch(case, checked, many_threads):
    Trial(case, steps=6, batch=7, units=69).check("cpu", cuts=() if "bidirectional" in case.name else (2,))


@pytest.fixture(params=[False, True], ids=["sparse dots", "dense dots"])
def either_product(request, monkeypatch):
    monkeypatch.setattr(dots_layout, "DENSE_SHARE", 0 if request.param else 1)


@each_case
def test_the_dense_event_gradient_equals_the_equations(case, checked, monkeypatch):
    monkeypatch.setattr(dots_layout, "DENSE_SHARE", 0)
    monkeypatch.setattr(dots_layout, "DENSE_ROWS", 0)
    Trial(case, steps=5, batch=5, inputs=66, units=69).check("cpu")


def test_only_long_and_full_lists_get_the_dense_product(monkeypatch):
    chosen, dots = [], dots_layout.dots
    monkeypatch.setattr(backward_layout, "dots", lambda *a, **k: chosen.append(dots(*a, **k)) or chosen[-1])
    for steps, listed, units in [(70, 60, 60), (70, 15, 60), (3, 60, 60), (70, 9, 9)]:
        x = ff.Events.from_dense((torch.arange(units) < listed).expand(steps, 1, units))
        lists(x).values.requires_grad_()
        ff.nn.Readout(units, 3)(x)[0].sum().backward()
    assert [bool(each.dense_stride) for each in chosen] == [True, False, False, False]


@pytest.mark.usefixtures("either_product")
@pytest.mark.parametrize("density", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("layer", [ff.nn.LIF, ff.nn.DeltaGRU])
def test_packed_weights_and_many_blocks_stay_in_bounds(layer, density, checked, many_threads, monkeypatch):
    monkeypatch.setattr(forward_layout, "BLOCK_ROWS", 16)
    monkeypatch.setattr(forward_layout, "CHUNK_ENTRIES", 1)
    monkeypatch.setattr(backward_layout, "BLOCK_ROWS", (50, 50))
    monkeypatch.setattr(operands, "CACHE_FLOATS", 100)
    monkeypatch.setattr(operands, "LAUNCH_FLOATS", 12_000)
    options = {"recurrent": True} if layer is ff.nn.LIF else {}
    model = ff.nn.Sequential(layer(9, 67, **options), layer(67, 70, **options), ff.nn.Readout(70, 3))
    x, lengths = (torch.rand(7, 41, 9) < density).float(), torch.randint(8, (41,))
    results = []
    for backend in ("cpu", "reference"):
        with ff.backend(backend):
            y, _ = model(ff.Events.from_dense(x), lengths=lengths)
        results.append([y, *torch.autograd.grad(y.sum(), list(model.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_the_bounds_check_notices_a_stray_read(checked):
    larger, scratch = torch.zeros(4, 64), layout.Scratch()
    copies = operands.Copies(scratch)
    copies.pack(next(layout.arguments()), False, operands.in_rows(scratch, 4, 64))
    launch = copies.finish()
    with Workspace(scratch) as space:
        with pytest.raises(AssertionError, match="outside its buffers"):
            space.launch(launch, [space.address(larger[:3], (3, 64))])
        space.launch(launch, [space.address(larger, (4, 64))])


def test_the_thread_count_changes_no_bit():
    model = ff.nn.Sequential(
        ff.nn.AdLIF(50, 300, recurrent=True), ff.nn.LIF(300, 130, recurrent=True), ff.nn.Readout(130, 4)
    )
    x = ff.Events.from_dense(torch.rand(70, 33, 50) < 0.1)
    results, original = [], torch.get_num_threads()
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            y, state = model(x)
            results.append([y, *tree_leaves(state), *torch.autograd.grad(y.sum(), list(model.parameters()))])
    finally:
        torch.set_num_threads(original)
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


def test_the_span_changes_no_bit_of_the_forward_pass():
    layer = ff.nn.LIF(200, 500, recurrent=True)
    x = ff.Events.from_dense(torch.rand(40, 20, 200) * (torch.rand(40, 20, 200) < 0.2))
    whole, state = layer(x)[1], None
    for t in range(len(x)):  # Single steps read weights in place, where the whole packs them.
        _, state = layer(x[t : t + 1], state)
    torch.testing.assert_close(state, whole, rtol=0, atol=0)


@pytest.mark.usefixtures("either_product")
@pytest.mark.parametrize("batch", [1, 2, 9])
@pytest.mark.parametrize("kind", [ff.nn.AdLIF, ff.nn.DeltaGRU])
def test_no_split_of_the_queue_changes_a_bit(kind, batch, monkeypatch):
    """Many more threads than cores, so that tasks overtake one another, with one launch or several."""
    monkeypatch.setattr(forward_layout, "BLOCK_ROWS", 8)
    monkeypatch.setattr(backward_layout, "BLOCK_ROWS", (20, 20))
    monkeypatch.setattr(threads, "_WORK_FOR_A_THREAD", 1)
    options = {"recurrent": True} if kind is ff.nn.AdLIF else {}
    model = ff.nn.Sequential(kind(30, 150, **options), kind(150, 70, **options))
    x, lengths = ff.Events.from_dense(torch.rand(90, batch, 30) < 0.3), torch.randint(60, 91, (batch,))
    weights, results, original = [p for p in model.parameters() if p.ndim == 2], [], torch.get_num_threads()
    try:
        for count, launch_floats in [(1, 1 << 30), (2, 1 << 30), (3, 10_000), (16, 1 << 30), (64, 30_000)]:
            torch.set_num_threads(count)
            monkeypatch.setattr(operands, "LAUNCH_FLOATS", launch_floats)
            y, state = model(x, lengths=lengths)
            y = y.to_dense()  # A readout of dense output would be torch's product, which may round otherwise.
            results.append([y, *tree_leaves(state), *torch.autograd.grad(y.sum(), weights)])
    finally:
        torch.set_num_threads(original)
    assert all(gradient.any() for gradient in results[0][-len(weights) :])
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)
