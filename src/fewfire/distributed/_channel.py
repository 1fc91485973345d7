"""Messages of any size between two ranks, on `torch.distributed` sends."""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist

from fewfire.distributed import _wire

Group = dist.ProcessGroup | None

_TAG = 0xFF12E  # Any number that the user's own sends are unlikely to use.
_FIRST_CAPACITY = 1 << 16  # Bytes. Enough for most messages at batch 1, and cheap to allocate for each.


class RankError(ConnectionError):
    """Another rank died, is stuck, or raised an error. The message names the rank at fault.

    Example:
        >>> try:
        ...     results = ff.distributed.launch(work, 2)
        ... except ff.distributed.RankError as error:
        ...     print(error)
        rank 1 died of signal 9 (Killed), perhaps for lack of memory
    """


class Channel:
    """An ordered stream of messages to one peer, and one back. Both ends must make theirs together.

    Gloo moves nothing until a receive is posted, and a receive needs a size. So the receiver posts a buffer
    ahead of time, whose capacity both ends work out from the messages so far, and only a message that
    outgrows it needs a second transfer.

    `window` is how many messages may be unread before `send` waits.
    """

    blocked: ClassVar[bool] = False  # Whether this process is now waiting on some channel.

    def __init__(self, peer: int, group: dist.ProcessGroup, window: int = 2) -> None:
        self.sent = 0  # In bytes.
        self._peer, self._group, self._window = peer, group, window
        self._send_capacity = self._receive_capacity = _FIRST_CAPACITY
        self._sending: deque[list[Any]] = deque()
        self._posted: tuple[np.ndarray, Any] | None = None

    def send(self, value: Any) -> None:
        self.send_encoded(_wire.encode(value))

    def send_encoded(self, message: np.ndarray) -> None:
        self.flush(keep=self._window - 1)
        parts = message[: self._send_capacity], message[self._send_capacity :]
        with self._naming_peer():
            self._sending.append(
                [self._group.send([torch.from_numpy(part)], self._peer, _TAG) for part in parts if len(part)]
            )
        self._send_capacity = _grown(self._send_capacity, len(message))
        self.sent += len(message)

    def flush(self, keep: int = 0) -> None:
        with self._naming_peer():
            while len(self._sending) > keep:
                for work in self._sending.popleft():
                    work.wait()

    def expect(self) -> None:
        """Lets the next message arrive in the background. One must be on its way, now or later."""
        if self._posted is None:
            buffer = np.empty(self._receive_capacity, np.uint8)
            with self._naming_peer():
                self._posted = buffer, self._group.recv([torch.from_numpy(buffer)], self._peer, _TAG)

    def receive(self) -> Any:
        self.expect()
        assert self._posted is not None
        (message, work), self._posted = self._posted, None
        with self._naming_peer():
            work.wait()
            size = _wire.size(message)
            if size > len(message):
                rest = np.empty(size - len(message), np.uint8)
                self._group.recv([torch.from_numpy(rest)], self._peer, _TAG).wait()
                message = np.concatenate([message, rest])
        self._receive_capacity = _grown(self._receive_capacity, size)
        return _wire.decode(message)

    @contextlib.contextmanager
    def _naming_peer(self) -> Iterator[None]:
        Channel.blocked = True
        try:
            yield
        except RuntimeError as error:
            rank = dist.get_global_rank(self._group, self._peer)
            raise RankError(f"rank {dist.get_rank()} lost contact with rank {rank}") from error
        finally:
            Channel.blocked = False


def _grown(capacity: int, size: int) -> int:
    """Half as much again is spare, so that messages of about one size rarely need a second transfer."""
    return capacity if size <= capacity else size + size // 2


class Peers:
    """Channels to every other rank of a group. Each method is collective."""

    def __init__(self, group: Group = None) -> None:
        self.group = resolve(group)
        self.rank, self.size = self.group.rank(), self.group.size()
        self._channels = {r: Channel(r, self.group) for r in range(self.size) if r != self.rank}

    def __deepcopy__(self, memo: Any) -> "Peers":
        return Peers(self.group)

    @property
    def sent(self) -> int:
        return sum(channel.sent for channel in self._channels.values())

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in order of rank. This rank's own is passed through."""
        message = _wire.encode(value) if self._channels else None
        return self._swap(dict.fromkeys(self._channels, message), value)

    def exchange(self, values: Sequence[Any]) -> list[Any]:
        """Sends `values[r]` to rank r, and returns what each rank had for this one."""
        return self._swap({rank: _wire.encode(values[rank]) for rank in self._channels}, values[self.rank])

    def broadcast(self, value: Any, source: int) -> Any:
        return self.gather(value if self.rank == source else None)[source]

    def _swap(self, messages: dict[int, Any], own: Any) -> list[Any]:
        for rank, channel in self._channels.items():
            channel.expect()
            channel.send_encoded(messages[rank])
        values = [own if rank == self.rank else self._channels[rank].receive() for rank in range(self.size)]
        for channel in self._channels.values():
            channel.flush()
        return values


def resolve(group: Group) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise ValueError(
            "expected a process group: start with torchrun and enter fewfire.distributed.join(), or use "
            "fewfire.distributed.launch"
        )
    group = dist.group.WORLD if group is None else group
    if "gloo" not in dist.get_backend_config(group):
        raise ValueError("expected a gloo group, such as group=torch.distributed.new_group(backend='gloo')")
    assert group is not None
    return group
