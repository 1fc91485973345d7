"""The core in Amaranth's simulator, against both models."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fewfire.hardware import Config, Memory, Workload, compute, estimate, simulate
from fewfire.hardware._simulation.amaranth_bench import drive
from fewfire.hardware._simulation.stimulus import prepare, to_results
from tests.hardware.cases import CORNERS, SMALL, assert_bit_exact

pytest.importorskip("amaranth", reason="needs the extra 'hardware'")


def check(workloads, config, memory, jitter=0.0):
    """The workloads share one core, so whatever one leaves behind meets the next."""
    outcomes = simulate(workloads, config, memory, simulator="amaranth", jitter=jitter)
    for workload, (results, cost) in zip(workloads, outcomes, strict=True):
        assert_bit_exact(workload, results)
        expected = estimate(workload, config, memory)
        assert (cost.words_read, cost.words_written) == (expected.words_read, expected.words_written)
        if not jitter and not memory.stall:
            assert cost == expected
    return sum(cost.cycles for _, cost in outcomes)


def test_corner_cases_with_and_without_stalls():
    workloads = list(CORNERS.values())
    smooth = check(workloads, SMALL, Memory(latency=2))
    assert check(workloads, SMALL, Memory(latency=2, stall=0.3), jitter=0.4) > 1.3 * smooth


def test_sixteen_lanes_at_forty_cycles_of_latency():
    config = Config(rows=40, columns=12, entries=64, gradient_words=16)
    check([Workload.random(37, 12, 4, sparsity=0.6, inputs=4)], config, Memory(latency=40))


@settings(max_examples=8)
@given(
    lanes=st.integers(1, 5),
    prefetch=st.integers(4, 9),
    latency=st.integers(0, 12),
    stall=st.sampled_from([0, 0, 0.5]),
    seed=st.integers(0, 999),
)
def test_random_cores_and_workloads(lanes, prefetch, latency, stall, seed):
    random = np.random.default_rng(seed)
    workloads = []
    for rows, columns, steps in random.integers(1, 7, (2, 3)).tolist():
        inputs = random.integers(columns + 1)
        workload = Workload.random(rows, columns, steps, sparsity=random.random(), inputs=inputs, seed=seed)
        workloads.append(replace(workload, shifts=tuple(random.integers(12, 20, 3).tolist())))
    config = Config(lanes=lanes, rows=6, columns=6, entries=42, gradient_words=36, prefetch=prefetch)
    check(workloads, config, Memory(latency=latency, stall=stall), jitter=stall)


def test_rounding_at_the_edges_of_the_range():
    from amaranth import signed
    from amaranth.sim import Simulator

    from fewfire.hardware._rtl.element import Narrower

    narrower = Narrower(signed(50))

    async def testbench(context):
        for shift in (0, 1, 2, 15, 31):
            context.set(narrower.shift, shift)
            for edge in (0, 32767, 32768, -32768, -32769, 65535, 65536, -65536, -65537, 131072):
                for nudge in (-1, 0, (1 << shift >> 1) - 1, 1 << shift >> 1):
                    wide = (edge << shift) + nudge
                    context.set(narrower.wide, wide)
                    rounded = (2 * wide + 2**shift) // 2 ** (shift + 1)
                    assert context.get(narrower.narrow) == min(max(rounded, -32768), 32767)
                    assert context.get(narrower.clipped) == (not -32768 <= rounded <= 32767)

    simulator = Simulator(narrower)
    simulator.add_testbench(testbench)
    simulator.run()


@pytest.mark.parametrize("capacity", [{"entries": 11}, {"gradient_words": 5}], ids=str)
def test_a_sequence_too_long_keeps_its_sums_and_refuses_its_gradients(capacity):
    config = replace(SMALL, **capacity)
    too_long, fits = Workload.random(6, 4, 3, sparsity=0, inputs=4), Workload.random(6, 4, 2, sparsity=0)

    async def script(bench):
        recording = await bench.run(prepare(too_long, config))
        np.testing.assert_array_equal(recording.sums.reshape(3, 6), compute(too_long).sums)
        assert bench.get("overflow") and bench.get("refused")
        assert len(recording.errors) == recording.cost.words_written == 0

        assert_bit_exact(fits, to_results(await bench.run(prepare(fits, config)), fits))
        assert not bench.get("overflow") and not bench.get("refused")

    drive(config, script, Memory(latency=3))


def test_commands_out_of_order_or_range_are_refused():
    async def script(bench):
        async def refused(product, blocks):
            await bench.command(product=product, blocks=blocks)
            return bench.get("refused") and bench.get("command_ready")

        for product, blocks in ((1, 0), (1, 2), (2, 2), (0, 0), (0, 5)):
            assert await refused(product, blocks)
        await bench.run(prepare(Workload.random(6, 4, 2, sparsity=0), SMALL))
        assert await refused(3, 2)
        assert await refused(2, 3)
        assert not await refused(2, 2)

    drive(SMALL, script, Memory(latency=0))
