"""Pipelined backpropagation (Kosson et al., arXiv 2003.11666)."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fewfire import nn
from fewfire._torch import pytree
from fewfire.distributed import _partition
from fewfire.distributed._channel import Channel, Group, Peers
from fewfire.distributed._schedule import Link, LocalLink, Worker, depth
from fewfire.distributed._stage import Loss, MicroBatch, Penalty, Stage
from fewfire.events import Events
from fewfire.nn import Lengths, check_size

_VERSION = 1


class Pipeline:
    """Trains consecutive parts of a model at the same time, one on each rank.

    Stage s of S updates after every micro-batch, with a gradient that is 2 (S - 1 - s) updates old. Every
    rank makes the same calls, with the same model, and trains its own part of it in place.

    Args:
        model: A `fewfire.nn.Sequential`, one inside `Checkpointed`, or a plain `torch.nn.Sequential`. A
            parameter cannot be in two stages.
        stages: How many of its modules each stage takes, with one stage for each rank. See `balance`.
        loss: `loss(output, target)` gives the mean over a micro-batch.
        optimizer: `optimizer(parameters, delay)` makes a stage's optimiser. If that has a method
            `predicted(parameter)`, as `fewfire.optim.DelayedSGD` does, forward passes use it.
        stash: Whether backward passes read the weights of their forward pass, rather than the newest.
        accumulate: Fills and drains instead, with one update for this many micro-batches and no delay. That
            equals SGD on their union.
        penalty: `penalty(state)` joins the loss at each stage that has layers with `track_activity`.
        simulate: Runs all the stages in this process, with no process group. The weights equal those of real
            ranks bit for bit, at the same number of threads.
        group: The process group, if it is not the default one.

    Example:
        >>> model = ff.nn.Sequential(ff.nn.LIF(8, 16), ff.nn.Readout(16, 3))
        >>> def optimizer(parameters, delay):
        ...     return ff.optim.DelayedSGD(parameters, 0.01, delay=delay, predict="weights")
        >>> loss = torch.nn.functional.cross_entropy
        >>> pipeline = ff.distributed.Pipeline(model, [1, 1], loss, optimizer, simulate=True)
        >>> for label in range(3):
        ...     pipeline.step(torch.rand(5, 1, 8), torch.tensor([label]))
        >>> pipeline.drain().shape
        torch.Size([3])
        >>> pipeline.share_weights()
        >>> pipeline.load_state_dict(pipeline.state_dict())
    """

    def __init__(
        self,
        model: torch.nn.Module,
        stages: Sequence[int],
        loss: Loss,
        optimizer: Callable[[list[Tensor], int], torch.optim.Optimizer],
        *,
        stash: bool = False,
        accumulate: int | None = None,
        penalty: Penalty | None = None,
        simulate: bool = False,
        group: Group = None,
    ) -> None:
        self._parts = _partition.split(model, stages)
        self._sizes, count = list(stages), len(self._parts)
        self._accumulate = None if accumulate is None else check_size("accumulate", accumulate)
        self._peers = None if simulate else Peers(group)
        if self._peers is not None and self._peers.size != count:
            raise ValueError(
                f"expected one stage for each of the {self._peers.size} ranks, got {count}; "
                "simulate=True runs any number in one process"
            )
        tracks = [any(getattr(m, "track_activity", False) for m in part.modules()) for part in self._parts]
        if penalty is not None and not any(tracks):
            raise ValueError("expected a layer with track_activity=True for the penalty to read")
        self._stages = {
            s: Stage(
                self._parts[s],
                optimizer,
                delay=depth(s, count) if accumulate is None else 0,
                stash=stash,
                loss=loss if s == count - 1 else None,
                penalty=penalty if tracks[s] else None,
            )
            for s in (range(count) if self._peers is None else [self._peers.rank])
        }
        links = self._links()
        self._workers = [
            Worker(stage, depth(s, count), bool(accumulate), links.get((s, s - 1)), links.get((s, s + 1)))
            for s, stage in self._stages.items()
        ]
        self._steps = 0  # Since the last drain.
        self._broken = False

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        """The optimisers of the stages in this process, for a learning-rate schedule."""
        return [stage.optimizer for stage in self._stages.values() if stage.optimizer is not None]

    @property
    def bytes_sent(self) -> int:
        """The bytes that this rank has sent to its neighbours so far."""
        return sum(link.sent for worker in self._workers for link in worker.links)

    def step(
        self, x: Any = None, target: Any = None, *, lengths: Lengths = None, weight: float | None = None
    ) -> None:
        """Feeds in one micro-batch. Every rank calls it as often, and only the first one's arguments count.

        Args:
            x: The model's input, such as `Events` of `[T, B, N]`. Each micro-batch may have its own T and B.
            target: What `loss` gets beside the output.
            lengths: The steps of each sample, `[B]`.
            weight: With `accumulate`, how many times its loss counts in the update's mean. The default is
                once for each sample. For a loss that is a mean over steps, pass their number.
        """
        batch = self._micro_batch(x, target, lengths) if 0 in self._stages else None
        if batch is not None and weight is not None:
            batch = batch._replace(weight=float(weight))
        with self._running():
            for worker in self._workers:
                worker.step(batch)
            self._steps += 1
            if self._accumulate and self._steps % self._accumulate == 0:
                for worker in reversed(self._workers):
                    worker.finish()

    def drain(self) -> Tensor:
        """Finishes every micro-batch in flight.

        Returns:
            On each rank, the loss of each micro-batch since the last drain, as a float64 vector.
        """
        with self._running():
            for worker in self._workers:
                worker.announce_end()
            for worker in reversed(self._workers):
                worker.finish()
                for link in worker.links:
                    link.flush()
        last = self._stages[max(self._stages)]
        losses, last.losses, self._steps = torch.tensor(last.losses, dtype=torch.float64), [], 0
        return losses if self._peers is None else self._peers.broadcast(losses, source=self._peers.size - 1)

    def share_weights(self) -> None:
        """After a drain, brings every rank's copy of the whole model up to date."""
        self._check_drained("share_weights")
        if self._peers is not None:
            for s, weights in enumerate(self._peers.gather(self._parts[self._peers.rank].state_dict())):
                if s != self._peers.rank:
                    self._parts[s].load_state_dict(weights)

    def state_dict(self) -> dict[str, Any]:
        """After a drain, gives what is needed to resume.

        Returns:
            The weights and optimisers of the stages in this process.
        """
        self._check_drained("state_dict")
        stages = {s: stage.state_dict() for s, stage in self._stages.items()}
        return {"version": _VERSION, "sizes": self._sizes, "stages": stages}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores the weights and optimisers, when no micro-batch is in flight.

        Args:
            state: This rank's own `state_dict()`, or that of a simulated pipeline.
        """
        self._check_drained("load_state_dict")
        if state.get("version") != _VERSION:
            raise ValueError(f"expected a pipeline's state of version {_VERSION}, got {state.get('version')}")
        if state["sizes"] != self._sizes:
            raise ValueError(f"expected the state of stages {self._sizes}, got that of {state['sizes']}")
        if missing := self._stages.keys() - state["stages"].keys():
            raise ValueError(f"expected the state of stage {min(missing)}, got only {list(state['stages'])}")
        for s, stage in self._stages.items():
            stage.load_state_dict(state["stages"][s])

    def _links(self) -> dict[tuple[int, int], Link]:
        """By (own stage, neighbour)."""
        count = len(self._parts)
        pairs = [(s, other) for s in self._stages for other in (s - 1, s + 1) if 0 <= other < count]
        if self._peers is not None:
            # No stage gets further ahead of its neighbour than this, so a send never waits.
            return {pair: Channel(pair[1], self._peers.group, window=2 * count + 2) for pair in pairs}
        queues: dict[tuple[int, int], deque[Any]] = {pair: deque() for pair in pairs}
        return {(s, other): LocalLink(queues[other, s], queues[s, other]) for s, other in pairs}

    def _micro_batch(self, x: Any, target: Any, lengths: Lengths) -> MicroBatch:
        if x is None:
            raise TypeError("expected an input on the first rank: step(x, target)")
        batch_dim = int(isinstance(self._parts[0], nn.SequenceModule))
        shape = getattr(x if isinstance(x, Tensor | Events) else pytree.tree_leaves(x)[0], "shape", ())
        samples = shape[batch_dim] if len(shape) > batch_dim else 1
        lengths = None if lengths is None else torch.as_tensor(lengths)
        return MicroBatch(x, lengths, target, samples, seed=int(torch.randint(2**31, ())))

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        if self._broken:
            raise ValueError("an earlier error left this pipeline's stages out of step; make a new one")
        self._broken = True
        with torch.enable_grad(), nn.whole_batches():
            yield
        self._broken = False

    def _check_drained(self, method: str) -> None:
        if self._steps:
            raise ValueError(f"expected drain() before {method}(), as micro-batches are still in flight")
