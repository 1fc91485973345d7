"""Imports the code that a user names, and takes what it registers along to other processes."""

import contextlib
import hashlib
import importlib
import importlib.util
import os
import pickle
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fewfire.training.recipes.registry import REGISTRIES

_imported: list[str] = []


def import_code(target: str) -> None:
    """Imports a Python file, or a module by its name, which may also be in the current folder."""
    if target.endswith(".py") or os.sep in target or "/" in target:
        if not (file := Path(target).expanduser().resolve()).is_file():
            raise FileNotFoundError(f"--import found no file {target}; a module is named with dots, as a.b")
        target, folder = str(file), str(file.parent)
    elif all(part.replace("-", "_").isidentifier() for part in target.split(".")):
        file, folder = None, os.getcwd()
    else:
        raise ValueError(f"expected --import with a .py file or a module's name, got {target!r}")
    if folder not in sys.path:  # Last, so that a neighbour called random.py hides nothing.
        sys.path.append(folder)
    try:
        importlib.import_module(target) if file is None else _run_once(file)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.name == "<module>"]
        place = f" in {own[-1].filename}, line {own[-1].lineno}" if own else ""
        raise ImportError(f"--import {target} failed{place}: {type(error).__name__}: {error}") from error
    if target not in _imported:
        _imported.append(target)


def _run_once(file: Path) -> None:
    """Its name is the same in every process, so its classes can be pickled, and is no other module's."""
    name = "fewfire_import_" + hashlib.sha256(os.fsencode(file)).hexdigest()[:12]
    if name in sys.modules:
        return
    if (spec := importlib.util.spec_from_file_location(name, file)) is None or spec.loader is None:
        raise ValueError("it is not a .py file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


class Registrations:
    """Unpickled in a worker, it imports and registers what this process has. Send it ahead of a recipe.

    A factory that cannot be pickled, such as a lambda, arrives only if an import or the main script's top
    level registers it there too. Otherwise the worker says that it does not know the name.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        entries = {}
        for kind, registry in REGISTRIES.items():
            for name in [name for name in registry if name not in registry.built_in]:
                with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
                    entries[kind, name] = pickle.dumps(registry[name])
        return _arrive, (_imported, entries)


def _arrive(imported: Sequence[str], entries: Mapping[tuple[str, str], bytes]) -> None:
    for target in imported:
        import_code(target)
    for (kind, name), entry in entries.items():
        with contextlib.suppress(AttributeError, ImportError):  # A notebook's functions are in no module.
            REGISTRIES[kind].add(name, found := pickle.loads(entry))
            if kind == "task":
                found.factory.kind = name  # As `register_task` did to the class in the other process.
