"""Runs the two passes over a map, with the arithmetic of the batch norm between their sweeps."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fewfire.engine.call import Norm
from fewfire.engine.cpu.bands import layout as own
from fewfire.engine.cpu.bands.grid import Grid
from fewfire.engine.cpu.bands.layout import Plan, backward_layout, forward_layout
from fewfire.engine.cpu.passes import given
from fewfire.engine.cpu.passes import stack as names
from fewfire.engine.cpu.products import conv
from fewfire.engine.cpu.products.link import gradient_of
from fewfire.engine.cpu.runtime.memory import Name
from fewfire.engine.cpu.runtime.workspace import Workspace
from fewfire.engine.tracing import Slot
from fewfire.events import Events, from_lists, lists

NORM_WEIGHT, NORM_BIAS, STATISTICS = "norm weight", "norm bias", "statistics"


class Settings(NamedTuple):
    """All of a call that autograd does not follow."""

    plan: Plan
    scalars: list[float]
    norm: Norm | None


def forward(settings: Settings, tensors: Mapping[Name, Tensor]) -> dict[Name, Tensor]:
    plan, lengths = settings.plan, tensors.get(names.LENGTHS)
    layout, geometry = forward_layout(plan), plan.geometry
    with Workspace(layout.memory, {**tensors, **geometry.tables}) as space:
        results = space.results
        _bind_inputs(space, settings, tensors)
        for name, tensor in results.items():
            if name == names.OUT_OFFSETS or (isinstance(name, Slot) and lengths is not None):
                tensor.zero_()
        scale, shift = torch.ones(geometry.pitch, dtype=torch.float32, device="cpu"), None
        if layout.sums is not None:
            assert settings.norm is not None
            space.launch(layout.sums)
            sums = _real(results[own.SUMS], layout.grid)
            results[STATISTICS] = mean, inverse = _statistics(sums, settings.norm, plan, layout.grid, lengths)
            scale = tensors[NORM_WEIGHT] * inverse
            shift = tensors[NORM_BIAS] - mean * scale
        _bind_factors(space, layout.grid, scale, shift)
        space.launch(layout.steps)
        if layout.listing is not None:
            entries = int(results[names.OUT_OFFSETS].cumsum_(0)[-1])
            space.make(names.OUT_INDICES, (entries,), torch.int32)
            space.make(names.OUT_VALUES, (entries,))
            space.launch(layout.listing)
    return {name: tensor for name, tensor in results.items() if name not in (own.SUMS, Slot("emit"))}


def backward(
    settings: Settings,
    saved: Mapping[Name, Tensor],
    gradients: Mapping[Name, Tensor],
    wanted: tuple[Name, ...],
) -> dict[Name, Tensor]:
    """As `passes.backward`. The gradient of a param has a row for each sample or tile."""
    plan, lengths = settings.plan, saved.get(names.LENGTHS)
    incoming = {gradient_of(name): gradient for name, gradient in gradients.items()}
    layout, geometry, found = backward_layout(plan, tuple(incoming), wanted), plan.geometry, {}
    with Workspace(layout.memory, {**saved, **incoming, **geometry.tables}) as space:
        x = _bind_inputs(space, settings, saved)
        if (values := gradients.get(names.OUT_VALUES)) is not None:
            shape = plan.steps, plan.batch, math.prod(plan.pooled_shape)
            y = from_lists(saved[names.OUT_OFFSETS], saved[names.OUT_INDICES], values, shape)
            _lines(y, plan.pooled_shape, lengths, values).bind(space, own.INCOMING)
        if names.VALUES in wanted:
            listed = _lines(x, geometry.in_shape, lengths, None)
            listed.bind(space, own.LISTED)
        if layout.sums is None:
            _bind_factors(space, layout.grid, None, None, None, None)
        else:
            (mean, inverse), count = saved[STATISTICS], _count(plan, layout.grid, lengths).sum()
            _bind_factors(space, layout.grid, mean, None, None, None)
            space.launch(layout.sums)
            total, products = _real(space.results[own.SUMS], layout.grid).sum(0)
            found = {NORM_WEIGHT: (products * inverse).float(), NORM_BIAS: total.float()}
            scale = saved[NORM_WEIGHT] * inverse
            slope = -scale * inverse.square() * products / count
            _bind_factors(space, layout.grid, mean, scale, slope, -scale * total / count - slope * mean)
        if (parts := space.results.get(gradient_of(own.WEIGHT))) is not None:
            parts.zero_()
        for space.numbers[own.FIRST_BAND] in range(layout.apart):
            space.launch(layout.steps)
    if parts is not None:
        found[own.WEIGHT] = geometry.unpack(parts.sum(0)).view(saved[own.WEIGHT].shape)
    if names.VALUES in wanted:
        found[names.VALUES] = conv.in_order_of_events(x, geometry.in_shape, lengths, listed)
    return space.results | {gradient_of(name): gradient for name, gradient in found.items()}


def _bind_inputs(space: Workspace, settings: Settings, tensors: Mapping[Name, Tensor]) -> Events:
    plan, geometry, weight = settings.plan, settings.plan.geometry, tensors[own.WEIGHT]
    space.bind_floats(names.SCALARS, settings.scalars)
    width = plan.program.gates * math.prod(geometry.out_shape)
    space.bind(own.WEIGHT, weight, plan.connection.parameters(width)["weight"])  # Only to check it.
    space.bind(own.PACKED, geometry.pack(weight), (geometry.floats,))
    parts = tensors[names.OFFSETS], tensors[names.INDICES], tensors[names.VALUES]
    x = from_lists(*parts, (plan.steps, plan.batch, plan.connection.sources))
    _lines(x, geometry.in_shape, tensors.get(names.LENGTHS), parts[2], only_nonzeros=True).bind(
        space, own.NONZEROS
    )
    return x


def _lines(
    x: Events,
    shape: tuple[int, ...],
    lengths: Tensor | None,
    values: Tensor | None,
    only_nonzeros: bool = False,
) -> conv.Regrouped:
    if (found := conv.lines_of(x, shape, lengths, values, only_nonzeros)) is None:
        raise given.damage(*lists(x)[:2], x.shape[2])
    return found


def _bind_factors(space: Workspace, grid: Grid, *rows: Tensor | None) -> None:
    """Each row has a number for each real channel, or else for each padded one. None is zeros."""
    factors = torch.zeros(len(rows), grid.gates, grid.padded, dtype=torch.float32, device="cpu")
    for target, row in zip(factors, rows, strict=True):
        if row is not None:
            target[:, : len(row) // grid.gates] = row.view(grid.gates, -1)
    space.bind(own.FACTORS, factors, tuple(factors.shape))


def _real(sums: Tensor, grid: Grid) -> Tensor:
    """Without the padded channels, in float64."""
    return sums.unflatten(-1, (grid.gates, grid.padded))[..., : grid.channels].flatten(-2).double()


def _count(plan: Plan, grid: Grid, lengths: Tensor | None) -> Tensor:
    """`[B, bands, 1]`: the values that each tile has in each channel."""
    steps = torch.full((plan.batch,), plan.steps, device="cpu") if lengths is None else lengths
    lines = (grid.height - torch.arange(0, grid.height, grid.lines, device="cpu")).clamp(max=grid.lines)
    return (steps[:, None] * lines * grid.width)[..., None].double()


def _statistics(sums: Tensor, norm: Norm, plan: Plan, grid: Grid, lengths: Tensor | None) -> Tensor:
    """The mean and the inverse deviation, from the sums of the tiles. Updates the running statistics."""
    (pivots, totals, squares), counts = sums.unbind(2), _count(plan, grid, lengths)
    count = float(counts.sum())
    mean = (pivots * counts + totals).sum((0, 1)) / count
    shifts = pivots - mean
    variance = ((squares + shifts * (2 * totals + shifts * counts)).sum((0, 1)) / count).clamp(min=0)
    # Like torch's norm, this hides the change from autograd, which may have saved these in another call.
    norm.running_mean.data.lerp_(mean.to(norm.running_mean), norm.momentum)
    norm.running_var.data.lerp_((variance * count / (count - 1)).to(norm.running_var), norm.momentum)
    return torch.stack([mean, (variance + norm.eps).rsqrt()])
