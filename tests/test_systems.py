"""What macOS and Windows lack or name differently, played on any system."""

import ctypes
import errno
import io
import mmap
import os
import re
import signal
import socket
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import fewfire as ff
from fewfire import _atomic, cli
from fewfire.bench import timing
from fewfire.distributed import _launch, _membership
from fewfire.engine import tracing
from fewfire.engine.cpu.compiler import library, machine
from fewfire.engine.cpu.runtime import pool, queue, threads
from fewfire.training.recipes import capacity


@pytest.fixture
def pretend(monkeypatch):
    """Shows one module another system. Changing `sys.platform` itself would mislead the libraries too."""

    def pretend(module, platform):
        monkeypatch.setattr(module, "sys", SimpleNamespace(**vars(sys) | {"platform": platform}))

    return pretend


@pytest.mark.parametrize(
    "target",
    [
        machine.Target("arm64-apple-darwin24.0.0", "apple-m1", ""),
        machine.Target("x86_64-pc-windows-msvc-elf", "znver3", "+avx2"),  # LLVM's JIT loads no COFF.
    ],
    ids=["macos", "windows"],
)
def test_the_queue_and_a_cell_compile_and_call_nothing_that_the_system_may_lack(target):
    layer = ff.nn.EGRU(3, 3)
    program = tracing.program(layer.cell, tracing.split_constants(layer.constants()).signature, True, True)
    for source in queue.run_queue, program.forward, program.backward:
        code = library.object_code(source, target)
        assert code[:4] == (b"\xcf\xfa\xed\xfe" if "apple" in target.triple else b"\x7fELF")
        symbols = set(re.findall(rb"(?<=\0)_*([a-z][a-z0-9_]{3,})(?=\0)", code))
        own = {
            name for name in symbols if re.match(rb"ltmp|text|const|literal|compact_unwind|eh_frame", name)
        }
        assert {b"kernel"} <= symbols - own <= {b"kernel", b"memset", b"memcpy", b"bzero", b"chkstk"}


def test_numba_s_variables_name_the_processor_of_our_kernels_too(monkeypatch):
    monkeypatch.setenv("NUMBA_CPU_NAME", "nehalem")
    monkeypatch.delenv("NUMBA_CPU_FEATURES", raising=False)
    assert machine.host.__wrapped__()[1:] == ("nehalem", "")
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "+avx")
    assert machine.host.__wrapped__().features == "+avx"


@pytest.mark.parametrize("name", ["torch_cpu.dll", "libtorch_cpu.dylib"])
def test_torch_s_library_is_found_by_its_other_names_and_without_a_fork(name, tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    for file in name, "torch_cpu.lib", "torch_cpu.pdb":
        (tmp_path / "lib" / file).touch()
    opened, loaded = [], SimpleNamespace(torch_parallel_for=SimpleNamespace())
    monkeypatch.setattr(threads, "torch", SimpleNamespace(__file__=tmp_path / "__init__.py"))
    monkeypatch.setattr(threads, "os", SimpleNamespace())
    monkeypatch.setattr(ctypes, "CDLL", lambda path: opened.append(path) or loaded)
    assert threads._parallel_for.__wrapped__() is loaded.torch_parallel_for
    assert opened == [str(tmp_path / "lib" / name)]


def test_memory_is_mapped_without_linux_s_flags(monkeypatch):
    monkeypatch.setattr(pool, "mmap", SimpleNamespace(mmap=mmap.mmap))
    assert pool.Pool().empty((1 << 20,), torch.float32).fill_(1).sum() == 1 << 20


def test_nothing_needs_proc(monkeypatch, tmp_path):
    for module in timing, _membership:
        monkeypatch.setattr(module, "Path", lambda _: tmp_path / "absent")
    _membership._calm_transport()
    assert timing.machine()["processor"].partition(" (")[0]


@pytest.mark.parametrize("refusals", [2, 10**6])
def test_windows_waits_for_a_reader_to_close_the_file_that_it_replaces(
    refusals, pretend, tmp_path, monkeypatch
):
    replace, left, file = os.replace, iter(range(refusals)), tmp_path / "save"

    def refusing(*paths):
        if next(left, None) is not None:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(*paths)

    file.write_text("old")
    pretend(_atomic, "win32")
    monkeypatch.setattr(os, "replace", refusing)
    monkeypatch.setattr(_atomic, "_RETRY_SECONDS", 0)
    if refusals == 2:
        _atomic.write_atomically(file, "new")
    else:
        with pytest.raises(OSError, match=r"Access is denied.*intact"):
            _atomic.write_atomically(file, "new")
    assert file.read_text() == ("new" if refusals == 2 else "old") and os.listdir(tmp_path) == ["save"]


@pytest.mark.parametrize(
    "message",
    [
        "DefaultCPUAllocator: not enough memory: you tried to allocate 8589934592 bytes.",
        "MPS backend out of memory (MPS allocated: 17.9 GiB)",
    ],
)
def test_running_out_of_memory_is_explained_in_any_words(message):
    with (
        pytest.raises(MemoryError, match="batch_size"),
        capacity.explaining_memory(ff.training.Recipe.read("digits")),
    ):
        raise RuntimeError(message)


def test_each_system_s_loopback_is_named(pretend, monkeypatch):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo0"), (4, "en0")])
    pretend(_launch, "darwin")
    assert _launch._loopback_interface() == "lo0"
    pretend(_launch, "win32")
    assert _launch._loopback_interface() == "Loopback Pseudo-Interface 1"


def test_the_store_works_without_libuv(pretend, monkeypatch):
    real = dist.TCPStore

    def without_libuv(*arguments, use_libuv=True, **options):
        assert not use_libuv, "use_libuv was requested but PyTorch was built without libuv support"
        return real(*arguments, use_libuv=False, **options)

    pretend(_membership, "win32")
    monkeypatch.setattr(dist, "TCPStore", without_libuv)
    host = _membership.host_store("127.0.0.1", 0)
    guest = _membership.connect("127.0.0.1", host.port).clone()
    guest.compare_set("verdict", "", "fine")
    assert host.multi_get(["verdict"]) == [b"fine"]


def test_a_rank_s_death_is_told_without_sigkill_and_with_backslashes(monkeypatch):
    monkeypatch.setattr(_launch, "signal", SimpleNamespace(strsignal=signal.strsignal))
    process, store = SimpleNamespace(join=int, exitcode=-15), SimpleNamespace(check=lambda _: False)
    assert "rank 1 died of signal 15" in _launch._cause_of_death(1, process, store)
    assert _membership.is_lost_contact(
        RuntimeError(r"[C:\gloo\gloo\transport\uv\unbound_buffer.cc:67] Timed out")
    )


def test_a_narrow_console_loses_no_line_and_a_closed_pipe_is_no_error(pretend, monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), "cp437")
    monkeypatch.setattr(sys, "stdout", console)
    monkeypatch.setattr(sys, "argv", ["fewfire", "--version"])
    monkeypatch.setattr(cli, "__version__", "はい")
    with pytest.raises(SystemExit):
        cli.main()
    console.flush()
    assert console.buffer.getvalue().split() == [b"fewfire", rb"\u306f\u3044"]
    pretend(cli, "win32")
    assert cli._is_closed_pipe(OSError(errno.EINVAL, "Invalid argument"))
    assert not cli._is_closed_pipe(OSError(errno.EINVAL, "Invalid argument", "a?.wav"))
