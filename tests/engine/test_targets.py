"""The same kernels on other processors, with bounds checks, and on any number of threads."""

import re

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fewfire as ff
from fewfire.engine.cpu.compiler import library, machine
from fewfire.engine.cpu.passes import backward_layout, chain, dropout, forward_layout, staging
from fewfire.engine.cpu.products import matrix
from fewfire.engine.cpu.products.matrix import dense_dots, dots, strips
from fewfire.engine.cpu.runtime import queue, threads
from fewfire.engine.cpu.runtime.jobs import Span
from fewfire.engine.cpu.runtime.memory import Memory, Symbol
from fewfire.engine.cpu.runtime.tasks import Tasks, Work
from fewfire.engine.cpu.runtime.workspace import Workspace
from fewfire.events import lists
from tests.engine.targets import SSE2, Wide, on_x86
from tests.nn.cases import BY_NAME
from tests.nn.trial import Trial

pytestmark = pytest.mark.usefixtures("fresh_layouts")
each_case = pytest.mark.parametrize("case", BY_NAME.values(), ids=BY_NAME)


@on_x86
@pytest.mark.usefixtures("either_product", "without_vpcompress")
@pytest.mark.parametrize("target", [SSE2, Wide(SSE2.triple, SSE2.cpu, "+sse2")], ids=["8 lanes", "16 lanes"])
@pytest.mark.parametrize("case", list(BY_NAME.values())[::6], ids=lambda case: case.name)
def test_other_vector_widths_match_the_oracle(case, target, compiled, monkeypatch):
    monkeypatch.setattr(library, "target", lambda: target)
    Trial(case, units=77, batch=5).check("cpu")
    if "recurrent" in case.name:
        assert (dots.dot_rows if matrix.DENSE_SHARE else dense_dots.dot_all_rows) in compiled


@pytest.mark.parametrize("target", [SSE2, Wide(SSE2.triple, SSE2.cpu, "+sse2")], ids=["8 lanes", "16 lanes"])
def test_the_products_are_written_for_the_targets_width(target, monkeypatch, tmp_path):
    monkeypatch.setenv("FEWFIRE_CACHE", str(tmp_path))
    monkeypatch.setattr(machine, "compile_object", lambda source, *_: source.encode())
    for kernel in (matrix.forward.add_rows, dots.dot_rows, dense_dots.dot_all_rows):
        widths = re.findall(rb"llvm\.fmuladd\.v(\d+)f32", library.object_code(kernel, target))
        assert set(map(int, widths)) == {target.lanes}


@pytest.mark.parametrize(
    ("target", "elf_machine"),
    [
        (machine.Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), 183),
        (machine.Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f"), 62),
        (machine.Target("x86_64-unknown-linux-gnu", "znver3", "+avx2"), 62),
    ],
    ids=["neon", "avx512", "avx2"],
)
def test_kernels_and_cells_compile_for(target, elf_machine, compiled):
    first = ff.nn.EGRU(3, 70, dropout=0.1, cap=60)
    model = ff.nn.Sequential(first, ff.nn.LIF(70, 3, dropout=0.1), ff.nn.DeltaGRU(3, 3))
    x = ff.Events.from_dense(torch.ones(9, 9, 3, requires_grad=True))
    model(x)[0].sum().backward()
    assert {queue.run_queue, strips.pack, staging.collect_lists, dropout.drop} <= compiled
    for code in (
        library.object_code(source, target) for source in compiled | {dots.dot_rows, dense_dots.dot_all_rows}
    ):
        assert code[:4] == b"\x7fELF"
        assert int.from_bytes(code[18:20], "little") == elf_machine


@each_case
def test_no_kernel_leaves_its_buffers_or_reads_poisoned_scratch(case, checked, many_threads):
    Trial(case, steps=6, batch=7, units=69).check("cpu", cuts=() if "bidirectional" in case.name else (2,))


@pytest.fixture(params=[False, True], ids=["sparse dots", "dense dots"])
def either_product(request, monkeypatch):
    monkeypatch.setattr(matrix, "DENSE_SHARE", 0 if request.param else 1)
    monkeypatch.setattr(matrix, "DENSE_ROWS", 0)


@each_case
def test_the_dense_event_gradient_equals_the_equations(case, checked, monkeypatch):
    monkeypatch.setattr(matrix, "DENSE_SHARE", 0)
    monkeypatch.setattr(matrix, "DENSE_ROWS", 0)
    Trial(case, steps=5, batch=5, inputs=66, units=69).check("cpu")


def test_only_long_and_full_lists_get_the_dense_product(compiled):
    chosen = []
    for steps, listed, units in [(70, 60, 60), (70, 15, 60), (3, 60, 60), (70, 9, 9)]:
        x = ff.Events.from_dense((torch.arange(units) < listed).expand(steps, 1, units))
        lists(x).values.requires_grad_()
        ff.nn.Readout(units, 3)(x)[0].sum().backward()
        chosen.append(dense_dots.dot_all_rows in compiled)
        compiled.clear()
    assert chosen == [True, False, False, False]


@pytest.mark.usefixtures("either_product")
@pytest.mark.parametrize("density", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("layer", [ff.nn.LIF, ff.nn.DeltaGRU])
def test_packed_weights_and_many_blocks_stay_in_bounds(layer, density, checked, many_threads, monkeypatch):
    monkeypatch.setattr(forward_layout, "BLOCK_ROWS", (16, 16))
    monkeypatch.setattr(staging, "CHUNK_ENTRIES", 1)
    monkeypatch.setattr(backward_layout, "BLOCK_ROWS", (50, 50))
    monkeypatch.setattr(forward_layout, "_CACHE_FLOATS", 100)
    monkeypatch.setattr(matrix, "STRIP_FLOATS", 10)
    monkeypatch.setattr(chain, "LAUNCH_FLOATS", 12_000)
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
    larger, memory = torch.zeros(4, 64), Memory()
    tasks = Tasks(memory, Span(1, 1, 1, 1, False, 0), workers=1)
    target = strips.Strips(memory.scratch(4 * 64), 4, 64, 64, 64, 0)
    tasks.add([Work(strips.pack, strips.Pack(Symbol("weight"), False, target))])
    launch = tasks.finish()
    with Workspace(memory, {}) as space:
        space.bind("weight", larger[:3], (3, 64))
        with pytest.raises(AssertionError, match="outside its buffers"):
            space.launch(launch)
        space.bind("weight", larger, (4, 64))
        space.launch(launch)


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
    monkeypatch.setattr(forward_layout, "BLOCK_ROWS", (8, 8))
    monkeypatch.setattr(backward_layout, "BLOCK_ROWS", (20, 20))
    monkeypatch.setattr(threads, "WORK_FOR_A_THREAD", 1)
    monkeypatch.setattr(chain, "_PART_COST", 1)
    options = {"recurrent": True} if kind is ff.nn.AdLIF else {}
    model = ff.nn.Sequential(kind(30, 150, **options), kind(150, 70, **options))
    x, lengths = ff.Events.from_dense(torch.rand(90, batch, 30) < 0.3), torch.randint(60, 91, (batch,))
    weights, results, original = [p for p in model.parameters() if p.ndim == 2], [], torch.get_num_threads()
    try:
        for count, launch_floats in [(1, 1 << 30), (2, 1 << 30), (3, 10_000), (16, 1 << 30), (64, 30_000)]:
            torch.set_num_threads(count)
            monkeypatch.setattr(chain, "LAUNCH_FLOATS", launch_floats)
            y, state = model(x, lengths=lengths)
            y = y.to_dense()  # A readout of dense output would be torch's product, which may round otherwise.
            results.append([y, *tree_leaves(state), *torch.autograd.grad(y.sum(), weights)])
    finally:
        torch.set_num_threads(original)
    assert all(gradient.any() for gradient in results[0][-len(weights) :])
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)
