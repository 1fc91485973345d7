"""A stack of layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import BatchNorm1d

from fewfire import engine
from fewfire._eager import eager
from fewfire._torch import is_hooked
from fewfire.events import Events
from fewfire.nn.base import Lengths, SequenceModule, check_backward_hooks
from fewfire.nn.layer import Layer


class Sequential(torch.nn.Sequential, SequenceModule):
    """Runs modules in turn. Its state is a tuple with one item for each.

    A plain torch module gets a dense `[T, B, ...]` tensor, must act on each step alone, and has the empty
    tuple for its state. `BatchNorm1d` normalises each unit over all steps and samples.

    Layers that follow one another run as one call to the engine. A layer with hooks is called by itself.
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
        states: list[Any] = []
        modules, reduced = list(self), False
        while len(states) < len(modules):
            module, own = modules[len(states)], state[len(states)]
            if isinstance(module, SequenceModule):
                if reduced:
                    raise ValueError("expected a readout that reduces over time to be the last layer")
                if len(layers := _fusable(modules[len(states) :])) > 1:
                    x, finals = _run_fused(layers, x, state[len(states) :], lengths)
                    states, reduced = states + finals, layers[-1].reduces_time
                    continue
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


def _fusable(modules: Sequence[torch.nn.Module]) -> list[Layer]:
    """The first modules, as far as they are layers that fit together and that nobody is watching."""
    layers: list[Layer] = []
    for module in modules:
        if not isinstance(module, Layer) or type(module).forward is not Layer.forward or is_hooked(module):
            break
        if layers and module.in_features != layers[-1].out_features:
            break
        layers.append(module)
        if type(module)._output is not Layer._output:
            break
    return layers


@eager
def _run_fused(layers: list[Layer], x: Any, states: Sequence[Any], lengths: Lengths) -> tuple[Any, list[Any]]:
    prepared = [layers[0]._prepare(x, states[0], lengths)]
    x, lengths = prepared[0][0].inputs, prepared[0][0].lengths
    prepared += [
        layer._prepare(x, state, lengths, follows=True)
        for layer, state in zip(layers[1:], states[1:], strict=False)
    ]
    results = engine.run_stack([call for call, _ in prepared])
    finals = [
        layer._finish(call, result, state, len(x))
        for layer, (call, state), result in zip(layers, prepared, results, strict=True)
    ]
    return layers[-1]._output(prepared[-1][0], results[-1], finals[-1], len(x)), finals


def _on_each_step(module: torch.nn.Module, x: Tensor) -> Any:
    # Given [T, B, N], it would take the samples for its channels, and silently so where B equals N.
    stock_norm = isinstance(module, BatchNorm1d) and type(module).forward is BatchNorm1d.forward
    if stock_norm and x.dim() == 3 and x.shape[2] == module.num_features:
        return module(x.flatten(0, 1)).view_as(x)
    return module(x)
