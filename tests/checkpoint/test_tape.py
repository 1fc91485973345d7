"""The schedule that recomputes nothing."""

import errno
import gc
import io
import os
import shutil
import tempfile
from types import SimpleNamespace

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import fewfire as ff
from fewfire.checkpoint import Disk, Spans, Tape
from fewfire.nn import Checkpointed
from tests.checkpoint.compare import STEPS, WIDTH, assert_same, spikes, spiking
from tests.checkpoint.test_gradients import LAYERS, LENGTHS, Elman


@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_with_lengths_and_carried_state(name):
    model, x = LAYERS[name](), ff.Events.from_dense(spikes(dtype=torch.float32))
    assert_same(model, Tape(5), x, model(x[:4])[1], lengths=LENGTHS, tolerance=1e-4)


def test_torchs_own_layers_and_a_retained_graph():
    assert_same(torch.nn.LSTM(WIDTH, 5).double(), Tape(4), spikes())
    model, x = Elman().double(), spikes()
    plain, taped = (each(x, None)[0][0].square().sum() for each in (model, Checkpointed(model, Tape(4))))
    expected = torch.autograd.grad(plain, model.cell.weight_hh)
    for _ in range(2):
        torch.testing.assert_close(
            torch.autograd.grad(taped, model.cell.weight_hh, retain_graph=True), expected
        )


def test_each_span_is_read_once_and_what_it_saved_is_let_go():
    model, x, reads, saved = torch.nn.GRU(WIDTH, 5).double(), spikes(), [], []
    model.register_forward_hook(lambda _, given, __: saved.append(StorageWeakRef(given[0].untyped_storage())))
    spans = Spans(lambda start, stop: reads.append(start) or x[start:stop].clone(), STEPS)
    gc.disable()
    try:
        total, _ = Checkpointed(model, Tape(4))(spans, loss=lambda y, span: y.square().sum())
        assert all(storage.expired() for storage in saved)
    finally:
        gc.enable()
    total.backward()
    assert reads == list(range(0, STEPS, 4)) and model.weight_ih_l0.grad.any()


def test_a_saved_tensor_that_is_changed_in_place_is_refused():
    class Overwriting(torch.nn.Linear):
        def forward(self, x, state):
            return super().forward(x).tanh().mul_(2), ()

    with pytest.raises(RuntimeError, match="inplace"):
        Checkpointed(Overwriting(WIDTH, 2).double(), Tape(4))(spikes())


def test_a_full_disk_is_named_and_leaves_no_file(monkeypatch, tmp_path):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    file = Full()
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: file)
    with pytest.raises(OSError, match=r"No space left.*Disk\(folder\)"):
        Checkpointed(spiking().float(), Tape(4, Disk(tmp_path)))(spikes(dtype=torch.float32))
    assert file.closed


def test_the_planner_takes_it_where_it_is_small_and_the_disk_has_room(monkeypatch):
    x = Spans(lambda start, stop: ff.Events.from_dense(torch.zeros(stop - start, 8, 128)), 100_000)
    hidden = [ff.nn.LIF(inputs, 512, recurrent=True) for inputs in (128, 512)]
    long = Checkpointed(ff.nn.Sequential(*hidden, ff.nn.Readout(512, 20)), memory="128MB")
    gated = Checkpointed(ff.nn.Sequential(ff.nn.EGRU(128, 128), ff.nn.Readout(128, 20)), memory="128MB")
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1e12))
    assert [each.plan(x).schedule.name for each in (long, gated)] == ["tape", "standard"]
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=4e8))
    assert long.plan(x).schedule.name == "standard"
