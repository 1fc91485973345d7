"""Finding, narrowing and rounding all the delays of a model."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fewfire.connections import Delays
from fewfire.nn.layer import Layer


def set_spread(model: torch.nn.Module, spread: float) -> None:
    """Smears every delay of a model over some steps to each side.

    Training starts with a wide spread, which lets delays move far, and narrows it to 0.

    Args:
        model: A layer with `fewfire.connections.Delays`, or any module that holds one.
        spread: The steps to each side.

    Example:
        >>> layer = ff.nn.LIF(ff.connections.Delays(8, longest=24), 16)
        >>> for epoch in range(20):
        ...     ff.nn.set_spread(layer, 12 * max(0, 1 - epoch / 10))
    """
    spread = Delays.check_spread(spread)
    for _, _, own in _delays(model):
        own.fill_(spread)


@torch.no_grad()
def round_delays(model: torch.nn.Module) -> None:
    """Makes every delay a whole number of steps, and its spread 0, as chips and NIR need them.

    Args:
        model: A layer with `fewfire.connections.Delays`, or any module that holds one. It is changed in
            place.

    Example:
        >>> layer = ff.nn.LIF(ff.connections.Delays(8, longest=24), 16)
        >>> ff.nn.round_delays(layer)
        >>> bool(layer.input_delay.frac().any())
        False
    """
    for connection, delay, spread in _delays(model):
        delay.round_().clamp_(0, connection.longest)
        spread.zero_()


def delayed(model: torch.nn.Module) -> Iterator[tuple[str, Layer, str, Delays]]:
    """Each connection that has delays, after its layer's name, its layer and its role."""
    for name, layer in model.named_modules():
        for role, connection in layer._connections.items() if isinstance(layer, Layer) else ():
            if isinstance(connection, Delays):
                yield name, layer, role, connection


def _delays(model: torch.nn.Module) -> list[tuple[Delays, Tensor, Tensor]]:
    found = [
        (connection, getattr(layer, f"{role}_delay"), getattr(layer, f"{role}_spread"))
        for _, layer, role, connection in delayed(model)
    ]
    if not found:
        raise ValueError(f"expected a layer with Delays in this {type(model).__name__}")
    return found
