"""Spiking networks with a set activity, and their inputs."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fewfire import Events, nn
from fewfire.surrogate import Boxcar, Cutoff, SuperSpike, Surrogate

CLASSES = 20
MAX_DENSE_VALUES = 2**31  # Of all layers over all steps; the dense loop keeps several floats for each.
SURROGATES: dict[str, Surrogate] = {
    "boxcar": Boxcar(width=1.0, height=0.5),
    "cutoff": Cutoff(SuperSpike(), below=0.1),
    "uncut": SuperSpike(),
}


@dataclass(frozen=True)
class Workload:
    widths: tuple[int, ...]  # The input's, then each layer's. A mean readout follows.
    steps: int = 250
    batch: int = 64
    input_rate: float = 0.045
    rate: float = 0.02
    recurrent: bool = True
    surrogate: str = "boxcar"
    adaptive: bool = False  # AdLIF with learned constants and dropout, in place of LIF.

    def __post_init__(self) -> None:
        if len(self.widths) < 2 or min(*self.widths, self.steps, self.batch) < 1:
            raise ValueError("expected an input width, at least one layer, and positive sizes")
        if not (0 < self.input_rate <= 1 and 0 < self.rate < 1):
            raise ValueError(f"expected rates between 0 and 1, got {self.input_rate} and {self.rate}")
        weights = sum((a + b) * b for a, b in itertools.pairwise(self.widths))
        if max(self.steps * self.batch * sum(self.widths), weights) > MAX_DENSE_VALUES:
            raise ValueError(f"expected at most {MAX_DENSE_VALUES:,} weights, and steps x batch x units")

    def __str__(self) -> str:
        kind = ("recurrent " if self.recurrent else "") + ("AdLIF" if self.adaptive else "LIF")
        return f"{'-'.join(map(str, self.widths))} {kind}"

    def build(self) -> tuple[nn.Sequential, Tensor, Tensor]:
        """A seeded model in which every layer fires at `rate`, with dense spikes and labels for it."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            x = (torch.rand(self.steps, self.batch, self.widths[0]) < self.input_rate).float()
            options: dict[str, Any] = {"recurrent": self.recurrent, "surrogate": SURROGATES[self.surrogate]}
            layers = [
                nn.AdLIF(a, b, dropout=0.15, **options) if self.adaptive else nn.LIF(a, b, **options)
                for a, b in itertools.pairwise(self.widths)
            ]
            model = nn.Sequential(*layers, nn.Readout(self.widths[-1], CLASSES))
            self._set_rates(model, Events.from_dense(x[:, :16]))
            return model, x, torch.randint(CLASSES, (self.batch,))

    @torch.no_grad()
    def _set_rates(self, model: nn.Sequential, x: Events) -> None:
        if self.rate > 0.15:  # Zero-mean weights cannot keep a neuron firing so often.
            for layer in list(model)[:-1]:
                assert isinstance(layer, nn.Layer) and layer.input_weight is not None
                layer.input_weight.add_(layer.input_weight.std())
        nn.calibrate(model, x, self.rate)


def training_step(
    logits: Callable[[], Tensor], parameters: list[Tensor], labels: Tensor
) -> Callable[[], Tensor]:
    """Forward, loss and backward."""

    def step() -> Tensor:
        for parameter in parameters:
            parameter.grad = None
        loss = torch.nn.functional.cross_entropy(logits(), labels)
        loss.backward()
        return loss.detach()

    return step
