"""Choosing a schedule for a budget, and keeping to it."""

import gc
import math
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree

import fewfire as ff
from fewfire.checkpoint import Double, Hierarchical, Host, Remote, Standard
from fewfire.checkpoint._costs import Costs, Timing
from fewfire.checkpoint._planner import Planner, RemoteMemory
from fewfire.checkpoint._probe import metering
from fewfire.checkpoint._sizes import format_size, parse_size
from fewfire.nn import Checkpointed
from tests.checkpoint.compare import assert_same, spikes, spiking

pytestmark = pytest.mark.usefixtures("reference")

COSTS = Costs(
    fixed=1e6,
    weights=1e5,
    gradients=1e5,
    snapshot=1e5,
    step=1e4,
    entries=0,
    slots=0,
    entry=16,
    weight_scratch=1e5,
    saved_step=1e4,
)
TIMING = Timing(1e-5, 1e-3, 3e-5, 3e-3)


def least_budget(model, x, **options):
    with pytest.raises(ValueError, match="the least budget is") as refusal:
        Checkpointed(model, memory=1, **options)(x)
    return re.search(r"least budget is ([\d.]+\w+)", str(refusal.value))[1]


def spans_run(model):
    spans = []
    model.register_forward_pre_hook(lambda _, arguments: spans.append(len(arguments[0])))
    return spans


@pytest.mark.parametrize(
    ("text", "size"),
    [("128MB", 128e6), (" 1.5 gib ", 1.5 * 2**30), ("64k", 64e3), (".5G", 5e8), ("900B", 900), (4096, 4096)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "text", ["128", "", "MB", "-1MB", "0GB", "1,5GB", "1e3MB", "9" * 400 + "B", True, math.nan, 0]
)
def test_unclear_sizes_are_refused(text):
    with pytest.raises(ValueError, match='such as "256MB"'):
        parse_size(text)


@given(st.integers(1, 10**15))
def test_a_printed_size_is_enough(size):
    assert size <= parse_size(format_size(size)) <= size * 1.011


@given(st.integers(1, 10**7), st.floats(6, 10))
def test_the_choice_fits_and_nothing_that_fits_is_faster(steps, magnitude):
    planner, budget = Planner(COSTS, TIMING, steps, RemoteMemory()), int(10**magnitude)
    fitting = [plan for plan in planner.candidates() if plan.memory <= budget]
    if not fitting:
        with pytest.raises(ValueError, match="least budget"):
            planner.choose(None, budget)
        return
    chosen = planner.choose(None, budget)
    assert chosen.memory <= budget
    assert planner.seconds(chosen.schedule) <= 1.01 * min(planner.seconds(plan.schedule) for plan in fitting)


@pytest.mark.parametrize(
    ("budget", "remote", "kind"),
    [
        (2e10, RemoteMemory(), type(None)),
        (1e9, RemoteMemory(), Standard),
        (2e7, RemoteMemory(), Remote),
        (2e7, RemoteMemory(latency=0.1), Hierarchical),
        (2e7, RemoteMemory(bandwidth=1e6), Double),
        (2e7, RemoteMemory(capacity=2e7), Double),
    ],
)
def test_each_schedule_wins_somewhere(budget, remote, kind):
    assert type(Planner(COSTS, TIMING, 10**6, remote).choose(None, budget).schedule) is kind


def test_a_roomy_budget_gives_one_plain_call():
    model, x = spiking(dropout=0.2), spikes()
    long = Checkpointed(model, memory="1GB")
    assert long.plan(x).schedule is None
    assert_same(model, long, x, tolerance=0)
    long(x)
    spans = spans_run(model)
    long(x)
    assert spans == [len(x)], "the probe is not repeated"


@pytest.mark.parametrize("schedule", [None, "double"])
def test_the_least_budget_that_is_named_works(schedule):
    model, x = spiking(dropout=0.2), spikes(60).requires_grad_()
    least = least_budget(model, x, schedule=schedule)
    long = Checkpointed(model, schedule, memory=least)
    assert long.plan(x).schedule.chunk < 10
    assert_same(model, long, x)
    with pytest.raises(ValueError, match="too small"):
        Checkpointed(model, schedule, memory=parse_size(least) * 0.98)(x)


def test_a_given_schedule_is_held_to_the_budget():
    model, x = spiking(), spikes(60)
    needs = Checkpointed(model, Standard(30)).plan(x).memory
    assert Checkpointed(model, Standard(30), memory=needs).plan(x).schedule == Standard(30)
    with pytest.raises(ValueError, match="too small"):
        Checkpointed(model, Standard(30), memory=needs - 1000)(x)


def test_host_memory_counts_for_a_model_on_the_cpu():
    model, x = spiking(), spikes(400)
    on_disk, on_host = (
        Checkpointed(model, Remote(1), store=store).plan(x).memory for store in (None, Host())
    )
    assert on_host - on_disk > 399 * len(torch.get_rng_state())


def test_outputs_for_every_step_count_and_a_loss_spares_them():
    model, x = torch.nn.RNN(2, 64), torch.zeros(1, 8, 2).expand(10**6, 8, 2)
    long = Checkpointed(model, memory="100MB")
    with pytest.raises(ValueError, match=r"least budget is 4\.1.GB.*pass loss="):
        long(x)
    assert long.plan(x, loss=lambda y, span: y.sum()).memory <= 100e6


def wide_layer():
    layer = ff.nn.LIF(1, 2000, beta=0.0, reset="zero").double()
    torch.nn.init.constant_(layer.input_weight, 2.0)
    return layer


def test_event_lists_count():
    model = ff.nn.Sequential(wide_layer(), ff.nn.Readout(2000, 1).double())
    silent, busy = (
        Checkpointed(model, Standard(100)).plan(torch.full((200, 2, 1), v).double()) for v in (0, 1)
    )
    assert busy.memory - silent.memory >= 0.95 * 100 * 2 * 2000 * 12


def test_planning_a_large_batch_runs_only_spans_that_fit():
    model = ff.nn.Sequential(wide_layer(), ff.nn.Readout(2000, 1).double())
    x = torch.ones(100, 64, 1).double()
    spans = spans_run(model)
    plan = Checkpointed(model, memory="64MB").plan(x)
    assert max(spans) <= plan.schedule.chunk < 32


def test_activity_is_averaged_over_all_pieces_of_the_probe():
    model = ff.nn.Sequential(wide_layer(), ff.nn.Readout(2000, 1).double())
    x = torch.zeros(64, 64, 1).double()
    silent = Checkpointed(model, Standard(64)).plan(x).memory
    x[16:32] = 1
    assert Checkpointed(model, Standard(64)).plan(x).memory - silent >= 32 * 64 * 2000 * 12


def test_a_burst_that_the_probe_missed_shortens_the_chunks():
    model = ff.nn.Sequential(wide_layer(), ff.nn.Readout(2000, 1).double())
    x = torch.zeros(160, 2, 1).double()
    x[112:] = 1
    budget = Checkpointed(model, Standard(32)).plan(x).memory
    long = Checkpointed(model, memory=budget)
    planned = long.plan(x).schedule.chunk
    assert_same(model, long, x)
    spans = spans_run(model)
    long(x)
    assert max(spans[-3:]) < planned == 32


def test_output_events_that_outgrow_the_budget_are_refused():
    layer, x = wide_layer(), torch.zeros(300, 2, 1).double()
    x[200:] = 1
    with pytest.raises(ValueError, match="pass loss="):
        Checkpointed(layer, memory=2 * parse_size(least_budget(layer, x)))(x)


@pytest.mark.parametrize("kind", [ff.nn.LIF, ff.nn.EGRU, ff.nn.DeltaLSTM])
def test_a_call_leaves_nothing_behind(kind):
    long = Checkpointed(ff.nn.Sequential(kind(5, 8), ff.nn.Readout(8, 2)), "standard")
    made = []

    def note(backend, calls, results):
        tensors = [each for each in _pytree.tree_leaves(results) if torch.is_tensor(each)]
        made.extend(StorageWeakRef(tensor.untyped_storage()) for tensor in tensors)

    with ff.backend("cpu"), metering(note):
        long(torch.randn(100, 2, 5))[0].sum().backward()
    gc.collect()
    assert made
    assert all(storage.expired() for storage in made)
