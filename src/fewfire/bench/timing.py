"""Times steps, and describes the machine."""

import contextlib
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Timing(NamedTuple):
    """Milliseconds."""

    median: float
    low: float
    high: float
    runs: int

    def __str__(self) -> str:
        return f"{self.median:.1f} ms ({self.low:.1f} to {self.high:.1f}, {self.runs} runs)"


def measure(
    step: Callable[[], object], seconds: float = 1.0, least_runs: int = 5, warm_up: int = 2
) -> Timing:
    for _ in range(warm_up):
        step()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < least_runs or time.perf_counter() < deadline:
        start = time.perf_counter()
        step()
        times.append(1e3 * (time.perf_counter() - start))
    return Timing(statistics.median(times), min(times), max(times), len(times))


def processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
