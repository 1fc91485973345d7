"""The leaky readout."""

import math
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from fewfire import engine
from fewfire.cells import readout
from fewfire.connections import Connection
from fewfire.events import Events
from fewfire.nn.base import State
from fewfire.nn.constants import Constant, Learned, decay_or_time, resolve
from fewfire.nn.layer import Layer, shape_of
from fewfire.nn.spiking import DEFAULT_BETA, Learn, Time

_CELLS = {
    "mean": readout.SUM,
    "max": readout.MAX,
    "last": readout.LAST,
    "softmax": readout.EVERY_STEP,
    "none": readout.EVERY_STEP,
}


class Readout(Layer):
    """A layer of leaky integrators that never fire, `u = beta u + I`, which ends a model.

    It takes `[T, B, in_features]`. A reduction over time is a `[B, out_features]` tensor. It covers every
    step since the state began, and is zero for a sample with no steps.

    Args:
        in_features: The width of the input, or one of `fewfire.connections`, or None to take currents.
        out_features: The number of outputs.
        reduce: "mean", "max" or "last" gives that of u over time, and "softmax" the sum of each step's
            softmax. "none" gives u at every step, `[T, B, out_features]`.
        beta: The decay of the potential in one step, from 0 to 1.
        tau: The same as a time constant in steps, with `beta = exp(-1 / tau)`.
        bias: Adds a learned current to each output.
        learn: Whether the decay is trained.

    Example:
        >>> x = torch.rand(5, 2, 16) < 0.2
        >>> ff.nn.Readout(16, 3)(x)[0].shape, ff.nn.Readout(16, 3, reduce="none")(x)[0].shape
        (torch.Size([2, 3]), torch.Size([5, 2, 3]))
    """

    _decays = MappingProxyType({"tau": "beta"})

    def __init__(
        self,
        in_features: int | Connection | None,
        out_features: int,
        *,
        reduce: str = "mean",
        beta: Constant | Learned = DEFAULT_BETA,
        tau: Time = None,
        bias: bool = False,
        learn: Learn = False,
    ) -> None:
        if reduce not in _CELLS:
            raise ValueError(f"Readout expected reduce to be one of {list(_CELLS)}, got {reduce!r}")
        shape = shape_of(in_features, out_features)
        constants = resolve(shape, learn, **decay_or_time(shape[0], beta=beta, tau=tau))
        super().__init__(_CELLS[reduce], in_features, out_features, bias=bias, **constants)
        self._reduce, self._quiet_cell = reduce, self.cell

    @property
    def reduce(self) -> str:
        """The reduction over time that the layer was made with."""
        return self._reduce

    @property
    def reduces_time(self) -> bool:
        return self.reduce != "none"

    def _draw_weight(self, role: str, weight: Tensor, fan_in: float) -> None:
        weight.normal_(std=1 / math.sqrt(fan_in))

    def _state_layout(self, batch: int, dtype: torch.dtype) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        layout = super()._state_layout(batch, dtype)
        if self.reduce in ("mean", "max"):
            layout["step"] = ((batch,), torch.int64)
        if self.reduce == "softmax":
            layout["total"] = layout["u"]
        return layout

    def _initial_state(self, x: Events | Tensor) -> dict[str, Any]:
        state = super()._initial_state(x)
        if self.reduce == "max":
            state["peak"] = torch.full(
                (self.out_features,), torch.finfo(x.dtype).min, dtype=x.dtype, device=x.device
            )
        return state

    def _output(self, call: engine.Call, result: engine.Result, state: State, steps: int) -> Tensor:
        if self.reduce == "mean":
            if call.state["step"] is None and call.lengths is None:  # This spares three operators.
                return state["total"] / max(steps, 1)
            return state["total"] / state["step"].clamp(min=1)[:, None]
        if self.reduce == "max":
            return state["peak"].where(state["step"][:, None] > 0, 0)
        if self.reduce == "last":
            return state["u"].clone()
        if self.reduce == "none":
            return result.outputs[0]
        # A softmax is not elementwise, so it runs over the whole span, outside the cell.
        shares = result.outputs[0].softmax(2)
        if call.lengths is not None:
            shares = shares * engine.running(call.lengths, len(shares))[..., None]
        state["total"] = shares.sum(0) if state["total"] is None else state["total"] + shares.sum(0)
        return state["total"].clone()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, reduce={self.reduce!r}"
