"""Models and data that the tests share with the processes that they start."""

import functools
import multiprocessing

import torch

import fewfire as ff
from fewfire.optim import DelayedSGD

cross_entropy = torch.nn.functional.cross_entropy


# Workers that are forked from one server are each spared seconds of imports.
multiprocessing.set_forkserver_preload(
    ["torch._dynamo", "torch.testing", "pytest", "fewfire.training.parallel"]
)


def launch(function, workers, *args, **options):
    return ff.distributed.launch(function, workers, *args, start_method="forkserver", **options)


def delayed(predict="weights", compensate=True):
    return functools.partial(_delayed, compensate=compensate, predict=predict)


def _delayed(parameters, delay, **options):
    return DelayedSGD(parameters, 0.02, 0.8, delay, **options)


def spiking(**options):
    torch.manual_seed(1)
    model = ff.nn.Sequential(
        ff.nn.LIF(12, 17, **options),
        ff.nn.LIF(17, 14, recurrent=True, **options),
        ff.nn.LIF(14, 11, **options),
        ff.nn.Readout(11, 3),
    )
    for layer in model[:3]:  # Lively enough for every layer to fire within a few steps.
        layer.input_weight.data.normal_(0.05, 0.4)
    return model


def recordings(count, dtype=torch.float32):
    """(x, lengths, labels) of varying lengths, with a silent batch and a smaller last one."""
    random = torch.Generator().manual_seed(2)
    for k in range(count):
        steps, batch = 4 + 2 * (k % 3), 1 if k == count - 1 else 3
        dense = (torch.rand(steps, batch, 12, generator=random) < 0.3 * (k != 2)).to(dtype)
        lengths = torch.randint(steps // 2, steps + 1, (batch,), generator=random)
        yield ff.Events.from_dense(dense), lengths, torch.randint(3, (batch,), generator=random)


def plain():
    torch.manual_seed(1)
    nn = torch.nn
    hidden = nn.Linear(8, 8, bias=False)  # Ahead of a batch norm, only rounding would train a bias.
    layers = [nn.Linear(6, 8), nn.ReLU(inplace=True), nn.Dropout(0.2), hidden, nn.BatchNorm1d(8)]
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(8, 3))


def vectors(count, dtype=torch.float32):
    random = torch.Generator().manual_seed(2)
    for k in range(count):
        batch = 2 if k == count - 1 else 4
        yield (
            torch.randn(batch, 6, generator=random, dtype=dtype),
            None,
            torch.randint(3, (batch,), generator=random),
        )


def feed(pipeline, batches):
    for x, lengths, target in batches:
        pipeline.step(x, target, lengths=lengths)
    return pipeline.drain()
