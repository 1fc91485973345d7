"""Builds the exported Verilog and bench.cpp with Verilator, and runs the program."""

import functools
import hashlib
import io
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import numpy as np
import platformdirs

from fewfire._atomic import replacing
from fewfire.hardware._config import Config, Memory
from fewfire.hardware._simulation.stimulus import Recording, Stimulus
from fewfire.hardware._verilog import MODULE, to_verilog
from fewfire.hardware._workload import Cost

_FLAGS = ("--cc", "--exe", "--build", "-O3", "-CFLAGS", "-std=c++17")
# Compiling the generated C++ takes longer than most simulations, so it is optimised only lightly.
_FLAGS_FOR_MAKE = ("-MAKEFLAGS", "OPT_FAST=-O1 OPT_GLOBAL=-O0")


@functools.cache
def _build(config: Config) -> Path:
    if not shutil.which("verilator"):
        raise OSError(
            "simulating needs Verilator 5, make and a C++ compiler (apt install verilator make g++)"
        )
    sources = {
        "core.v": to_verilog(config),
        "bench.cpp": resources.files(__package__).joinpath("bench.cpp").read_text(),
    }
    cache = platformdirs.user_cache_path("fewfire") / "verilator"
    program = cache / hashlib.sha256(repr((sources, _FLAGS, _FLAGS_FOR_MAKE)).encode()).hexdigest()[:24]
    if program.exists():
        return program
    cache.mkdir(parents=True, exist_ok=True)
    # Not built in the cache: make cannot cope with a space in its path.
    with tempfile.TemporaryDirectory() as folder, replacing(program) as partial:
        for name, text in sources.items():
            Path(folder, name).write_text(text)
        command = ["verilator", *_FLAGS, *_FLAGS_FOR_MAKE, "--top-module", MODULE, "-o", "bench", *sources]
        built = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if built.returncode:
            raise OSError(f"Verilator could not build the core:\n{built.stderr[-2000:]}")
        shutil.copy(Path(folder, "obj_dir", "bench"), partial)
    return program


def _encode(stimulus: Stimulus) -> bytes:
    sizes = (len(stimulus.weights), len(stimulus.deltas), len(stimulus.gradients))
    parts = (
        np.array([stimulus.blocks, *stimulus.shifts, *sizes, stimulus.patience], np.int64),
        stimulus.weights,
        stimulus.deltas.astype(np.int64),
        stimulus.deltas_after.astype(np.int64),
        stimulus.gradients,
        stimulus.gradients_after.astype(np.int64),
    )
    return b"".join(part.tobytes() for part in parts)


def _decode(output: io.BytesIO, stimulus: Stimulus) -> Recording:
    def receive(dtype: type, rows: int, width: int) -> np.ndarray:
        return np.frombuffer(output.read(rows * width * np.dtype(dtype).itemsize), dtype).reshape(rows, width)

    words, lanes = stimulus.weights.shape
    *cost, saturated, sums, errors = receive(np.int64, 1, 8)[0].tolist()
    return Recording(
        cost=Cost(*cost),
        saturated=bool(saturated),
        sums=receive(np.int16, sums, lanes),
        errors=receive(np.int64, errors, 2),
        weight_gradient=receive(np.int16, words, lanes),
    )


def run(
    stimuli: Sequence[Stimulus], config: Config, memory: Memory, jitter: float, seed: int
) -> list[Recording]:
    command = (_build(config), config.lanes, memory.latency, memory.stall, jitter, seed)
    ran = subprocess.run(list(map(str, command)), input=b"".join(map(_encode, stimuli)), capture_output=True)
    if ran.returncode:
        raise RuntimeError(
            f"the simulation failed with status {ran.returncode}: {ran.stderr.decode().strip()}"
        )
    output = io.BytesIO(ran.stdout)
    return [_decode(output, stimulus) for stimulus in stimuli]
