"""The index of the public names, and for the site a page of docstrings for each module."""

import importlib
import inspect
from pathlib import Path
from typing import Any

import fewfire
from docs.tools.markdown import listing, page, table
from docs.tools.names import MODULES, members_of, names_in

_INTRODUCTION = """\
These names are public, and any other module or name may change. Each has a docstring with its arguments,
shapes, result and an example, which `help(ff.nn.LIF)` also prints. The examples assume these lines:

```python
import numpy as np
import torch
import fewfire as ff
```

In a shape, T counts the steps, B the samples of a batch and N the units. The [glossary](glossary.md) defines
the other terms."""


def index(for_site: bool = False) -> str:
    """As a plain file it links each name to its source, and on the site to its entry."""
    blocks = [_INTRODUCTION]
    for module in MODULES:
        rows = [(_link(module, name, for_site), _summary(value)) for name, value in names_in(module).items()]
        about = _summary(importlib.import_module(module))
        blocks += [f"## {_short(module)}", about, table(("Name", "What it is"), rows)]
    if for_site:
        blocks.append(
            "\n".join(["```{toctree}", ":hidden:", *(f"api/{module}" for module in MODULES), "```"])
        )
    return page("Python API", "the docstrings", *blocks)


def module_page(module: str) -> str:
    """Directives for autodoc, in reStructuredText."""
    lines = [_short(module), "=" * len(_short(module)), "", f".. automodule:: {module}", ""]
    for name, value in names_in(module).items():
        if inspect.isclass(value):
            lines += [f".. autoclass:: {name}", ""]
            lines += [f"   It also has the members of :class:`{base}`.\n" for base in _public_base(value)]
            for own, member in members_of(value).items():
                kind = "property" if isinstance(member, property) else "method"
                lines += [f"   .. auto{kind}:: {own}", ""]
        elif callable(value):
            lines += [f".. autofunction:: {name}", ""]
        else:
            lines += [f".. py:data:: {name}", "", f"   {_summary(value)}", ""]
    return "\n".join(lines)


def _short(module: str) -> str:
    return module.replace("fewfire", "ff")


def _summary(value: Any) -> str:
    if isinstance(value, tuple):
        return f"The built-in names, which are {listing(f'`{name}`' for name in value)}."
    return " ".join(inspect.cleandoc(value.__doc__).split("\n\n")[0].split())


def _link(module: str, name: str, for_site: bool) -> str:
    if for_site:
        return f"{{py:obj}}`~{module}.{name}`"
    if not callable(value := names_in(module)[name]):
        return f"`{name}`"
    file = Path(inspect.getfile(inspect.unwrap(value))).relative_to(Path(fewfire.__file__).parent)
    return f"[`{name}`](../../src/fewfire/{file.as_posix()})"


def _public_base(cls: type) -> list[str]:
    """The name of the nearest, if it has one."""
    public = {
        value: f"{module}.{name}"
        for module in MODULES
        for name, value in names_in(module).items()
        if inspect.isclass(value)
    }
    return [public[base] for base in cls.__mro__[1:] if base in public][:1]
