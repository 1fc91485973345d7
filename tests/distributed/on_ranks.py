"""Checks that every rank of a group runs. The tests start each group once, for all of them."""

import copy
import functools
import runpy
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import fewfire as ff
from fewfire.distributed import Pipeline, Sharded, balance, gradient_norm, shard, unshard
from fewfire.distributed._channel import Peers
from fewfire.events import lists
from tests.distributed.cases import cross_entropy, delayed, feed, plain, recordings, spiking, vectors
from tests.nn.noisy import noisy

SAME = {"rtol": 0, "atol": 0}
CLOSE = {torch.float64: {"rtol": 1e-10, "atol": 1e-12}, torch.float32: {"rtol": 1e-4, "atol": 1e-5}}


def run(names):
    """For each check, None or how it failed. Only some use the CPU backend, which each rank must compile."""
    outcomes = {}
    for name in names:
        torch.manual_seed(0)
        try:
            with ff.backend("cpu" if "cpu backend" in name else "reference"):
                outcomes[name] = CHECKS[name]()
        except (AssertionError, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
    return outcomes


def messages_of_any_size_arrive():
    peers = Peers()
    for size in (0, 5, 40_000, 3, 45_000, 400_000, 1):
        parts = peers.gather(torch.arange(size + peers.rank))
        assert_close(parts, [torch.arange(size + rank) for rank in range(peers.size)], **SAME)


def _pipeline(make, data, sizes, wrap=lambda model: model, **options):
    """Two runs with a drain between them; the real pipeline is rebuilt from its saved state there."""
    stages, results = sizes[dist.get_world_size()], []
    for simulate in (True, False):
        model, saved, losses = make(), None, []
        for count in (2 * len(stages), 2):
            if saved is None or not simulate:
                model = make()
                pipeline = Pipeline(
                    wrap(model), stages, cross_entropy, delayed(), simulate=simulate, **options
                )
                if saved is not None:
                    pipeline.load_state_dict(saved)
            torch.manual_seed(count)
            reads = simulate or dist.get_rank() == 0
            losses.append(feed(pipeline, data(count) if reads else [(None, None, None)] * count))
            saved = pipeline.state_dict()
        pipeline.share_weights()
        results.append((model.state_dict(), losses))
    assert_close(results[1], results[0], **SAME)
    assert all(not torch.equal(a, b) for a, b in zip(model.parameters(), make().parameters(), strict=True))


def _mixed():
    torch.manual_seed(1)
    return ff.nn.Sequential(
        ff.nn.DeltaGRU(12, 8), torch.nn.Linear(8, 9), ff.nn.LIF(9, 16), ff.nn.Readout(16, 3)
    )


_LAYERS = {2: [2, 2], 4: [1, 1, 1, 1]}
_spiking_pipeline = functools.partial(_pipeline, functools.partial(spiking, dropout=0.1), recordings, _LAYERS)
_checkpointed = functools.partial(ff.nn.Checkpointed, schedule=ff.checkpoint.Standard(chunk=4))


def pipeline_sends_lists_only():
    model = ff.nn.Sequential(ff.nn.LIF(12, 4000), ff.nn.LIF(4000, 4), ff.nn.LIF(4, 4), ff.nn.Readout(4, 3))
    x = ff.Events.from_dense((torch.rand(30, 2, 12) < 0.05).float())
    model[0].input_weight.data *= 0.5
    listed = len(lists(model[0](x)[0]).values)
    stages = {2: [1, 3], 4: [1, 1, 1, 1]}[dist.get_world_size()]
    pipeline = Pipeline(model, stages, cross_entropy, delayed())
    feed(pipeline, [(x, None, torch.tensor([0, 1]))])
    assert 1000 < listed < 0.1 * 30 * 2 * 4000
    assert dist.get_rank() == 0 or pipeline.bytes_sent > 0
    assert pipeline.bytes_sent < (2.125 if dist.get_rank() == 0 else 4) * listed + 2000


def all_ranks_get_one_balance():
    sizes = balance(plain(), torch.randn(4, 6), dist.get_world_size())
    assert Peers().gather(sizes) == [sizes] * len(sizes)


def _data_parallel(make, silent):
    model, ranks, rank = make(), dist.get_world_size(), dist.get_rank()
    whole, wrapped = copy.deepcopy(model), DistributedDataParallel(model)
    for _ in range(2):  # A missing gradient shows only at the next step.
        dense, labels = (torch.rand(9, 2 * ranks, 12) < 0.3).float(), torch.randint(3, (2 * ranks,))
        dense[:, :2] *= not silent
        x, own = ff.Events.from_dense(dense), slice(2 * rank, 2 * rank + 2)
        cross_entropy(wrapped(x[:, own])[0], labels[own]).backward()
        cross_entropy(whole(x)[0], labels).backward()
    grads = [[p.grad for p in each.parameters()] for each in (model, whole)]
    assert all(grad.any() for grad in grads[1])
    assert_close(*grads, **CLOSE[torch.float32])


def _sharded(make, dtype=torch.float64, wrap=lambda model: model, source="events"):
    """A padded batch in two pieces, against one process on the whole of it."""
    whole = make().to(dtype)
    if dtype == torch.float32:  # On a grid, sums are exact in any order, so no spike can flip.
        for parameter in whole.parameters():
            parameter.data = (parameter.data * 64).round() / 64
    split = shard(copy.deepcopy(whole))
    dense = (torch.rand(9, 4, 12) < 0.3).to(dtype).requires_grad_(source != "events")
    lengths, labels, results = torch.tensor([9, 3, 0, 7]), torch.tensor([0, 1, 2, 1]), []
    for model, spans in [(whole, [(0, 9)]), (wrap(split), [(0, 4), (4, 4), (4, 9)])]:
        torch.manual_seed(4)
        x, state, dense.grad = dense if source == "dense" else ff.Events.from_dense(dense), None, None
        for start, stop in spans:
            logits, state = model(x[start:stop], state, lengths=(lengths - start).clamp(0, stop - start))
        loss = cross_entropy(logits, labels)
        (loss + ff.nn.rate_penalty(state) if "activity" in state[0] else loss).backward()
        results.append((logits, dense.grad, state))

    close = functools.partial(assert_close, **CLOSE[dtype])
    close(results[1][:2], results[0][:2])
    for ours, theirs, own_state, state in zip(split, whole, results[1][2], results[0][2], strict=True):
        cut = ours.own if isinstance(ours, Sharded) else lambda tensor: tensor
        close([p.grad for p in ours.parameters()], [cut(p.grad) for p in theirs.parameters()])
        if isinstance(ours, Sharded):
            close(own_state, {k: v if k == "activity" or v.dim() == 1 else cut(v) for k, v in state.items()})
    assert whole[0].input_weight.grad.any()
    close(gradient_norm(split), torch.nn.utils.get_total_norm([p.grad for p in whole.parameters()]))
    assert_close(unshard(split).state_dict(), whole.state_dict(), **SAME)


def _every_cell():
    model = ff.nn.Sequential(
        ff.nn.ALIF(12, 19, recurrent=True, bias=True, learn=True),
        ff.nn.CubaLIF(19, 13, beta=ff.nn.Learned(0.8, 0, 1), threshold=torch.rand(13) + 0.5),
        torch.nn.Linear(13, 10),
        ff.nn.AdLIF(10, 15),
        ff.nn.EGRU(15, 9),
        ff.nn.Readout(9, 3),
    )
    ff.nn.calibrate(model, (torch.rand(12, 4, 12) < 0.3).float(), 0.25)
    return model


def _noisy():
    first = noisy(12, 9, recurrent=True)
    first.surrogate = ff.surrogate.Boxcar(torch.linspace(0.5, 2, 9))
    return ff.nn.Sequential(first, noisy(9, 8), ff.nn.Readout(8, 3))


def _half_silent():
    model = spiking()
    for layer in model[:3]:
        layer.input_weight.data[:, : layer.out_features // 2] = -8
    return model


def a_layer_is_made_in_parts():
    part = Sharded(lambda n: ff.nn.LIF(12, n, recurrent=True), 21)
    assert part.layer.recurrent_weight.shape == (21, len(part.neurons))
    whole, x = part.whole_layer(), ff.Events.from_dense((torch.rand(9, 2, 12) < 0.3).float())
    assert whole.input_weight.T.unique(dim=0).shape == (21, 12) and whole.recurrent_weight.std() > 0
    assert_close(lists(part(x)[0]), lists(whole(x)[0]), **SAME)
    assert_close(lists(copy.deepcopy(part)(x)[0]), lists(whole(x)[0]), **SAME)

    fresh, saved = Sharded(ff.nn.LIF(12, 21, recurrent=True)), Peers().gather(part.state_dict())
    fresh.load_state_dict(saved[dist.get_rank()])
    assert_close(fresh.whole_layer().state_dict(), whole.state_dict(), **SAME)
    with pytest.raises(ValueError, match="expected the state of neurons"):
        fresh.load_state_dict(saved[dist.get_rank() - 1])


def mistakes_are_named():
    with pytest.raises(ValueError, match="without a cap"):
        Sharded(ff.nn.LIF(4, 16, cap=3))
    with pytest.raises(ValueError, match="of one direction"):
        Sharded(ff.nn.LIF(4, 16, bidirectional=True))
    with pytest.raises(ValueError, match="two neurons for each"):
        Sharded(ff.nn.LIF(4, 3))
    for first, options in (ff.connections.Conv1d((1, 4), 1), {}), (4, {"norm": "batch"}):
        with pytest.raises(ValueError, match=r"plain matrices.*Pipeline"):
            Sharded(ff.nn.LIF(first, 16, **options))
    with pytest.raises(TypeError, match="got DeltaGRU"):
        Sharded(ff.nn.DeltaGRU(4, 16))
    with pytest.raises(ValueError, match="same steps and batch on every rank"):
        Sharded(ff.nn.LIF(4, 16))(torch.ones(3, 1 + dist.get_rank(), 4))
    with pytest.raises(ValueError, match="one stage for each"):
        Pipeline(plain(), [1, 1, 5], cross_entropy, delayed())


def the_torchrun_example_trains():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "torchrun.py"))
    batch = ff.data.Batch(
        ff.Events.from_dense((torch.rand(10, 4, 12) < 0.4).float()), torch.full((4,), 10), torch.arange(4) % 3
    )
    for mode in ("data_parallel", "pipelined", "sharded"):
        before = spiking().state_dict()
        after = example[mode](spiking(), [batch] * 2).state_dict()
        assert all(not torch.equal(after[name], before[name]) for name in before)
        assert_close(Peers().gather(after), [after] * dist.get_world_size(), **SAME)


def _named(*checks):
    return {check.__name__.replace("_", " "): check for check in checks}


partial = functools.partial
CHECKS = {
    **_named(messages_of_any_size_arrive, pipeline_sends_lists_only, all_ranks_get_one_balance),
    "pipeline equals its simulation": _spiking_pipeline,
    "pipeline on the cpu backend": partial(_pipeline, spiking, recordings, _LAYERS),
    "pipeline with stashing": partial(_spiking_pipeline, stash=True),
    "pipeline that fills and drains": partial(_spiking_pipeline, accumulate=4),
    "pipeline with checkpointing": partial(_spiking_pipeline, wrap=_checkpointed),
    "pipeline of plain modules": partial(_pipeline, plain, vectors, {2: [1, 6], 4: [1, 2, 2, 2]}),
    "pipeline of mixed layers": partial(_pipeline, _mixed, recordings, _LAYERS),
    "data parallel gradient": partial(_data_parallel, spiking, silent=False),
    "data parallel with a silent rank, on the cpu backend": partial(_data_parallel, spiking, silent=True),
    "data parallel Delta layer": partial(_data_parallel, _mixed, silent=True),
    "shards equal one process": partial(_sharded, spiking),
    "shards on the cpu backend": partial(_sharded, spiking, torch.float32),
    "shards of every cell": partial(_sharded, _every_cell, source="dense"),
    "shards with dropout and a penalty": partial(
        _sharded, partial(spiking, dropout=0.2, track_activity=True), source="listed"
    ),
    "shards with a silent rank, on the cpu backend": partial(_sharded, _half_silent, torch.float32),
    "shards with noise and a width for each neuron": partial(_sharded, _noisy),
    "shards with checkpointing": partial(_sharded, spiking, wrap=_checkpointed),
    **_named(a_layer_is_made_in_parts, mistakes_are_named, the_torchrun_example_trains),
}
ON_FOUR = [
    "messages of any size arrive",
    "pipeline equals its simulation",
    "pipeline that fills and drains",
    "pipeline of plain modules",
    "data parallel gradient",
    "shards of every cell",
    "shards with dropout and a penalty",
    "a layer is made in parts",
]
