"""Processes that each import fewfire from a source tree of their own.

A worker imports this module before it knows its tree, so this module must not import fewfire.
"""

import compileall
import contextlib
import importlib
import io
import multiprocessing
import os
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ProcessPoolExecutor

from benchmarks import ROOT

# Spins until its parent ends, so that it cannot outlive a benchmark that is killed.
_SPIN = "import os; parent = os.getppid(); print(flush=True)\nwhile os.getppid() == parent: sum(range(10**5))"


def unpack(revision, folder):
    """Puts a revision's src/ into `folder`, or a copy of the working tree's if `revision` is None."""
    source, without_bytecode = folder / "src", shutil.ignore_patterns("__pycache__")
    if revision is None:
        shutil.copytree(ROOT / "src", source, ignore=without_bytecode)
    else:
        archive = subprocess.run(
            ["git", "archive", "--format=zip", "--end-of-options", revision, "src"],
            cwd=ROOT,
            capture_output=True,
        )
        if archive.returncode:
            sys.exit(f"git cannot unpack {revision}: {archive.stderr.decode().strip()}")
        with zipfile.ZipFile(io.BytesIO(archive.stdout)) as files:
            files.extractall(folder)
        # Both sides get today's workloads and clock. These use only the public API.
        bench = "fewfire/bench"
        shutil.copytree(ROOT / "src" / bench, source / bench, ignore=without_bytecode, dirs_exist_ok=True)
    compileall.compile_dir(source, quiet=1)  # A first pass must not be charged for this.
    return source


def worker(source, **environment):
    """A process that keeps what it has built from one call to the next."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (source, environment))


def _start(source, environment):
    os.environ.update(environment)
    sys.path.insert(0, str(source))
    found = importlib.import_module("fewfire").__file__
    if not found.startswith(str(source)):
        raise ImportError(f"expected fewfire from {source}, got {found}")


@contextlib.contextmanager
def busy_core():
    """Another process that wants a core all the time."""
    with subprocess.Popen([sys.executable, "-S", "-c", _SPIN], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.kill()
