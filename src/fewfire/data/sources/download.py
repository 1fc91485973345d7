"""Finds a public data set, or has Tonic fetch it."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import platformdirs

from fewfire.data._files import entries, find_root
from fewfire.data.sources.public import LAYOUTS

_TRAIN_AND_TEST: list[dict[str, Any]] = [{"train": True}, {"train": False}]
_TONIC = {
    "nmnist": ("NMNIST", _TRAIN_AND_TEST),
    "shd": ("SHD", _TRAIN_AND_TEST),
    "ssc": ("SSC", [{"split": split} for split in ("train", "valid", "test")]),
    "dvs-gesture": ("DVSGesture", _TRAIN_AND_TEST),
}


def locate(source: str, path: str | os.PathLike[str] | None) -> Path:
    """The folder that holds the data set: at or below `path`, or else in the user's data folder."""
    layout = LAYOUTS[source]
    folder = _home(source, path)
    if folder.is_file():  # One of the data set's files.
        folder = folder.parent
    if root := find_root(folder, source, layout.is_root):
        return root
    advice = f"fetch it from {layout.url} and put {layout.contents} in {folder}"
    target = folder / source if _is_used(folder) else folder
    if source in _TONIC and not _is_used(target):
        try:
            import tonic
        except ImportError:
            advice += ", or pip install 'fewfire[tonic]' to have it downloaded"
        else:
            _download(tonic, source, target.resolve(), advice)
            return target / _TONIC[source][0]
    where = folder if folder.exists() else f"{folder}, which does not exist"
    raise FileNotFoundError(f"found no {source} data in {where}; {advice}")


def is_at_hand(source: str, path: str | os.PathLike[str] | None) -> bool:
    """Whether there is something to load where the data should be, so that nothing would be fetched."""
    folder = _home(source, path)
    if source in _TONIC:
        return (
            find_root(folder.parent if folder.is_file() else folder, source, LAYOUTS[source].is_root)
            is not None
        )
    return source == "digits" or folder.exists()


def _home(source: str, path: str | os.PathLike[str] | None) -> Path:
    return platformdirs.user_data_path("fewfire") / source if path is None else Path(path).expanduser()


def _is_used(folder: Path) -> bool:
    return folder.exists() and (not folder.is_dir() or bool(entries(folder)))


def _download(tonic: Any, source: str, target: Path, advice: str) -> None:
    """Downloads into a hidden folder, so that `target` gets all of the data set or nothing."""
    name, parts = _TONIC[source]
    kind = getattr(tonic.datasets, name)
    target.mkdir(parents=True, exist_ok=True)
    print(f"downloading {source} to {target}", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix=".download-", dir=target) as staging:
        for part in parts:
            dataset = kind.__new__(kind)  # Made before __init__ downloads, so a failure can name its URL.
            try:
                dataset.__init__(save_to=staging, **part)
            except Exception as error:
                url = getattr(dataset, "url", LAYOUTS[source].url)
                raise OSError(f"could not download {url} to {target}: {error}; {advice}") from error
        root = find_root(Path(staging), source, LAYOUTS[source].is_root)
        if root is None:
            raise OSError(f"the download from {dataset.url} to {target} holds no {source} data; {advice}")
        root.rename(target / name)
