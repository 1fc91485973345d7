"""What a schedule asks for.

The machine has one working state, a local memory of snapshots and a remote one. A snapshot is named by the
step that follows it. Transfers run in the background: `Drop` waits for a `Send`, and `Restore` for a `Fetch`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Advance:
    """Moves the working state over one chunk, and keeps nothing for a backward pass."""

    start: int
    stop: int


@dataclass(frozen=True)
class Reverse:
    """Runs one chunk from the working state, which is used up, and backpropagates through it."""

    start: int
    stop: int


@dataclass(frozen=True)
class Record:
    """As `Advance`, but all that the chunk's backward pass needs becomes the local snapshot of `start`."""

    start: int
    stop: int


@dataclass(frozen=True)
class Unwind:
    """Backpropagates through a chunk that was recorded, and whose snapshot is local."""

    start: int
    stop: int


@dataclass(frozen=True)
class Keep:
    """Copies the working state to local memory."""

    step: int


@dataclass(frozen=True)
class Restore:
    """Copies a local snapshot to the working state."""

    step: int


@dataclass(frozen=True)
class Drop:
    """Frees a local snapshot."""

    step: int


@dataclass(frozen=True)
class Send:
    """Starts to copy local snapshots to remote memory, in one transfer."""

    steps: tuple[int, ...]


@dataclass(frozen=True)
class Fetch:
    """Starts to bring back what one `Send` took. It occupies local memory from now on."""

    steps: tuple[int, ...]


Action = Advance | Reverse | Record | Unwind | Keep | Restore | Drop | Send | Fetch
