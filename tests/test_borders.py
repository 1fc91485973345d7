"""A package uses only what another's `__init__` offers, and torch's private names only through `_torch`."""

import ast
import functools
import re
from pathlib import Path

import fewfire

ROOT = Path(fewfire.__file__).parent
PACKAGES = {path.parent.name for path in ROOT.glob("*/__init__.py")}
PRIVATE = re.compile(r"torch(\.\w+)*\._[A-Za-z]")


@functools.cache
def nodes(path):
    return list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))


def imports(path):
    """The dotted name of each thing that a file imports."""
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def offered(package):
    for node in nodes(ROOT / package / "__init__.py"):
        if isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def reaches():
    """(file, package, name) for each import of something that the package's `__init__` does not offer."""
    for path in set(ROOT.rglob("*.py")) - {ROOT / "__init__.py"}:
        file = path.relative_to(ROOT)
        for name in imports(path):
            match name.split("."):
                case ["fewfire", package, first, *rest] if package in PACKAGES - {file.parts[0]}:
                    if rest or first.startswith("_") or first not in offered(package):
                        yield file.as_posix(), package, name


def test_no_package_imports_from_inside_another():
    found = [f"{file}: {name}" for file, _, name in sorted(reaches())]
    assert not found, "offer these from their package's __init__:\n" + "\n".join(found)


def test_only_one_module_spells_out_a_private_name_of_torch():
    found = []
    for path in set(ROOT.rglob("*.py")) - {ROOT / "_torch.py"}:
        used = (ast.unparse(node) for node in nodes(path) if isinstance(node, ast.Attribute))
        found += [
            f"{path.relative_to(ROOT)}: {name}" for name in {*imports(path), *used} if PRIVATE.match(name)
        ]
    assert not found, "move these to fewfire/_torch.py:\n" + "\n".join(sorted(found))
