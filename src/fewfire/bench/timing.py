"""Times steps, and describes the machine."""

import contextlib
import functools
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import torch

Name = TypeVar("Name")
Result = TypeVar("Result")


class Spread(NamedTuple):
    median: float
    low: float
    high: float
    runs: int

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        return cls(statistics.median(values), min(values), max(values), len(values))

    @classmethod
    def of_quartiles(cls, values: Sequence[float]) -> Self:
        low, median, high = statistics.quantiles(values)
        return cls(median, low, high, len(values))

    @classmethod
    def of_ratios(cls, above: Sequence[float], below: Sequence[float]) -> Self:
        return cls.of([a / b for a, b in zip(above, below, strict=True)])


class Timing(Spread):
    """Milliseconds."""

    def __str__(self) -> str:
        return f"{self.median:.1f} ms ({self.low:.1f} to {self.high:.1f}, {self.runs} runs)"


def clock(step: Callable[[], object]) -> float:
    """Milliseconds."""
    start = time.perf_counter()
    step()
    return 1e3 * (time.perf_counter() - start)


def take_turn(step: Callable[[], object], seconds: float) -> list[float]:
    """The milliseconds of each of the steps that fill `seconds`, of which there is at least one."""
    deadline, times = time.perf_counter() + seconds, [clock(step)]
    while time.perf_counter() < deadline:
        times.append(clock(step))
    return times


def in_turn(contenders: Mapping[Name, Callable[[], Result]], rounds: int) -> dict[Name, list[Result]]:
    """What each gave in each round. They alternate, so that a busy spell of the machine falls on all."""
    results = [{name: run() for name, run in contenders.items()} for _ in range(rounds)]
    return {name: [each[name] for each in results] for name in contenders}


def measure(
    steps: Mapping[str, Callable[[], object]], rounds: int = 5, seconds: float = 0.15
) -> dict[str, Timing]:
    """After one step to warm up, contenders take turns of about `seconds`."""
    in_turn(steps, 1)
    turns = in_turn(
        {name: functools.partial(take_turn, step, seconds) for name, step in steps.items()}, rounds
    )
    return {name: Timing.of([ms for turn in each for ms in turn]) for name, each in turns.items()}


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
