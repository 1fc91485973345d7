"""Dropout: on the lists between two layers of a stack, or as a factor for each entry of an output."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewfire.engine import noise
from fewfire.engine.call import Dropout
from fewfire.engine.cpu.compiler.language import Floats, Longs, count_bits
from fewfire.engine.cpu.compiler.vectors import counting, filled, lanes, load, selected, store, where
from fewfire.engine.cpu.passes.chain import CELL_COST, Chain
from fewfire.engine.cpu.passes.given import Given, checked_row, damage
from fewfire.engine.cpu.passes.stack import DAMAGED, ENTRIES, INDICES, OFFSETS, OUT_VALUES, rounded
from fewfire.engine.cpu.runtime.jobs import Lists, Span, Turn, bounds_of, entries_of
from fewfire.engine.cpu.runtime.memory import Memory, Name, Symbol, number
from fewfire.engine.cpu.runtime.tasks import Launch, Tasks, Work
from fewfire.engine.cpu.runtime.workspace import Workspace
from fewfire.engine.noise import row_keys, unit_keys
from fewfire.events import Events, lists


class Draws(NamedTuple):
    seed: Longs
    step: Longs
    least_key: int  # Entries with a lower one are dropped.
    kept: Floats  # The one factor that the others get.


class Drop(NamedTuple):
    draws: Draws
    lists: Lists
    removes_zeros: int


class Factors(NamedTuple):
    draws: Draws
    out: Given  # Its values are written. Without offsets, every unit of every row is an entry.


def draws_of(memory: Memory, layer: int, batch: int) -> Draws:
    seed, step = (
        memory.operand((layer, name, "dropout"), (batch,), torch.int64) for name in ("seed", "step")
    )
    return Draws(seed, step, number((layer, "least key")), Symbol((layer, "kept")))


def noise_tensors(layer: int, dropout: Dropout) -> dict[Name, Tensor]:
    return {(layer, "seed", "dropout"): dropout.seed, (layer, "step", "dropout"): dropout.step}


def bind_rate(space: Workspace, layer: int, p: float) -> None:
    space.numbers[layer, "least key"] = min(round(p * noise.KEYS), noise.KEYS - 1)
    space.bind_floats((layer, "kept"), [1 / (1 - p)])


def _factors(draws: Draws, step: int, sample: int, units: Any) -> Any:
    keys = unit_keys(row_keys(draws.seed[sample], draws.step[sample] + step), units)
    return where(keys >= draws.least_key, filled(lanes(), draws.kept[0]), 0)


def drop(job: Drop, turn: Turn) -> None:
    """Scales lists in place: their values on the way up a stack, or their gradients on the way down."""
    indices, values = entries_of(job.lists, turn)
    kept = (
        bounds_of(job.lists, turn, turn.start, turn.first)[0] if turn.start < turn.stop and turn.last else 0
    )
    for step in range(turn.start, turn.stop):
        for sample in range(turn.first, turn.last):
            bounds, first_kept = bounds_of(job.lists, turn, step, sample), kept
            end = bounds[1]
            for k in range(bounds[0], end, lanes()):
                units = load(indices + k, lanes(), end - k)
                scaled = load(values + k, lanes(), end - k) * _factors(job.draws, step, sample, units)
                if job.removes_zeros:
                    count = count_bits(scaled != 0)
                    store(indices + kept, selected(units, scaled != 0), count)
                    store(values + kept, selected(scaled, scaled != 0), count)
                    kept += count
                else:
                    store(values + k, scaled, end - k)
            if job.removes_zeros:
                bounds[0], bounds[1] = first_kept, kept


def write_factors(job: Factors, turn: Turn) -> None:
    out = job.out
    for step in range(turn.start, turn.stop):
        for sample in range(turn.first, turn.last):
            begin = (step * turn.span.batch + sample) * out.units
            end = begin + out.units
            if out.offsets:
                begin, end = checked_row(out, turn, step, sample, 0)
            for k in range(begin, end, lanes()):
                units = load(out.indices + k, lanes(), end - k) if out.offsets else counting(k - begin)
                store(out.values + k, _factors(job.draws, step, sample, units), min(end - k, lanes()))


def dropout_scale(x: Events | Tensor, dropout: Dropout) -> Tensor:
    tensors, shape = noise_tensors(0, dropout), tuple(x.shape)
    if isinstance(x, Events):
        tensors[OFFSETS], shape = lists(x).offsets, (len(lists(x).indices),)
    entries = rounded(shape[0] if isinstance(x, Events) else x.numel(), x.shape.numel())
    memory, launch = _layout(x.shape, tuple(tensors), entries, torch.get_num_threads())
    with Workspace(memory, tensors) as space:
        space.numbers[INDICES], space.numbers[ENTRIES] = 0, shape[0]
        if isinstance(x, Events):
            space.bind(INDICES, lists(x).indices, shape, torch.int32)
        bind_rate(space, 0, dropout.p)
        factors = space.make(OUT_VALUES, shape)
        space.launch(launch)
    if isinstance(x, Events) and space.reported(DAMAGED):
        raise damage(*lists(x)[:2], x.shape[2])
    return factors


@functools.lru_cache(maxsize=1024)
def _layout(
    shape: torch.Size, present: tuple[Name, ...], entries: int, threads: int
) -> tuple[Memory, Launch]:
    (steps, batch, units), memory = shape, Memory(present)
    chain = Chain.of(batch, CELL_COST * entries)
    offsets = memory.operand(OFFSETS, (steps * batch + 1,), torch.int64)
    out = Given(offsets, Symbol(INDICES), Symbol(OUT_VALUES), number(ENTRIES), units, memory.report(DAMAGED))
    tasks = Tasks(memory, Span(steps, batch, steps, 1, False, 0), chain.workers)
    tasks.add([Work(write_factors, Factors(draws_of(memory, 0, batch), out))], chain.groups)
    return memory, tasks.finish()
