"""Spiking Heidelberg Digits and Spiking Speech Commands."""

import functools
import gzip
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from fewfire.data._files import child, naming, scratch_file
from fewfire.data.formats.recording import Recording, recording_of
from fewfire.data.sources.items import Item


def find(root: Path, stem: str) -> Path | None:
    found = (child(root, stem + suffix) for suffix in (".h5", ".h5.gz", ".h5.zip", ".zip"))
    path = next(filter(None, found), None)
    return child(path, path.name) if path and path.is_dir() else path  # Unzipping can make a folder of it.


def items(root: Path, name: str) -> Iterator[Item]:
    import h5py

    for split, part in (("train", "train"), ("validation", "valid"), ("test", "test")):
        path = find(root, f"{name}_{part}")
        if path is None and (name, part) == ("shd", "valid"):
            continue
        if path is None:
            raise FileNotFoundError(f"{root} has no {name}_{part}.h5")
        with naming(path):
            file = h5py.File(path if path.suffix.lower() == ".h5" else _unpacked(path), "r")
            if missing := [key for key in ("spikes/times", "spikes/units", "labels") if key not in file]:
                raise ValueError(f"has no {missing[0]}")
            times, units, labels = file["spikes/times"], file["spikes/units"], file["labels"][()].tolist()
            if not len(times) == len(units) == len(labels):
                raise ValueError(f"has {len(labels)} labels for {len(times)} times and {len(units)} units")
            words = dict(enumerate(file["extra/keys"].asstr("utf-8")[()])) if "extra/keys" in file else {}
            speakers = file["extra/speaker"][()].astype(str).tolist() if "extra/speaker" in file else []
        for index, label in enumerate(map(int, labels)):
            read = functools.partial(_read, times, units, index)
            columns = {"speaker": speakers[index]} if len(speakers) == len(labels) else {}
            word = words.get(label, str(label))
            yield Item(f"{name}_{part}.h5[{index}]", word, split, path, read, label, columns)


def _read(times: Any, units: Any, index: int) -> Recording:
    return recording_of({"t": times[index], "x": units[index]}, "s")


def _unpacked(path: Path) -> IO[bytes]:
    """HDF5 needs to seek, and the data set's own folder may be read-only."""
    copy = scratch_file()
    try:
        if path.suffix.lower() == ".gz":
            with gzip.open(path) as packed:
                shutil.copyfileobj(packed, copy)
            return copy
        with zipfile.ZipFile(path) as archive:
            names = [n for n in archive.namelist() if n.lower().endswith(".h5") and "/._" not in f"/{n}"]
            if len(names) != 1:
                raise ValueError(f"expected one .h5 file in the archive, found {len(names)}")
            with archive.open(names[0]) as member:
                shutil.copyfileobj(member, copy)
            return copy
    except (EOFError, zlib.error, zipfile.BadZipFile, gzip.BadGzipFile) as error:
        copy.close()
        raise ValueError(f"is truncated or damaged: {error}") from None
