"""Memory and time of checkpointing, on a 128-512-512 recurrent LIF network at 2% firing and batch 8.

    python -m benchmarks checkpoint memory [--plot FILE.svg]   # peak memory by length
    python -m benchmarks checkpoint million    # 1,000,000 steps in 256 MB
    python -m benchmarks checkpoint time       # against plain BPTT and the prediction
    python -m benchmarks checkpoint long [--million]   # a step within a budget, against plain BPTT
    python -m benchmarks checkpoint dense      # the time of a dense loop, with torch.utils.checkpoint too
    python -m benchmarks checkpoint models     # predicted and real memory of other models
    python -m benchmarks checkpoint widest     # the largest network in 256 MB
    python -m benchmarks checkpoint revolve    # recomputation against the optimum in one memory

Memory is the rise of the process's peak resident size, which needs Linux. It fails if a target is missed.
"""

import dataclasses
import functools
import math

import torch

import fewfire as ff
from benchmarks.checkpoint.measure import Case, DenseLoop, Step, calibrated, growth, spikes
from fewfire.bench.timing import Spread, in_turn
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
LONG = [
    (100_000, "128MB", 1.25),
    (1_000_000, "256MB", 1.15),
]  # Steps, budget, and the most time against plain.


def memory_table(output):
    """Starts a table, and gives the function that measures a case into it."""
    add = output.table(
        {"Network": "", "Steps": ",", "Method": "", "Grew, MB": ".1f", "Predicted": ".1f", "Schedule": ""}
    )

    def report(case, model, repeats=1):
        grown, plan = growth(case, model, repeats)
        planned = (plan.memory / 1e6, str(plan.schedule)) if plan else (None, None)
        add(f"{case.cell} {case.width}", case.steps, str(case.method), grown / 1e6, *planned)
        if isinstance(case.method, dict):
            output.target(f"the budget of {case}", grown <= float(case.method["memory"].rstrip("MB")) * 1e6)
        return grown

    return report


def memory(arguments, output):
    model, report = calibrated(Case(0)), memory_table(output)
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


def million(arguments, output):
    memory_table(output)(Case(1_000_000, {"memory": "256MB"}), calibrated(Case(0)))


def models(arguments, output):
    report = memory_table(output)
    for cell, width in [("AdLIF", 256), ("EGRU", 256), ("DeltaLSTM", 128), ("LSTM", 128)]:
        case = Case(5000, {"memory": "128MB"}, width, cell)
        report(case, calibrated(case), repeats=2)


def time(arguments, output):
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

    def turn(step):
        step.run()  # Its buffers are then mapped already, as in a training loop.
        return [step.run() for _ in range(3)]

    turns = in_turn({name: functools.partial(turn, step) for name, step in steps.items()}, arguments.rounds)
    seconds = {name: Spread.of([s for each in turns[name] for s in each]) for name in steps}
    figures = dict.fromkeys(["Seconds", "Ratio", "Predicted seconds", "Predicted ratio"], ".2f")
    add = output.table({"Method": "", **figures, "Schedule": ""})
    for name, step in steps.items():
        schedule, ratio = step.plan().schedule, seconds[name].median / seconds["plain"].median
        predicted = planner.seconds(schedule)
        add(name, seconds[name], ratio, predicted, predicted / planner.seconds(None), str(schedule))
        if name in TIME_TARGETS:
            output.target(f"{name} within {TIME_TARGETS[name]}x", ratio <= TIME_TARGETS[name])


def long(arguments, output):
    model, (steps, budget, most) = calibrated(Case(0)), LONG[arguments.million]
    cases = {"plain": Case(100_000), budget: Case(steps, {"memory": budget})}
    runs = {name: Step(case, model) for name, case in cases.items()}
    for step in runs.values():
        step.network(step.x[:100])[0].sum().backward()  # This loads the kernels.
    turns = in_turn({name: step.run for name, step in runs.items()}, arguments.rounds)
    each = {name: [1e6 * seconds / cases[name].steps for seconds in turns[name]] for name in cases}
    ratio = Spread.of_ratios(each[budget], each["plain"])
    add = output.table(
        {"Method": "", "Steps": ",", "Microseconds a step": ".0f", "Ratio": ".2f", "Schedule": ""}
    )
    add("plain", cases["plain"].steps, Spread.of(each["plain"]), None, None)
    add(budget, steps, Spread.of(each[budget]), ratio, str(runs[budget].plan().schedule))
    output.target(f"{steps:,} steps in {budget} within {most}x", ratio.median <= most)


def dense(arguments, output):
    model = calibrated(Case(0))
    check_dense_loop(model)
    add = output.table({"Method": "", "Milliseconds a step, over 1,000 steps": ".2f"})
    for method in ("dense", "dense+checkpoint"):
        step = Step(Case(1000, method), model)
        add(method, Spread.of([step.run() for _ in range(3)]))


def check_dense_loop(model):
    """The peer computes the same gradient. The span is short, since rounding flips spikes in the end."""
    gradients = []
    for network in (model, DenseLoop(model, chunk=4)):
        model.zero_grad()
        network(spikes(12)[:])[0].square().mean().backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


def widest(arguments, output):
    report = memory_table(output)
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
    output.table({"Widest plain layers in 256 MB": "", "Checkpointed": ""})(plain, best[0].width)


def revolve_advances(chunks, snapshots):
    """Griewank and Walther's optimum, in closed form."""
    repeats = next(r for r in range(chunks + 1) if math.comb(snapshots + r, r) >= chunks)
    return repeats * chunks - math.comb(snapshots + repeats, snapshots + 1)


def revolve(arguments, output):
    @functools.cache
    def recurrence(n, s):
        if n == 1 or s == 1:
            return n * (n - 1) // 2
        return min(i + recurrence(i, s) + recurrence(n - i, s - 1) for i in range(1, n))

    assert all(revolve_advances(n, s) == recurrence(n, s) for n in range(1, 40) for s in range(1, 8))
    steps = 1_000_000
    print("extra forward passes over 1,000,000 steps; Revolve gets the same chunks and local snapshots")
    add = output.table({"Schedule": "", "Local": "", "Remote": "", "Ours": ".3f", "Revolve": ".3f"})
    for schedule in (
        Standard(1000),
        Remote(1000),
        Hierarchical(1000, 8),
        Double(1000, 4000),
        Double(32, 1024),
    ):
        counts = schedule.counts(steps)
        optimum = revolve_advances(steps // schedule.chunk, counts.local) * schedule.chunk
        add(str(schedule), counts.local, counts.remote, counts.recomputed_steps / steps, optimum / steps)


COMMANDS = {
    command.__name__: command for command in (memory, million, time, long, dense, models, widest, revolve)
}


def add_arguments(parser):
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("--plot", help="for memory: the file to draw in")
    parser.add_argument("--steps", type=int, default=20_000, help="for time")
    parser.add_argument("--rounds", type=int, default=2, help="for time and long")
    parser.add_argument("--million", action="store_true", help="for long")
    parser.add_argument("--schedules", nargs="+", choices=SCHEDULES, default=SCHEDULES, help="for time")


def run(arguments, output):
    COMMANDS[arguments.command](arguments, output)
