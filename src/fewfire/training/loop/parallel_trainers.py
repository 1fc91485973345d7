"""The three ways to spread a recipe's updates over ranks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fewfire import distributed, nn
from fewfire.data import Batch
from fewfire.distributed import Peers
from fewfire.optim import DelayedSGD
from fewfire.tasks import Score
from fewfire.training.loop import delays, penalties
from fewfire.training.loop.optimizer import (
    SECOND_BETA,
    Optimizer,
    clip,
    flatten_state,
    gradient_norm,
    group_rate,
    parameter_groups,
    restore_state,
)
from fewfire.training.loop.trainer import Trainer
from fewfire.training.recipes.recipe import Recipe
from fewfire.training.recipes.wiring import size_key
from fewfire.training.runs.storage import Tensors

_STAGES = "stages"  # The key, in a pipeline's saved state, of the stages' sizes.


class _Rank(Trainer):
    _peers: Peers | None

    @staticmethod
    def leads() -> bool:
        return dist.get_rank() == 0

    def check_same_data(self, fingerprint: str) -> None:
        found = self._peers.gather(fingerprint) if self._peers else []
        if others := [rank for rank, each in enumerate(found) if each != found[0]]:
            raise ValueError(
                f"rank {others[0]} has other recordings than rank 0; give every node the same data"
            )

    def agree(self, stop: bool) -> bool:
        return bool(self._peers.broadcast(int(stop), source=0)) if self._peers else stop

    def _of_all_ranks(self, score: Score) -> Score:
        if self._peers is None:
            return score
        parts = self._peers.gather((score.loss, score.weight, dict(score.tally)))
        return sum((Score(*part) for part in parts), Score())


class DataTrainer(_Rank):
    """Each rank takes a share of every batch. The update is that of one process."""

    _peers: Peers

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
        score, state = self.run(batch, indices)
        whole = sum(self._peers.gather(counts * score.weight)) or 1
        penalty: Tensor | float = 0.0
        if self.penalizes:
            steps = int(batch.lengths.sum())
            penalty = penalties.over_ranks(state, self.recipe.train, self._peers, steps, counts)
        # DistributedDataParallel takes the mean over ranks, where the sum of the shares is wanted.
        (ranks * (counts * score.weight / whole * score.mean + penalty)).backward()
        if counts:
            self.count(score, score.mean + penalty)
        self.update(batch, learning_rate)

    def drain(self) -> Score:
        return self._of_all_ranks(super().drain())


class ShardTrainer(_Rank):
    """Each rank trains its part of every hidden layer. `model` is brought up to date after each epoch."""

    def __init__(self, recipe: Recipe, model: nn.Sequential) -> None:
        if recipe.train.memory:
            raise ValueError('train.memory does not combine with parallel.mode = "shard"')
        super().__init__(recipe, model)
        self._peers = Peers()
        self.network = self._sharded = distributed.shard(model)
        self._shards = {n: m for n, m in self._sharded.named_children() if isinstance(m, distributed.Sharded)}
        # This rank's parameters go by the names that they have in the whole model.
        layers = dict(model.named_children()) | {name: shard.layer for name, shard in self._shards.items()}
        self.parameters = dict(torch.nn.ModuleDict(layers).named_parameters())
        self.optimizer = Optimizer(self.parameters.values(), recipe.train, delays.parameters_of(model))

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

    def drain(self) -> Score:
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
                f"{len(model)} with its readout; lengthen {size_key(recipe)}"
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
                group["lr"] = group_rate(group, learning_rate, self.delay_pace)
        weight = self.task.weight_of(batch.labels)
        self._pipeline.step(batch.x, (batch.labels, list(indices)), lengths=batch.lengths, weight=weight)

    def drain(self) -> Score:
        assert self._pipeline is not None
        self._pipeline.drain()
        self._pipeline.share_weights()
        return self._of_all_ranks(super().drain())  # Only the last stage has counted anything.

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

    def _counted_loss(self, outputs: Tensor, target: tuple[Tensor, list[int]]) -> Tensor:
        score = self.score(outputs, *target)
        self.count(score, loss := score.mean)
        if not self.totals.loss.isfinite():
            raise FloatingPointError("the loss is not finite")
        return loss

    def _stage_optimizer(self, parameters: list[Tensor], delay: int) -> torch.optim.Optimizer:
        settings, train = self.recipe.parallel, self.recipe.train
        groups, rate = (
            parameter_groups(parameters, train, delays.parameters_of(self.model)),
            train.learning_rate,
        )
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
