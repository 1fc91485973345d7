"""Times a forward and backward pass of convolutional networks beside the peers, and measures its memory.

    pip install ".[benchmarks]" && pip install --no-deps spikingjelly loguru
    python -m benchmarks conv                            # all but the trained network
    python -m benchmarks conv small --peers jax torch    # one row, and two of the peers
    python -m benchmarks conv wide --peers               # fewfire alone
    python -m benchmarks conv trained --run runs/nmnist-conv

The peers are SpikingJelly's multi-step layers, a PyTorch loop with the channels last, that loop under
torch.compile, and a JAX scan. The row "wide" needs 12 GB for them. Run it on an otherwise idle machine.
"""

import dataclasses
import itertools
import math
import sys
from pathlib import Path

import fewfire as ff
from benchmarks.contest import Entry, contest, fewfire, firing, ratio
from benchmarks.conv.networks import Network, trained_case
from benchmarks.conv.peers import PEERS, has_spikingjelly_neurons

NETWORKS = {
    "small": Network(side=34, blocks=2, channels=32, steps=30, batch=16),
    "large": Network(side=128, blocks=5, channels=32, steps=16, batch=4),
    "wide": Network(side=128, blocks=5, channels=128, steps=16, batch=4),
}
ROWS = (*NETWORKS, "trained", "activity")
RATES = 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.6, 0.9
LEAST_SPEEDUP, LEAST_SAVING = 4, 5


def add_arguments(parser):
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--run", type=Path, metavar="FOLDER", help="a trained run, for the row of that name")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="small images, only to see that it works")


def run(args, output):
    rows = args.rows or [row for row in ROWS if row != "trained" or args.run]
    if unknown := set(rows) - set(ROWS):
        sys.exit(f"no such row: {unknown.pop()}")
    if "trained" in rows and not args.run:
        sys.exit("the row 'trained' needs --run, such as the folder of `fewfire train nmnist-conv`")
    networks = {name: _shrunk(network) if args.tiny else network for name, network in NETWORKS.items()}
    contenders, measured = ["fewfire", *args.peers], {}
    for row in (row for row in rows if row != "activity"):
        if not measured:
            times = {f"{name}, ms": ",.0f" for name in contenders}
            add = output.table(
                {"Network": "", "Firing, listed": ".1%", **times, "Against the fastest": ".1f"}
            )
        name, case, miniature = _trained(args) if row == "trained" else _made(networks[row])
        peers = [
            peer for peer in args.peers if peer != "spikingjelly" or has_spikingjelly_neurons(case.model)
        ]
        makers = {"fewfire": fewfire} | {peer: PEERS[peer] for peer in peers}
        seen = firing(case)  # This also compiles any kernel that the miniature does not need.
        entries = {key: Entry(make, case, miniature, row != "trained") for key, make in makers.items()}
        results = contest(entries, args.rounds)
        measured[row] = name, results
        speedup = ratio(results[_fastest(results)], results["fewfire"]) if peers else None
        add(name, seen, *(results[key].ms if key in results else None for key in contenders), speedup)
        if speedup and row in NETWORKS and not args.tiny:
            output.target(f"{LEAST_SPEEDUP} times as fast on {row}", speedup.median >= LEAST_SPEEDUP)
    if measured:
        _memory_table(measured, contenders, output, judged=not args.tiny)
    if "activity" in rows:
        peers = [_fastest(measured["small"][1])] if "small" in measured and args.peers else args.peers
        _activity_table(networks["small"], peers, args.rounds, output)


def _shrunk(network):
    return dataclasses.replace(network, side=12, blocks=2, channels=network.channels // 8, batch=2)


def _made(network):
    return str(network), network.case(), network.miniature()


def _trained(args):
    trained = ff.training.load_run(args.run)
    case = trained_case(trained, 2 if args.tiny else trained.recipe.train.batch_size)
    steps, batch, _ = case.x.shape
    name = f"{trained.folder.name}, {steps} steps, batch {batch}, {(case.x != 0).float().mean():.1%} input"
    return name, case, trained_case(trained, 2)


def _fastest(results):
    return min(results.keys() & PEERS.keys(), key=lambda peer: results[peer].ms.median)


def _memory_table(measured, contenders, output, judged):
    sizes = {f"{name}, MB": ",.0f" for name in contenders}
    add = output.table({"Network": "", **sizes, "Against the smallest": ".1f"})
    for row, (name, results) in measured.items():
        peaks = {key: result.megabytes for key, result in results.items()}
        least = min((peaks[peer] for peer in PEERS if peer in peaks), default=None)
        saving = least / peaks["fewfire"] if least and peaks["fewfire"] else None
        add(name, *map(peaks.get, contenders), saving)
        if saving and row in NETWORKS and judged:
            output.target(f"{LEAST_SAVING} times less memory on {row}", saving >= LEAST_SAVING)


def _activity_table(network, peers, rounds, output):
    """A peer does the same work at any activity, so it is timed on one case, in turn with all of ours."""
    miniature = network.miniature()
    cases = {rate: dataclasses.replace(network, rate=rate, input_rate=rate).case() for rate in RATES}
    seen = {rate: firing(case) for rate, case in cases.items()}
    entries = {rate: Entry(fewfire, case, miniature) for rate, case in cases.items()}
    results = contest(entries | {peer: Entry(PEERS[peer], cases[0.02], miniature) for peer in peers}, rounds)
    fastest = _fastest(results) if peers else None
    against = f"Against {fastest or 'a peer'}"
    add = output.table({"Input": ".0%", "Firing, listed": ".1%", "fewfire, ms": ",.0f", against: ".1f"})
    speedups = {rate: fastest and ratio(results[fastest], results[rate]) for rate in RATES}
    for rate in RATES:
        add(rate, seen[rate], results[rate].ms, speedups[rate])
    if fastest:
        even = break_even({rate: speedup.median for rate, speedup in speedups.items()})
        output.table({"The times are equal at an activity of": ""})(even)


def break_even(speedups):
    """Where the speedup falls to 1, on a straight line between the logarithms of the two nearest rows."""
    if speedups[min(speedups)] <= 1:
        return f"under {min(speedups):.0%}"
    for (low, above), (high, below) in itertools.pairwise(speedups.items()):
        if below <= 1:
            return f"{low * (high / low) ** (math.log(above) / math.log(above / below)):.0%}"
    return f"over {max(speedups):.0%}"
