"""The order of a stage's work. Real processes and the one-process executor run this same code."""

from collections import deque
from typing import Any

from fewfire.distributed._channel import Channel
from fewfire.distributed._stage import MicroBatch, Stage


class LocalLink:
    """One end of a pair of queues, which stands in for a `Channel` within a process."""

    sent = 0

    def __init__(self, inbox: deque[Any], outbox: deque[Any]) -> None:
        self.send, self.receive = outbox.append, inbox.popleft

    def expect(self) -> None:
        pass

    def flush(self) -> None:
        pass


Link = Channel | LocalLink


def depth(stage: int, stages: int) -> int:
    """The micro-batches that a stage starts between the forward and the backward pass of one."""
    return 2 * (stages - 1 - stage)


class Worker:
    """Feeds a stage. Forward goes each `MicroBatch`, then None for a drain; back come the gradients.

    A step needs the same step of the stage before and an earlier one of the stage after. So one process can
    run the stages' steps from first to last, and their drains from last to first.
    """

    def __init__(
        self, stage: Stage, depth: int, accumulates: bool, before: Link | None, after: Link | None
    ) -> None:
        self.links = [link for link in (before, after) if link is not None]
        self._stage, self._depth, self._accumulates = stage, depth, accumulates
        self._before, self._after = before, after
        self._weight = 0.0  # Of the micro-batches since the last update.

    def step(self, batch: MicroBatch | None) -> None:
        """One forward pass and, once the pipeline is full, one backward pass."""
        if self._before is not None:
            if (fields := self._before.receive()) is None:
                raise ValueError(
                    "expected the same number of steps on each rank, but an earlier one made fewer"
                )
            self._before.expect()
            batch = MicroBatch(*fields)
        assert batch is not None
        output = self._stage.forward(batch, weight=batch.weight if self._accumulates else 1)
        self._weight += batch.weight
        if self._after is not None:
            self._after.send(tuple(output))
            self._after.expect()
        if len(self._stage.in_flight) > self._depth:
            self._backward()

    def finish(self) -> None:
        """The backward passes that are still due."""
        while self._stage.in_flight:
            self._backward()
        if self._accumulates and self._weight:
            self._stage.update(divisor=self._weight)
        self._weight = 0.0

    def announce_end(self) -> None:
        if self._before is not None and self._before.receive() is not None:
            raise ValueError("expected the same number of steps on each rank, but an earlier one made more")
        if self._after is not None:
            self._after.send(None)

    def _backward(self) -> None:
        grads = []
        if self._after is not None:
            grads = self._after.receive()
            if len(self._stage.in_flight) > 1:
                self._after.expect()
        grads = self._stage.backward(grads)
        if self._before is not None:
            self._before.send(grads)  # Before the update, which the neighbour need not wait for.
        if not self._accumulates:
            self._stage.update()
