"""One sample's event lists as NumPy arrays, which cost less to handle than tensors."""

from typing import NamedTuple

import numpy as np
import torch

from fewfire.events import Events, from_lists, lists


class Sparse(NamedTuple):
    """Step t owns entries `offsets[t]` to `offsets[t + 1]`, in rising order of unit."""

    offsets: np.ndarray
    units: np.ndarray
    values: np.ndarray

    @staticmethod
    def of(events: Events) -> "Sparse":
        return Sparse(*(tensor.numpy(force=True) for tensor in lists(events)))

    @property
    def steps(self) -> int:
        return len(self.offsets) - 1

    def events(self, size: int, batch: int = 1) -> Events:
        """The rows as `[steps / batch, batch, size]`. Counts take torch's default type."""
        dtype = self.values.dtype if self.values.dtype.kind == "f" else float_type()
        values = torch.from_numpy(self.values.astype(dtype))  # A copy, since a store's arrays are read-only.
        offsets, units = self.offsets.astype(np.int64), self.units.astype(np.int32)
        shape = (self.steps // batch, batch, size)
        return from_lists(torch.from_numpy(offsets), torch.from_numpy(units), values, shape)


def float_type() -> type:
    return np.float64 if torch.get_default_dtype() == torch.float64 else np.float32
