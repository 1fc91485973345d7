"""What the benchmarks of several processes share: one core for each rank, and interleaved timings."""

import functools
import itertools
import os

import torch
import torch.distributed as dist

import fewfire as ff
from fewfire.bench.timing import clock, in_turn

SURROGATE = ff.surrogate.Cutoff(ff.surrogate.SuperSpike(), below=0.1)
RATE = 0.02


def take_one_core():
    """Pins every thread of this rank, gloo's too, where the system allows it."""
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):
        core = sorted(os.sched_getaffinity(0))[dist.get_rank()]
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), {core})


def spikes(steps, batch, units):
    return ff.Events.from_dense((torch.rand(steps, batch, units) < RATE).float())


def network(widths, x, recurrent=False):
    """LIF layers that fire at `RATE` on x, and a readout."""
    pairs = itertools.pairwise(widths)
    layers = [ff.nn.LIF(*pair, recurrent=recurrent, surrogate=SURROGATE) for pair in pairs]
    model = ff.nn.Sequential(*layers, ff.nn.Readout(widths[-1], 20))
    ff.nn.calibrate(model, x, RATE)
    return model


def interleaved(runs, repeats):
    """The milliseconds of each run, in turns after one warm-up. A run of None is this rank's rest."""

    def together(run):
        dist.barrier()
        return clock(lambda: (run and run(), dist.barrier()))

    contenders = {name: functools.partial(together, run) for name, run in runs.items()}
    in_turn(contenders, 1)
    return in_turn(contenders, repeats)
