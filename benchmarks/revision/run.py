"""Times the working tree in turn with a git revision, each in a process of its own.

    python -m benchmarks revision                          # every row, against the first release
    python -m benchmarks revision single delta-1 --quick
    python -m benchmarks revision --against HEAD           # what the uncommitted changes do

Times are the median milliseconds of a forward and backward pass, with the least and most. The gain is the
revision's time over the working tree's, as the median and range over the rounds. Against the first release,
it fails if a gain is below its floor.
"""

import argparse
import contextlib
import functools
import os
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.networks import ADAPTIVE, LARGE, NMNIST, NMNIST_CUTOFF, SINGLE, SMALL
from benchmarks.revision import steps
from benchmarks.revision.workers import busy_core, unpack, worker
from fewfire.bench.timing import Spread, in_turn, machine
from fewfire.bench.workloads import Workload

RELEASE = "02487da"
NEW = "working tree"


class Row(NamedTuple):
    title: str
    floor: float | None  # The least gain over `RELEASE`.
    build: tuple = ()  # A function of `steps`, and its arguments.


def _spiking(workload, floor, note=""):
    title = f"{workload}{note}, {workload.steps} steps, batch {workload.batch}"
    return Row(title, floor, (steps.spiking, workload))


ROWS = {
    "256": _spiking(SMALL, 1.25),
    "512": _spiking(LARGE, 1.25),
    "nmnist": _spiking(NMNIST, 1.25),
    "cutoff": _spiking(NMNIST_CUTOFF, 1.25, ", cut-off"),
    "adlif": _spiking(ADAPTIVE, 1.25),
    "mid": _spiking(Workload((512, 300, 300), steps=100, batch=24), 1.25),
    "single": _spiking(SINGLE, 2.5),
    "small": _spiking(Workload((128, 128, 128), steps=100, batch=16), 1.6),
    "delta-1": Row("Delta LSTM 16-128, 61 steps, batch 1", 2.0, (steps.delta_lstm, 1)),
    "delta-32": Row("Delta LSTM 16-128, 61 steps, batch 32", 1.4, (steps.delta_lstm, 32)),
    "stream": Row("Delta GRU 16-128, one step without gradients", None, (steps.streaming_gru,)),
    "first": Row(f"{SMALL}, first pass on an empty cache", 2.0),
}
# A step of many short launches suffers far more than a long one from a thread that has lost its core.
BUSY = {"busy": "256", "busy-single": "single", "busy-delta": "delta-1"}
ROWS |= {
    name: Row(f"`{alone}` beside a busy process", None, ROWS[alone].build) for name, alone in BUSY.items()
}


def add_arguments(parser):
    parser.add_argument("rows", nargs="*", type=one_of(ROWS), metavar="ROW", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--quick", action="store_true", help="fewer and shorter turns; `first` only if named")
    add_comparison(parser)


def add_comparison(parser):
    parser.add_argument("--against", default=RELEASE, metavar="REVISION", help="default: %(default)s")
    parser.add_argument("--threads", type=int, default=2, help="and as many cores (default: %(default)s)")


def one_of(rows):
    def checked(text):
        if text not in rows:
            raise argparse.ArgumentTypeError(f"expected one of {', '.join(rows)}, got {text!r}")
        return text

    return checked


def run(args, output):
    names = args.rows or [name for name in ROWS if name != "first" or not args.quick]
    rounds, first_rounds, seconds = (3, 1, 0.1) if args.quick else (9, 2, 0.2)
    use_cores(args.threads)
    print("{processor}, {threads} threads; Python {python}, torch {torch}".format(**machine()))
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sources = {args.against: unpack(args.against, folder / "old"), NEW: unpack(None, folder / "new")}
        workers = {side: stack.enter_context(worker(source)) for side, source in sources.items()}
        times = {f"{side}, ms": ".5g" for side in sources}
        add = output.table({"Row": "", "Work": "", "Activity": "", **times, "Gain": ".2f", "Floor": "g"})
        slowdowns = {}
        for name in names:
            row, activity = ROWS[name], None
            if name == "first":
                passes = {side: functools.partial(_first_pass, source) for side, source in sources.items()}
                turns = in_turn(passes, first_rounds)
            else:
                activity = _prepare(workers, row)
                turns = in_turn(_contenders(workers, seconds, name in BUSY), rounds)
            if name in BUSY:
                slowdowns[name] = [_ratio(turns[side], turns[side, "alone"]) for side in sources]
            gain = _ratio(turns[args.against], turns[NEW])
            floor = row.floor if args.against == RELEASE else None
            milliseconds = (Spread.of([ms for turn in turns[side] for ms in turn]) for side in sources)
            add(name, row.title, activity, *milliseconds, gain, floor)
            output.target(name, gain.median >= (floor or 0))
    if slowdowns:
        add = output.table({"Times as long as alone": "", **dict.fromkeys(sources, ".2f")})
        for name, ratios in slowdowns.items():
            add(name, *ratios)


def use_cores(count):
    """Workers inherit both limits. With more cores than threads, a busy process would be in nobody's way."""
    torch.set_num_threads(count)
    os.environ["OMP_NUM_THREADS"] = str(count)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


def _prepare(workers, row):
    """The row's activity, or that of both sides if they differ."""
    pending = [each.submit(steps.prepare, *row.build) for each in workers.values()]
    return " / ".join(dict.fromkeys(each.result() for each in pending))


def _contenders(workers, seconds, is_busy):
    def turn(side, beside):
        with beside():
            return workers[side].submit(steps.turn, seconds).result()

    alone = {side: functools.partial(turn, side, contextlib.nullcontext) for side in workers}
    if not is_busy:
        return alone
    busy = {side: functools.partial(turn, side, busy_core) for side in workers}
    return busy | {(side, "alone"): each for side, each in alone.items()}


def _first_pass(source):
    with tempfile.TemporaryDirectory() as cache, worker(source, FEWFIRE_CACHE=cache) as fresh:
        return [fresh.submit(steps.first_pass).result()]


def _ratio(above, below):
    """Turns of one round are compared with each other, since the machine's speed drifts."""
    return Spread.of_ratios(*(list(map(statistics.median, turns)) for turns in (above, below)))
