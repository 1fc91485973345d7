"""Builds, caches and loads machine code. Each kernel and each cell is compiled when it is first needed."""

import functools
import hashlib
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llvmlite import ir

from fewfire.engine.cpu.compiler import bounds, cell_code, machine
from fewfire.engine.cpu.compiler.cache import cached
from fewfire.engine.cpu.compiler.translate import translate
from fewfire.engine.tracing import Kernel

Source = Callable[..., None] | Kernel  # A kernel in Python, or one direction of a traced cell.

_lock = threading.RLock()  # LLVM's bindings are not thread-safe.
target = machine.host  # Tests replace it to run narrower code.


@functools.cache
def _package_key() -> str:
    """Any module of the engine may go into a kernel, through a function or a constant that it imports."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@functools.cache
def _module_key(name: str) -> str:
    """A kernel may also live outside the engine, with its helpers and constants in the same module."""
    return hashlib.sha256(Path(str(sys.modules[name].__file__)).read_bytes()).hexdigest()


@functools.cache
def _announce() -> None:
    print("fewfire: compiling kernels for this processor, which are kept", file=sys.stderr, flush=True)


def object_code(source: Source, target: machine.Target, check: str | None = None) -> bytes:
    """An object file that defines the function "kernel"."""

    def build() -> bytes:
        module: Any = ir.Module()
        module.triple, module.checks_bounds = target.triple, check is not None
        if isinstance(source, Kernel):
            cell_code.write(source, module, target.lanes)
        else:
            _announce()
            translate(source, module, target.lanes)
        return machine.compile_object(str(module), target, check)

    name = source if isinstance(source, Kernel) else (_module_key(source.__module__), source.__name__)
    return cached(repr((name, _package_key(), target.key(), check)), build)


@functools.cache  # Loaded code is never freed, as a pending backward pass may hold its address.
def _load(source: Source, target: machine.Target, check: str | None) -> machine.Library:
    with _lock:
        return machine.Library(object_code(source, target, check))


def setting() -> tuple[machine.Target, str | None]:
    """What code is compiled for at present."""
    return target(), bounds.check()


def address(source: Source) -> int:
    return _load(source, *setting()).address
