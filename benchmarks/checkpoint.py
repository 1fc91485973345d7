"""Memory and time of checkpointing, on a 128-512-512 recurrent LIF network at 2% firing and batch 8.

    python benchmarks/checkpoint.py memory [--plot docs/checkpointing.svg]   # peak memory by length
    python benchmarks/checkpoint.py million    # 1,000,000 steps in 256 MB
    python benchmarks/checkpoint.py time       # against plain BPTT and the prediction
    python benchmarks/checkpoint.py dense      # the time of a dense loop, with torch.utils.checkpoint too
    python benchmarks/checkpoint.py models     # predicted and real memory of other models
    python benchmarks/checkpoint.py widest     # the largest network in 256 MB
    python benchmarks/checkpoint.py revolve    # recomputation against the optimum in one memory

Memory is the rise of the process's peak resident size, which needs Linux. It fails if a target is missed.
"""

import argparse
import dataclasses
import functools
import math
import statistics
import sys

import torch
from checkpoint_measure import Case, DenseLoop, Step, calibrated, growth, spikes

import fewfire as ff
from fewfire.checkpoint import Disk, Double, Hierarchical, Remote, Standard, _forecast
from fewfire.checkpoint._budget import Budget
from fewfire.checkpoint._problem import Problem
from fewfire.checkpoint._schedules import SCHEDULES

CURVES = {
    "dense loop": ("dense", (300, 1000, 3000)),
    "dense loop, torch.utils.checkpoint": ("dense+checkpoint", (1000, 3000, 10_000)),
    "plain BPTT": ("plain", (1000, 10_000, 100_000)),
    'memory="128MB"': ({"memory": "128MB"}, (1000, 10_000, 100_000)),
    'memory="32MB"': ({"memory": "32MB"}, (1000, 10_000, 100_000)),
}
TIME_TARGETS = {"standard": 1.35, "double": 1.6}
missed = []


def report(case, model, repeats=1):
    grown, plan = growth(case, model, repeats)
    predicted = f"predicted {plan.memory / 1e6:7.1f} MB  {plan.schedule}" if plan else ""
    name = f"{case.cell} {case.width}, {case.steps:,} steps, {case.method}"
    print(f"{name:64} grew {grown / 1e6:7.1f} MB  {predicted}", flush=True)
    if isinstance(case.method, dict) and grown > float(case.method.get("memory", "inf").rstrip("MB")) * 1e6:
        missed.append(name)
    return grown


def memory(arguments):
    model = calibrated(Case(0))
    curves = {
        label: {steps: report(Case(steps, method), model) for steps in lengths}
        for label, (method, lengths) in CURVES.items()
    }
    if arguments.plot:
        plot(curves, arguments.plot)


def plot(curves, path):
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    figure, ax = pyplot.subplots(figsize=(7, 4.2), layout="constrained")
    for label, curve in curves.items():
        style = "s--" if label.startswith("dense") else "o-"
        ax.loglog(list(curve), [grown / 1e6 for grown in curve.values()], style, label=label)
    ax.set(xlabel="steps", ylabel="growth of peak memory (MB)", title="128-512-512 recurrent LIF, batch 8")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter("{x:,.0f}")
    ax.grid(alpha=0.3)
    ax.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})


def million(arguments):
    report(Case(1_000_000, {"memory": "256MB"}), calibrated(Case(0)))


def models(arguments):
    for cell, width in [("AdLIF", 256), ("EGRU", 256), ("DeltaLSTM", 128), ("LSTM", 128)]:
        case = Case(5000, {"memory": "128MB"}, width, cell)
        report(case, calibrated(case), repeats=2)


def time(arguments):
    model = calibrated(Case(0))
    methods = {"plain": "plain"} | {name: {"schedule": name} for name in arguments.schedules}
    steps = {name: Step(Case(arguments.steps, method), model) for name, method in methods.items()}
    x = steps["plain"].x
    with ff.profile(model) as profile:
        model(x[:2000])
    print(f"{arguments.steps:,} steps, {torch.get_num_threads()} threads\n{profile}")

    planner = Budget(None, None, None).planner(Problem(model, x), None)
    timing = _forecast.measure_timing(model, lambda count: x[:count], planner)
    remote = _forecast.measure_store(Disk(), x.device, planner.remote)
    planner = dataclasses.replace(planner, timing=timing, remote=remote)
    seconds = {name: [] for name in steps}
    for _ in range(arguments.rounds):  # In turn, so that a drift of the machine's speed reaches all alike.
        for name, step in steps.items():
            step.run()  # Its buffers are then mapped already, as in a training loop.
            seconds[name] += [step.run() for _ in range(3)]
    for name, step in steps.items():
        schedule, median = step.plan().schedule, statistics.median(seconds[name])
        ratio, predicted = median / statistics.median(seconds["plain"]), planner.seconds(schedule)
        print(
            f"{name:13}{median:6.2f} s ({min(seconds[name]):.2f}-{max(seconds[name]):.2f})  {ratio:.2f}x  "
            f"predicted {predicted:5.2f} s  {predicted / planner.seconds(None):.2f}x  {schedule}"
        )
        if ratio > TIME_TARGETS.get(name, math.inf):
            missed.append(f"{name} within {TIME_TARGETS[name]}x")


def dense(arguments):
    model = calibrated(Case(0))
    check_dense_loop(model)
    for method in ("dense", "dense+checkpoint"):
        step = Step(Case(1000, method), model)
        each = sorted(step.run() for _ in range(3))
        print(f"{method:17}{each[1]:.2f} ms a step ({each[0]:.2f}-{each[2]:.2f}), over 1,000 steps")


def check_dense_loop(model):
    """The peer computes the same gradient. The span is short, since rounding flips spikes in the end."""
    gradients = []
    for network in (model, DenseLoop(model, chunk=4)):
        model.zero_grad()
        network(spikes(12)[:])[0].square().mean().backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


def widest(arguments):
    steps, budget, plain, width = 10_000, 256e6, 0, 512
    while report(case := Case(steps, "plain", width), calibrated(case)) <= budget:
        plain, width = width, width + 128
    best = None
    for width in range(1024, 2**14, 256):
        model = calibrated(case := Case(steps, {"memory": "256MB"}, width))
        try:
            plan = Step(case, model).plan()
        except ValueError:
            break
        if plan.schedule.chunk < 128:  # Below this, the time goes into calls.
            break
        best = case, model
    report(*best)
    print(f"widest layers in 256 MB at {steps:,} steps: {plain} plain, {best[0].width} checkpointed")


def revolve_advances(chunks, snapshots):
    """Griewank and Walther's optimum, in closed form."""
    repeats = next(r for r in range(chunks + 1) if math.comb(snapshots + r, r) >= chunks)
    return repeats * chunks - math.comb(snapshots + repeats, snapshots + 1)


def revolve(arguments):
    @functools.cache
    def recurrence(n, s):
        if n == 1 or s == 1:
            return n * (n - 1) // 2
        return min(i + recurrence(i, s) + recurrence(n - i, s - 1) for i in range(1, n))

    assert all(revolve_advances(n, s) == recurrence(n, s) for n in range(1, 40) for s in range(1, 8))
    steps = 1_000_000
    print("extra forward passes over 1,000,000 steps; Revolve gets the same chunks and local snapshots")
    for schedule in (
        Standard(1000),
        Remote(1000),
        Hierarchical(1000, 8),
        Double(1000, 4000),
        Double(32, 1024),
    ):
        counts = schedule.counts(steps)
        optimum = revolve_advances(steps // schedule.chunk, counts.local) * schedule.chunk
        print(
            f"{schedule!s:50} local {counts.local:5}  remote {counts.remote:4}  "
            f"ours {counts.recomputed_steps / steps:.3f}  Revolve {optimum / steps:.3f}"
        )


def main():
    commands = {run.__name__: run for run in (memory, million, time, dense, models, widest, revolve)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--plot", help="for memory: the file to draw in")
    parser.add_argument("--steps", type=int, default=20_000, help="for time")
    parser.add_argument("--rounds", type=int, default=2, help="for time")
    parser.add_argument("--schedules", nargs="+", choices=SCHEDULES, default=SCHEDULES, help="for time")
    arguments = parser.parse_args()
    commands[arguments.command](arguments)
    if missed:
        sys.exit(f"missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
