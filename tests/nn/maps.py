"""Layers with convolutions, delays and norms as float64 loops that share no code with the engine."""

import copy
import itertools
import math

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import fewfire as ff
from fewfire.connections import Conv1d, Conv2d, Delays


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, d, surrogate):
        ctx.slope = surrogate(d)
        return (d > 0).to(d.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope, None


def on_a_grid(model, steps=32):
    """Sums of such weights are exact in float32, so that no rounding flips a spike."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("_weight", "_delay")):
                grid = 4 if name.endswith("_delay") else steps
                parameter.copy_((parameter * grid).round() / grid)
            elif name.endswith(("bias", "norm.weight")):
                parameter.add_(torch.randint(-4, 5, parameter.shape) / 16 + 1 / 4096)
    return model


def events(steps, batch, units, share=0.2, listed=0.2, graded=False):
    """Also a leaf with their values, of which some are listed zeros, and the mask of what is listed."""
    dense = (torch.rand(steps, batch, units) < share).float()
    if graded:
        dense *= torch.randint(-4, 5, dense.shape) / 2
    mask = (dense != 0) | (torch.rand(dense.shape) < listed)
    return ff.events.from_mask(dense.requires_grad_(), mask), dense, mask


def delayed(history, weight, delay, longest, spread):
    """The currents of the last step of `history`, straight from the definition."""
    delay = delay if delay.dim() == 2 else delay[:, None].expand_as(weight)
    delay = delay.where((delay >= 0) & (delay <= longest), delay.detach().clamp(0, longest))
    if spread:
        shares = [(1 + spread - (k - delay).abs()).clamp(min=0) for k in range(longest + 1)]
        shares = [share / sum(shares) for share in shares]
    else:
        whole = delay.detach().floor().clamp(max=longest - 1)
        shares = [
            (whole == k) * (1 - delay + whole) + (whole == k - 1) * (delay - whole)
            for k in range(longest + 1)
        ]
    return sum(x @ (weight * share) for x, share in zip(reversed(history), shares, strict=False))


def currents(layer, role, history):
    connection, weight, x = (
        getattr(layer, f"{role}_connection"),
        getattr(layer, f"{role}_weight"),
        history[-1],
    )
    if isinstance(connection, Delays):
        delay, spread = getattr(layer, f"{role}_delay"), float(getattr(layer, f"{role}_spread"))
        return delayed(history, weight, delay, connection.longest, spread)
    if isinstance(connection, Conv1d | Conv2d):
        convolve = functional.conv2d if isinstance(connection, Conv2d) else functional.conv1d
        padding = "same" if any(connection.overhang) else connection.padding
        options = connection.stride, padding, connection.dilation, connection.groups
        return convolve(x.view(len(x), *connection.shape), weight, None, *options).flatten(1)
    return x @ weight


def normalised(layer, drive, live):
    norm, maps = layer.norm, drive.unflatten(2, (layer.norm.num_features, -1))
    arguments = norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.training, norm.momentum
    out = torch.zeros_like(maps)
    out[live] = functional.batch_norm(maps[live], *arguments, norm.eps)
    norm.num_batches_tracked += norm.training
    return out.flatten(2)


def run_layer(layer, x, live):
    """The output of a LIF, an EGRU or a readout at each step, and its last potential."""
    positions, steps = math.prod(layer.out_shape[1:]), list(x.where(live[..., None], 0))
    drive = torch.stack([currents(layer, "input", steps[: t + 1]) for t in range(len(x))])
    drive = drive if layer.norm is None else normalised(layer, drive, live)
    drive = drive if layer.bias is None else drive + layer.bias.repeat_interleave(positions)
    p = {
        name: value.repeat_interleave(layer.out_features // len(value)) if torch.is_tensor(value) else value
        for name, value in layer.constants().items()
    }
    u, sent = x.new_zeros(x.shape[1], layer.out_features), [x.new_zeros(x.shape[1], layer.out_features)]
    for current, running in zip(drive, live[..., None], strict=True):
        fed_back = (
            torch.zeros_like(current)
            if layer.recurrent_weight is None
            else currents(layer, "recurrent", sent)
        )
        if isinstance(layer, ff.nn.Readout):
            y = new = p["beta"] * u + current
        elif isinstance(layer, ff.nn.EGRU):
            (r, z, g), (r_back, z_back, g_back) = current.chunk(3, 1), fed_back.chunk(3, 1)
            keep = (z + z_back).sigmoid()
            new = keep * u + (1 - keep) * (g + (r + r_back).sigmoid() * g_back).tanh()
            fired = Spike.apply(new - p["threshold"], p["surrogate"])
            y, new = fired * new, new - p["threshold"] * fired
        else:
            new = p["beta"] * u + current + fed_back - p["threshold"] * (u > p["threshold"])
            y = Spike.apply(new - p["threshold"], p["surrogate"])
        u = new.where(running, u)
        sent.append(y.where(running, 0))
    return torch.stack(sent[1:]), u


def run(model, x, lengths):
    live, potentials = torch.arange(len(x))[:, None] < lengths, []
    for module in model:
        if isinstance(module, ff.nn.Layer):
            x, u = run_layer(module, x, live)
            potentials.append(u)
        else:
            pool = functional.max_pool2d if isinstance(module, ff.nn.MaxPool2d) else functional.avg_pool2d
            maps = pool(x.reshape(-1, *module.in_shape), module.kernel, module.stride, module.padding)
            x = maps.view(*x.shape[:2], -1)
    return x, potentials


def outcome(model, y, potentials, leaf):
    """The results, the gradients of a loss that weighs each element differently, and the buffers."""
    results = [y.to_dense(), *potentials]
    loss = sum((each * torch.arange(each.numel()).sin().view(each.shape)).sum() for each in results)
    leaves = {"input": leaf, **dict(model.named_parameters())}
    leaves = {name: each for name, each in leaves.items() if each.requires_grad}
    found = dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))
    return found | dict(model.named_buffers()) | {f"result {k}": each for k, each in enumerate(results)}


def potentials_of(state):
    return [each.get("u", each.get("c")) for each in state if each]


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, theirs in expected.items():
        tolerance = 2e-5 * max(float(theirs.detach().abs().max()), 1) if theirs.numel() else 0
        torch.testing.assert_close(
            found[name].double(),
            theirs.double(),
            rtol=0,
            atol=tolerance,
            msg=lambda m, name=name: f"{name}: {m}",
        )


def check_against_loop(model, steps=7, lengths=(7, 0, 4), **activity):
    model, batch = ff.nn.Sequential(*model), len(lengths)
    x, leaf, listed = events(steps, batch, model[0].in_features, **activity)
    twin, double, lengths = (
        copy.deepcopy(model).double(),
        leaf.detach().double().requires_grad_(),
        torch.tensor(lengths),
    )
    expected = outcome(twin, *run(twin, double, lengths), double)
    expected["input"] = expected["input"] * listed
    y, state = model(x, lengths=None if min(lengths) == steps else lengths)
    assert_same(outcome(model, y, potentials_of(state), leaf), expected)
    assert expected["result 0"].any() and expected["input"].any()


def check_pieces(model, cuts=(0, 1, 1, 3, 9), lengths=(9, 0, 5)):
    """A sequence cut at these steps gives the whole's results, state and gradients."""
    model, lengths = ff.nn.Sequential(*model), torch.tensor(lengths)
    x, leaf, listed = events(cuts[-1], len(lengths), model[0].in_features)
    y, state = model(x, lengths=lengths)
    expected, state, parts = outcome(model, y, tree_leaves(state), leaf), None, []
    x = ff.events.from_mask(leaf, listed)
    for start, stop in itertools.pairwise(cuts):
        y, state = model(x[start:stop], state, lengths=(lengths - start).clamp(0, stop - start))
        parts.append(y)
    assert_same(outcome(model, torch.cat(parts), tree_leaves(state), leaf), expected)
