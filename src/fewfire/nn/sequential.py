"""A stack of layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import BatchNorm1d

from fewfire.events import Events
from fewfire.nn.base import Lengths, SequenceModule, check_backward_hooks


class Sequential(torch.nn.Sequential, SequenceModule):
    """Runs modules in turn. Its state is a tuple with one item for each.

    A plain torch module gets a dense `[T, B, ...]` tensor, must act on each step alone, and has the empty
    tuple for its state. `BatchNorm1d` normalises each unit over all steps and samples.
    """

    @property
    def reduces_time(self) -> bool:
        return any(isinstance(module, SequenceModule) and module.reduces_time for module in self)

    def forward(
        self, x: Events | Tensor, state: Sequence[Any] | None = None, *, lengths: Lengths = None
    ) -> tuple[Any, tuple[Any, ...]]:
        if state is None:
            state = [None] * len(self)
        elif not isinstance(state, tuple | list) or len(state) != len(self):
            got = len(state) if isinstance(state, tuple | list) else type(state).__name__
            raise ValueError(
                f"Sequential expected a tuple of {len(self)} states, one for each module, got {got}"
            )
        states, reduced = [], False
        for module, own in zip(self, state, strict=True):
            if isinstance(module, SequenceModule):
                if reduced:
                    raise ValueError("expected a readout that reduces over time to be the last layer")
                if getattr(module, "batch_first", False):
                    raise ValueError("Sequential expected [steps, batch, units] layers, got batch_first=True")
                x, own = module(x, own, lengths=lengths)
                reduced = module.reduces_time
            else:
                x, own = _on_each_step(module, x.to_dense() if isinstance(x, Events) else x), ()
                if not isinstance(x, Tensor | Events):
                    raise TypeError(
                        f"Sequential expected {type(module).__name__} to return a tensor, got "
                        f"{type(x).__name__}; a module with state must subclass fewfire.nn.SequenceModule"
                    )
            states.append(own)
        check_backward_hooks(self, x)
        return x, tuple(states)


def _on_each_step(module: torch.nn.Module, x: Tensor) -> Any:
    # Given [T, B, N], it would take the samples for its channels, and silently so where B equals N.
    stock_norm = isinstance(module, BatchNorm1d) and type(module).forward is BatchNorm1d.forward
    if stock_norm and x.dim() == 3 and x.shape[2] == module.num_features:
        return module(x.flatten(0, 1)).view_as(x)
    return module(x)
