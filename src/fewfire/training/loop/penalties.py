"""The penalties on activity that a recipe adds to its loss. A model may have layers of both kinds."""

from typing import Any

import torch
from torch import Tensor

from fewfire import nn
from fewfire._torch import pytree
from fewfire.cells import ACTIVITY
from fewfire.distributed import Peers
from fewfire.training.recipes.settings import TrainSettings


def penalty(state: Any, settings: TrainSettings) -> Tensor | float:
    """`state` is that of a model, or of a pipeline's stage, which may hold either kind of layer or none."""
    return _on_rates(state, settings) + _on_changes(state, settings)


def over_ranks(state: Any, settings: TrainSettings, peers: Peers, steps: int, counts: bool) -> Tensor | float:
    """The whole batch's penalty, with a gradient for this rank's `steps` steps if it `counts`."""
    # The penalty on changes is a mean over steps. The one on rates squares such a mean, so it needs each
    # neuron's total over the whole batch.
    own = [steps * _on_changes(state, settings), *(layer[ACTIVITY].sum(0) for layer in nn.tracked(state))]
    sums = [counts * torch.as_tensor(each) for each in own]
    every_steps, every_sums = zip(*peers.gather((counts * steps, [s.detach() for s in sums])), strict=True)
    # The last term is zero. It gives each total the gradient of this rank's part.
    changes, *spikes = (
        sum(part.to(local.device) for part in parts) + (local - local.detach())
        for local, *parts in zip(sums, *every_sums, strict=True)
    )
    whole = [{ACTIVITY: total[None], "step": total.new_tensor([sum(every_steps)])} for total in spikes]
    return _on_rates(whole, settings) + changes / max(sum(every_steps), 1)


def _on_rates(state: Any, settings: TrainSettings) -> Tensor | float:
    if not settings.rate_penalty or next(nn.tracked(state), None) is None:
        return 0.0
    return settings.rate_penalty * nn.rate_penalty(state, settings.target_rate)


def _on_changes(state: Any, settings: TrainSettings) -> Tensor | float:
    if not settings.delta_penalty or not any(map(_is_delta, pytree.tree_leaves(state, is_leaf=_is_delta))):
        return 0.0
    return settings.delta_penalty * nn.delta_penalty(state)


def _is_delta(part: Any) -> bool:
    return any(name.startswith(ACTIVITY) for name in getattr(part, "memory", ()))
