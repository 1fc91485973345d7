"""The native layouts of public data sets."""

import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from fewfire.data import _digits
from fewfire.data._files import child, files, folders, text_of
from fewfire.data._items import Item


class Layout(NamedTuple):
    is_root: Callable[[Path], object]
    items: Callable[[Path], Iterator[Item]]
    contents: str
    url: str


def digits() -> Iterator[Item]:
    for index, (image, label) in enumerate(zip(*_digits.bundled_digits(), strict=True)):
        name = f"digit {index}"
        yield Item(name, str(label), "train", Path(name), functools.partial(_digits.film, image))


def _nmnist(root: Path) -> Iterator[Item]:
    for split in ("train", "test"):
        folder = child(root, split)
        if folder is None:
            raise FileNotFoundError(f"{root} has no folder {split.title()}; unpack {split.title()}.zip there")
        for digit in folders(child(folder, split) or folder):
            for path in files(digit, {".bin"}):
                yield Item(f"{split.title()}/{digit.name}/{path.name}", digit.name, split, path)


_FSDD_NAME = re.compile(r"([0-9])_.+_([0-9]+)\.wav", re.IGNORECASE)


def _fsdd(root: Path) -> Iterator[Item]:
    for path in files(root, {".wav"}):
        match = _FSDD_NAME.fullmatch(path.name)
        if not match:
            raise ValueError(f"{path}: expected a name like 7_speaker_32.wav")
        yield Item(path.name, match[1], "test" if int(match[2]) < 5 else "train", path)


def _speech_commands(root: Path) -> Iterator[Item]:
    splits = {}
    for split, name in (("validation", "validation_list.txt"), ("test", "testing_list.txt")):
        lines = (child(root, name) or root / name).read_text().splitlines()
        splits.update({line.strip().replace("\\", "/").lower(): split for line in lines})
    for word in folders(root):
        for path in files(word, {".wav"}) if not word.name.startswith("_") else ():
            name = text_of(f"{word.name}/{path.name}")
            yield Item(name, text_of(word.name), splits.get(name.lower(), "train"), path)


LAYOUTS = {
    "nmnist": Layout(
        lambda root: (train := child(root, "Train")) and train.is_dir(),
        _nmnist,
        "Train/0/00002.bin and Test/0/00004.bin",
        "https://www.garrickorchard.com/datasets/n-mnist",
    ),
    "fsdd": Layout(
        lambda root: any(_FSDD_NAME.fullmatch(path.name) for path in files(root, {".wav"})),
        _fsdd,
        "recordings/0_george_0.wav",
        "https://github.com/Jakobovski/free-spoken-digit-dataset",
    ),
    "speech-commands": Layout(
        lambda root: child(root, "testing_list.txt") or child(root, "validation_list.txt"),
        _speech_commands,
        "testing_list.txt, validation_list.txt and a folder for each word",
        "http://download.tensorflow.org/data/speech_commands_v0.02.tar.gz",
    ),
}
