"""Remote stores: overlap, failures, and what is left behind."""

import errno
import gc
import io
import os
import tempfile
import threading
import weakref

import pytest
import torch

from fewfire.checkpoint import Disk, Double, Remote, Spans
from fewfire.nn import Checkpointed
from tests.checkpoint.compare import STEPS, WIDTH, assert_same, spikes


@pytest.fixture
def model():
    return torch.nn.GRU(WIDTH, 5).double()


@pytest.fixture
def files(monkeypatch):
    """The temporary files that are opened."""
    opened, real = [], tempfile.TemporaryFile

    def recording(**options):
        opened.append(real(**options))
        return opened[-1]

    monkeypatch.setattr(tempfile, "TemporaryFile", recording)
    return opened


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def workers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("fewfire-snapshots")]


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("ending", ["success", "abandoned", "forward_fails", "backward_fails"])
def test_nothing_is_left_behind(ending, model, files, tmp_path):
    x, reads = spikes(), []

    def read(start, stop):
        reads.append(start)
        if len(reads) == {"forward_fails": 5, "backward_fails": 9}.get(ending):
            raise KeyboardInterrupt
        return x[start:stop]

    long = Checkpointed(model, Double(4, 8), store=Disk(tmp_path))
    if ending == "abandoned":
        y, state = long(Spans(read, STEPS))
        assert not files[0].closed
        del y, state
    elif ending == "success":
        y, _ = long(Spans(read, STEPS))
        y.sum().backward()
    else:
        with pytest.raises(KeyboardInterrupt) as kept_traceback:  # noqa: F841
            long(Spans(read, STEPS))[0].sum().backward()
    assert len(files) == 1 and files[0].closed
    assert not list(tmp_path.iterdir())
    for worker in workers():
        worker.join(10)
    assert not workers()


@pytest.mark.usefixtures("no_collector")
def test_a_finished_graph_holds_no_cycle(model):
    x = spikes()
    y, state = Checkpointed(model, Remote(4))(x)
    y.sum().backward()
    alive = weakref.ref(x), weakref.ref(y)
    del x, y, state
    assert all(ref() is None for ref in alive)


def test_a_full_disk(model, monkeypatch, tmp_path):
    class Small(io.BytesIO):
        def write(self, data):
            if self.tell() >= 12_000:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(data[: 12_000 - self.tell()])

    file = Small()
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: file)
    with pytest.raises(
        OSError, match=r"write the snapshot of step 8 in .*No space left.*Disk\(folder\)"
    ) as error:
        Checkpointed(model, Remote(4, Disk(tmp_path)))(spikes())
    assert error.value.errno == errno.ENOSPC and str(tmp_path) in str(error.value) and file.closed


def test_partial_reads_and_writes(model, monkeypatch):
    class Slow(io.BytesIO):
        def write(self, data):
            return super().write(data[:1000])

        def readinto(self, buffer):
            return super().readinto(buffer[:700])

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Slow())
    assert_same(model, Remote(4), spikes())


@pytest.mark.parametrize(("damage", "cause"), [("flip", "wrong checksum"), ("truncate", "cut short")])
def test_a_damaged_snapshot(damage, cause, model, files):
    y, _ = Checkpointed(model, Remote(4))(spikes())
    file = files[0]
    file.seek(-40, os.SEEK_END)
    if damage == "flip":
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    else:
        file.truncate()
    with pytest.raises(OSError, match=f"snapshot of step 16 .*damaged.*{cause}"):
        y.sum().backward()
    assert file.closed and all(parameter.grad is None for parameter in model.parameters())


def test_a_missing_folder(model, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"create a file for snapshots in .*absent"):
        Checkpointed(model, Remote(4, Disk(tmp_path / "absent")))(spikes())


def test_transfers_run_while_the_model_does(model, monkeypatch):
    """Each transfer and the chunk after it wait for one another, which fails unless they overlap."""
    meeting, calls = threading.Barrier(2, timeout=20), []

    class Meeting(io.BytesIO):
        def seek(self, *place):
            meeting.wait()
            return super().seek(*place)

    def compute(*_):
        calls.append(len(calls))
        if len(calls) % 6:  # The last chunk of each pass has no transfer.
            meeting.wait()

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Meeting())
    model.register_forward_hook(compute)
    Checkpointed(model, Remote(4))(spikes())[0].sum().backward()
    assert len(calls) == 12
