"""The accelerator's speed-ups from simulated cycles, and its size from synthesis.

    python benchmarks/hardware.py speedups    # needs Verilator
    python benchmarks/hardware.py cells       # needs Yosys

Cycles and cells do not depend on the machine that runs this. It fails if a target is missed.
"""

import argparse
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


def speedups():
    print("| Lists | Size | Latency | Stalls | Dense cycles | 50% | 80% | 90% | 90% by product | Model |")
    print("|---" * 10 + "|")
    missed = False
    for recurrent, size in itertools.product((False, True), (64, 128, 256)):
        inputs = 0 if recurrent else size
        workloads = [
            hardware.Workload.random(size, size, STEPS, sparsity=s, inputs=inputs) for s in SPARSITIES
        ]
        for memory in MEMORIES[: 2 + recurrent]:
            (dense, *sparse), error = simulate([workloads[0].dense(), *workloads], memory)
            ratios = [dense.cycles / cost.cycles for cost in sparse]
            row = (
                "recurrent" if recurrent else "known",
                size,
                memory.latency,
                f"{memory.stall:.0%}",
                f"{dense.cycles:,}",
                *(f"{ratio:.2f}" for ratio in ratios),
                ", ".join(f"{getattr(dense, name) / getattr(sparse[-1], name):.2f}" for name in PRODUCTS),
                f"{error:.2%}",
            )
            print("|", " | ".join(map(str, row)), "|", flush=True)
            missed |= error > 0.03 or (size == 256 and any(np.less(ratios, TARGETS_AT_256)))
    return missed


def cells():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "core.v").write_text(hardware.to_verilog())
        script = "read_verilog core.v; synth_xilinx -flatten -noiopad -top fewfire_core; check -assert; "
        script += "tee -q -o cells.json stat -json"
        subprocess.run(["yosys", "-q", "-q", "-p", script], cwd=folder, check=True)
        report = json.loads(Path(folder, "cells.json").read_text())
    print(report["creator"], hardware.Config(), sep="\n")
    for cell, count in report["design"]["num_cells_by_type"].items():
        print(f"{cell:10}{count:8,}")
    print(f"{'all':10}{report['design']['num_cells']:8,}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("figure", choices=["speedups", "cells"])
    if {"speedups": speedups, "cells": cells}[parser.parse_args().figure]():
        sys.exit("a target was missed")
