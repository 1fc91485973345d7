"""The two benchmarks, each in a process of its own: Triton compiles or interprets, but not both in one."""

import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.nn.cases import BY_NAME

ROOT = Path(__file__).parents[2]
LAYERS = [name for name in BY_NAME if "stack" not in name] + ["delays"]  # The stacks add no cell.
old_triton_spills = pytest.mark.xfail(
    any(found.version.startswith("3.6.") for found in importlib.metadata.distributions(name="triton")),
    reason="Triton 3.6 spills 8 bytes a thread in this backward loop for sm_90",
    strict=True,
)
# Runs a benchmark as if only torch, NumPy and Triton were installed.
BARE = """
import runpy, sys
sys.modules.update(dict.fromkeys("numba llvmlite scipy sklearn platformdirs jax pytest hypothesis".split()))
runpy.run_module("benchmarks", run_name="__main__")
"""


def run(folder, *arguments):
    command = [sys.executable, "-c", BARE, *arguments, "--out", folder / "out.json"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return json.loads((folder / "out.json").read_text())


@pytest.mark.parametrize(
    ("cases", "options"),
    [
        (LAYERS, ["--units", "32", "--rows-in-flight", "1"]),  # Small, for the sake of time.
        # At the limit of the registers.
        pytest.param(["adlif-recurrent"], ["--units", "512", "--inference"], marks=old_triton_spills),
    ],
    ids=["every cell", "full size"],
)
def test_kernels_compile_for_sm_80_and_sm_90_without_spills(tmp_path, cases, options):
    (kernels,) = run(tmp_path, "gpu-compile", *cases, *options)["tables"]
    loops = [kernel for kernel in kernels if kernel["kernel"].endswith("_loop")]
    apart = [kernel for kernel in kernels if kernel["kernel"].endswith("_apart")]
    assert len(loops + apart) > 2 * len(cases) and {kernel["arch"] for kernel in loops} == {80, 90}
    assert not [kernel for kernel in kernels if kernel["spilled_bytes"] or kernel["incoherent_loads"]]
    assert all(kernel["barriers"] for kernel in loops)
    assert not any(kernel["barriers"] or kernel["shared_bytes"] for kernel in apart)
    others = {"sum_rows", "pack", "exchange", "sort_keys"} | (
        {"dot_rows", "dropout", "forward_apart", "backward_apart", "compact"} if cases == LAYERS else set()
    )
    assert {kernel["kernel"] for kernel in kernels} == {"forward_loop", "backward_loop", *others}


def test_the_command_for_a_gpu_runs_and_skips_absent_peers(tmp_path):
    results = run(tmp_path, "gpu", "lif-recurrent", "--rehearse", "--only", "check", "time", "tune")
    (times,), (tuning,) = results["times"].values(), results["tuning"].values()
    assert results["failures"] == {} and len(tuning) == 3
    assert list(times["ms"]) == ["fewfire", "PyTorch loop", "cuDNN LSTM"]
    assert "jax" in times["skipped"]["JAX scan"]
