"""Each tutorial is followed down to its section "Where next", as a reader would follow it.

A block that begins with a comment such as `# name.toml` is saved under that name. Other Python blocks run as
one program, and of a shell block the commands of `fewfire` and of C run, but none that installs, fetches or
records. To be quick, the test sets all epochs and seeds to 1, and has few samples and little noise.

`python -m tests.test_tutorials PAGE FOLDER` follows a page at full length, and renews its picture.
"""

import contextlib
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import matplotlib
import pytest
from PIL import Image

from fewfire import cli
from fewfire.data.sources import digits
from fewfire.data.spotting import loading, noises, streams
from fewfire.training.recipes import cells, imports, starter
from fewfire.training.sweeps import workers
from tests.training import words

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
            for line in block.replace("\\\n", "").splitlines():
                run_line(line)


def run_line(line):
    if line.startswith("fewfire "):
        assert cli.main(shlex.split(line)[1:]) == 0, line
    elif line.startswith(("cc ", "./")):
        if not shutil.which("cc"):
            pytest.skip("needs a C compiler")
        subprocess.run(line, shell=True, check=True)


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
    monkeypatch.setattr(streams, "_NOISE_SECONDS", 20)
    monkeypatch.setattr(loading, "_NOISE_STREAMS", {"validation": 1, "test": 1})
    monkeypatch.setattr(noises, "_TRACKS", 4)
    monkeypatch.setattr(starter, "_SCENES_A_WORD", 16)
    monkeypatch.setattr(starter, "_LEAST_SCENES", 16)

    def in_this_process(trials, home, *_, **__):
        return [(trial, workers.train_one(trial, home)) for trial in trials]

    monkeypatch.setattr(workers, "train_all", in_this_process)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The reader's, with whistles for recordings. Nothing stays registered from it for other tests."""
    monkeypatch.chdir(words.write(tmp_path))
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
