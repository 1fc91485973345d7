"""Looks inside the CPU backend: how fast it can add rows, and which tasks a step's time goes to."""

import array
import ctypes
import time
from unittest import mock

import torch

import fewfire as ff
from fewfire.engine.cpu import jobs, layout, library, operands
from fewfire.engine.cpu.workspace import Workspace
from fewfire.events import lists

TASK = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)


def ceiling_step():
    """The kernel that adds rows, alone, on long lists and a tile that fits in cache. Also its additions."""
    steps, sources, width, workers, repeats = 256, 512, 512, torch.get_num_threads(), 20
    events = lists(ff.Events.from_dense(torch.rand(steps, workers, sources) < 0.25))
    weight, scratch, job = torch.rand(sources, width), layout.Scratch(), jobs.InputSums()
    prepare, tasks = operands.Copies(scratch), layout.Tasks("sums", scratch)
    *listed, _, weight_symbol = operands.take(layout.arguments(), 5)
    job.span, job.groups, job.inputs = jobs.Span(steps, workers, steps, 1), workers, jobs.Lists(*listed)
    job.weight = prepare.weight(weight_symbol, False, sources, width, tiled=True)
    job.currents = operands.in_rows(scratch, steps, width, workers)
    job.room = operands.nonzero_room(scratch, workers, steps, sources, len(events.indices))
    tasks.add("input_sums", job, workers)
    launches = [prepare.finish(), *[tasks.finish(workers)] * repeats]

    def step():
        with Workspace(scratch) as space:
            numbers = [*space.lists(events, steps * workers), space.address(weight, weight.shape)]
            for launch in launches:
                space.launch(launch, numbers)

    return step, repeats * len(events.indices) * width


def task_shares(step):
    """The share of all threads' time in each kind of task. In the rest, they wait or Python runs."""
    spent = {name: [] for name in jobs.TASKS}

    def timed(name):
        task = TASK(library.kernels()[name])

        def run(*arguments):
            start = time.perf_counter()
            task(*arguments)
            spent[name].append(time.perf_counter() - start)

        return TASK(run)

    callbacks = {name: timed(name) for name in jobs.TASKS}
    stand_ins = {
        library.kernels()[name]: ctypes.cast(callback, ctypes.c_void_p).value
        for name, callback in callbacks.items()
    }
    templates, original = {}, Workspace.launch

    def launch(space, launch, *arguments):
        if launch and id(launch) not in templates:
            words = array.array("q", [stand_ins.get(word, word) for word in launch.template])
            templates[id(launch)] = launch._replace(template=words)
        return original(space, launch and templates[id(launch)], *arguments)

    with mock.patch.object(Workspace, "launch", launch):
        step()
        for each in spent.values():
            each.clear()
        start = time.perf_counter()
        while (elapsed := time.perf_counter() - start) < 1:
            step()
    return {name: sum(seconds) / elapsed / torch.get_num_threads() for name, seconds in spent.items()}
