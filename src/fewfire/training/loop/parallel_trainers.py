"""The three ways to spread a recipe's updates over ranks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fewfire import distributed, nn
from fewfire.cells import ACTIVITY
from fewfire.data import Batch
from fewfire.distributed import Peers
from fewfire.optim import DelayedSGD
from fewfire.training.loop.optimizer import (
    SECOND_BETA,
    Optimizer,
    clip,
    flatten_state,
    gradient_norm,
    parameter_groups,
    restore_state,
)
from fewfire.training.loop.trainer import Totals, Trainer
from fewfire.training.recipes.recipe import Recipe
from fewfire.training.runs.storage import Tensors

_STAGES = "stages"  # The key, in a pipeline's saved state, of the stages' sizes.


class _Rank(Trainer):
    @staticmethod
    def leads() -> bool:
        return dist.get_rank() == 0


class DataTrainer(_Rank):
    """Each rank takes a share of every batch. The update is that of one process."""

    def __init__(self, recipe: Recipe, model: nn.Sequential) -> None:
        super().__init__(recipe, model)
        self._peers = Peers()
        self.network = DistributedDataParallel(self.network, gradient_as_bucket_view=True)

    def share(self, indices: Sequence[int]) -> Sequence[int]:
        return indices[self._peers.rank :: self._peers.size] or indices[:1]

    def step(self, batch: Batch, indices: Sequence[int], learning_rate: float) -> None:
        rank, ranks = self._peers.rank, self._peers.size
        # With fewer samples than ranks, the spare ranks run the first sample and give it no weight.
        counts = rank < len(indices)
        torch.manual_seed(int(torch.randint(2**31, ())) + rank)  # Each rank drops other units.
        self.optimizer.zero_grad()
        logits, state = self.network(batch.x, lengths=batch.lengths)
        loss = self.loss(logits, batch.labels, indices)
        penalty = self._whole_penalty(state, int(batch.lengths.sum()), counts)
        # DistributedDataParallel takes the mean over ranks, where the sum of the shares is wanted.
        (ranks * (counts * len(batch.labels) / len(indices) * loss + penalty)).backward()
        if counts:
            self.count(loss + penalty, logits, batch.labels)
        self.update(batch, learning_rate)

    def drain(self) -> Totals:
        return Totals(*map(sum, zip(*self._peers.gather(tuple(super().drain())), strict=True)))

    def _whole_penalty(self, state: Any, steps: int, counts: bool) -> Tensor | float:
        """The whole batch's penalty, with a gradient for this rank's samples."""
        if not self.penalizes:
            return 0.0
        is_rate = bool(self.recipe.train.rate_penalty)
        # A rate penalty is not a mean over samples, so it needs each neuron's total over the whole batch.
        own = (
            [layer[ACTIVITY].sum(0) for layer in nn.tracked(state)]
            if is_rate
            else [steps * self.penalty(state)]
        )
        sums = [counts * torch.as_tensor(each) for each in own]
        every_steps, every_sums = zip(
            *self._peers.gather((counts * steps, [s.detach() for s in sums])), strict=True
        )
        # The last term is zero. It gives each total the gradient of this rank's part.
        totals = [
            sum(part.to(local.device) for part in parts) + (local - local.detach())
            for local, *parts in zip(sums, *every_sums, strict=True)
        ]
        if not is_rate:
            return totals[0] / max(sum(every_steps), 1)
        step = torch.tensor([sum(every_steps)], device=totals[0].device)
        return self.penalty([{ACTIVITY: total[None], "step": step} for total in totals])


class ShardTrainer(_Rank):
    """Each rank trains its part of every hidden layer. `model` is brought up to date after each epoch."""

    def __init__(self, recipe: Recipe, model: nn.Sequential) -> None:
        if recipe.train.memory:
            raise ValueError('train.memory does not combine with parallel.mode = "shard"')
        super().__init__(recipe, model)
        self.network = self._sharded = distributed.shard(model)
        self._shards = {n: m for n, m in self._sharded.named_children() if isinstance(m, distributed.Sharded)}
        # This rank's parameters go by the names that they have in the whole model.
        layers = dict(model.named_children()) | {name: shard.layer for name, shard in self._shards.items()}
        self.parameters = dict(torch.nn.ModuleDict(layers).named_parameters())
        self.optimizer = Optimizer(self.parameters.values(), recipe.train)

    def step(self, batch: Batch, indices: Sequence[int], learning_rate: float) -> None:
        self._sharded.train()
        for name, shard in self._shards.items():  # The loop anneals the whole layer's surrogate.
            shard.layer.surrogate = self.model.get_submodule(name).surrogate
        super().step(batch, indices, learning_rate)

    def gradient_norm(self) -> Tensor:
        return distributed.gradient_norm(self._sharded)

    def blame(self, batch: Batch) -> str:
        self._collect()  # Every rank sees the same norm, so all of them get here at once.
        return super().blame(batch)

    def drain(self) -> Totals:
        self._collect()
        return super().drain()

    def state(self) -> Tensors:
        """As one process would save it, so that a run can resume on any number of ranks."""
        return {k: shard.whole(v) if (shard := self._shard(k)) else v for k, v in super().state().items()}

    def load_state(self, tensors: Tensors) -> None:
        super().load_state({k: shard.own(v) if (shard := self._shard(k)) else v for k, v in tensors.items()})

    def _shard(self, name: str) -> distributed.Sharded | None:
        return self._shards.get(name.split(".")[0])

    def _collect(self) -> None:
        self.model.load_state_dict(distributed.unshard(self._sharded).state_dict())


class PipelineTrainer(_Rank):
    """Each rank is a stage, and each batch a micro-batch. The pipeline drains at the end of every epoch."""

    simulate = False

    def __init__(self, recipe: Recipe, model: nn.Sequential) -> None:
        super().__init__(recipe, model)
        settings = recipe.parallel
        if settings.workers > len(model):
            raise ValueError(
                f"a pipeline of {settings.workers} workers needs as many layers, and the model has "
                f"{len(model)} with its readout; lengthen model.hidden"
            )
        if settings.stages and len(settings.stages) != settings.workers:
            raise ValueError(
                f"expected parallel.stages to have a size for each of the {settings.workers} workers, "
                f"got {list(settings.stages)}"
            )
        self._peers = None if self.simulate else Peers()
        self._sizes = list(settings.stages)
        self._pipeline = self._build() if self._sizes else None
        self._saved: Tensors = {}

    def share(self, indices: Sequence[int]) -> Sequence[int]:
        return indices if self.leads() else indices[:1]  # The first stage passes on what the others need.

    def step(self, batch: Batch, indices: Sequence[int], learning_rate: float) -> None:
        if self._pipeline is None:
            workers = self.recipe.parallel.workers
            self._sizes = distributed.balance(self.network, batch.x, workers, lengths=batch.lengths)
            self._pipeline = self._build()
        if self._saved:  # Only now are the stages, and so their optimisers, sure to exist.
            restore_state(self._pipeline.optimizers, self.parameters, self._saved)
            self._saved = {}
        for optimizer in self._pipeline.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate
        self._pipeline.step(batch.x, (batch.labels, list(indices)), lengths=batch.lengths)

    def drain(self) -> Totals:
        assert self._pipeline is not None
        self._pipeline.drain()
        self._pipeline.share_weights()
        totals = super().drain()
        return totals if self._peers is None else Totals(*self._peers.gather(tuple(totals))[-1])

    def state(self) -> Tensors:
        assert self._pipeline is not None
        own = flatten_state(self._pipeline.optimizers, self.parameters)
        parts = [own] if self._peers is None else self._peers.gather(own)
        return {_STAGES: torch.tensor(self._sizes)} | {k: v for part in parts for k, v in part.items()}

    def load_state(self, tensors: Tensors) -> None:
        """Keeps the saved stages where they fit: measuring again might change the delays."""
        self._saved = {name: value for name, value in tensors.items() if name != _STAGES}
        if self._pipeline is None and len(tensors.get(_STAGES, ())) == self.recipe.parallel.workers:
            self._sizes = tensors[_STAGES].tolist()
            self._pipeline = self._build()

    def _build(self) -> distributed.Pipeline:
        settings = self.recipe.parallel
        return distributed.Pipeline(
            self.network,
            self._sizes,
            self._counted_loss,
            self._stage_optimizer,
            stash=settings.stash,
            accumulate=settings.accumulate or None,
            penalty=self.penalty if self.penalizes else None,
            simulate=self.simulate,
        )

    def _counted_loss(self, logits: Tensor, target: tuple[Tensor, list[int]]) -> Tensor:
        loss = self.loss(logits, *target)
        self.count(loss, logits, target[0])
        if not math.isfinite(self.totals.loss):
            raise FloatingPointError("the loss is not finite")
        return loss

    def _stage_optimizer(self, parameters: list[Tensor], delay: int) -> torch.optim.Optimizer:
        settings, train = self.recipe.parallel, self.recipe.train
        groups, rate = parameter_groups(parameters, train), train.learning_rate
        predict = None if settings.predict == "none" else settings.predict
        optimizer = (
            DelayedSGD(groups, rate, train.momentum, delay, settings.compensate, predict)
            if train.optimizer == "sgd"
            else torch.optim.AdamW(groups, rate, (train.momentum, SECOND_BETA), fused=True)
        )

        # Each stage clips its own gradient, since the whole one of a micro-batch never exists at one time.
        def check_and_clip(*_: Any) -> None:
            norm = gradient_norm(parameters)
            if not math.isfinite(norm.item()):
                name = next(name for name, p in self.parameters.items() if p is parameters[0])
                raise FloatingPointError(f"the gradient of the stage that starts at {name} is not finite")
            clip(parameters, norm, train)

        optimizer.register_step_pre_hook(check_and_clip)
        return optimizer
