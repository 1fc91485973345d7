"""Runs workloads through the core, cycle by cycle."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

from fewfire.hardware._config import Config, Memory
from fewfire.hardware._simulation import amaranth_bench, verilator
from fewfire.hardware._simulation.stimulus import prepare, to_results
from fewfire.hardware._workload import Cost, Results, Workload, count_entries

Simulator = Literal["verilator", "amaranth"]
_SIMULATORS = {"verilator": verilator.run, "amaranth": amaranth_bench.run}


def _needs(workload: Workload, config: Config) -> dict[str, int]:
    return {
        "rows": workload.rows,
        "columns": workload.columns,
        "entries": sum(int(count.sum()) for count in count_entries(workload)),
        "gradient_words": workload.steps * config.blocks(workload.rows),
    }


def grown_to_hold(workloads: Iterable[Workload], config: Config) -> Config:
    """`config`, with each capacity that is too small raised to a power of two, so that builds are shared."""
    for workload in workloads:
        for name, need in _needs(workload, config).items():
            if need > getattr(config, name):
                try:
                    config = replace(config, **{name: 1 << (need - 1).bit_length()})
                except ValueError as error:
                    raise ValueError(f"a sequence is too large to simulate: {error}") from None
    return config


def simulate(
    workloads: Sequence[Workload],
    config: Config | None = None,
    memory: Memory | None = None,
    *,
    simulator: Simulator = "verilator",
    jitter: float = 0.0,
    seed: int = 0,
) -> list[tuple[Results, Cost]]:
    """Runs workloads one after another on one core, cycle by cycle. It needs the extra `hardware`.

    Args:
        workloads: The sequences.
        config: The core, which must hold every workload. The default is `Config()`, enlarged where needed.
        memory: The memory. The default is `Memory()`.
        simulator: "verilator" runs the exported Verilog. "amaranth" needs no compiler, but is slow.
        jitter: The chance, in each cycle, that a memory reply is late or one of the four data channels
            pauses.
        seed: Decides the jitter and the memory's stalls.

    Returns:
        The `Results` and the `Cost` of each workload.

    Example:
        >>> workload = ff.hardware.Workload.random(rows=8, columns=4, steps=3, sparsity=0.5)
        >>> [(results, cost)] = ff.hardware.simulate([workload], simulator="amaranth")
        >>> cost == ff.hardware.estimate(workload)
        True
    """
    if simulator not in _SIMULATORS:
        raise ValueError(f"simulator must be 'verilator' or 'amaranth', got {simulator!r}")
    if not 0 <= jitter <= 0.9:
        raise ValueError(f"jitter must be a probability from 0 to 0.9, got {jitter!r}")
    config = config or grown_to_hold(workloads, Config())
    for workload in workloads:
        for name, need in _needs(workload, config).items():
            if need > getattr(config, name):
                raise ValueError(
                    f"a workload needs Config({name}={need}); the core has {getattr(config, name)}"
                )
    stimuli = [prepare(workload, config) for workload in workloads]
    recordings = _SIMULATORS[simulator](stimuli, config, memory or Memory(), jitter, seed)
    return [
        (to_results(one, workload), one.cost) for one, workload in zip(recordings, workloads, strict=True)
    ]
