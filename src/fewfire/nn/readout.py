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
    """Leaky integrators that never fire: u = beta u + I, where `tau` in steps gives beta = exp(-1 / tau).

    `reduce` is "mean", "max" or "last" of u over time, "softmax" for the sum of each step's softmax, or
    "none" for every step, `[T, B, N]`. A reduction is `[B, N]` and covers every step since the state
    began; it is zero for a sample with no steps.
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
