"""The same gradients, and bounded memory, on the CPU backend."""

import weakref

import pytest
import torch

import fewfire as ff
from fewfire.checkpoint import Spans
from fewfire.nn import Checkpointed
from tests.checkpoint.compare import SCHEDULES, WIDTH, assert_same, spikes, spiking


@pytest.fixture(autouse=True)
def _cpu_backend():
    with ff.backend("cpu"):
        yield


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
def test_each_schedule_and_store(schedule):
    model, x = spiking(dropout=0.3).float(), ff.Events.from_dense(spikes(dtype=torch.float32))
    assert_same(model, schedule, x, tolerance=2e-5, lengths=[23, 0, 10])


def test_spikes_over_a_long_sequence_are_the_same_bit_for_bit():
    layer = ff.nn.LIF(WIDTH, 70, recurrent=True)
    x = ff.Events.from_dense(spikes(5000, torch.float32))
    plain, long = layer(x), Checkpointed(layer, "double")(x)
    assert plain[0].sum() > 0
    torch.testing.assert_close((long[0].to_dense(), long[1]), (plain[0].to_dense(), plain[1]), rtol=0, atol=0)


@pytest.mark.parametrize("schedule", SCHEDULES[:4], ids=str)
def test_one_chunk_is_alive_at_a_time(schedule):
    model, x, alive, most = spiking().float(), spikes(dtype=torch.float32), weakref.WeakSet(), []

    def note(layer, arguments, result):
        values = ff.events.lists(result[0]).values
        values.grad_fn.metadata["mark"] = mark = torch.nn.Identity()  # It lives as long as the graph.
        alive.add(mark)
        most.append(len(alive))

    model[0].register_forward_hook(note)
    Checkpointed(model, schedule)(Spans(lambda start, stop: x[start:stop], len(x)))[0].sum().backward()
    assert max(most) == 1 and len(most) >= 12


@pytest.mark.parametrize("options", [{"memory": "64MB"}, {"schedule": "double"}], ids=str)
def test_validation_in_inference_mode_before_training(options):
    model, x = spiking().float(), spikes(dtype=torch.float32)
    long = Checkpointed(model, **options)
    with torch.inference_mode():
        torch.testing.assert_close(long(x.clone())[0], model(x)[0])
    assert_same(model, long, x, tolerance=2e-5)
