"""What the benchmarks of several processes share: one core for each rank, and interleaved timings."""

import itertools
import os
import statistics
import time

import torch
import torch.distributed as dist

import fewfire as ff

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
    """The seconds of each run, on rank 0, in turns after one warm-up. A run of None is this rank's rest."""
    seconds = {name: [] for name in runs}
    for _ in range(repeats + 1):
        for name, run in runs.items():
            dist.barrier()
            began = time.perf_counter()
            if run is not None:
                run()
            dist.barrier()
            seconds[name].append(time.perf_counter() - began)
    return {name: each[1:] for name, each in seconds.items()}


def spread(values, unit=""):
    return f"{statistics.median(values):.2f}{unit} ({min(values):.2f}-{max(values):.2f})"


def ratios(above, below):
    return [a / b for a, b in zip(above, below, strict=True)]
