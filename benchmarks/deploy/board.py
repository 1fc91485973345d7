"""Builds an exported spotter for a Cortex-M4, and runs it in QEMU."""

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fewfire.deploy import to_c
from fewfire.sound import Report

HERE = Path(__file__).parent
PACKAGES = "gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm"
# GNU C lets a multiplication and an addition be one instruction, as a firmware's build usually does.
COMPILE = (
    "arm-none-eabi-gcc -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16 -std=gnu99 -O2 -Wall "
    "-Wextra -Werror -nostartfiles --specs=nano.specs -ffunction-sections -Wl,--gc-sections -I. model.c"
)
EMULATE = (
    "qemu-system-arm -machine mps2-an386 -display none -monitor none -serial none -nic none -icount shift=0 "
    "-semihosting-config enable=on,target=native -kernel firmware"
)
REPORT, STEP, CALIBRATION, STACK = range(4)


class Result(NamedTuple):
    flash: int  # Bytes of the whole program.
    ram: int  # With the deepest stack.
    instructions: np.ndarray  # Of each step, with its samples.
    reports: list[Report]


def missing():
    """What has to be installed, or an empty string."""
    is_there = shutil.which("arm-none-eabi-gcc") and shutil.which("qemu-system-arm")
    return "" if is_there else f"needs Debian's {PACKAGES}"


def listen(run, samples, bits):
    """`samples` are int16."""
    with tempfile.TemporaryDirectory() as name:

        def call(command, *more):
            result = subprocess.run([*command.split(), *more], cwd=name, capture_output=True, text=True)
            if result.returncode:
                raise RuntimeError(f"{command.split()[0]} failed: {result.stderr}")
            return result.stdout

        to_c(run, name, bits=bits)
        call(COMPILE, HERE / "firmware.c", "-T", HERE / "firmware.ld", "-lm", "-o", "firmware")
        text, data, bss = map(int, call("arm-none-eabi-size firmware").splitlines()[1].split()[:3])
        samples.astype("<i2").tofile(Path(name, "sound"))
        call(EMULATE)
        rows = np.fromfile(Path(name, "results"), "<u4").reshape(-1, 4)
    of = {kind: rows[rows[:, 0] == kind, 1:] for kind in (REPORT, STEP, CALIBRATION, STACK)}
    [[known, ticks, _]], detector = of[CALIBRATION], run.task.detector
    reports = [
        Report(int(step) * detector.dt, detector.classes[index], float(score.view(np.float32)))
        for step, index, score in of[REPORT]
    ]
    return Result(text + data, data + bss + int(of[STACK][0, 0]), of[STEP][:, 0] * (known / ticks), reports)
