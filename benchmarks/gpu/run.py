"""Checks the triton backend on a GPU, then times it beside its peers.

    python -m benchmarks gpu [CASE ...] [--only check|time|tune] [--jobs N] [--tf32] [--out results.json]

It needs torch, NumPy, Triton and this checkout. A peer that is absent or fails is skipped and named. It exits
with 1 if a check fails. `--rehearse` runs the same code at toy sizes on the CPU, and measures nothing.
"""

import copy
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from unittest import mock

os.environ["TRITON_INTERPRET"] = str(int("--rehearse" in sys.argv))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would take most of the memory.

import torch
import triton

import fewfire as ff
from benchmarks.networks import LARGE, SMALL
from benchmarks.speed import peers as cpu_peers
from fewfire.bench.timing import measure
from fewfire.bench.workloads import CLASSES, Workload, training_step
from fewfire.engine.gpu import tuning
from tests.nn.cases import BY_NAME
from tests.nn.trial import Trial, assert_close

TARGET = 3.0
# (steps, batch, inputs, units): part of a warp; several warps and more programs than a GPU runs at once; two
# tiles or five segments.
SHAPES = [(14, 4, 11, 17), (8, 150, 65, 130), (5, 3, 70, 528)]
WORKLOADS = [SMALL, LARGE]
SETTINGS = {
    "MAX_TILE": [256, 1024],
    "NEURONS_PER_THREAD": [2, 4],
    "ROWS_IN_FLIGHT": [4, 8],
    "DOTS_PER_WARP": [2, 8],
    "DENSE_SHARE": [0.0, 0.07, 1.0],
}


def products(dense_share):
    return mock.patch.multiple(tuning, DENSE_SHARE=dense_share, DENSE_SHARE_TF32=dense_share)


def check_case(name, shape, device):
    trial = Trial(BY_NAME[name], *shape, device=device)
    for dense_share in (0.0, 1.0):
        with products(dense_share):
            trial.check("triton")
    assert_close(trial.run("triton"), trial.run("reference"))
    if name != "mixed-stack":  # Its Linear would round.
        trial.check("triton", autocast=True)


def check_checkpointing(shape, device):
    trial = Trial(BY_NAME["spiking-stack"], *shape, device=device)
    schedule = ff.checkpoint.Double(chunk=2, segment=4)
    trial.check("triton", model=ff.nn.Checkpointed(trial.model, schedule, store=ff.checkpoint.Host()))


def check_repeatable(workload, device, repeats):
    """A race would show as a run that differs, most likely at full size."""
    model, x, labels = build(workload, device)
    step, first = ours(model, x, labels), None
    for _ in range(repeats):
        results = {"loss": step(), **{name: p.grad for name, p in model.named_parameters()}}
        assert_close(results, first := first or results, tolerance=0)


def attempt(check, device):
    """What went wrong, if anything."""
    try:
        check(device)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def check(names, shapes, workloads, device, jobs):
    repeats = 20 if device == "cuda" else 2
    checks = {
        f"{each} repeats exactly": partial(check_repeatable, each, repeats=repeats) for each in workloads
    }
    checks["Checkpointed into host memory"] = partial(check_checkpointing, shapes[0])
    checks |= {f"{name} {shape}": partial(check_case, name, shape) for name in names for shape in shapes}
    failures = {}
    # Compiling takes most of the time, and one core for each kernel.
    with ProcessPoolExecutor(jobs, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        outcomes = (pool.map if jobs > 1 else map)(partial(attempt, device=device), checks.values())
        for title, failure in zip(checks, outcomes, strict=True):
            print(f"{title:50} {failure or 'ok'}", flush=True)
            if failure:
                failures[title] = failure
    print(f"{len(checks) - len(failures)} of {len(checks)} checks passed")
    return {"checks": len(checks), "failures": failures}


def build(workload, device):
    with ff.backend("reference"):  # The cpu backend would need Numba.
        return [each.to(device) for each in workload.build()]


def ours(model, x, labels):
    events = ff.Events.from_dense(x)

    def logits():
        with ff.backend("triton"):
            return model(events)[0]

    return training_step(logits, list(model.parameters()), labels)


def graphed(make_step, *arguments):
    """Replays a peer's whole step as one CUDA graph, which frees it from Python and from launches."""
    if not arguments[2].is_cuda:
        raise RuntimeError("it needs a GPU")
    step, graph, stream = make_step(*arguments), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        loss = step()
    return lambda: (graph.replay(), step, loss)[-1]  # `step` keeps the graph's inputs alive.


def jax_scan(workload, model, x, labels):
    import jax

    if x.is_cuda and jax.default_backend() != "gpu":
        raise RuntimeError("this JAX sees no GPU")
    jax.config.update("jax_default_matmul_precision", torch.get_float32_matmul_precision())
    return cpu_peers.jax_scan(workload, model.cpu(), x.cpu(), labels.cpu())


def lstm(workload, _, x, labels):
    """Another model, of the same widths: what users would train in its place."""
    inputs, *widths = workload.widths
    rnn = torch.nn.LSTM(inputs, widths[0], len(widths), device=x.device)
    readout = torch.nn.Linear(widths[0], CLASSES, device=x.device)
    return training_step(
        lambda: readout(rnn(x)[0].mean(0)), [*rnn.parameters(), *readout.parameters()], labels
    )


PEERS = {
    "PyTorch loop": cpu_peers.torch_loop,
    "PyTorch loop, CUDA graph": partial(graphed, cpu_peers.torch_loop),
    "torch.compile": cpu_peers.torch_compile,
    "torch.compile, CUDA graph": partial(graphed, cpu_peers.torch_compile),
    "JAX scan": jax_scan,
    "cuDNN LSTM": lstm,
}


def timed(steps, device):
    """Each step is timed from the host, until the GPU has finished it."""
    if device == "cpu":
        return measure(steps, rounds=1, seconds=0)
    waiting = {name: lambda step=step: (step(), torch.cuda.synchronize()) for name, step in steps.items()}
    return measure(waiting, seconds=0.25)


def time_workload(workload, peers, device):
    model, x, labels = build(workload, device)
    with ff.backend("triton"), ff.profile(model) as counts, torch.no_grad():
        model(ff.Events.from_dense(x))
    activity = [(each.firing_rate, each.listed_share) for each in list(counts.layers.values())[:-1]]
    print(f"\n{workload}, {workload.steps} steps, batch {workload.batch}; firing and listed: ", end="")
    print(", ".join(f"{firing:.1%} and {listed:.1%}" for firing, listed in activity))

    steps, skipped = {"fewfire": ours(model, x, labels)}, {}
    for name, make_step in peers.items():
        try:
            step = make_step(workload, copy.deepcopy(model), x, labels)
            step()
            steps[name] = step
        except Exception as error:
            skipped[name] = f"{type(error).__name__}: {error}".splitlines()[0]
            print(f"  {name:28} skipped ({skipped[name]})")
    times = timed(steps, device)
    for name, step in steps.items():  # Equal losses show that the peers do the same work.
        print(f"  {name:28} {times[name]}, loss {float(step()):.4f}")
    if fastest := min(times.keys() - {"fewfire"}, key=times.get, default=None):
        ratio = times[fastest].median / times["fewfire"].median
        print(f"  {ratio:.2f}x the fastest peer, {fastest}; the target is {TARGET:g}x")
    return {"activity": activity, "ms": times, "skipped": skipped}


def tune(workload, settings, device):
    """Changes one constant of engine/gpu/tuning.py at a time."""
    step = ours(*build(workload, device))
    times = timed({"as it is": step}, device)
    for name, values in settings.items():
        for value in values:
            with products(value) if name == "DENSE_SHARE" else mock.patch.object(tuning, name, value):
                times |= timed({f"{name} = {value}": step}, device)
    print(f"\n{workload}", *(f"  {name:28} {timing}" for name, timing in times.items()), sep="\n")
    return times


def add_arguments(parser):
    parser.add_argument("cases", nargs="*", metavar="CASE", help="check only these rows of tests/nn/cases.py")
    parser.add_argument("--only", nargs="+", choices=["check", "time", "tune"], default=["check", "time"])
    parser.add_argument("--tf32", action="store_true", help="time everyone's dense products in TF32")
    parser.add_argument("--jobs", type=int, default=1, help="processes that check, each with a CUDA context")
    parser.add_argument("--rehearse", action="store_true")


def run(args, output):
    if unknown := set(args.cases) - set(BY_NAME):
        sys.exit(f"no such case: {', '.join(sorted(unknown))}")
    if not (args.rehearse or torch.cuda.is_available()):
        sys.exit("torch sees no CUDA device; --rehearse tries this benchmark on the CPU")

    device, shapes, workloads, peers, settings = "cuda", SHAPES, WORKLOADS, PEERS, SETTINGS
    if args.rehearse:
        device, shapes, settings = "cpu", [(3, 1, 5, 4)], {"MAX_TILE": [4], "DENSE_SHARE": [0.0]}
        workloads = [Workload((6, 16), steps=2, batch=1, input_rate=0.5, rate=0.125)]
        peers = {
            name: peer for name, peer in PEERS.items() if name != "torch.compile"
        }  # It needs a compiler.
    where = "a rehearsal in the interpreter, whose times mean nothing"
    machine = f"{where if args.rehearse else torch.cuda.get_device_name()}, torch {torch.__version__}"
    results = output.data
    results["machine"] = f"{machine}, Triton {triton.__version__}"
    print(results["machine"])

    if "check" in args.only:
        results |= check(args.cases or BY_NAME, shapes, workloads, device, args.jobs)
    torch.set_float32_matmul_precision("high" if args.tf32 else "highest")
    if not results.get("failures"):  # A time for a wrong result is worth nothing.
        if "time" in args.only:
            results["times"] = {str(each): time_workload(each, peers, device) for each in workloads}
        if "tune" in args.only:
            results["tuning"] = {str(each): tune(each, settings, device) for each in workloads}
    output.target("every check", not results.get("failures"))
