"""Times a forward and backward pass of fewfire beside its peers, and writes benchmarks/results/speed.json.

    pip install ".[benchmarks]" && pip install --no-deps spikingjelly loguru
    python -m benchmarks speed [GROUP...]     # measures these groups again; all by default
    python -m benchmarks report               # rewrites the manual's tables and plot

Run it on an otherwise idle machine.
"""

import dataclasses
import importlib.metadata
import json
import sys
import tempfile

import torch

import fewfire as ff
from benchmarks import ROOT
from benchmarks.networks import ADAPTIVE, LARGE, NMNIST, NMNIST_CUTOFF, SINGLE, SMALL
from benchmarks.output import plain
from benchmarks.revision.steps import first_pass
from benchmarks.revision.workers import worker
from benchmarks.speed import RESULTS
from benchmarks.speed.delta import delta_rows, streaming_rows
from benchmarks.speed.epochs import epoch_rows
from benchmarks.speed.kernels import ceiling_step, kernel_shares
from benchmarks.speed.peers import PEERS
from fewfire.bench.comparison import activity
from fewfire.bench.timing import machine, measure
from fewfire.bench.workloads import Workload, training_step

NETWORKS = [SMALL, LARGE, NMNIST, SINGLE, ADAPTIVE]


def our_step(workload):
    model, x, labels = workload.build()
    events = ff.Events.from_dense(x)
    return training_step(lambda: model(events)[0], list(model.parameters()), labels), model, x, labels


def spiking_row(workload, peers, rounds=3, explain=False):
    step, model, x, labels = our_step(workload)
    row = {"name": str(workload), **vars(workload), **activity(model, step)._asdict()}
    steps = {"fewfire": step} | {name: PEERS[name](workload, model, x, labels) for name in peers}
    if explain:
        steps["ceiling"], additions = ceiling_step()
    timings = measure({name: step for name, step in steps.items() if step}, rounds, seconds=0.25)
    if explain:
        row |= {"ceiling": additions / timings.pop("ceiling").median * 1e3, "kernels": kernel_shares(step)}
    return row | {"ms": timings}


def scaling_rows():
    """Time and the memory that a pass keeps, at ten times the steps or batch, and on one thread."""
    base, threads = dataclasses.replace(SMALL, steps=100, batch=16), torch.get_num_threads()
    variants = {
        "100 steps, batch 16": base,
        "1,000 steps": dataclasses.replace(base, steps=1000),
        "batch 160": dataclasses.replace(base, batch=160),
    }
    steps = {name: our_step(workload)[0] for name, workload in variants.items()}
    for name, timing in measure(steps).items():
        saved = {}

        def note(tensor, saved=saved):
            if not isinstance(tensor, torch.nn.Parameter):
                saved[tensor.data_ptr()] = tensor.nbytes
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            steps[name]()
        yield {"name": name, "ms": {"fewfire": timing}, "saved_bytes": sum(saved.values())}

    def on_threads(count, step):
        return lambda: (torch.set_num_threads(count), step())

    steps = {str(workload): our_step(workload)[0] for workload in (SMALL, LARGE, NMNIST)}
    for name, step in (steps | {"The kernel that adds rows, alone": ceiling_step()[0]}).items():
        timings = measure(
            {"one thread": on_threads(1, step), "all threads": on_threads(threads, step)}, rounds=15
        )
        yield {"name": name, "ms": timings}


def start_rows():
    with tempfile.TemporaryDirectory() as cache:
        for name in ("empty cache", "warm cache"):
            with worker(ROOT / "src", FEWFIRE_CACHE=cache) as fresh:
                yield {"name": name, "seconds": fresh.submit(first_pass).result() / 1e3}


def sweep(workloads, **changes):
    """Times only the peers that come first or second in the main table."""
    for workload in workloads:
        peers = ["PyTorch loop", "torch.compile" if workload.adaptive else "JAX scan"]
        yield spiking_row(dataclasses.replace(workload, **changes), peers)


GROUPS = {
    "spiking": lambda: (
        spiking_row(workload, PEERS, rounds=7, explain=True)
        for workload in [*NETWORKS[:3], NMNIST_CUTOFF, *NETWORKS[3:]]
    ),
    "busy": lambda: sweep(NETWORKS, rate=0.5),
    "uncut": lambda: sweep(NETWORKS, surrogate="uncut"),
    "activity": lambda: sweep(
        dataclasses.replace(SMALL, rate=rate, input_rate=rate)
        for rate in (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
    ),
    "width": lambda: sweep(Workload((700, 2**k), steps=50, batch=32) for k in range(7, 13)),
    "scaling": scaling_rows,
    "start": start_rows,
    "delta": delta_rows,
    "streaming": streaming_rows,
    "epochs": epoch_rows,
}


def add_arguments(parser):
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))


def run(args, output):
    groups = args.groups or GROUPS
    if unknown := set(groups) - GROUPS.keys():
        sys.exit(f"no such group: {unknown.pop()}")
    versions = {
        name: importlib.metadata.version(name) for name in ("llvmlite", "jax", "snntorch", "spikingjelly")
    }
    for group in groups:
        rows = []
        for row in map(plain, GROUPS[group]()):
            rows.append(row)
            times = {name: round(ms["median"], 3) for name, ms in row.get("ms", {}).items()}
            print(group, row["name"], times or row, flush=True)
        output.data["tables"].append(rows)
        results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {"version": 1, "groups": {}}
        rounded = json.loads(json.dumps(rows), parse_float=lambda text: float(f"{float(text):.4g}"))
        results["groups"][group] = {"machine": machine() | versions, "rows": rounded}
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")
