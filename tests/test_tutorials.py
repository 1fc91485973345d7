"""Each tutorial is followed down to its section "Where next", as a reader would follow it.

A block that begins with a comment such as `# name.toml` is saved under that name. Other Python blocks run as
one program, and of a shell block the `fewfire` commands run. To be quick, the test sets every number of
epochs and seeds to 1, and leaves out most of the digits.

`python tests/test_tutorials.py PAGE FOLDER` follows a page at full length, and renews its picture.
"""

import contextlib
import re
import shlex
import sys
from pathlib import Path
from unittest import mock

import matplotlib
import pytest
from PIL import Image

from fewfire import cli
from fewfire.data.sources import digits
from fewfire.training.recipes import cells, imports
from fewfire.training.sweeps import workers

PAGES = sorted(p for p in (Path(__file__).parent.parent / "docs/tutorials").glob("*.md") if p.stem != "index")
DIGITS_KEPT = 150


def follow(text, picture):
    steps = text.partition("\n## Where next")[0]
    names = {"__name__": "__main__"}
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", steps, re.DOTALL | re.MULTILINE):
        if file := re.match(r"# (\w+\.(?:py|toml))\n", block):
            Path(file[1]).write_text(block)
        elif language == "python":
            exec(compile(block, picture, "exec"), names)
        elif language == "sh":
            for command in re.findall(r"^fewfire (.*)", block.replace("\\\n", ""), re.MULTILINE):
                assert cli.main(shlex.split(command, comments=True)) == 0, command


def shortened(text):
    return re.sub(r"(epochs = |--epochs |--seeds )\d+", r"\g<1>1", text)


@pytest.fixture
def pyplot():
    matplotlib.use("agg")
    from matplotlib import pyplot

    yield pyplot
    pyplot.close("all")


@pytest.fixture
def less_work(monkeypatch):
    few = tuple(part[:DIGITS_KEPT] for part in digits._bundled())
    monkeypatch.setattr(digits, "_bundled", lambda: few)

    def in_this_process(trials, home, *_, **__):
        return [(trial, workers.train_one(trial, home)) for trial in trials]

    monkeypatch.setattr(workers, "train_all", in_this_process)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The reader's, from which nothing stays imported or registered for other tests."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(imports, "_imported", [])
    with mock.patch.dict(cells.CELLS):
        yield tmp_path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_tutorial_ends_in_its_picture(page, pyplot, folder, less_work):
    shown = page.with_suffix(".png")

    follow(shortened(page.read_text()), shown.name)

    assert all(ax.has_data() for ax in pyplot.gcf().axes)
    with Image.open(shown.name) as drawn, Image.open(shown) as published:
        assert drawn.size == published.size
    assert shown.stat().st_size < 60_000


if __name__ == "__main__":
    page, home = (Path(argument).resolve() for argument in sys.argv[1:])
    shown = page.with_suffix(".png")
    with contextlib.chdir(home):
        sys.path.append(str(home))
        follow(page.read_text(), shown.name)
        Image.open(shown.name).convert("RGB").quantize(256, dither=Image.Dither.NONE).save(
            shown, optimize=True
        )
