"""Times steps, and describes the machine."""

import contextlib
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch


class Timing(NamedTuple):
    """Milliseconds."""

    median: float
    low: float
    high: float
    runs: int

    def __str__(self) -> str:
        return f"{self.median:.1f} ms ({self.low:.1f} to {self.high:.1f}, {self.runs} runs)"


def measure(
    steps: Mapping[str, Callable[[], object]], rounds: int = 5, seconds: float = 0.15
) -> dict[str, Timing]:
    """Contenders take turns of about `seconds`, so that a busy spell of the machine falls on all of them."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for step in steps.values():
        step()
    for _ in range(rounds):
        for name, step in steps.items():
            end = deadline = time.perf_counter() + seconds
            while end <= deadline:
                start = time.perf_counter()
                step()
                end = time.perf_counter()
                times[name].append(1e3 * (end - start))
    return {name: Timing(statistics.median(ms), min(ms), max(ms), len(ms)) for name, ms in times.items()}


def machine() -> dict[str, Any]:
    return {
        "processor": f"{_processor()} ({torch.backends.cpu.get_cpu_capability()})",
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "torch": torch.__version__,
    }


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
