"""Takes from a chunk's graph the tensors that it has saved, and gives them back for its backward pass."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fewfire._torch import has_storage, version


class Saved(torch.autograd.graph.saved_tensors_hooks):
    """A context manager. Views of the `resident` tensors stay in the graph, as they take no memory."""

    def __init__(self, resident: Iterable[Tensor]) -> None:
        self._tensors: list[Tensor] = []
        self._versions: list[int] = []
        # This object holds the two hooks. If they held it too, only the collector could free its tensors.
        tensors, versions, numbers = self._tensors, self._versions, dict[object, int]()
        storages = {tensor.untyped_storage().data_ptr() for tensor in resident if _is_plain(tensor)}

        def pack(tensor: Tensor) -> Tensor | int:
            if not _is_plain(tensor) or tensor.untyped_storage().data_ptr() in storages:
                return tensor.detach()
            key = (
                tensor.data_ptr(),
                tensor.shape,
                tensor.stride(),
                tensor.dtype,
                tensor.is_conj(),
                tensor.is_neg(),
            )
            if key not in numbers:  # Several operators may save one tensor.
                numbers[key] = len(tensors)
                tensors.append(tensor.detach())
                versions.append(version(tensor))
            return numbers[key]

        super().__init__(pack, lambda packed: tensors[packed] if isinstance(packed, int) else packed)

    def take(self) -> list[Tensor]:
        taken = self._tensors.copy()
        self._tensors.clear()
        if list(map(version, taken)) != self._versions:  # With hooks, autograd leaves this check to us.
            raise RuntimeError(
                "Checkpointed found that an inplace operation modified a tensor that the gradient needs"
            )
        return taken

    def give(self, tensors: list[Tensor]) -> None:
        self._tensors[:] = tensors


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and has_storage(tensor) and not tensor.is_nested
