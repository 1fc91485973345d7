"""The pool of buffers, and the size of the scratch."""

import pytest
import torch

import fewfire as ff
from fewfire.connections import Matrix
from fewfire.engine import tracing
from fewfire.engine.cpu.passes import stack
from fewfire.engine.cpu.passes.backward_layout import backward_layout
from fewfire.engine.cpu.passes.forward_layout import forward_layout
from fewfire.engine.cpu.runtime import pool


def test_the_pool_reuses_memory_only_once_its_last_view_is_gone():
    buffers = pool.Pool()
    first = buffers.empty((1 << 18,), torch.float32)
    address, view = first.data_ptr(), first[5:].detach()
    del first
    second = buffers.empty((1 << 18,), torch.float32)
    assert second.data_ptr() != address
    del view
    assert buffers.empty((1 << 18,), torch.float32).data_ptr() == address


def test_the_pool_learns_a_repeating_cycle(monkeypatch):
    buffers, mapped, fresh = pool.Pool(), [], pool._map
    monkeypatch.setattr(pool, "_map", lambda *args: mapped.append(args) or fresh(*args))
    for _ in range(4):
        mapped.clear()
        for megabytes in (3, 9, 27):
            buffers.empty((megabytes << 20,), torch.uint8)
    assert not mapped


def test_scratch_of_different_sizes_ends_up_in_one_block():
    buffers = pool.Pool()
    for megabytes in (3, 5, 7):
        address = buffers.empty((megabytes << 20,), torch.uint8, "scratch").data_ptr()
    assert buffers.empty((1 << 20,), torch.uint8, "scratch").data_ptr() == address
    assert buffers.empty((7 << 20,), torch.uint8).data_ptr() != address


@pytest.mark.parametrize(("sources", "units", "batch"), [(4, 2048, 100_000), (10**7, 2, 32)])
def test_scratch_stays_in_proportion_at_extreme_shapes(sources, units, batch):
    layer = ff.nn.LIF(2, 2)
    program = tracing.program(layer.cell, tracing.split_constants(layer.constants()).signature, False, True)
    layers = (
        stack.Layer(program, units, ("u",), Matrix(sources), None, (0, 0), 4, 0, 0, False, frozenset()),
    )
    weight = 0, "input", "weight"
    shape = stack.Stack(100, batch, layers, (stack.OFFSETS, weight), 1024, 2)
    one_step_and_weights = 4 * units * (batch + sources)
    for layout in forward_layout(shape), backward_layout(shape, (), (weight,), (1024,)):
        assert sum(layout.memory.sizes.values()) < 4 * one_step_and_weights
