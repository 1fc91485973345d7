"""Hands a run's files between ranks, whose machines need not share a disk.

Only rank 0 writes the run's folder. Each other rank works from a temporary one, with copies of what it needs.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fewfire._atomic import write_atomically
from fewfire.distributed import Peers
from fewfire.training.runs import folders, storage


@contextlib.contextmanager
def working_folder(folder: Path, peers: Peers) -> Iterator[Path]:
    if peers.rank == 0:
        yield folder
    else:
        with tempfile.TemporaryDirectory(prefix="fewfire-") as temporary:
            yield Path(temporary)


def share_latest_save(folder: Path, working: Path, peers: Peers) -> None:
    """Gives every rank the save with the most epochs, whichever of them finds it in its `folder`.

    Torchrun may number the nodes differently at each start, so rank 0 need not be the one that saved last.
    """
    file = folder / folders.STATE
    saves = peers.gather(_summary(file))
    found = {rank: save for rank, save in enumerate(saves) if save is not None}
    if not found:
        return
    source = max(found, key=lambda rank: len(found[rank]))
    if others := [rank for rank, save in found.items() if save != found[source][: len(save)]]:
        raise ValueError(
            f"cannot resume: ranks {source} and {others[0]} find different runs in their folders; "
            f"move away the {folders.STATE} that is not to be continued"
        )
    _copy(file, working / folders.STATE, peers, source)


def share_model(working: Path, peers: Peers) -> None:
    _copy(working / folders.MODEL, working / folders.MODEL, peers, source=0)


def _summary(file: Path) -> list[Any] | None:
    """An earlier save of a run has the start of a later one's summary. No two runs take the same time."""
    if not file.exists():
        return None
    info = storage.load(file, "resume")[1]
    return [info["fingerprint"], *(entry["seconds"] for entry in info["history"])]


def _copy(file: Path, target: Path, peers: Peers, source: int) -> None:
    content = (
        torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.uint8) if peers.rank == source else None
    )
    content = peers.broadcast(content, source)
    if peers.rank == source == 0:
        return
    with folders.claimed(target.parent) if peers.rank == 0 else contextlib.nullcontext():
        if peers.rank == 0 and not target.exists():
            folders.check_free(target.parent)
        write_atomically(target, content.numpy().tobytes())
