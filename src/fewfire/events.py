"""`Events`, the one sparse value that every layer reads and writes."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewfire._binning import bin_events
from fewfire._eager import eager
from fewfire._tensor_like import TensorLike
from fewfire._torch import in_custom_forward, pytree, under_func_transform

Dims = int | Sequence[int] | None


class Lists(NamedTuple):
    """The storage of `Events`, for this package only.

    Row `t * B + b` owns entries `offsets[row]` to `offsets[row + 1]`, in rising order of index.
    """

    offsets: Tensor  # int64, [T * B + 1]
    indices: Tensor  # int32, [entries]
    values: Tensor  # floating point, [entries]

    def rows(self) -> Tensor:
        """The row of each entry."""
        return torch.repeat_interleave(self.offsets.diff(), output_size=len(self.indices))


@dataclass(frozen=True, eq=False, repr=False)
class Events(TensorLike):
    """A `[T, B, N]` sequence, stored as a list of (index, value) for each step and sample.

    T counts the steps, B the samples and N the units. Values take part in autograd. An entry of value 0 is
    listed in order to receive a gradient, so no operation prunes one. Make events with `from_dense` or
    `from_times`.

    They can be used as a tensor, with the value and gradient of `to_dense()`. Sums of events, scaling,
    joining, reversing and spans of time give `Events` again. `sum` and `mean` read the lists, and every other
    operation is dense.

    Attributes:
        shape: `[T, B, N]`, as a `torch.Size`.

    Example:
        >>> x = ff.Events.from_dense(torch.tensor([[[0, 1, 0]], [[0, 0, 2]]]))
        >>> x
        Events(shape=[2, 1, 3], listed=2, dtype=torch.float32)
        >>> (x + x)[1:].to_dense()
        tensor([[[0., 0., 4.]]])
        >>> x.sum(0), x.mean()
        (tensor([[0., 1., 2.]]), tensor(0.5000))
        >>> x.detach().to(torch.float64).dtype
        torch.float64
    """

    _lists: Lists
    shape: torch.Size

    @staticmethod
    @eager
    def from_dense(dense: Tensor) -> Events:
        """Lists the non-zeros of a tensor, or all of it if it requires grad.

        Args:
            dense: A `[T, B, N]` tensor. Booleans and integers become torch's default type of float.

        Returns:
            Events of the same shape, through which gradients flow back to `dense`.
        """
        if not isinstance(dense, Tensor):
            raise TypeError(f"expected a real tensor, got {type(dense).__name__}")
        if dense.is_complex() or dense.layout != torch.strided:
            raise TypeError(f"expected a real tensor that is dense, got {dense.dtype} in {dense.layout}")
        if dense.dim() != 3:
            raise ValueError(f"expected a tensor of shape [steps, batch, units], got {list(dense.shape)}")
        if dense.dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch cannot index these.
            dense = dense.to(torch.get_default_dtype())
        listed = torch.ones_like(dense, dtype=torch.bool) if dense.requires_grad else dense != 0
        events = from_mask(dense, listed)
        return events if dense.is_floating_point() else events.to(torch.get_default_dtype())

    @staticmethod
    def from_times(
        times: Any, units: Any, size: int, dt: float, t0: float = 0, steps: int | None = None
    ) -> Events:
        """Counts the events of one recording into steps.

        An event falls in step `floor((time - t0) / dt)`. Integer ticks are binned exactly, and a float that
        rounding left just short of an edge counts as on it. Events before `t0` or after the last step are
        cropped, with a warning that counts them.

        Args:
            times: The time of each event, in any order, as seconds or as integer ticks.
            units: The unit of each event, from 0 to `size - 1`.
            size: The number of units.
            dt: The length of a step, in the unit of the times.
            t0: The time at which step 0 begins.
            steps: The length of the sequence. By default the last event ends it.

        Returns:
            Events of the shape `[T, 1, size]`, whose values are counts.

        Example:
            >>> ff.Events.from_times([0.001, 0.012, 0.012], [0, 1, 1], size=2, dt=0.01).to_dense()[:, 0]
            tensor([[1., 0.],
                    [0., 2.]])
        """
        offsets, indices, counts = map(torch.from_numpy, bin_events(times, units, size, dt, t0, steps))
        return from_lists(offsets, indices, counts.to(torch.get_default_dtype()), (len(offsets) - 1, 1, size))

    @staticmethod
    @eager
    def cat(parts: Sequence[Events], dim: int = 0) -> Events:
        """Joins events, as `torch.cat` does.

        Args:
            parts: Events whose shapes differ only in `dim`.
            dim: The axis to join along, which is time (0), the batch (1) or the units (2).

        Returns:
            The joined events.

        Example:
            >>> x = ff.Events.from_dense(torch.ones(5, 1, 8))
            >>> ff.Events.cat([x, x], dim=1).shape
            torch.Size([5, 2, 8])
        """
        if dim not in range(-3, 3) or not parts:
            raise ValueError(f"expected at least one part and dim 0, 1 or 2, got {len(parts)} and dim={dim}")
        dim %= 3
        if not all(isinstance(part, Events) for part in parts):
            raise TypeError(f"expected Events to join, got {[type(part).__name__ for part in parts]}")
        shapes = [list(part.shape) for part in parts]
        if len({(*shape[:dim], *shape[dim + 1 :]) for shape in shapes}) > 1:
            raise ValueError(f"expected shapes that differ only in dimension {dim}, got {shapes}")
        if len(parts) == 1:
            return parts[0]
        shape = list(shapes[0])
        shape[dim] = sum(each[dim] for each in shapes)
        if dim == 2:
            if shape[2] >= 2**31:
                raise ValueError(f"expected fewer than 2**31 units in all, got {shape[2]:,}")
            return _side_by_side(parts, shape)
        counts = [part._lists.offsets.diff() for part in parts]
        joined = from_lists(
            offsets_of(torch.cat(counts)),
            torch.cat([part._lists.indices for part in parts]),
            torch.cat([part._lists.values for part in parts]),
            shape,
        )
        if dim == 0:
            return joined
        rows = torch.arange(shape[0] * shape[1], device=joined.device).split([len(each) for each in counts])
        return take_rows(joined, torch.cat([r.view(s[:2]) for r, s in zip(rows, shapes, strict=True)], dim=1))

    @property
    def dtype(self) -> torch.dtype:
        """The type of the values, which is always one of floats."""
        return self._lists.values.dtype

    @property
    def device(self) -> torch.device:
        """The device that holds the lists."""
        return self._lists.values.device

    @property
    def requires_grad(self) -> bool:
        """Whether the values take part in autograd."""
        return self._lists.values.requires_grad

    @property
    def grad_fn(self) -> Any:
        return self._lists.values.grad_fn

    @property
    def data(self) -> Events:
        return self.detach()

    def _outline(self) -> Tensor:
        return self._lists.values.new_empty(()).expand(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"Events(shape={list(self.shape)}, listed={len(self._lists.indices)}, dtype={self.dtype})"

    @eager
    def __getitem__(self, key: Any) -> Any:
        """`x[t0:t1]`, which shares memory with `x`, and `x[t0:t1, b0:b1]` are events. The rest is dense."""
        keys = list(key) if isinstance(key, tuple) else [key]
        spans = []  # Narrowing time and the batch first spares making all of the sequence dense.
        for axis, (index, size) in enumerate(zip(keys, self.shape[:2], strict=False)):
            if isinstance(index, slice) and index.step in (None, 1):
                spans.append(range(size)[index])
                keys[axis] = slice(None)
            elif isinstance(index, numbers.Integral) and not isinstance(index, bool):
                if not -size <= int(index) < size:
                    raise IndexError(f"index {index} is out of bounds for dimension {axis} with size {size}")
                spans.append(range(size)[int(index) % size :][:1])
                keys[axis] = 0
            else:
                break
        part = self._span(*spans) if spans else self
        if len(keys) == len(spans) and all(isinstance(index, slice) for index in keys):
            return part
        return part.to_dense()[tuple(keys) if isinstance(key, tuple) else keys[0]]

    def _span(self, steps: range, samples: range | None = None) -> Events:
        _, batch, units = self.shape
        offsets = self._lists.offsets[steps.start * batch : (steps.start + len(steps)) * batch + 1]
        entries = slice(int(offsets[0]), int(offsets[-1]))
        part = from_lists(
            offsets - entries.start,
            self._lists.indices[entries],
            self._lists.values[entries],
            (len(steps), batch, units),
        )
        if samples is None:
            return part
        rows = torch.arange(len(steps) * batch, device=self.device).view(len(steps), batch)
        return take_rows(part, rows[:, samples.start : samples.start + len(samples)])

    @eager
    def reverse(self, lengths: Tensor | Sequence[int] | None = None) -> Events:
        """Turns the events backwards in time, at the cost of the lists. It is differentiable.

        Args:
            lengths: With these, `[B]`, each sample is reversed within its own length and its padding stays in
                place. Without them this is `x.flip(0)`.

        Returns:
            Events of the same shape.

        Example:
            >>> x = ff.Events.from_dense(torch.tensor([1, 2, 0]).view(3, 1, 1))
            >>> x.reverse([2]).to_dense().flatten()
            tensor([2., 1., 0.])
        """
        if lengths is not None:
            (steps, batch, _), lengths = self.shape, torch.as_tensor(lengths, device=self.device)
            is_whole = not (
                lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool
            )
            if lengths.shape != (batch,) or (batch and not is_whole):
                raise ValueError(
                    f"expected lengths to be {batch} integers, got {list(lengths.shape)} of {lengths.dtype}"
                )
            if len(wrong := (lengths := lengths.long())[(lengths < 0) | (lengths > steps)]):
                raise ValueError(f"expected lengths from 0 to the {steps} steps, got {int(wrong[0])}")
        return reversed_in_time(self, lengths)

    @eager
    def to_dense(self) -> Tensor:
        """Builds the dense sequence, anew at each call. It is differentiable.

        Returns:
            A `[T, B, N]` tensor.
        """
        return self._sum_into([0, 1, 2])

    @eager
    def sum(
        self, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None, **numpy_names: Any
    ) -> Tensor:
        """Equals `to_dense().sum(...)`, at the cost of the lists. It is differentiable.

        Args:
            dim: The axis or axes to sum over. The default is all of them.
            keepdim: Whether those axes stay, with a size of 1.
            dtype: The type of the result.
            **numpy_names: `axis` and `keepdims`, which are NumPy's names for the first two.

        Returns:
            A dense tensor of the other axes.
        """
        dim, keepdim = numpy_names.pop("axis", dim), numpy_names.pop("keepdims", keepdim)
        if numpy_names or not (dtype or self.dtype).is_floating_point:
            return torch.sum(self.to_dense(), dim, keepdim, dtype=dtype, **numpy_names)
        dims = list(dim) if isinstance(dim, Sequence) else [] if dim is None else [dim]
        if any(not -3 <= d < 3 for d in dims):
            raise IndexError(f"expected dimensions from -3 to 2, got {dim}")
        kept = sorted({0, 1, 2} - {d % 3 for d in dims}) if dims else []
        # Entries are added one by one, and in half precision a count would stall at 256 or 2,048.
        wide = self.to(torch.promote_types(dtype or self.dtype, torch.float32))
        total = (wide._sum_into(kept) if kept else wide._lists.values.sum()).to(dtype or self.dtype)
        return total.view([n if d in kept else 1 for d, n in enumerate(self.shape)]) if keepdim else total

    @eager
    def mean(self, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Tensor:
        """Equals `to_dense().mean(...)`, at the cost of the lists. It is differentiable.

        Args:
            *args: `dim` and `keepdim`, as in `sum`.
            dtype: The type of the result.
            **kwargs: The same by name.

        Returns:
            A dense tensor of the other axes.
        """
        total = self.sum(*args, dtype=torch.promote_types(dtype or self.dtype, torch.float32), **kwargs)
        return total.div_(self.shape.numel() // max(total.numel(), 1)).to(dtype or self.dtype)

    def _sum_into(self, kept: list[int]) -> Tensor:
        _, batch, units = self.shape
        _, indices, values = self._lists
        if values.requires_grad and in_custom_forward():
            warnings.warn(
                "an autograd.Function follows only arguments that are tensors, so these Events get no "
                "gradient from it; pass it x.to_dense(), or x.detach() if no gradient is meant",
                stacklevel=4,
            )
        if kept == [2]:
            place = indices.long()
        else:
            place = self._lists.rows()
            if kept[:2] != [0, 1]:
                place = place // batch if kept[0] == 0 else place % batch
            if kept[-1] == 2:
                place = place * units + indices
        shape = [self.shape[d] for d in kept]
        return values.new_zeros(math.prod(shape)).scatter_add_(0, place, values).view(shape)

    @eager
    def detach(self) -> Events:
        """Cuts the events off from autograd.

        Returns:
            Events that share their memory with these.
        """
        return with_values(self, self._lists.values.detach())

    @eager
    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Moves the events to another device or type.

        Args:
            *args: A device, a type or both, as in `Tensor.to`.
            **kwargs: The same by name, and `non_blocking`.

        Returns:
            Events. They hold floats, so any other type gives a dense tensor.
        """
        values = self._lists.values.to(*args, **kwargs)
        if not values.is_floating_point():
            return self.to_dense().to(*args, **kwargs)
        return _moved(self, values, kwargs.get("non_blocking", False))

    def pin_memory(self) -> Events:
        return Events(Lists(*(tensor.pin_memory() for tensor in self._lists)), self.shape)


# The rest is for this package only.


def lists(events: Events) -> Lists:
    return events._lists


def as_dense(x: Events | Tensor) -> Tensor:
    """A tensor's own `to_dense` would do, but in torch 2.16 it fails under `torch.func`."""
    return x.to_dense() if isinstance(x, Events) else x


def from_lists(offsets: Tensor, indices: Tensor, values: Tensor, shape: Sequence[int]) -> Events:
    """Trusts its arguments; a native backend checks them before it reads them."""
    return Events(Lists(offsets, indices, values), torch.Size(shape))


def from_mask(dense: Tensor, listed: Tensor) -> Events:
    if under_func_transform():  # Under vmap no size may depend on the data, so every unit is listed.
        steps, batch, units = dense.shape
        offsets = torch.arange(steps * batch + 1, device=dense.device) * units
        indices = torch.arange(units, dtype=torch.int32, device=dense.device).repeat(steps * batch)
        return from_lists(offsets, indices, dense.where(listed, dense.new_zeros(())).flatten(), dense.shape)
    rows, indices = listed.flatten(0, 1).nonzero(as_tuple=True)
    counts = torch.bincount(rows, minlength=dense.shape[0] * dense.shape[1])
    values = dense.flatten().index_select(0, rows * dense.shape[2] + indices)
    return from_lists(offsets_of(counts), indices.int(), values, dense.shape)


def with_values(events: Events, values: Tensor) -> Events:
    return Events(events._lists._replace(values=values), events.shape)


def take_rows(events: Events, rows: Tensor) -> Events:
    """The events whose step t and sample b are the row `rows[t, b]` of these."""
    old = events._lists
    starts = old.offsets[rows.flatten()]
    counts = old.offsets[rows.flatten() + 1] - starts
    offsets = offsets_of(counts)
    entries = torch.repeat_interleave(starts - offsets[:-1], counts)
    entries += torch.arange(len(entries), device=events.device)
    indices, values = old.indices.index_select(0, entries), old.values.index_select(0, entries)
    return from_lists(offsets, indices, values, (*rows.shape, events.shape[2]))


def reversed_in_time(x: Any, lengths: Tensor | None) -> Any:
    """Reverses each sample of a tensor or of events within its length. Trusts the lengths."""
    if lengths is None and isinstance(x, Tensor):
        return x.flip(0)
    batch, steps = x.shape[1], torch.arange(len(x), device=x.device)[:, None]
    ends = len(x) if lengths is None else lengths
    source = torch.where(steps < ends, ends - 1 - steps, steps)
    if isinstance(x, Events):
        return take_rows(x, source * batch + torch.arange(batch, device=x.device))
    return x.gather(0, source[..., None].expand_as(x))


def split_steps(events: Events, steps: int) -> list[Events]:
    """As `Tensor.split`. Slicing would cost each part a gradient of the whole's size."""
    detached = events.detach()
    parts = [detached[start : start + steps] for start in range(0, len(events), steps)]
    values = events._lists.values.split([len(part._lists.values) for part in parts])
    return list(map(with_values, parts, values))


def offsets_of(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


# The operations that keep events sparse. Each has the arguments of its namesake in torch.


def _moved(events: Events, values: Tensor, non_blocking: bool = False) -> Events:
    offsets, indices = (part.to(values.device, non_blocking=non_blocking) for part in events._lists[:2])
    return from_lists(offsets, indices, values, events.shape)


def _side_by_side(parts: Sequence[Events], shape: Sequence[int]) -> Events:
    """Each row's lists follow one another, and so are in order without a sort."""
    firsts = itertools.accumulate((part.shape[2] for part in parts), initial=0)
    moved = [
        from_lists(offsets, indices + first, values, shape)
        for (offsets, indices, values), first in zip(map(lists, parts), firsts, strict=False)
    ]
    count = shape[0] * shape[1]
    rows = torch.arange(len(parts) * count, device=parts[0].device).view(len(parts), count)
    offsets, indices, values = lists(take_rows(Events.cat(moved), rows.T))
    return from_lists(offsets[:: len(parts)].contiguous(), indices, values, shape)


# The offsets and indices of a sum, and the place in it of each entry of its parts.
Union = tuple[Tensor, Tensor, Tensor]
# The engine lies above this module, and enters here, by type of device, how it merges two long lists.
UNIONS: dict[str, Callable[[Events, Events], Union]] = {}
_LONG_LIST = 4096  # Entries. Sorting fewer takes no longer than calling a kernel.


def _merged(parts: Sequence[Events]) -> Events:
    """The sum of two parts of one shape. It lists what either lists."""
    values = torch.cat([part._lists.values for part in parts])
    if len(values) >= _LONG_LIST and values.device.type in UNIONS and not under_func_transform():
        offsets, indices, places = UNIONS[values.device.type](*parts)
    else:
        offsets, indices, places = _sorted_union(parts)
    summed = values.new_zeros(len(indices)).index_add(0, places, values)
    return from_lists(offsets, indices, summed, parts[0].shape)


def _sorted_union(parts: Sequence[Events]) -> Union:
    shape = parts[0].shape
    units = max(shape[2], 1)
    places = [part._lists.rows() * units + part._lists.indices for part in parts]
    listed, entries = torch.cat(places).unique(return_inverse=True)
    counts = torch.bincount(listed // units, minlength=shape[0] * shape[1])
    return offsets_of(counts), (listed % units).int(), entries


def _add(input: Any, other: Any, *, alpha: Any = 1, sign: int = 1, **rest: Any) -> Any:
    if rest or not isinstance(alpha, numbers.Real) or not math.isfinite(alpha):
        return NotImplemented
    if type(input) is int and input == 0 and alpha * sign == 1:  # Python's `sum` starts from 0.
        return other
    if not (isinstance(input, Events) and isinstance(other, Events) and input.shape == other.shape):
        return NotImplemented
    if alpha * sign != 1:
        other = with_values(other, other._lists.values * float(alpha) * sign)
    return _merged([input, other])


def _scaled(events: Any, factor: Any, operation: Any) -> Any:
    """Stays sparse where the factor leaves zeros as they are, and does not broadcast the events."""
    if not isinstance(events, Events) or not isinstance(factor, numbers.Real | Tensor):
        return NotImplemented
    _, indices, values = events._lists
    zeros = operation(values.new_zeros(()), factor)
    sizes = zip(reversed(zeros.shape), reversed(events.shape), strict=False)
    fits = zeros.dim() <= 3 and all(size in (1, own) for size, own in sizes)
    if not fits or zeros.is_complex() or under_func_transform() or zeros.isnan().any():
        return NotImplemented
    if isinstance(factor, Tensor) and factor.dim():
        rows, batch = events._lists.rows(), max(events.shape[1], 1)
        place = zip((rows // batch, rows % batch, indices)[-factor.dim() :], factor.shape, strict=True)
        factor = factor[tuple(index % max(size, 1) for index, size in place)]
    return with_values(events, operation(values, factor))


def _multiply(input: Any, other: Any, **rest: Any) -> Any:
    events, factor = (input, other) if isinstance(input, Events) else (other, input)
    return NotImplemented if rest else _scaled(events, factor, torch.mul)


def _divide(input: Any, other: Any, **rest: Any) -> Any:
    return NotImplemented if rest else _scaled(input, other, torch.div)


def _join(tensors: Any, dim: int = 0, **rest: Any) -> Any:
    dim = rest.pop("axis", dim)
    if rest or not all(isinstance(part, Events) for part in tensors):
        return NotImplemented
    return Events.cat(tensors, dim)


def _flip(input: Any, *axes: Any, dims: Any = None) -> Any:
    given = axes if dims is None else (dims,)
    is_time = given in [(form,) for axis in (0, -3) for form in (axis, (axis,), [axis])]
    return reversed_in_time(input, None) if is_time else NotImplemented


def _of_values(name: str) -> Any:
    """For an operation that acts on each value alone, and maps 0 to 0."""

    def operation(input: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(input, Events) or "out" in kwargs:
            return NotImplemented
        return _moved(input, getattr(input._lists.values, name)(*args, **kwargs))

    return operation


Events._SPARSE = {
    "add": _add,
    "sub": functools.partial(_add, sign=-1),
    "mul": _multiply,
    "div": _divide,
    "cat": _join,
    "flip": _flip,
    "sum": lambda input, *args, **kwargs: input.sum(*args, **kwargs),
    "mean": lambda input, *args, **kwargs: input.mean(*args, **kwargs),
    **{name: _of_values(name) for name in ("neg", "clone", "contiguous", "detach", "cpu", "cuda")},
    **{name: _of_values(name) for name in ("float", "double", "half", "bfloat16")},
}

torch.serialization.add_safe_globals([Events, Lists])
pytree.register_pytree_node(
    Events,
    lambda events: (list(events._lists), tuple(events.shape)),
    lambda leaves, shape: Events(Lists(*leaves), torch.Size(shape)),
    serialized_type_name="fewfire.Events",
    flatten_with_keys_fn=lambda events: (
        [(pytree.SequenceKey(i), leaf) for i, leaf in enumerate(events._lists)],
        tuple(events.shape),
    ),
)
