"""The native layouts of public data sets."""

import functools
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from fewfire.data._files import Finder, child, files, folders, naming, needed, text_of
from fewfire.data.formats.tables import read_columns, read_text
from fewfire.data.sources import gesture, heidelberg
from fewfire.data.sources.items import Item


class Layout(NamedTuple):
    is_root: Callable[[Path], object]
    items: Callable[[Path], Iterator[Item]]
    contents: str
    url: str


def _nmnist(root: Path) -> Iterator[Item]:
    for split in ("Train", "Test"):
        folder = needed(root, split)
        for digit in folders(child(folder, split) or folder):
            for path in files(digit, {".bin"}):
                yield Item(f"{split}/{digit.name}/{path.name}", digit.name, split.lower(), path)


def _is_nmnist(root: Path) -> bool:
    train = child(root, "Train")
    digits = folders(child(train, "Train") or train) if train and train.is_dir() else []
    return any(digit.name.isdigit() and files(digit, {".bin"}) for digit in digits)


_FSDD_NAME = re.compile(r"([0-9])_(.+)_([0-9]+)\.wav", re.IGNORECASE)


def _fsdd(root: Path) -> Iterator[Item]:
    for path in files(root, {".wav"}):
        match = _FSDD_NAME.fullmatch(path.name)
        if not match:
            raise ValueError(f"{path}: expected a name like 7_speaker_32.wav")
        split = "test" if int(match[3]) < 5 else "train"  # The data set's own rule.
        yield Item(path.name, match[1], split, path, columns={"speaker": text_of(match[2])})


def _speech_commands(root: Path) -> Iterator[Item]:
    splits, lists = {}, {"validation": "validation_list.txt", "test": "testing_list.txt"}
    for split, name in lists.items():
        with naming(listing := needed(root, name)):
            for number, line in enumerate(read_text(listing).lower().split("\n"), 1):
                clip = re.search(r'([^/\\"]+)[/\\]([^/\\]+\.wav)\W*$', line.strip()[-600:])
                if clip:
                    splits[f"{clip[1]}/{clip[2]}"] = split
                elif ".wav" in line:  # Skipping it would put a test clip into the training data.
                    raise ValueError(f"line {number}: expected word/clip.wav, got {line[:80]!r}")
    for word in folders(root):
        for path in files(word, {".wav"}) if not word.name.startswith("_") else ():
            name = text_of(f"{word.name}/{path.name}")
            split = splits.get(name.lower(), "train")
            lists.pop(split, None)
            speaker = text_of(path.name).rpartition("_nohash_")[0]
            yield Item(name, text_of(word.name), split, path, columns={"speaker": speaker})
    for name in lists.values():
        warnings.warn(f"{root / name} names none of the clips, so some are held out at random", stacklevel=2)


def _fluent(root: Path) -> Iterator[Item]:
    wanted, finder = ("path", "action", "object", "location"), Finder(root)
    for split, name in (("train", "train"), ("validation", "valid"), ("test", "test")):
        with naming(listing := needed(needed(root, "data"), f"{name}_data.csv")):
            for line, cells in read_columns(listing, wanted)[1]:
                file, *intent = (cells[name] for name in wanted)
                if not (file and all(intent)):
                    raise ValueError(f"line {line} lacks one of {', '.join(wanted)}")
                path = finder.find(file, line)
                # Some copies lack the column, but all have a folder for each speaker.
                columns = {"speaker": cells.get("speakerid") or path.parent.name}
                yield Item(file.replace("\\", "/"), "/".join(intent), split, path, columns=columns)


def _cochlea(name: str, contents: str) -> Layout:
    return Layout(
        functools.partial(heidelberg.find, stem=f"{name}_train"),
        functools.partial(heidelberg.items, name=name),
        f"{contents}, which may stay in their .zip or .gz",
        "https://zenkelab.org/datasets/",
    )


LAYOUTS = {
    "nmnist": Layout(
        _is_nmnist,
        _nmnist,
        "the folders Train and Test, each with a folder of .bin files for each digit",
        "https://www.garrickorchard.com/datasets/n-mnist",
    ),
    "fsdd": Layout(
        lambda root: any(_FSDD_NAME.fullmatch(path.name) for path in files(root, {".wav"})),
        _fsdd,
        "the folder recordings, with files like 0_george_0.wav",
        "https://github.com/Jakobovski/free-spoken-digit-dataset",
    ),
    "speech-commands": Layout(
        lambda root: child(root, "testing_list.txt") or child(root, "validation_list.txt"),
        _speech_commands,
        "testing_list.txt, validation_list.txt and a folder for each word",
        "http://download.tensorflow.org/data/speech_commands_v0.02.tar.gz",
    ),
    "fluent": Layout(
        lambda root: (data := child(root, "data")) and child(data, "train_data.csv"),
        _fluent,
        "the folders data, with train_data.csv, and wavs",
        "https://fluent.ai/fluent-speech-commands-a-dataset-for-spoken-language-understanding-research/",
    ),
    "shd": _cochlea("shd", "shd_train.h5 and shd_test.h5"),
    "ssc": _cochlea("ssc", "ssc_train.h5, ssc_valid.h5 and ssc_test.h5"),
    "dvs-gesture": Layout(
        lambda root: child(root, "trials_to_train.txt") or child(root, "ibmGestureTrain"),
        gesture.items,
        "trials_to_train.txt, trials_to_test.txt and the .aedat and _labels.csv files",
        "https://research.ibm.com/interactive/dvsgesture/",
    ),
}
