"""Cuts a sequential model into stages of about equal cost."""

import copy
import itertools
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from fewfire import _torch, nn
from fewfire.distributed._channel import Group, Peers
from fewfire.distributed._stage import call, cut, differentiable
from fewfire.nn import Lengths, check_size
from fewfire.optim import DelayedSGD

_REPEATS = 4  # Steps timed for each module. Only the fastest is used, since the first may compile.


def balance(
    model: torch.nn.Module, x: Any, stages: int, *, lengths: Lengths = None, group: Group = None
) -> list[int]:
    """Finds the stages of a `Pipeline` that make its slowest stage fastest.

    It times each module's training step, and changes nothing. Within a process group every rank must call it,
    and gets rank 0's answer.

    Args:
        model: The model, as `Pipeline` takes it.
        x: A typical micro-batch.
        stages: The number of stages.
        lengths: The steps of each sample of `x`, `[B]`.
        group: The process group, if it is not the default one.

    Returns:
        How many consecutive modules each stage should take.

    Example:
        >>> model = ff.nn.Sequential(ff.nn.LIF(8, 16), ff.nn.Readout(16, 3))
        >>> ff.distributed.balance(model, torch.rand(5, 2, 8), stages=2)
        [1, 1]
    """
    count = len(_children(model))
    if check_size("stages", stages) > count:
        raise ValueError(f"expected at most {count} stages, one for each module of the model, got {stages}")
    peers = Peers(group) if dist.is_initialized() else None
    sizes = None
    if peers is None or peers.rank == 0:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            sizes = partition(_costs(model, x, lengths), stages)
    return peers.broadcast(sizes, source=0) if peers is not None else list(sizes or ())


def _costs(model: torch.nn.Module, x: Any, lengths: Any) -> list[float]:
    costs = []
    for start in range(len(_children(model))):
        part = copy.deepcopy(_part(model, start, start + 1))
        parameters = [p for p in part.parameters() if p.requires_grad]
        optimizer = DelayedSGD([{"params": parameters}], lr=0.0)
        seconds = []
        for _ in range(_REPEATS):
            began = time.perf_counter()
            y, _ = call(part, cut(x)[0], lengths)
            if outputs := differentiable(y):
                torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
            optimizer.step()
            optimizer.zero_grad()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - began)
        costs.append(min(seconds))
        x = y
    return costs


def partition(costs: Sequence[float], stages: int) -> list[int]:
    """The sizes of consecutive, non-empty runs that make the dearest run cheapest."""
    ends = [0.0, *itertools.accumulate(costs)]
    # For each prefix: the least cost of its dearest run, and the sizes that reach it.
    best = {stop: (ends[stop], [stop]) for stop in range(1, len(costs) + 1)}
    for runs in range(2, stages + 1):
        best = {
            stop: min(
                (max(best[start][0], ends[stop] - ends[start]), [*best[start][1], stop - start])
                for start in range(runs - 1, stop)
            )
            for stop in range(runs, len(costs) + 1)
        }
    return best[len(costs)][1]


def split(model: torch.nn.Module, sizes: Sequence[int]) -> list[torch.nn.Module]:
    """Parts that share their modules with the model, under the same names."""
    count = len(_children(model))
    if not isinstance(sizes, Sequence):
        raise TypeError(
            f"expected stages as a list of sizes, such as balance(model, x, 2) gives, got {sizes!r}"
        )
    if not sizes or sum(check_size("each stage's size", size) for size in sizes) != count:
        raise ValueError(
            f"expected stages whose sizes add up to the model's {count} modules, got {list(sizes)}"
        )
    parts = [_part(model, *span) for span in itertools.pairwise([0, *itertools.accumulate(sizes)])]
    owners: dict[int, int] = {}
    for s, part in enumerate(parts):
        for name, parameter in part.named_parameters():
            if (first := owners.setdefault(id(parameter), s)) != s:
                raise ValueError(
                    f"stages {first} and {s} share the parameter {name}; put both uses in one stage"
                )
    return parts


def _children(model: torch.nn.Module) -> list[tuple[str, Any]]:
    if isinstance(model, nn.Checkpointed):
        return _children(model.module)
    if type(model).forward not in (nn.Sequential.forward, torch.nn.Sequential.forward):
        raise TypeError(
            f"expected a Sequential, whose modules simply run in turn, got {type(model).__name__}"
        )
    children = list(_torch.children(model).items())
    if not isinstance(model, nn.Sequential) and any(isinstance(m, nn.SequenceModule) for _, m in children):
        raise TypeError("expected fewfire's layers in a fewfire.nn.Sequential, got a torch.nn.Sequential")
    return children


def _part(model: torch.nn.Module, start: int, stop: int) -> torch.nn.Module:
    if isinstance(model, nn.Checkpointed):
        part, budget = _part(model.module, start, stop), model._budget
        return nn.Checkpointed(part, budget.schedule, memory=budget.memory, store=budget.store)
    kind = nn.Sequential if isinstance(model, nn.Sequential) else torch.nn.Sequential
    return kind(OrderedDict(_children(model)[start:stop]))
