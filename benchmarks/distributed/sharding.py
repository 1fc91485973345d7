"""Sharded layers: the bytes that they send, weak scaling from one rank to two, and a projection beyond.

python -m benchmarks sharding
"""

import statistics

import torch
import torch.distributed as dist

import fewfire as ff
from benchmarks.distributed.ranks import RATE, SURROGATE, interleaved, network, spikes, take_one_core
from fewfire.bench.timing import Spread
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
    """Milliseconds on one rank and on two, and on two the share of a dense exchange's bytes that is sent."""
    runs = {}
    for ranks in (1, 2):
        widths = widths_for(ranks)
        x = spikes(args.steps, args.batch, widths[0])
        model = network(widths, x, recurrent)
        split = ff.distributed.shard(model) if ranks == 2 else model
        runs[ranks] = stepper(split, x)
    runs["busy"] = runs[1]  # The same on both ranks at once, which shows what the cores cost each other.
    if dist.get_rank() > 0:
        runs[1] = None
    times = interleaved(runs, args.repeats)
    sent = sum(layer.bytes_sent for layer in split[:-1]) / (args.repeats + 1)
    # A dense exchange sends each own neuron's float32 forward, and a partial sum back wherever we do.
    layers = len(widths) - 1
    transfers = 2 * layers - 1 if not recurrent else 2 * layers
    dense = 4 * args.steps * args.batch * widths[-1] / 2 * transfers
    with torch.no_grad():
        values = lists(model[:-1](x)[0]).values
    places = args.steps * args.batch * widths[-1]
    return times, sent, dense, values.sum().item() / places, len(values) / places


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
    x = spikes(args.steps, args.batch, own * ranks)
    for k in range(LAYERS):
        layer = ff.distributed.Sharded(
            lambda n: ff.nn.LIF(own * ranks, n, surrogate=SURROGATE), 2 * own, gather=k == LAYERS - 1
        )
        layer._peers = echo
        layers.append(layer)
    with torch.no_grad():
        y = x
        for layer in layers:
            y = layer._whole_input(y)
            ff.nn.calibrate(layer.layer, y, RATE)
            y, _ = layer(y)
    echo.sent = echo.messages = 0
    return stepper(ff.nn.Sequential(*layers, ff.nn.Readout(own * ranks, 20)), x), echo


def link_costs():
    """The milliseconds for a message and for a byte, when two ranks swap them."""
    peers, size, count = Peers(), 2**20, 50
    messages = {0: _wire.encode(None), size: _wire.encode(torch.zeros(size, dtype=torch.uint8))}
    runs = {
        nbytes: lambda message=message: [peers._swap({1 - peers.rank: message}, None) for _ in range(count)]
        for nbytes, message in messages.items()
    }
    times = {nbytes: statistics.median(each) / count for nbytes, each in interleaved(runs, 3).items()}
    return times[0], (times[size] - times[0]) / size


def projection(args):
    x = spikes(args.steps, args.batch, args.units)
    runs, echoes = {1: stepper(network([args.units] * (LAYERS + 1), x), x)}, {}
    for ranks in (2, 16, 64):
        runs[ranks], echoes[ranks] = one_of_many(args, ranks)
    rounds = 3
    times = interleaved(runs, rounds)  # On both ranks at once, as in a real job.
    latency, per_byte = link_costs()
    rows = []
    for ranks, echo in echoes.items():
        work = statistics.median(times[ranks])
        wire = (echo.messages * latency + echo.sent * per_byte) / (rounds + 1)
        rows.append((ranks, work, wire, (work + wire) / statistics.median(times[1])))
    return rows, (1e3 * latency, 1e-6 / per_byte)


def measure(args):
    take_one_core()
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
    rows = []
    for name, (widths_for, recurrent) in cases.items():
        times, sent, dense, *activity = weak_scaling(args, widths_for, recurrent)
        spreads = [Spread.of(times[ranks]) for ranks in (1, 2)]
        spreads += [Spread.of_ratios(times[2], times[base]) for base in (1, "busy")]
        rows.append((name, widths_for(1), widths_for(2), activity, *spreads, sent / 1e3, dense / sent))
    return rows, *projection(args)


def add_arguments(parser):
    for name, default in [("steps", 100), ("batch", 16), ("units", 2176), ("repeats", 7)]:
        parser.add_argument(f"--{name}", type=int, default=default)


def run(args, output):
    print(f"{vars(args)}; forward and backward, median (range)")
    measured, projected, link = ff.distributed.launch(measure, 2, args)[0]
    add = output.table(
        {"Case": "", "Widths on one rank": "", "On two": "", "Firing, listed": ".1%"}
        | {"One rank, ms": ".1f", "Two, ms": ".1f", "Ratio": ".2f", "To one beside a busy core": ".2f"}
        | {"kB sent by a rank": ",.0f", "Times fewer than dense": ".1f"}
    )
    for row in measured:
        add(*row)
    output.table({"Microseconds a message": ".0f", "GB/s": ".2f"})(*link)
    add = output.table(
        {"Ranks, projected": "", "Work, ms": ".0f", "Transfer, ms": ".0f", "To one rank": ".2f"}
    )
    for row in projected:
        add(*row)
