"""The course of a run's delays: smeared at first, then sharp, and at last perhaps whole and fixed.

Each phase follows from the epoch's number, and changes the model itself between epochs. So a resumed run
needs no further state, and the model that an epoch validates is the one that it saves.
"""

import math

import torch
from torch import Tensor

from fewfire import nn
from fewfire.training.recipes.settings import TrainSettings


def parameters_of(model: torch.nn.Module) -> set[Tensor]:
    return {getattr(layer, f"{role}_delay") for _, layer, role, _ in nn.delayed(model)}


def pace(settings: TrainSettings) -> float:
    """The delays' learning rate as a multiple of the weights', with which it rises and falls."""
    return settings.delay_learning_rate / settings.learning_rate if settings.learning_rate else 0.0


def are_rounded(settings: TrainSettings, epoch: int) -> bool:
    return bool(settings.round_delays) and epoch >= _first_epoch_after(1 - settings.round_delays, settings)


def are_final(settings: TrainSettings, epoch: int) -> bool:
    """Whether this epoch's model has the kind of delays that the run is to end with."""
    return are_rounded(settings, epoch) if settings.round_delays else not spread(settings, epoch)


def spread(settings: TrainSettings, epoch: int) -> float:
    """As a share of the longest delay. It falls in a straight line."""
    sharp = _first_epoch_after(settings.spread_until, settings)
    return settings.spread * (1 - epoch / sharp) if epoch < sharp else 0.0


def begin_epoch(model: torch.nn.Module, settings: TrainSettings, epoch: int) -> float:
    """Smears or rounds the delays as this epoch needs them, and returns their `pace` in it."""
    for _, layer, role, connection in nn.delayed(model):
        # A spread only helps delays to move. It would blur what a frozen layer has learnt.
        if getattr(layer, f"{role}_delay").requires_grad:
            getattr(layer, f"{role}_spread").fill_(spread(settings, epoch) * connection.longest)
    if not are_rounded(settings, epoch):
        return pace(settings)
    nn.round_delays(model)
    return 0.0


def _first_epoch_after(share: float, settings: TrainSettings) -> int:
    """The last epoch is always left, however short the run."""
    return min(math.floor(share * settings.epochs + 0.5), settings.epochs - 1)
