"""Builds, caches and loads the shared kernels and each cell's functions."""

import functools
import importlib.metadata
import json
import sys
import threading
from pathlib import Path
from typing import NamedTuple

from fewfire.engine import noise
from fewfire.engine.cpu import bounds, cell_code, jobs, machine
from fewfire.engine.cpu.cache import cached
from fewfire.engine.tracing import Program, Slot

_lock = threading.RLock()  # LLVM's bindings are not thread-safe.
target = machine.host  # Tests replace it to run narrower code.

# Denormals are a hundred times slower, and decaying potentials reach them. The caller's mode is restored.
_FLUSH = {
    "x86_64": (
        "declare void @llvm.x86.sse.stmxcsr(ptr)\ndeclare void @llvm.x86.sse.ldmxcsr(ptr)",
        """%saved = alloca i32
           %mode = alloca i32
           call void @llvm.x86.sse.stmxcsr(ptr %saved)
           %old = load i32, ptr %saved
           %new = or i32 %old, 32832
           store i32 %new, ptr %mode
           call void @llvm.x86.sse.ldmxcsr(ptr %mode)""",
        "call void @llvm.x86.sse.ldmxcsr(ptr %saved)",
    ),
    "aarch64": (
        "declare i64 @llvm.aarch64.get.fpcr()\ndeclare void @llvm.aarch64.set.fpcr(i64)",
        """%old = call i64 @llvm.aarch64.get.fpcr()
           %new = or i64 %old, 16777216
           call void @llvm.aarch64.set.fpcr(i64 %new)""",
        "call void @llvm.aarch64.set.fpcr(i64 %old)",
    ),
}

# The callback that torch_parallel_for wants: runs workers `first` to `last`, of which there is at least one.
_ENTRY = """
{declarations}
declare void @"{kernel}"(ptr, i64)
define void @{name}(i64 %first, i64 %last, ptr %job) {{
entry:
    {enter}
    br label %work
work:
    %worker = phi i64 [%first, %entry], [%next, %work]
    call void @"{kernel}"(ptr %job, i64 %worker)
    %next = add i64 %worker, 1
    %more = icmp slt i64 %next, %last
    br i1 %more, label %work, label %done
done:
    {leave}
    ret void
}}
"""

_TASK = """
declare void @"{kernel}"(ptr, i64, i64, i64, i64)
define void @{name}(ptr %job, i64 %round, i64 %part, i64 %parts, i64 %worker) {{
    call void @"{kernel}"(ptr %job, i64 %round, i64 %part, i64 %parts, i64 %worker)
    ret void
}}
"""


class CellFunctions(NamedTuple):
    forward: int
    backward: int
    forward_streams: list[Slot]
    backward_streams: list[Slot]


@functools.cache
def _sources_key() -> str:
    here = Path(__file__).parent
    files = [Path(noise.__file__), *sorted(here.glob("kernels/*.py"))]
    files += [here / f"{name}.py" for name in ("jobs", "ir_tools", "library", "machine")]
    return repr((importlib.metadata.version("numba"), [file.read_bytes() for file in files]))


def _run_numba() -> bytes:
    print("fewfire: compiling the CPU kernels, once for this machine", file=sys.stderr, flush=True)
    from fewfire.engine.cpu import numba_settings

    with numba_settings.for_kernels():
        from fewfire.engine.cpu.kernels import kernel_modules  # Its helpers compile as they are imported.

        return json.dumps(kernel_modules()).encode()


def kernel_object(target: machine.Target, check: str | None = None) -> bytes:
    def build() -> bytes:
        modules = json.loads(cached(repr((_sources_key(), machine.host().key())), _run_numba))
        architecture = target.triple.split("-")[0].replace("arm64", "aarch64")
        declarations, enter, leave = _FLUSH.get(architecture, ("", "", ""))
        sources = [
            _ENTRY.format(name=name, kernel=kernel, declarations=declarations, enter=enter, leave=leave)
            if name in jobs.ENTRIES
            else _TASK.format(name=name, kernel=kernel)
            for name, (_, kernel) in modules.items()
        ]
        sources += [source for source, _ in modules.values()]
        return machine.compile_object(sources, modules, target, check)

    return cached(repr((_sources_key(), target.key(), check)), build)


def cell_object(program: Program, target: machine.Target, check: str | None = None) -> bytes:
    kernels = {"forward": program.forward} | ({"backward": program.backward} if program.backward else {})
    source = cell_code.cell_module(kernels, target.lanes)
    key = repr((source, _sources_key(), target.key(), check))
    return cached(key, lambda: machine.compile_object([source], kernels, target, check))


# Loaded code is never freed, as a pending backward pass may hold its address.
_load = functools.cache(machine.Library)


@functools.cache
def _kernels(target: machine.Target, check: str | None) -> dict[str, int]:
    with _lock:
        library = _load(kernel_object(target, check))
        return {name: library.address(name) for name in jobs.ENTRIES + jobs.TASKS}


@functools.lru_cache(maxsize=512)
def _cell(program: Program, target: machine.Target, check: str | None) -> CellFunctions:
    with _lock:
        library = _load(cell_object(program, target, check))
        return CellFunctions(
            library.address("forward"),
            library.address("backward") if program.backward else 0,
            cell_code.streams(program.forward),
            cell_code.streams(program.backward) if program.backward else [],
        )


def kernels() -> dict[str, int]:
    return _kernels(target(), bounds.check())


def cell(program: Program) -> CellFunctions:
    return _cell(program, target(), bounds.check())
