"""Notices when the code of a registered cell, connection or task has changed since a run.

A run stores a hash, and never the code. It covers the factory and all of the user's own functions, classes
and constants that the factory names, directly or through others. So the rest of the file may change, and so
may comments, docstrings and layout.
"""

import ast
import dataclasses
import functools
import hashlib
import inspect
import sys
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from fewfire.training.recipes.recipe import Recipe
from fewfire.training.recipes.registry import REGISTRIES

_SPECIAL = "__init__", "__post_init__", "__call__"  # Python itself writes most of the others.


def hashes(recipe: Recipe) -> dict[str, str]:
    """By a description such as "cell 'mine'". What is built in has none."""
    used = {("task", recipe.task.kind), *recipe.model.named}
    return {
        f"{kind} {name!r}": _hash(REGISTRIES[kind][name].factory)
        for kind, name in sorted(used)
        if name in REGISTRIES[kind] and name not in REGISTRIES[kind].built_in
    }


def record(recipe: Recipe) -> dict[str, Any]:
    """What a run's files note. Those of a built-in model stay as older versions can read them."""
    return {"code": found} if (found := hashes(recipe)) else {}


def warn_of_changes(saved: Mapping[str, str], recipe: Recipe, folder: Path) -> None:
    for what, now in hashes(recipe).items():
        if saved.get(what, now) != now:
            warnings.warn(
                f"the code of the {what} has changed since the run in {folder} was trained, so its "
                "results may differ; restore that code, or train a new run",
                stacklevel=3,
            )


def _hash(factory: Any) -> str:
    return hashlib.sha256("\n".join(_Walk(factory).lines(factory)).encode(errors="replace")).hexdigest()[:16]


class _Walk:
    def __init__(self, factory: Any) -> None:
        self._package = str(getattr(getattr(factory, "func", factory), "__module__", "")).partition(".")[0]
        self._seen: dict[int, Any] = {}  # Each is kept, so that its id is too.

    def _is_own(self, module: str | None) -> bool:
        package = (module or "").partition(".")[0]
        if package == "fewfire" or package in sys.stdlib_module_names:
            return False
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package == self._package or not {"site-packages", "dist-packages"} & set(Path(file).parts)

    def lines(self, value: Any) -> Iterator[str]:
        """Lists and other objects are left out, since a program may fill them as it runs."""
        if isinstance(value, bool | int | float | str | None):
            yield repr(value)
            return
        if isinstance(value, FunctionType | type | dict) and id(value) in self._seen:
            return
        self._seen[id(value)] = value
        parts: Any = ()
        if isinstance(value, FunctionType | type) and not self._is_own(value.__module__):
            parts = [value.__qualname__]
        elif isinstance(value, FunctionType):
            parts = self._of_function(inspect.unwrap(value))
        elif isinstance(value, type):
            members = {k: v for k, v in vars(value).items() if k in _SPECIAL or not k.startswith("__")}
            parts = [*value.__bases__, members]
        elif isinstance(value, tuple):
            parts = value
        elif isinstance(value, dict):
            parts = value.items()
        elif isinstance(value, functools.partial):
            parts = value.func, value.args, value.keywords
        elif dataclasses.is_dataclass(value):  # A cell, a surrogate or a connection.
            parts = [type(value), *(getattr(value, field.name) for field in dataclasses.fields(value))]
        elif isinstance(value, property):
            parts = [value.fget]
        elif callable(value):
            parts = [getattr(value, "__wrapped__", getattr(value, "__func__", type(value)))]
        for part in parts:
            yield from self.lines(part)

    def _of_function(self, function: FunctionType) -> Iterator[Any]:
        if function.__name__ == "__init__" and function.__code__.co_filename == "<string>":
            return  # A dataclass wrote it, from the defaults that its class holds.
        yield from (_text(function.__code__), function.__defaults__, function.__kwdefaults__)
        names, closure = sorted(_names(function.__code__)), inspect.getclosurevars(function).nonlocals
        for value in [
            *closure.values(),
            *(function.__globals__[n] for n in names if n in function.__globals__),
        ]:
            if isinstance(value, ModuleType) and self._is_own(value.__name__):
                yield from (vars(value)[name] for name in names if name in vars(value))
            else:
                yield value


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


@functools.cache  # The file may be edited while a run trains, and what counts is the code that is running.
def _text(code: CodeType) -> str:
    """Source reads the same in every version of Python. Bytecode does not, but a prompt leaves no source."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except SyntaxError:  # The lines of a lambda need not be a statement.
        return "".join(inspect.getsource(code).split())
    except OSError:
        constants = [_text(each) if isinstance(each, CodeType) else each for each in code.co_consts]
        return repr((code.co_code, code.co_names, constants))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.unparse(tree)
