"""The accelerator's speed-ups from simulated cycles, and its size from synthesis.

    python -m benchmarks hardware speedups    # needs Verilator
    python -m benchmarks hardware cells       # needs Yosys

Cycles and cells do not depend on the machine that runs this. It fails if a target is missed.
"""

import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from fewfire import hardware

STEPS = 256
SPARSITIES = (0.5, 0.8, 0.9)
TARGETS_AT_256 = (1.9, 4.7, 9.0)
MEMORIES = (hardware.Memory(latency=0), hardware.Memory(latency=40), hardware.Memory(latency=40, stall=0.2))
PRODUCTS = ("forward", "backward", "weight_gradient")


def simulate(workloads, memory):
    """Checks the results, and gives the costs with the cycle model's worst error."""
    costs, worst = [], 0.0
    outcomes = hardware.simulate(workloads, hardware.Config(entries=256 * STEPS), memory)
    for workload, (results, cost) in zip(workloads, outcomes, strict=True):
        if not all(map(np.array_equal, results, hardware.compute(workload))):
            sys.exit("the core differs from the integer model")
        model = hardware.estimate(workload, memory=memory)
        worst = max(worst, *(abs(getattr(model, name) / getattr(cost, name) - 1) for name in PRODUCTS))
        costs.append(cost)
    return costs, worst


def speedups(output):
    add = output.table(
        {"Lists": "", "Size": "", "Latency": "", "Stalls": ".0%", "Dense cycles": ","}
        | {"50%": ".2f", "80%": ".2f", "90%": ".2f", "90% by product": ".2f", "Model": ".2%"}
    )
    for recurrent, size in itertools.product((False, True), (64, 128, 256)):
        inputs = 0 if recurrent else size
        workloads = [
            hardware.Workload.random(size, size, STEPS, sparsity=s, inputs=inputs) for s in SPARSITIES
        ]
        for memory in MEMORIES[: 2 + recurrent]:
            (dense, *sparse), error = simulate([workloads[0].dense(), *workloads], memory)
            ratios = [dense.cycles / cost.cycles for cost in sparse]
            by_product = [getattr(dense, name) / getattr(sparse[-1], name) for name in PRODUCTS]
            lists = "recurrent" if recurrent else "known"
            add(lists, size, memory.latency, memory.stall, dense.cycles, *ratios, by_product, error)
            output.target(f"the cycle model within 3% at {size}, {memory}", error <= 0.03)
            if size == 256:
                output.target(f"the speed-ups with {memory}", not any(np.less(ratios, TARGETS_AT_256)))


def cells(output):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "core.v").write_text(hardware.to_verilog())
        script = "read_verilog core.v; synth_xilinx -flatten -noiopad -top fewfire_core; check -assert; "
        script += "tee -q -o cells.json stat -json"
        subprocess.run(["yosys", "-q", "-q", "-p", script], cwd=folder, check=True)
        report = json.loads(Path(folder, "cells.json").read_text())
    print(report["creator"], hardware.Config(), sep="\n")
    add = output.table({"Cell": "", "Count": ","})
    for cell, count in report["design"]["num_cells_by_type"].items():
        add(cell, count)
    add("all", report["design"]["num_cells"])


FIGURES = {"speedups": speedups, "cells": cells}


def add_arguments(parser):
    parser.add_argument("figure", choices=FIGURES)


def run(args, output):
    FIGURES[args.figure](output)
