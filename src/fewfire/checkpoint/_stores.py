"""Remote memory: where snapshots wait between the forward and the backward pass."""

import contextlib
import errno
import math
import os
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class Host:
    """Keeps what a schedule stores in main memory, which is pinned if the model is on a GPU.

    For a model on the CPU this memory counts against the budget, so `Disk` is the default there.

    Example:
        >>> long = ff.nn.Checkpointed(ff.nn.LIF(8, 16), "remote", store=ff.checkpoint.Host())
    """


@dataclass(frozen=True)
class Disk:
    """Keeps what a schedule stores in one temporary file.

    The file has no name, so it goes away with the process even if that is killed.

    Args:
        folder: Where the file is made. The default is the system's folder for temporary files.

    Example:
        >>> long = ff.nn.Checkpointed(ff.nn.LIF(8, 16), "remote", store=ff.checkpoint.Disk("."))
    """

    folder: str | os.PathLike[str] | None = None


Store = Host | Disk


def default_store(device: torch.device) -> Store:
    return Disk() if device.type == "cpu" else Host()


def _folder_of(disk: Disk) -> str:
    return tempfile.gettempdir() if disk.folder is None else os.path.expanduser(disk.folder)


def free_bytes(disk: Disk) -> float:
    """A folder that cannot be used has no limit here. It gets its error when a file is needed in it."""
    return shutil.disk_usage(_folder_of(disk)).free if os.path.isdir(_folder_of(disk)) else math.inf


class _Medium(Protocol):
    def write(self, step: int, data: Tensor) -> None: ...
    def read(self, step: int, into: Tensor) -> None: ...
    def close(self) -> None: ...


class _HostMemory:
    def __init__(self) -> None:
        self._held: dict[int, Tensor] = {}

    def write(self, step: int, data: Tensor) -> None:
        self._held[step] = torch.empty_like(data, device="cpu", pin_memory=data.is_cuda).copy_(data)

    def read(self, step: int, into: Tensor) -> None:
        into.copy_(self._held.pop(step))

    def close(self) -> None:
        self._held.clear()


class _File:
    def __init__(self, disk: Disk) -> None:
        self._folder = _folder_of(disk)
        self._places: dict[int, tuple[int, int]] = {}  # Offset and checksum, by step.
        with self._explained("create a file for snapshots"):
            self._file = tempfile.TemporaryFile(buffering=0, prefix="fewfire-", dir=self._folder)  # noqa: SIM115

    def write(self, step: int, data: Tensor) -> None:
        left = data.cpu().numpy().data
        with self._explained(f"write the snapshot of step {step}"):
            self._places[step] = self._file.seek(0, os.SEEK_END), zlib.crc32(left)
            while left:
                left = left[self._file.write(left) :]

    def read(self, step: int, into: Tensor) -> None:
        offset, checksum = self._places.pop(step)
        staged = into if into.is_cpu else torch.empty_like(into, device="cpu")
        left = whole = staged.numpy().data
        with self._explained(f"read the snapshot of step {step}"):
            self._file.seek(offset)
            while left and (count := self._file.readinto(left)):
                left = left[count:]
            if left or zlib.crc32(whole) != checksum:
                raise OSError(errno.EIO, f"it is damaged ({'cut short' if left else 'wrong checksum'})")
        into.copy_(staged)

    def close(self) -> None:
        self._file.close()

    @contextlib.contextmanager
    def _explained(self, doing: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"Checkpointed could not {doing} in {self._folder}: {error.strerror or error}. "
                "To use another folder, pass store=fewfire.checkpoint.Disk(folder)",
            ) from error


class Link:
    """An open store. Transfers run in order on a thread of their own, beside the computation."""

    def __init__(self, store: Store) -> None:
        self._medium: _Medium = _File(store) if isinstance(store, Disk) else _HostMemory()
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="fewfire-snapshots")
        self._stream: torch.cuda.Stream | None = None
        # For an abandoned graph. The worker's thread ends by itself once its executor is collected.
        self._close_medium = weakref.finalize(self, self._medium.close)

    def send(self, steps: Sequence[int], buffers: Sequence[Tensor]) -> Future[None]:
        return self._start(self._medium.write, steps, buffers)

    def fetch(self, steps: Sequence[int], buffers: Sequence[Tensor]) -> Future[None]:
        return self._start(self._medium.read, steps, buffers)

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)
        self._close_medium()

    def _start(
        self, move: Callable[[int, Tensor], None], steps: Sequence[int], buffers: Sequence[Tensor]
    ) -> Future[None]:
        beside: Any = contextlib.nullcontext()
        if buffers[0].is_cuda:  # On the model's own stream, a copy would queue behind the next chunk.
            device = buffers[0].device
            self._stream = self._stream or torch.cuda.Stream(device)
            self._stream.wait_stream(torch.cuda.current_stream(device))
            beside = torch.cuda.stream(self._stream)

        def transfer() -> None:
            with beside:
                for step, buffer in zip(steps, buffers, strict=True):
                    move(step, buffer)

        return self._worker.submit(transfer)
