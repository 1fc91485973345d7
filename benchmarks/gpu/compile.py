"""Compiles the triton backend's kernels for GPUs that need not be present, and reports what they use.

    python -m benchmarks gpu-compile [CASE ...] [--units 256 512] [--arch 80 90]

Every row of the tests' table runs forward and backward, with each launch replaced by Triton's own warm-up,
so the kernels are specialised exactly as a real launch would have them.
"""

import os
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

os.environ["TRITON_INTERPRET"] = "0"
os.environ.setdefault("TRITON_DISABLE_LINE_INFO", "1")  # It takes time and changes no instruction.

import torch
import triton
from triton.backends.compiler import GPUTarget

import fewfire as ff
from fewfire.connections import Delays
from fewfire.engine.gpu import device, tuning
from tests.nn.cases import BY_NAME
from tests.nn.trial import Trial

NAMES = [*BY_NAME, "delays"]


def absent_gpu(arch):
    """All that Triton asks of a driver in order to compile. Its caches are by device, hence the number."""
    return SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        get_current_device=lambda: arch,
        get_current_stream=lambda _: None,
    )


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(re.findall(r"(REG|STACK):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "warps": kernel.metadata.num_warps,
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]),
        "shared_bytes": kernel.metadata.shared,
        "barriers": len(re.findall(r"\b(?:bar|barrier)\.(?:cta\.)?sync", kernel.asm["ptx"])),
        # A load through the read-only cache could miss what another thread wrote before a barrier.
        "incoherent_loads": len(re.findall(r"ld\.global\S*\.nc\b", kernel.asm["ptx"])),
    }


def through_delays(units):
    layer = ff.nn.LIF(Delays(units, 8, "source"), units, recurrent=Delays(units, 8, "source"))
    x = ff.Events.from_dense(torch.ones(1, 4, units, requires_grad=True))

    def run(backend):
        with ff.backend(backend):
            y, state = layer(x)
        torch.autograd.grad(y.sum() + state["u"].sum(), list(layer.parameters()), retain_graph=True)

    return SimpleNamespace(model=layer, run=run, inputs=lambda: [x])


def compile_case(name, units, archs, seen, inference):
    found = []

    def warm_up(kernel, grid, *arguments, **constants):
        for arch in archs:
            triton.runtime.driver.set_active(absent_gpu(arch))
            compiled = kernel.warmup(*arguments, grid=grid, **constants, **device.OPTIONS)
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                found.append({"case": name, "units": units, "kernel": kernel.__name__, "arch": arch})
                found[-1] |= resources(compiled)

    trial = through_delays(units) if name == "delays" else Trial(BY_NAME[name], 1, 4, units, units)
    with (
        mock.patch.object(device, "launch", warm_up),
        mock.patch.object(device, "check"),
        mock.patch.object(tuning, "dense_is_faster", return_value=False),
    ):
        trial.run("triton")
        with mock.patch.object(tuning, "dense_is_faster", return_value=True):
            trial.run("triton")
        if inference:
            with torch.no_grad(), ff.backend("triton"):
                trial.model(trial.inputs()[0])
    return found


def add_arguments(parser):
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(NAMES)}")
    parser.add_argument("--units", type=int, nargs="+", default=[512])
    parser.add_argument("--arch", type=int, nargs="+", default=[80, 90])
    parser.add_argument("--inference", action="store_true", help="add the kernels that save nothing")
    parser.add_argument(
        "--rows-in-flight", type=int, default=tuning.ROWS_IN_FLIGHT, help="fewer compile faster"
    )


def run(args, output):
    if unknown := set(args.cases) - set(NAMES):
        sys.exit(f"no such case: {', '.join(sorted(unknown))}")

    tuning.ROWS_IN_FLIGHT = args.rows_in_flight
    seen, rows = set(), []
    for units in args.units:
        for name in args.cases or NAMES:
            for row in compile_case(name, units, args.arch, seen, args.inference):
                if not rows:
                    add = output.table(dict.fromkeys(row, ""))
                add(*row.values())
                rows.append(row)
    spills = sum(row["spilled_bytes"] > 0 for row in rows)
    print(f"Triton {triton.__version__}: {len(rows)} kernels, {spills} spill")
