"""The leaky readout."""

import math

import torch
from torch import Tensor

from fewfire import engine
from fewfire.cells import readout
from fewfire.engine.call import running
from fewfire.events import Events
from fewfire.nn.base import Lengths, State, check_lengths, check_size
from fewfire.nn.constants import DECAY, Constant, Learned, resolve
from fewfire.nn.layer import Layer
from fewfire.nn.spiking import Learn

_CELLS = {
    "mean": readout.SUM,
    "max": readout.MAX,
    "last": readout.LAST,
    "softmax": readout.EVERY_STEP,
    "none": readout.EVERY_STEP,
}


class Readout(Layer):
    """Leaky integrators that never fire: u = beta u + I.

    `reduce` is "mean", "max" or "last" of u over time, "softmax" for the sum of each step's softmax, or
    "none" for every step, `[T, B, N]`. A reduction is `[B, N]` and covers every step since the state
    began; it is zero for a sample with no steps.
    """

    def __init__(
        self,
        in_features: int | None,
        out_features: int,
        *,
        reduce: str = "mean",
        beta: Constant | Learned = 0.9,
        bias: bool = False,
        learn: Learn = False,
    ) -> None:
        if reduce not in _CELLS:
            raise ValueError(f"Readout expected reduce to be one of {list(_CELLS)}, got {reduce!r}")
        constants = resolve(check_size("out_features", out_features), learn, beta=(beta, DECAY))
        super().__init__(_CELLS[reduce], in_features, out_features, bias=bias, **constants)
        self._reduce = reduce

    @property
    def reduce(self) -> str:
        return self._reduce

    @property
    def reduces_time(self) -> bool:
        return self.reduce != "none"

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.input_weight is not None:
            self.input_weight.normal_(std=1 / math.sqrt(len(self.input_weight)))
        if self.bias is not None:
            self.bias.zero_()

    def _state_layout(self, batch: int, dtype: torch.dtype) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        layout = super()._state_layout(batch, dtype)
        if self.reduce in ("mean", "max"):
            layout["step"] = ((batch,), torch.int64)
        if self.reduce == "softmax":
            layout["total"] = layout["u"]
        return layout

    def _initial_state(self, x: Events | Tensor) -> State:
        state = super()._initial_state(x)
        if self.reduce == "max":
            state["peak"].fill_(torch.finfo(x.dtype).min)
        return state

    def _output(self, result: engine.Result, state: State, lengths: Lengths) -> Tensor:
        if self.reduce == "mean":
            return state["total"] / state["step"].clamp(min=1)[:, None]
        if self.reduce == "max":
            return state["peak"].where(state["step"][:, None] > 0, 0)
        if self.reduce == "last":
            return state["u"].clone()
        if self.reduce == "none":
            return result.outputs[0]
        # A softmax is not elementwise, so it runs over the whole span, outside the cell.
        shares = result.outputs[0].softmax(2)
        if (lengths := check_lengths(lengths, shares)) is not None:
            shares = shares * running(lengths, len(shares))[..., None]
        state["total"] = state["total"] + shares.sum(0)
        return state["total"].clone()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, reduce={self.reduce!r}"
