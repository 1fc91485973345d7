"""Each public name has a docstring with its arguments, its result and an example, and the examples run."""

import contextlib
import dataclasses
import doctest
import inspect
import re
from unittest import mock

import numpy as np
import pytest
import torch

import fewfire as ff
from docs.tools.names import MODULES, members_of, names_in
from fewfire import _schema
from fewfire.training.recipes.registry import REGISTRIES

PUBLIC = {
    f"{module}.{name}": value
    for module in MODULES
    for name, value in names_in(module).items()
    if callable(value)
}
# These need a user's recordings or several processes, or are slow. They are only compiled.
NOT_RUN = re.compile(
    r'"clips"|runs/(key)?words|distributed\.(join|launch|gradient_norm)|sweep\(|hardware\.(to_v|sim)'
)


def section(function, *titles):
    return "\n".join(re.findall(rf"^(?:{'|'.join(titles)}):\n((?: .*\n|\n)+)", docstring(function), re.M))


def docstring(value):
    return inspect.cleandoc(value.__doc__ or "") + "\n"


def arguments(value):
    if dataclasses.is_dataclass(value) and len(_schema.keys(value)) > 20:
        return []  # These are recipe keys, which have a page of their own.
    if inspect.isclass(value) and issubclass(value, BaseException):
        return []
    if inspect.isclass(value) and value.__init__ is torch.nn.Module.__init__:
        return []
    return [name for name in inspect.signature(value).parameters if not re.match("_|(self|cls)$", name)]


def lacks(value):
    if not value.__doc__:
        return ["a docstring"]
    if isinstance(value, property):
        return []
    named = re.findall(r"^    \**(\w+):", section(value, "Args", "Attributes"), re.M)
    missing = [f"the argument {name}" for name in arguments(value) if name not in named]
    if not inspect.isclass(value):
        missing += [f"{name} in its signature" for name in named if name not in arguments(value)]
        if inspect.signature(value).return_annotation not in (None, "None") and not section(value, "Returns"):
            missing.append("Returns")
    return missing


@pytest.mark.parametrize("module", MODULES)
def test_each_public_name_gives_its_arguments_its_result_and_an_example(module):
    problems = []
    for name, value in names_in(module).items():
        if not callable(value):
            continue
        example = section(value, "Example")
        problems += [
            f"{name} lacks {each}" for each in lacks(value) + ["an example"] * (">>>" not in example)
        ]
        for own, member in members_of(value).items() if inspect.isclass(value) else ():
            problems += [f"{name}.{own} lacks {each}" for each in lacks(member)]
            is_shown = own == "forward" or isinstance(member, property) or re.search(rf"\b{own}\(", example)
            if not is_shown and ">>>" not in section(member, "Example"):
                problems.append(f"{name}.{own} lacks an example, of its own or in that of its class")
    assert not problems, "\n".join(problems)


@pytest.fixture
def registries():
    """Takes back what an example registers."""
    with contextlib.ExitStack() as stack:
        for registry in REGISTRIES.values():
            stack.enter_context(mock.patch.dict(registry))
        yield


def test_the_examples_give_what_they_show(tmp_path, monkeypatch, registries):
    from matplotlib import pyplot

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(pyplot.rcParams, "backend", "agg")
    documented = {"fewfire.training.train": None} | PUBLIC  # It makes the run that others load.
    for name, value in PUBLIC.items():
        members = members_of(value) if inspect.isclass(value) else {}
        documented |= {f"{name}.{own}": member for own, member in members.items()}
    runner, report = doctest.DocTestRunner(verbose=False), []
    for name, value in documented.items():
        names = {"torch": torch, "np": np, "ff": ff, "__name__": "__main__"}
        test = doctest.DocTestParser().get_doctest(docstring(value), names, name, None, 0)
        if NOT_RUN.search(source := "".join(example.source for example in test.examples)):
            compile(source, name, "exec")
            continue
        torch.manual_seed(0)
        with ff.backend("reference"):  # It compiles nothing.
            runner.run(test, out=report.append)
        pyplot.close("all")
    assert runner.tries > 200
    assert not report, "".join(report)
