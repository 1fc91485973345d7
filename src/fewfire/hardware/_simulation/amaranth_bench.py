"""The test bench in Amaranth's own simulator. bench.cpp is the same bench for Verilator."""

import random
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fewfire.hardware._config import Config, Memory
from fewfire.hardware._simulation.stimulus import DELTA_FIELDS, Recording, Stimulus
from fewfire.hardware._workload import Cost


def _pack(word: np.ndarray) -> int:
    return int.from_bytes(word.astype("<i2").tobytes(), "little")


class _Source:
    """Offers items in order, each once enough results have left, and holds an offer until it is taken."""

    def __init__(self, channel: str, items: Iterable[dict[str, int]], after: Iterable[int]) -> None:
        self.channel = channel
        self.waiting = deque(zip(items, after, strict=True))
        self.offering = False

    def drive(self, bench: "Bench", results: int) -> None:
        if not self.offering and self.waiting and self.waiting[0][1] <= results and bench.willing():
            self.offering = True
            for field, value in self.waiting.popleft()[0].items():
                bench.set(f"{self.channel}_{field}", value)
        bench.set(f"{self.channel}_valid", self.offering)

    def observe(self, bench: "Bench") -> None:
        self.offering = self.offering and not bench.get(f"{self.channel}_ready")


class Bench:
    """Stands for everything around the core: the memory, and gates that take no time."""

    def __init__(self, context: Any, core: Any, memory: Memory, jitter: float, seed: int) -> None:
        self._context, self._core, self._memory, self._jitter = context, core, memory, jitter
        self._random = random.Random(seed)

    def get(self, port: str) -> int:
        return self._context.get(getattr(self._core, port))

    def set(self, port: str, value: int) -> None:
        self._context.set(getattr(self._core, port), int(value))

    def willing(self) -> bool:
        return self._random.random() >= self._jitter

    def _transfers(self, channel: str, ready: bool) -> bool:
        self.set(f"{channel}_ready", ready)
        return ready and bool(self.get(f"{channel}_valid"))

    def _word(self, port: str) -> np.ndarray:
        return np.frombuffer(self.get(port).to_bytes(len(getattr(self._core, port)) // 8, "little"), "<i2")

    async def command(self, **fields: int) -> None:
        for field, value in {**fields, "valid": 1}.items():
            self.set(f"command_{field}", value)
        await self._context.tick()
        self.set("command_valid", 0)

    async def run(self, stimulus: Stimulus) -> Recording:
        """The three products of one sequence."""
        size = len(stimulus.weights)
        contents = np.concatenate([stimulus.weights, np.zeros_like(stimulus.weights)])
        entries = (dict(zip(DELTA_FIELDS, entry, strict=True)) for entry in stimulus.deltas)
        deltas = _Source("delta", entries, stimulus.deltas_after)
        words = ({"word": _pack(word)} for word in stimulus.gradients)
        gradients = _Source("gradient", words, stimulus.gradients_after)
        replies: deque[tuple[int, int]] = deque()
        sums: list[np.ndarray] = []
        errors: list[tuple[int, int]] = []
        cycles, reads, writes, saturated = [], 0, 0, False

        for product, shift in enumerate(stimulus.shifts):
            await self.command(
                product=product, blocks=stimulus.blocks, shift=shift, base=size * (product == 2)
            )
            cycle = progress = 1
            while not self.get("command_ready"):
                deltas.drive(self, len(sums))
                gradients.drive(self, len(errors))
                if self._transfers("sum", self.willing()):
                    sums.append(self._word("sum_word"))
                if self._transfers("error", self.willing()):
                    errors.append((self.get("error_index"), self.get("error_value")))
                if self._transfers("request", self._random.random() >= self._memory.stall):
                    address, progress = self.get("request_address"), cycle
                    if self.get("request_write"):
                        contents[address] = self._word("request_word")
                        writes += 1
                    else:
                        replies.append((cycle + self._memory.latency, _pack(contents[address])))
                        reads += 1
                replying = bool(replies) and replies[0][0] <= cycle and self.willing()
                self.set("reply_valid", replying)
                if replying:
                    self.set("reply_word", replies.popleft()[1])
                deltas.observe(self)
                gradients.observe(self)
                await self._context.tick()
                cycle += 1
                if cycle - progress > stimulus.patience:
                    raise RuntimeError(f"the core hangs in product {product}")
            cycles.append(cycle)
            saturated |= bool(self.get("saturated"))

        cost = Cost(*cycles) + Cost(words_read=reads, words_written=writes)
        reported = np.array(errors, np.int64).reshape(-1, 2)
        return Recording(cost, saturated, np.array(sums), reported, contents[size:])


def drive(config: Config, script: Any, memory: Memory, jitter: float = 0.0, seed: int = 0) -> None:
    """Runs the coroutine `script(bench)` against a new core."""
    from fewfire.hardware._rtl import build_core  # noqa: I001 - first, as it names the extra that is missing
    from amaranth.sim import Simulator

    core = build_core(config)

    async def testbench(context: Any) -> None:
        await script(Bench(context, core, memory, jitter, seed))

    simulator = Simulator(core)
    simulator.add_clock(1e-6)
    simulator.add_testbench(testbench)
    simulator.run()


def run(
    stimuli: Sequence[Stimulus], config: Config, memory: Memory, jitter: float, seed: int
) -> list[Recording]:
    recordings = []

    async def script(bench: Bench) -> None:
        for stimulus in stimuli:
            recordings.append(await bench.run(stimulus))

    drive(config, script, memory, jitter, seed)
    return recordings
