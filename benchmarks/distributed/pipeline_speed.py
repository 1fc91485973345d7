"""Samples a second at batch 1: two stages on a core each, against one process on one core.

python -m benchmarks pipeline-speed
"""

import copy

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

import fewfire as ff
from benchmarks.distributed import ranks
from fewfire.bench.timing import Spread

# So small that the layers go on firing at the same rate in every variant.
LR, MOMENTUM = 1e-9, 0.9


def sgd(parameters, delay=0):
    return torch.optim.SGD(parameters, LR, MOMENTUM, fused=True)


def both(parameters, delay):
    return ff.optim.DelayedSGD(parameters, LR, MOMENTUM, delay, predict="weights")


def measure(args):
    ranks.take_one_core()
    torch.manual_seed(0)
    samples = [(ranks.spikes(args.steps, 1, 700), torch.randint(20, (1,))) for _ in range(args.samples)]
    model = ranks.network([700, *[args.units] * args.layers], samples[0][0], args.recurrent)
    stages = ff.distributed.balance(model, samples[0][0], 2)
    optimizer = sgd(model.parameters())

    def alone():
        for x, label in samples:
            optimizer.zero_grad()
            cross_entropy(model(x)[0], label).backward()
            optimizer.step()

    def pipelined(make_optimizer, **options):
        pipeline = ff.distributed.Pipeline(
            copy.deepcopy(model), stages, cross_entropy, make_optimizer, **options
        )

        def epoch():
            for x, label in samples:
                pipeline.step(x, label)
            pipeline.drain()

        return epoch

    runs = {
        "one process": alone if dist.get_rank() == 0 else None,
        "one process, beside a busy core": alone,
        "pipeline": pipelined(sgd),
        "pipeline, compensation and prediction": pipelined(both),
        "fill and drain, 1 sample an update": pipelined(sgd, accumulate=1),
        "fill and drain, 4 samples an update": pipelined(sgd, accumulate=4),
    }
    return stages, ranks.interleaved(runs, args.repeats)


def add_arguments(parser):
    for name, default in [("steps", 1000), ("units", 512), ("layers", 8), ("samples", 32), ("repeats", 7)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--recurrent", action="store_true")


def run(args, output):
    stages, times = ff.distributed.launch(measure, 2, args)[0]
    print(f"{vars(args)}, {ranks.RATE:.0%} firing, stages {stages}; median (range)")
    add = output.table({"Method": "", "Samples a second": ".1f", "Gain": ".2f"})
    for name, each in times.items():
        rate = Spread.of([1e3 * args.samples / ms for ms in each])
        add(name, rate, Spread.of_ratios(times["one process"], each))
