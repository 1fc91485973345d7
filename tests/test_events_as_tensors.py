"""Whatever people do with spikes gives the value and gradient of the dense tensor."""

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity

import fewfire as ff
from fewfire import Events
from fewfire.events import from_mask, lists

SHAPE = 5, 3, 6
GAIN = torch.linspace(-1, 2, 6)
LINEAR, GRU = torch.nn.Linear(6, 2), torch.nn.GRU(6, 2)

SPARSE = """
y + z; y - z; y + y; sum([y, z]); torch.add(y, z, alpha=3); y.sub(z, alpha=2); -y; +y
y * 2; 2 * y; y / 4; np.float32(2) * y; torch.mul(y, other=2); y.mul(gain); gain * y; y / (gain + 5)
y * gain[2]; y * gain[:3, None]; y * gain[:5, None, None]; y * (gain > 0); y * gain.double(); y * z.to_dense()
torch.cat([y, z], 2); torch.cat((y, z, y), dim=-1); torch.cat([y, z]); torch.concatenate([y, z], axis=1)
y.cpu(); y.float(); y.double(); y.clone(); y.contiguous(); y.to(torch.float64); y[1:3]; y[1:, :2]
"""
DENSE = """
y.mean(); y.mean(0); y.mean((0, 1)); y.mean(dim=-1, keepdim=True); torch.mean(y, 1); y.mean(axis=0)
torch.sum(y, 0); torch.sum(y); y.sum(0, True); y.sum(dim=(0, 2), dtype=torch.float64); y.sum(())
y[-1]; y[0, 1]; y[:, 0]; y[::2]; y[:, :, :2]; y[..., 1]; y[-1, :, 2]; y[[0, 2]]; y[1:, [0, 2]]; y[None]
y[y > 0]; y[0, :, [1, 2]]; y[torch.tensor(1)]; list(y)[2]; y[torch.arange(3), torch.arange(3)]
y + 1; 1 - y; y * z; y**2; 2**y; y + gain; gain + y; y + z[:, :1]; y @ gain; abs(y); y % 2; y.detach() // 2
y * gain[None, None, None]; y * torch.inf; y / 0; y / (gain > 0); torch.div(y, 2, rounding_mode='floor')
y > 0; y == 0; y != z; 0 < y; y.bool(); y.to(torch.int32); y.long().sum(); y.detach().sum(dtype=torch.int64)
torch.stack([y, z]); torch.cat([y, z.to_dense()], 2); y.permute(1, 2, 0); y.flatten(1); y.reshape(-1, 6)
y.max(0).values; y.softmax(-1); y.mT; y.unbind(0)[1]; torch.zeros_like(y); y.new_ones(2); torch.sigmoid(y)
LINEAR(y); GRU(y)[0]; F.mse_loss(y, z); F.relu(y); torch.einsum('tbn,n->b', y, gain); torch.where(y > 0, y, z)
torch.ones(SHAPE).add_(y); torch.nn.Flatten()(y); F.avg_pool1d(y, 2)
"""


def expressions(text):
    return [each.strip() for line in text.splitlines() for each in line.split(";") if each.strip()]


@pytest.mark.parametrize("expression", expressions(SPARSE) + expressions(DENSE))
def test_the_value_and_gradient_are_those_of_the_dense_tensor(expression):
    masks = torch.rand(2, *SHAPE) < 0.5
    x, gain = (torch.randn(2, *SHAPE) * (torch.rand(2, *SHAPE) < 0.7)).requires_grad_(), GAIN.clone()
    gain.requires_grad_()
    events = [from_mask(x[k], masks[k]) for k in range(2)]
    found = []
    for y, z in (events, [each.to_dense() for each in events]):
        result = eval(expression, globals(), {"y": y, "z": z, "gain": gain, "F": torch.nn.functional})
        if not found:
            assert isinstance(result, Events) == (expression in expressions(SPARSE))
        result = result.to_dense()
        found.append([result])
        if result.requires_grad and result.isfinite().all():
            loss = (result * torch.arange(result.numel()).view(result.shape).cos()).sum()
            found[-1] += torch.autograd.grad(loss, [x, gain], retain_graph=True, materialize_grads=True)
    torch.testing.assert_close(*found, equal_nan=True)


def test_results_are_lists_that_a_layer_can_read():
    first, second = ff.nn.LIF(6, 6), ff.nn.LIF(6, 6)
    last = ff.nn.Readout(12, 2)
    x, found = Events.from_dense(torch.rand(30, 3, 6) < 0.4), []
    for convert in (lambda y: y, Events.to_dense):
        y = first(x)[0]
        z = convert(second(y)[0])
        out, _ = last(torch.cat([0.5 * (convert(y) + z), z], 2))
        found.append([out, *torch.autograd.grad(out.sum(), [first.input_weight, second.input_weight])])
    assert all(each.any() for each in found[0])
    torch.testing.assert_close(*found)
    _, indices, _ = merged = lists(y + second(y)[0])
    assert (indices.diff() > 0)[merged.rows().diff() == 0].all()


def test_they_describe_themselves_and_become_arrays():
    x = torch.randn(SHAPE).relu()
    y = Events.from_dense(x)
    assert (y.size(), y.size(0), y.dim(), y.ndim, y.numel(), y.is_cuda) == (SHAPE, 5, 3, 3, 90, False)
    for array in (np.asarray(y), y.detach().cpu().numpy(), np.array(y.tolist())):
        np.testing.assert_array_equal(array, x.numpy())
    np.testing.assert_allclose(np.mean(y.numpy(), axis=0), y.mean(0))
    assert y in {y} and y != None  # noqa: E711
    with pytest.raises(IndexError, match="size 5"):
        y[5]


def test_what_would_act_on_a_dropped_copy_is_refused():
    y = Events.from_dense(torch.ones(SHAPE, requires_grad=True))
    for attempt in (lambda: y.mul_(2), lambda: y.retain_grad(), lambda: y.grad, lambda: torch.relu_(y)):
        with pytest.raises((AttributeError, TypeError), match="to_dense"):
            attempt()
    with pytest.raises(AttributeError, match="no attribute 'spikes'"):
        _ = y.spikes


def test_half_precision_counts_do_not_stall():
    y = Events.from_dense(torch.ones(1000, 1, 2)).bfloat16()
    assert y.sum(0).tolist() == [[1000, 1000]] and y.mean(0).tolist() == [[1, 1]]


@pytest.mark.parametrize("expression", ["y.mean()", "y.mean(0)", "torch.sum(y, 2)", "y[-1]", "y + y * 2"])
def test_no_dense_sequence_is_built(expression):
    y = Events.from_dense(torch.rand(100, 4, 5000) < 0.001)
    with torch.profiler.profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        assert eval(expression, globals(), {"y": y}).size() is not None
    assert 0 < max(event.nbytes() for event in record.profiler.kineto_results.events()) < y.numel() / 10


@pytest.mark.parametrize("name", ["ce_rate_loss", "ce_count_loss", "mse_count_loss"])
def test_the_losses_of_snntorch(name):
    loss = getattr(pytest.importorskip("snntorch.functional"), name)()
    layer, labels = ff.nn.LIF(6, 4), torch.tensor([0, 3, 1])
    y, _ = layer(torch.rand(20, 3, 6) < 0.4)
    losses = [loss(each, labels) for each in (y, y.to_dense())]
    torch.testing.assert_close(*losses)
    gradients = [torch.autograd.grad(each, layer.input_weight, retain_graph=True) for each in losses]
    assert gradients[0][0].any()
    torch.testing.assert_close(*gradients)


def test_a_function_that_cannot_see_them_says_so(recwarn):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.transpose(0, 1) * 2)

    y = Events.from_dense(torch.ones(SHAPE, requires_grad=True))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            y.transpose(0, 1)
    assert not recwarn
    with pytest.warns(UserWarning, match="no gradient"):
        Doubled.apply(y)
