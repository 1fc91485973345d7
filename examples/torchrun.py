"""Trains one spiking network on the bundled digits in each of the three ways to use several processes.

torchrun --standalone --nproc-per-node 2 examples/torchrun.py pipeline    # or data, or shard
"""

import argparse

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import fewfire as ff


def data_parallel(model, batches):
    """Each rank takes its share of every batch."""
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.02, momentum=0.9)
    for x, lengths, labels in batches:
        size = len(labels) // dist.get_world_size()
        own = slice(dist.get_rank() * size, (dist.get_rank() + 1) * size)
        optimizer.zero_grad()
        cross_entropy(wrapped(x[:, own], lengths=lengths[own])[0], labels[own]).backward()
        optimizer.step()
    return model


def pipelined(model, batches):
    """Each rank takes some of the layers, and updates them after every batch."""

    def optimizer(parameters, delay):
        return ff.optim.DelayedSGD(parameters, lr=0.02, momentum=0.9, delay=delay, predict="weights")

    stages = ff.distributed.balance(model, batches[0].x, dist.get_world_size())
    pipeline = ff.distributed.Pipeline(model, stages, cross_entropy, optimizer)
    for x, lengths, labels in batches:
        pipeline.step(x, labels, lengths=lengths)
    pipeline.drain()
    pipeline.share_weights()
    return model


def sharded(model, batches):
    """Each rank takes some of every layer's neurons."""
    part = ff.distributed.shard(model)
    optimizer = torch.optim.SGD(part.parameters(), lr=0.02, momentum=0.9)
    for x, lengths, labels in batches:
        optimizer.zero_grad()
        cross_entropy(part(x, lengths=lengths)[0], labels).backward()
        optimizer.step()
    return ff.distributed.unshard(part)


def main():
    modes = {"data": data_parallel, "pipeline": pipelined, "shard": sharded}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mode", choices=modes)
    parser.add_argument("--updates", type=int, default=300)
    args = parser.parse_args()

    torch.manual_seed(0)  # The same model and the same batches on every rank.
    digits = ff.data.load(ff.data.Settings.of("digits"))
    batches = [
        digits.train.batch(row) for row in torch.randint(len(digits.train), (args.updates, 16)).tolist()
    ]
    model = ff.nn.Sequential(ff.nn.LIF(digits.inputs, 128), ff.nn.LIF(128, 128), ff.nn.Readout(128, 10))
    ff.nn.calibrate(model, batches[0].x)

    with ff.distributed.join(timeout=120):
        model = modes[args.mode](model, batches)
        if dist.get_rank() == 0:
            x, lengths, labels = digits.test.batch(range(len(digits.test)))
            with torch.no_grad():
                accuracy = (model(x, lengths=lengths)[0].argmax(1) == labels).float().mean()
            print(f"{args.mode} on {dist.get_world_size()} ranks: test accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
