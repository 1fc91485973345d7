"""Looks inside the CPU backend: how fast it can add rows, and which kernels a step's time goes to."""

import collections
import ctypes
import time
from typing import NamedTuple
from unittest import mock

import torch

import fewfire as ff
from fewfire.connections import Matrix
from fewfire.engine.cpu.compiler import ir_tools
from fewfire.engine.cpu.compiler.language import Longs, atomic_add, intrinsic
from fewfire.engine.cpu.passes import given
from fewfire.engine.cpu.passes.backward_layout import backward_layout
from fewfire.engine.cpu.passes.forward_layout import forward_layout
from fewfire.engine.cpu.products import matrix
from fewfire.engine.cpu.products.link import Link
from fewfire.engine.cpu.runtime.jobs import Span, Stage, Turn
from fewfire.engine.cpu.runtime.memory import Memory
from fewfire.engine.cpu.runtime.tasks import Code, Tasks, Work
from fewfire.engine.cpu.runtime.workspace import Workspace
from fewfire.events import lists


def ceiling_step():
    """The kernel that adds rows, alone, on long lists and weights that fit in cache. Also its additions."""
    steps, sources, width, workers, repeats = 256, 512, 128, torch.get_num_threads(), 80
    events = lists(ff.Events.from_dense(torch.rand(steps, workers, sources) < 0.25))
    tensors = {**events._asdict(), (0, "input", "weight"): torch.rand(sources, width)}
    memory, entries = Memory(tensors), len(events.indices)
    tasks = Tasks(memory, Span(steps, workers, steps, 1, False, 0), workers)
    nonzeros = memory.lists(workers, steps + 1, entries)
    listed = [memory.operand(name, tensor.shape, tensor.dtype) for name, tensor in events._asdict().items()]
    reading = Work(
        given.read_nonzeros, given.Given(*listed, entries, sources, memory.report("damaged"), nonzeros)
    )
    link = Link((0, "input"), Matrix(sources), width, entries)
    adding = matrix.currents(tasks, link, nonzeros, memory.rows(workers, steps, 1, width))
    tasks.add([reading, *[adding] * repeats], groups=workers)
    launch = tasks.finish()

    def step():
        with Workspace(memory, tensors) as space:
            space.launch(launch)

    return step, repeats * entries * width


class Timed(NamedTuple):
    stage: Stage
    ticks: Longs  # A cache line for each worker.


@intrinsic
def _ticks(code):
    return ir_tools.declare(code.builder, "llvm.readcyclecounter", ir_tools.I64)


def timed(job: Timed, turn: Turn, start: int, stop: int, first: int, last: int) -> None:
    before = _ticks()
    job.stage.kernel(job.stage.job, turn, start, stop, first, last)
    atomic_add(job.ticks + 8 * turn.worker, _ticks() - before)


def kernel_shares(step, seconds=1.0):
    """The share of all threads' time in each kernel. In the rest, they wait or Python runs.

    A time loop's share includes its recurrent product.
    """
    threads, add = torch.get_num_threads(), Tasks.add
    ticks = collections.defaultdict(ctypes.c_int64 * (8 * threads))

    def add_timed(tasks, works, *arguments, **options):
        for work in works:
            job = Timed(work.stage, ctypes.addressof(ticks[work.kernel.__name__]))
            work.stage = Stage(Code(timed), [job])
        add(tasks, works, *arguments, **options)

    _forget_layouts()
    with mock.patch.object(Tasks, "add", add_timed):
        step()
        before = {name: sum(counts) for name, counts in ticks.items()}
        start = time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            step()
    _forget_layouts()
    whole = elapsed * threads * _ticks_a_second()
    return {name: (sum(counts) - before.get(name, 0)) / whole for name, counts in ticks.items()}


def _forget_layouts():
    forward_layout.cache_clear()
    backward_layout.cache_clear()


def _ticks_a_second():
    """By timing a stage that sleeps."""
    slept, ticks, memory = [], (ctypes.c_int64 * 1)(), Memory()

    @ctypes.CFUNCTYPE(None)
    def sleep():
        start = time.perf_counter()
        time.sleep(0.05)
        slept.append(time.perf_counter() - start)

    tasks = Tasks(memory, Span(1, 1, 1, 1, False, 0), workers=1)
    tasks.add([Work(timed, Timed(Stage(ctypes.cast(sleep, ctypes.c_void_p).value), ctypes.addressof(ticks)))])
    launch = tasks.finish()
    with Workspace(memory, {}) as space:
        space.launch(launch)
    return ticks[0] / slept[0]
