"""Synapses whose spikes take a learned number of steps to arrive."""

import math
import numbers
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fewfire.connections.dense import at_full_precision, dense_product
from fewfire.connections.matrix import Matrix
from fewfire.connections.protocol import Connection, Shape, Shapes, Tensors
from fewfire.events import Events, as_dense

LONGEST = 4096  # Steps. Each sample's state holds so many rows of currents.


@dataclass(frozen=True)
class Delays(Connection):
    """A matrix whose spikes take a learned number of steps to arrive.

    For a delay d, with k = floor(d) and f = d - k, the currents are::

        I[t, i] = sum over j of W[j, i] ((1 - f) x[t - k, j] + f x[t - k - 1, j])

    The layer holds `input_delay`, which starts uniform from 0 to `longest`, and `input_spread`. As a
    recurrence it holds the same with `recurrent_`, and a spike takes one step more. Currents that are on
    their way are part of the layer's state.

    Args:
        sources: The width of the input.
        longest: The upper bound of a delay, from 1 to 4,096 steps.
        per: "synapse" gives each weight a delay, `[sources, units]`, and "source" gives each input one,
            `[sources]`.
        spread: The first value of s, with which tap k gets a share of `max(0, 1 + s - abs(k - d))`. A wide
            spread lets a delay move far, and `fewfire.nn.set_spread` narrows it.

    Example:
        >>> from fewfire.connections import Delays
        >>> late = ff.nn.LIF(Delays(8, longest=24), 16, recurrent=Delays(16, longest=8, per="source"))
        >>> late.input_delay.shape, late.recurrent_delay.shape
        (torch.Size([8, 16]), torch.Size([16]))
    """

    longest: int
    per: str = "synapse"
    spread: float = field(default=0.0, compare=False)

    def __post_init__(self) -> None:
        for name, most in ("sources", 2**31 - 1), ("longest", LONGEST):
            if not isinstance(value := getattr(self, name), numbers.Integral) or isinstance(value, bool):
                raise TypeError(f"Delays expected {name} to be an integer, got {value!r}")
            if not 1 <= int(value) <= most:
                raise ValueError(f"Delays expected {name} from 1 to {most:,}, got {value}")
            vars(self)[name] = int(value)
        if self.per not in ("synapse", "source"):
            raise ValueError(f"Delays expected per to be 'synapse' or 'source', got {self.per!r}")
        self.check_spread(self.spread)

    @staticmethod
    def check_spread(spread: float) -> float:
        if not isinstance(spread, numbers.Real) or not 0 <= spread < math.inf:
            raise ValueError(f"expected the spread to be a finite number of steps from 0, got {spread!r}")
        return float(spread)

    def parameters(self, width: int) -> Shapes:
        weight: Shape = self.sources, width
        return {"weight": weight, "delay": weight if self.per == "synapse" else weight[:1]}

    def buffers(self) -> dict[str, float]:
        return {"spread": float(self.spread)}

    def state(self, width: int) -> Shapes:
        """What earlier spikes will add to the currents of each of the next steps."""
        return {"pending": (self.longest, width)}

    def taps(self, parameters: Tensors) -> Tensor:
        """`[longest + 1, *delay.shape]`: the share of a spike that arrives after so many whole steps."""
        delay, reach = parameters["delay"], 1 + parameters["spread"]
        # In torch 2.16 `clamp` passes no gradient at a bound, so a delay that reached one would stay there.
        delay = torch.where(delay < 0, 0, torch.where(delay > self.longest, self.longest, delay))
        ahead = torch.arange(self.longest + 1).to(delay).view(-1, *[1] * delay.dim()) - delay
        # At a corner of the triangle, as every whole delay is, the slope is that towards a longer delay. Only
        # the longest takes the other side. Torch's own abs and clamp would give a whole delay half a slope.
        is_longest = delay == self.longest
        rises = torch.where(is_longest, (ahead >= 0) & (ahead < reach), (ahead > 0) & (ahead <= reach))
        falls = torch.where(is_longest, (ahead >= -reach) & (ahead < 0), (ahead > -reach) & (ahead <= 0))
        shares = torch.where(rises, reach - ahead, torch.where(falls, reach + ahead, 0))
        return shares / shares.sum(0)  # For a NaN this is 0 / 0.

    def currents(
        self, x: Events | Tensor, parameters: Tensors, state: Tensors, lengths: Tensor | None
    ) -> tuple[Tensor, Tensors]:
        (steps, batch, _), weight, pad = x.shape, parameters["weight"], torch.nn.functional.pad
        taps = self.taps(parameters).flip(0)  # Torch's convolution correlates.
        # One step more than can arrive keeps the sequence as long as the kernel when the call has no steps.
        signal = pad(as_dense(x).permute(1, 2, 0), (self.longest, self.longest + 1))
        if self.per == "source":
            late = at_full_precision(torch.conv1d(signal, taps.T[:, None], groups=self.sources))
            arriving = dense_product(late.permute(2, 0, 1), weight)
        else:
            arriving = at_full_precision(torch.conv1d(signal, (taps * weight).permute(2, 1, 0))).permute(
                2, 0, 1
            )
        arriving = arriving + pad(state["pending"], (0, 0, 0, steps + 1)).transpose(0, 1)
        ends = torch.full((batch,), steps, device=x.device) if lengths is None else lengths
        later = ends[:, None] + torch.arange(self.longest, device=x.device)
        return arriving[:steps], {"pending": arriving[later, torch.arange(batch, device=x.device)[:, None]]}

    def fan_out(self, width: int) -> int:
        """Each spike crosses each synapse once, as on a chip with whole delays."""
        return width

    def initialise(self, parameters: Tensors, width: int) -> None:
        parameters["delay"].uniform_(0, self.longest)

    def constrain(self, parameters: Tensors) -> None:
        """Beyond its range a delay gets no gradient, so one that an update took there would never return."""
        delay = parameters["delay"]
        if isinstance(delay, torch.nn.Parameter) and delay.requires_grad and not delay.is_meta:
            # No result changes, so the graphs of earlier calls stay valid, and autograd need not be told.
            delay.data.clamp_(0, self.longest)

    def balance(self, weight: Tensor, scale: Tensor | float) -> None:
        Matrix(self.sources).balance(weight, scale)
