"""Times a forward and backward pass of fewfire beside its peers, and writes benchmarks/speed.json.

    pip install ".[benchmarks]" && pip install --no-deps spikingjelly loguru
    python benchmarks/speed.py [GROUP...]     # measures these groups again; all by default
    python benchmarks/speed.py --second spiking delta    # on another processor, to compare
    python benchmarks/speed_report.py         # rewrites the tables and plots of docs/speed.md

Run it on an otherwise idle machine.
"""

import argparse
import dataclasses
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from speed_delta import delta_rows, streaming_rows
from speed_epochs import epoch_rows
from speed_kernels import ceiling_step, task_shares
from speed_peers import PEERS

import fewfire as ff
from fewfire.bench.compare import activity
from fewfire.bench.timing import machine, measure
from fewfire.bench.workloads import Workload, training_step

RESULTS = Path(__file__).with_name("speed.json")
SMALL, LARGE = Workload((700, 256, 256)), Workload((700, 512, 512))
NMNIST = Workload((2312, 978, 978, 976), steps=100, batch=48, input_rate=0.01, recurrent=False)
SINGLE = dataclasses.replace(SMALL, batch=1)
ADAPTIVE = Workload((140, 360, 360), input_rate=0.15, rate=0.05, adaptive=True)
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
        row |= {"ceiling": additions / timings.pop("ceiling").median * 1e3, "kernels": task_shares(step)}
    return row | {"ms": {name: timing._asdict() for name, timing in timings.items()}}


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
        yield {"name": name, "ms": {"fewfire": timing._asdict()}, "saved_bytes": sum(saved.values())}

    def on_threads(count, step):
        return lambda: (torch.set_num_threads(count), step())

    steps = {str(workload): our_step(workload)[0] for workload in (SMALL, LARGE, NMNIST)}
    for name, step in (steps | {"The kernel that adds rows, alone": ceiling_step()[0]}).items():
        timings = measure(
            {"one thread": on_threads(1, step), "all threads": on_threads(threads, step)}, rounds=15
        )
        yield {"name": name, "ms": {label: timing._asdict() for label, timing in timings.items()}}


def start_rows():
    script = """
import time, torch, fewfire as ff
model = ff.nn.Sequential(*(ff.nn.LIF(n, 256, recurrent=True) for n in (700, 256)), ff.nn.Readout(256, 20))
x = ff.Events.from_dense(torch.rand(250, 64, 700) < 0.045)
start = time.perf_counter()
model(x)[0].sum().backward()
print(time.perf_counter() - start)
"""
    with tempfile.TemporaryDirectory() as cache:
        for name in ("empty cache", "warm cache"):
            output = subprocess.check_output(
                [sys.executable, "-c", script], env=os.environ | {"FEWFIRE_CACHE": cache}
            )
            yield {"name": name, "seconds": float(output)}


def sweep(workloads, **changes):
    """Times only the peers that come first or second in the main table."""
    for workload in workloads:
        peers = ["PyTorch loop", "torch.compile" if workload.adaptive else "JAX scan"]
        yield spiking_row(dataclasses.replace(workload, **changes), peers)


GROUPS = {
    "spiking": lambda: (
        spiking_row(workload, PEERS, rounds=7, explain=True)
        for workload in [*NETWORKS[:3], dataclasses.replace(NMNIST, surrogate="cutoff"), *NETWORKS[3:]]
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


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--second", action="store_true", help="keep the results as the second processor's")
    arguments = parser.parse_args()
    groups, section = arguments.groups or GROUPS, "second" if arguments.second else "groups"
    if unknown := set(groups) - GROUPS.keys():
        parser.error(f"no such group: {unknown.pop()}")
    versions = {
        name: importlib.metadata.version(name) for name in ("numba", "jax", "snntorch", "spikingjelly")
    }
    for group in groups:
        rows = []
        for row in GROUPS[group]():
            rows.append(row)
            times = {name: round(ms["median"], 3) for name, ms in row.get("ms", {}).items()}
            print(group, row["name"], times or row, flush=True)
        results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {"version": 1, "groups": {}}
        rounded = json.loads(json.dumps(rows), parse_float=lambda text: float(f"{float(text):.4g}"))
        results.setdefault(section, {})[group] = {"machine": machine() | versions, "rows": rounded}
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
