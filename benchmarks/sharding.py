"""Sharded layers: the bytes that they send, weak scaling from one rank to two, and a projection beyond.

python benchmarks/sharding.py
"""

import argparse
import statistics

import _ranks
import torch
import torch.distributed as dist

import fewfire as ff
from fewfire.distributed import _wire
from fewfire.distributed._channel import Peers
from fewfire.events import lists

LAYERS = 3


def stepper(model, x):
    labels = torch.randint(20, (x.shape[1],))

    def step():
        model.zero_grad()
        torch.nn.functional.cross_entropy(model(x)[0], labels).backward()

    return step


def share_of(units, ranks):
    """The neurons of each rank, when layers widen so that every rank keeps units x units weights."""
    return round(units / ranks**0.5 / 16) * 16


def weak_scaling(args, widths_for, recurrent=False):
    """Seconds on one rank and on two, and on two the share of a dense exchange's bytes that is sent."""
    runs = {}
    for ranks in (1, 2):
        widths = widths_for(ranks)
        x = _ranks.spikes(args.steps, args.batch, widths[0])
        model = _ranks.network(widths, x, recurrent)
        split = ff.distributed.shard(model) if ranks == 2 else model
        runs[ranks] = stepper(split, x)
    runs["busy"] = runs[1]  # The same on both ranks at once, which shows what the cores cost each other.
    if dist.get_rank() > 0:
        runs[1] = None
    seconds = _ranks.interleaved(runs, args.repeats)
    sent = sum(layer.bytes_sent for layer in split[:-1]) / (args.repeats + 1)
    # A dense exchange sends each own neuron's float32 forward, and a partial sum back wherever we do.
    layers = len(widths) - 1
    transfers = 2 * layers - 1 if not recurrent else 2 * layers
    dense = 4 * args.steps * args.batch * widths[-1] / 2 * transfers
    with torch.no_grad():
        values = lists(model[:-1](x)[0]).values
    places = args.steps * args.batch * widths[-1]
    return seconds, sent, dense, values.sum().item() / places, len(values) / places


class Echo:
    """Stands in for many ranks that send what this one does. It encodes and decodes, but moves nothing."""

    rank = 0

    def __init__(self, size):
        self.size, self.sent, self.messages = size, 0, 0

    def gather(self, value):
        return [value, *self._carry([_wire.encode(value)] * (self.size - 1))]

    def exchange(self, values):
        return [values[0], *self._carry([_wire.encode(value) for value in values[1:]])]

    def _carry(self, messages):
        self.sent += sum(map(len, messages))
        self.messages += len(messages)
        return [_wire.decode(message) for message in messages]


def one_of_many(args, ranks):
    """One rank's whole work in a job of `ranks`, and the `Echo` that counts its traffic."""
    own, echo, layers = share_of(args.units, ranks), Echo(ranks), []
    x = _ranks.spikes(args.steps, args.batch, own * ranks)
    for k in range(LAYERS):
        layer = ff.distributed.Sharded(
            lambda n: ff.nn.LIF(own * ranks, n, surrogate=_ranks.SURROGATE), 2 * own, gather=k == LAYERS - 1
        )
        layer._peers = echo
        layers.append(layer)
    with torch.no_grad():
        y = x
        for layer in layers:
            y = layer._whole_input(y)
            ff.nn.calibrate(layer.layer, y, _ranks.RATE)
            y, _ = layer(y)
    echo.sent = echo.messages = 0
    return stepper(ff.nn.Sequential(*layers, ff.nn.Readout(own * ranks, 20)), x), echo


def link_costs():
    """The seconds for a message and for a byte, when two ranks swap them."""
    peers, size, count = Peers(), 2**20, 50
    messages = {0: _wire.encode(None), size: _wire.encode(torch.zeros(size, dtype=torch.uint8))}
    runs = {
        nbytes: lambda message=message: [peers._swap({1 - peers.rank: message}, None) for _ in range(count)]
        for nbytes, message in messages.items()
    }
    seconds = {
        nbytes: statistics.median(each) / count for nbytes, each in _ranks.interleaved(runs, 3).items()
    }
    return seconds[0], (seconds[size] - seconds[0]) / size


def projection(args):
    x = _ranks.spikes(args.steps, args.batch, args.units)
    runs, echoes = {1: stepper(_ranks.network([args.units] * (LAYERS + 1), x), x)}, {}
    for ranks in (2, 16, 64):
        runs[ranks], echoes[ranks] = one_of_many(args, ranks)
    seconds = _ranks.interleaved(runs, 3)  # On both ranks at once, as in a real job.
    latency, per_byte = link_costs()
    lines = [f"projection, with {1e6 * latency:.0f} us a message and {1e-9 / per_byte:.2f} GB/s:"]
    for ranks, echo in echoes.items():
        work, wire = statistics.median(seconds[ranks]), (echo.messages * latency + echo.sent * per_byte) / 4
        lines.append(
            f"  {ranks:2} ranks: {1e3 * work:.0f} ms of work + {1e3 * wire:.0f} ms of transfer = "
            f"{(work + wire) / statistics.median(seconds[1]):.2f}x one rank"
        )
    return lines


def measure(args):
    _ranks.take_one_core()
    torch.manual_seed(0)
    half = args.units // 2
    cases = {
        "feed-forward, the same weights a rank": (
            lambda p: [p * share_of(args.units, p)] * (LAYERS + 1),
            False,
        ),
        "one layer, the same neurons a rank": (lambda p: [args.units, p * args.units], False),
        "recurrent, the same weights a rank": (lambda p: [p * share_of(half, p)] * 2, True),
    }
    lines = []
    for name, (widths_for, recurrent) in cases.items():
        seconds, sent, dense, firing, listed = weak_scaling(args, widths_for, recurrent)
        one, two = (_ranks.spread([1e3 * s for s in seconds[ranks]], " ms") for ranks in (1, 2))
        fair = _ranks.spread(_ranks.ratios(seconds[2], seconds["busy"]), "x")
        lines += [
            f"{name}: {widths_for(1)} to {widths_for(2)}; {firing:.1%} firing, {listed:.1%} listed",
            f"  one rank {one}, two {two}: {_ranks.spread(_ranks.ratios(seconds[2], seconds[1]), 'x')}",
            f"  against one rank beside a busy core: {fair}",
            f"  a rank sends {sent / 1e3:,.0f} kB, not {dense / 1e3:,.0f} kB: {dense / sent:.1f}x fewer",
        ]
    return lines + projection(args)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in [("steps", 100), ("batch", 16), ("units", 2176), ("repeats", 7)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    print(f"{vars(args)}; forward and backward, median (range)")
    print(*ff.distributed.launch(measure, 2, args)[0], sep="\n")


if __name__ == "__main__":
    main()
