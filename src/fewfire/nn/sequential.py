"""A stack of layers."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import BatchNorm1d

from fewfire import engine
from fewfire._eager import eager
from fewfire._torch import children, is_hooked
from fewfire.events import Events, as_dense
from fewfire.nn.base import Lengths, SequenceModule, check_backward_hooks
from fewfire.nn.layer import Layer
from fewfire.nn.pooling import Pool2d
from fewfire.nn.traces import Traces

States = Sequence[Any] | Mapping[str, Any] | None


class Sequential(torch.nn.Sequential, SequenceModule):
    """Runs modules in turn, and carries the state of each.

    A plain torch module gets a dense `[T, B, ...]` tensor, must act on each step alone, and has the empty
    tuple for its state. `BatchNorm1d` normalises each unit over all steps and samples.

    Layers that follow one another, and their pools, run as one call to the engine. A module with hooks is
    called by itself.

    Args:
        *args: The modules, or an `OrderedDict` of them by name, as for `torch.nn.Sequential`.

    Example:
        >>> model = ff.nn.Sequential(ff.nn.LIF(8, 16, recurrent=True), ff.nn.Readout(16, 3))
        >>> x = torch.rand(10, 2, 8) < 0.2
        >>> logits, state = model(x[:6])
        >>> logits, state = model(x[6:], state)
        >>> torch.testing.assert_close(logits, model(x)[0])
    """

    @property
    def reduces_time(self) -> bool:
        return any(isinstance(module, SequenceModule) and module.reduces_time for module in self)

    def initial_state(self, batch: int) -> tuple[Any, ...]:
        return tuple(each.initial_state(batch) if isinstance(each, SequenceModule) else () for each in self)

    def forward(
        self, x: Events | Tensor, state: States = None, *, lengths: Lengths = None
    ) -> tuple[Any, tuple[Any, ...]]:
        """Runs the model over a sequence, or over the next piece of one.

        Args:
            x: `Events` or a tensor of `[T, B, N]`.
            state: What an earlier call returned, or a dict of the states of some modules by their names. The
                others then start as usual.
            lengths: The steps that each sample has in this call, as `[B]` integers from 0 to T.

        Returns:
            The output of the last module, and the new state, which is a tuple with an item for each module.
        """
        return self._run(x, state, lengths, {})

    def trace(
        self,
        x: Events | Tensor,
        state: States = None,
        *,
        lengths: Lengths = None,
        layers: Collection[str] | str | None = None,
        gradients: bool = False,
    ) -> tuple[Any, dict[str, Traces], tuple[Any, ...]]:
        """Runs the model as a call does, and also returns the state variables of its layers at every step.

        Args:
            x: The input, as in `forward`.
            state: The state to start from.
            lengths: The steps that each sample has in this call, as `[B]` integers from 0 to T.
            layers: The names of the modules to trace. The default is all that have a `trace`.
            gradients: Whether a backward pass fills each trace's `grad`, as in `Layer.trace`.

        Returns:
            The output, the traces and the new state. `traces[name]` holds that layer's `[T, B, N]` variables
            by name, and `traces[name].output` is what it returned.

        Example:
            >>> model = ff.nn.Sequential(ff.nn.LIF(8, 16), ff.nn.Readout(16, 3))
            >>> logits, traces, state = model.trace(torch.rand(5, 2, 8))
            >>> traces["0"]["u"].shape
            torch.Size([5, 2, 16])
        """
        able = [name for name, module in children(self).items() if hasattr(module, "trace")]
        chosen = able if layers is None else [layers] if isinstance(layers, str) else list(layers)
        if not set(chosen) <= set(able):
            raise ValueError(f"Sequential expected layers to name some of {able}, got {chosen}")
        traces: dict[str, Traces] = {}

        def traced(name: str, x: Any, state: Any, lengths: Lengths) -> tuple[Any, Any]:
            y, found, state = children(self)[name].trace(x, state, lengths=lengths, gradients=gradients)
            traces[name] = Traces(found, y)
            return y, state

        stand_ins = {
            k: functools.partial(traced, name) for k, name in enumerate(children(self)) if name in chosen
        }
        y, state = self._run(x, state, lengths, stand_ins)
        return y, traces, state

    def _run(
        self, x: Any, state: States, lengths: Lengths, stand_ins: Mapping[int, Callable[..., Any]]
    ) -> tuple[Any, tuple[Any, ...]]:
        """`stand_ins` are called in the place of the modules at their positions."""
        if state is None:
            state = [None] * len(self)
        elif isinstance(state, Mapping):
            if not state.keys() <= (names := children(self).keys()):
                raise ValueError(
                    f"Sequential expected the states of some of {list(names)}, got {list(state)}"
                )
            state = [state.get(name) for name in names]
        elif not isinstance(state, tuple | list) or len(state) != len(self):
            got = len(state) if isinstance(state, tuple | list) else type(state).__name__
            raise ValueError(
                f"Sequential expected a tuple of {len(self)} states, one for each module, got {got}"
            )
        if isinstance(lengths, Tensor) and not lengths.is_cpu:
            lengths = _read_once(lengths)
        states: list[Any] = []
        modules, reduced = list(self), False
        while len(states) < len(modules):
            module, own = modules[len(states)], state[len(states)]
            if isinstance(module, SequenceModule):
                if reduced:
                    raise ValueError("expected a readout that reduces over time to be the last layer")
                if states:
                    _check_fit(modules[len(states) - 1], module)
                if not stand_ins and len(layers := _fusable(modules[len(states) :])) > 1:
                    x, finals = _run_fused(layers, x, state[len(states) :], lengths)
                    states, reduced = states + finals, layers[-1].reduces_time
                    continue
                if getattr(module, "batch_first", False):
                    raise ValueError("Sequential expected [steps, batch, units] layers, got batch_first=True")
                x, own = stand_ins.get(len(states), module)(x, own, lengths=lengths)
                reduced = module.reduces_time
            else:
                x, own = _on_each_step(module, as_dense(x)), ()
                if not isinstance(x, Tensor | Events):
                    raise TypeError(
                        f"Sequential expected {type(module).__name__} to return a tensor, got "
                        f"{type(x).__name__}; a module with state must subclass fewfire.nn.SequenceModule"
                    )
            states.append(own)
        check_backward_hooks(self, x)
        return x, tuple(states)


@eager
def _read_once(lengths: Tensor) -> Tensor:
    """The same lengths on the same device, in a form that each layer can check without waiting for it."""
    return engine.to_device(engine.on_host(lengths), lengths.device)


def _shape(module: torch.nn.Module, name: str) -> tuple[int, ...]:
    if isinstance(module, Layer):
        return module._out_shape if name == "out_shape" else module._connection("input").in_shape
    return getattr(module, name) if isinstance(module, Pool2d) else ()


def _check_fit(earlier: torch.nn.Module, later: torch.nn.Module) -> None:
    """Events are flat, so maps of different shapes would be misread whenever they have as many units."""
    if len(given := _shape(earlier, "out_shape")) > 1:
        expected = _shape(later, "in_shape")
        if expected and (
            math.prod(given) != math.prod(expected) or (len(given) == len(expected) and given != expected)
        ):
            raise ValueError(
                f"{type(later).__name__} expected input of shape {expected}, but the "
                f"{type(earlier).__name__} before it gives {given}"
            )


def _fusable(modules: Sequence[torch.nn.Module]) -> list[Any]:
    """The first modules, as far as they are layers or their pools, fit together and are not being watched."""
    fused: list[Any] = []
    for module in modules:
        kind = Pool2d if isinstance(module, Pool2d) and fused and isinstance(fused[-1], Layer) else Layer
        if not isinstance(module, kind) or type(module).forward is not kind.forward or is_hooked(module):
            break
        if isinstance(module, Layer) and module.bidirectional:
            break
        if fused:
            _check_fit(fused[-1], module)
            if module.in_features != fused[-1].out_features:
                break
        fused.append(module)
        if isinstance(module, Layer) and type(module)._output is not Layer._output:
            break
    return fused


@eager
def _run_fused(modules: list[Any], x: Any, states: Sequence[Any], lengths: Lengths) -> tuple[Any, list[Any]]:
    calls: list[engine.Call] = []
    starts = {}
    for position, module in enumerate(modules):
        if isinstance(module, Pool2d):
            calls[-1] = calls[-1]._replace(pool=module._pool())
            continue
        call, starts[position] = module._prepare(x, states[position], lengths, follows=position > 0)
        calls.append(call)
        x, lengths = calls[0].inputs, calls[0].lengths
    results = engine.run_stack(calls)
    finals: list[Any] = [()] * len(modules)
    for (position, start), call, result in zip(starts.items(), calls, results, strict=True):
        finals[position] = modules[position]._finish(call, result, start, len(x))
    return modules[position]._output(calls[-1], results[-1], finals[position], len(x)), finals


def _on_each_step(module: torch.nn.Module, x: Tensor) -> Any:
    # Given [T, B, N], it would take the samples for its channels, and silently so where B equals N.
    stock_norm = isinstance(module, BatchNorm1d) and type(module).forward is BatchNorm1d.forward
    if stock_norm and x.dim() == 3 and x.shape[2] == module.num_features:
        return module(x.flatten(0, 1)).view_as(x)
    return module(x)
