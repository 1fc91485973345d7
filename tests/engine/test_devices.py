"""What a device does differently, played on the CPU: a backward pass on another thread, and costly reads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fewfire as ff
from fewfire import engine, nn


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("make", [nn.LIF, nn.DeltaGRU], ids=["lif", "delta"])
def test_torch_s_checkpoint_recomputes_each_module_on_its_own_backend(make, reentrant, monkeypatch):
    first, second, x, ran = make(11, 7), nn.LIF(7, 7), torch.rand(9, 3, 11, requires_grad=True), []
    monkeypatch.setattr(engine.dispatch, "meters", [lambda backend, *_: ran.append(backend.NAME)])
    with ff.backend("reference"):
        y = checkpoint(lambda x: first(x)[0].to_dense(), x, use_reentrant=reentrant)
    y = checkpoint(lambda y: second(y)[0].to_dense(), y, use_reentrant=reentrant)
    with torch.no_grad():  # An evaluation in between is never repeated.
        first(x)
    forward = ran[: ran.index("cpu") + 1]
    ran.clear()
    with ThreadPoolExecutor(1) as autograd_thread:
        autograd_thread.submit(y.sum().backward).result()
    assert ran[0] == "cpu" and set(ran[1:]) == set(forward[:-1]) == {"reference"} and x.grad.any()


def test_a_backend_that_is_named_within_a_backward_pass_holds():
    layer, x, names = nn.LIF(11, 7), torch.ones((), requires_grad=True), []
    layer(torch.ones(9, 3, 11))

    def hook(_):
        with ff.backend("reference"):
            names.append(engine.requested_backend(layer))

    x.register_hook(hook)
    (2 * x).backward()
    assert names == ["reference"]


class Device(TorchDispatchMode):
    """Counts the reads of the meta device, and answers them. That device fails any other kind of read."""

    reads = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._to_copy.default and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            self.reads += 1
            return torch.tensor([4, 2, 0])
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(("where", "reads"), [("cpu", 0), ("meta", 1)])
def test_lengths_are_read_from_a_device_at_most_once(where, reads):
    layers = [nn.Readout(5, 5, reduce="none") for _ in range(3)]
    model = nn.Sequential(layers[0], torch.nn.Identity(), nn.Sequential(*layers[1:])).to("meta")
    x, lengths = torch.ones(4, 3, 5, device="meta"), torch.tensor([4, 2, 0], device=where)
    with ff.backend("reference"), Device() as device:
        model(x, lengths=lengths)
        assert device.reads == reads
        with pytest.raises(ValueError, match="from 0 to the 3 steps of this call, got 4"):
            model(x[:3], lengths=lengths)


def test_the_host_s_copy_of_lengths_follows_spans_and_is_dropped_when_they_change():
    lengths = engine.to_device(torch.tensor([9, 5, 1]), torch.device("meta"))
    with Device() as device:
        assert engine.on_host(engine.lengths_within(lengths, 4, 8)).tolist() == [4, 1, 0] and not device.reads
    lengths.zero_()
    with Device() as device:
        assert engine.on_host(lengths).tolist() == [4, 2, 0] and device.reads == 1
