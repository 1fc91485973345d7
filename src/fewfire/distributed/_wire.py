"""Turns tensors, events and plain containers of them into one run of bytes, and back. Nothing is pickled.

A message is two 8-byte sizes (its own and the outline's), a JSON outline, and the arrays that it names.
"""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewfire.events import Events, from_lists, lists

PREFIX = 16
_ALIGNMENT = 16  # The widest element, a complex128, so that each array can be read where it lies.


def encode(value: Any) -> np.ndarray:
    arrays: list[np.ndarray] = []
    outline = json.dumps(_outline(value, arrays), separators=(",", ":")).encode()
    arrays.insert(0, np.frombuffer(outline, np.uint8))
    message = np.zeros(PREFIX + sum(_padded(array.nbytes) for array in arrays), np.uint8)
    message[:PREFIX].view(np.int64)[:] = len(message), len(outline)
    start = PREFIX
    for array in arrays:
        message[start : start + array.nbytes] = array.view(np.uint8)
        start += _padded(array.nbytes)
    return message


def size(message: np.ndarray) -> int:
    """The length of a whole message, from its first `PREFIX` bytes."""
    return int(message[:8].view(np.int64)[0])


def decode(message: np.ndarray) -> Any:
    """Tensors come back on the CPU, as leaves that require grad if the originals did."""
    reader = _Reader(message, PREFIX)
    return reader.value(json.loads(reader.take(int(message[8:PREFIX].view(np.int64)[0])).tobytes()))


def _padded(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def _outline(value: Any, arrays: list[np.ndarray]) -> Any:
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Tensor):
        arrays.append(_bytes(value))
        return ["tensor", _name(value.dtype), value.shape, value.requires_grad]
    if isinstance(value, Events):
        parts = list(_compact(value))
        arrays += parts
        described = [[part.dtype.char, part.nbytes] for part in parts]
        return ["events", _name(value.dtype), value.shape, value.requires_grad, described]
    if type(value) in (list, tuple):
        return [type(value).__name__, *(_outline(item, arrays) for item in value)]
    if isinstance(value, dict):
        return ["dict", *(_outline(item, arrays) for item in value.items())]
    raise TypeError(
        "expected tensors, Events, numbers, strings, or plain tuples, lists and dicts of them to send to "
        f"another rank, got {type(value).__name__}"
    )


def _compact(events: Events) -> Iterator[np.ndarray]:
    """Counts, indices and values, each in the narrowest type that loses nothing."""
    offsets, indices, values = lists(events)
    narrow = np.min_scalar_type(events.shape[2])
    yield np.diff(offsets.cpu().numpy()).astype(narrow)
    yield indices.cpu().numpy().astype(narrow)
    values = values.detach().cpu()
    if values.dtype in (torch.float32, torch.float64):
        spikes = values.numpy() == 1
        if np.array_equal(spikes, values.numpy()):
            yield np.packbits(spikes).view(np.int8)  # Signed bytes mark one bit for each entry.
            return
    yield _bytes(values)


def _bytes(tensor: Tensor) -> np.ndarray:
    flat = tensor.detach().cpu().reshape(-1)
    if flat.stride(0) != 1:  # Not `contiguous`, which lets one element keep any stride.
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy()


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class _Reader:
    def __init__(self, message: np.ndarray, start: int) -> None:
        self._message, self._start = message, start

    def take(self, nbytes: int) -> np.ndarray:
        start, self._start = self._start, self._start + _padded(nbytes)
        return self._message[start : start + nbytes]

    def value(self, outline: Any) -> Any:
        if not isinstance(outline, list):
            return outline
        kind, *fields = outline
        if kind in ("tensor", "events"):
            return getattr(self, kind)(getattr(torch, fields[0]), *fields[1:])
        return {"list": list, "tuple": tuple, "dict": dict}[kind]([self.value(item) for item in fields])

    def tensor(self, dtype: torch.dtype, shape: list[int], requires_grad: bool) -> Tensor:
        tensor = _tensor(self.take(math.prod(shape) * dtype.itemsize), dtype)
        return tensor.view(shape).detach().requires_grad_(requires_grad)

    def events(self, dtype: torch.dtype, shape: list[int], requires_grad: bool, parts: list[Any]) -> Events:
        counts, indices, stored = (self.take(nbytes).view(char) for char, nbytes in parts)
        offsets = np.zeros(len(counts) + 1, np.int64)
        np.cumsum(counts, dtype=np.int64, out=offsets[1:])
        if stored.dtype == np.int8:
            values = torch.from_numpy(np.unpackbits(stored.view(np.uint8), count=len(indices))).to(dtype)
        else:
            values = _tensor(stored, dtype)
        return from_lists(
            torch.from_numpy(offsets),
            torch.from_numpy(indices.astype(np.int32)),
            values.requires_grad_(requires_grad),
            shape,
        )


def _tensor(raw: np.ndarray, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(raw, dtype=dtype) if len(raw) else torch.empty(0, dtype=dtype)
