"""Reads a file of events, by its extension."""

import contextlib
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fewfire.data.formats import cameras
from fewfire.data.formats.event_tables import NAME_COLUMNS, has_events, read_table
from fewfire.data.formats.frames import may_list_events, recording_of_frames
from fewfire.data.formats.matlab import decode_matlab
from fewfire.data.formats.recording import (
    UNIT_NAMES,
    Recording,
    check_bytes,
    check_count,
    field_of,
    recording_of,
)

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
SUFFIXES = (".npy", ".npz", ".mat", *HDF5_SUFFIXES, *TEXT_SUFFIXES, *cameras.SUFFIXES)


def read_events(path: Path, columns: tuple[str, ...] = ()) -> Recording:
    """`columns` names the columns of a file that does not."""
    suffix = path.suffix.lower()
    if path.stat().st_size == 0:
        raise ValueError("is empty")
    if suffix not in SUFFIXES or path.is_dir():
        raise ValueError(f"expected a file of events, ending in one of {' '.join(SUFFIXES)}")
    if suffix in cameras.SUFFIXES:
        return cameras.read_camera(path)
    if suffix in TEXT_SUFFIXES:
        return read_table(path, columns)
    if suffix == ".mat":
        return _read_matlab(path, columns)
    return _read_hdf5(path, columns) if suffix in HDF5_SUFFIXES else _from_arrays(read_arrays(path), columns)


def _from_array(array: np.ndarray, columns: tuple[str, ...], unit: str = "") -> Recording:
    if array.dtype.names:
        return recording_of(array, unit)
    if array.ndim > 2 or array.dtype == bool:
        return recording_of_frames(array)
    if columns:
        if array.ndim != 2 or array.shape[1] != len(columns):
            raise ValueError(f"expected an array of shape [events, {len(columns)}], got {list(array.shape)}")
        return recording_of(dict(zip(columns, array.T, strict=True)), unit)
    if array.ndim < 2 or may_list_events(array):
        raise ValueError(
            f"holds an array of shape {list(array.shape)} with unnamed columns; if its rows are events, "
            f"{NAME_COLUMNS}; if they are frames, save it with numpy.savez(file, frames=array)"
        )
    return recording_of_frames(array)


def _from_arrays(arrays: dict[str, np.ndarray], columns: tuple[str, ...], unit: str = "") -> Recording:
    """An array for each field, or else one array of events or frames. Others may hold labels and notes."""
    if has_events(arrays):
        return recording_of(arrays)
    tables = {name: array for name, array in arrays.items() if array.dtype.names or array.ndim >= 2}
    # A camera's events may be saved beside its pictures.
    lists = [a for name, a in tables.items() if a.dtype.names or (a.ndim == 2 and name != "frames")]
    if "frames" in tables and not any(array.dtype.names or columns for array in lists):
        return recording_of_frames(tables["frames"])
    found = lists or list(tables.values())
    return _from_array(found[0], columns, unit) if len(found) == 1 else recording_of(arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with open(path, "rb") as file:
        if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
            raise ValueError("is not a NumPy file")
    try:
        return _load_arrays(path)
    except (
        *(ValueError, EOFError, RuntimeError, SyntaxError, TypeError, OverflowError, MemoryError),
        *(zipfile.BadZipFile, zlib.error, tokenize.TokenError),
    ) as error:
        if "objects" in str(error).lower() or "allow_pickle" in str(error):
            raise ValueError("holds pickled objects, which could run code; save plain arrays") from None
        raise ValueError(f"is truncated or damaged: {error}") from None


def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    if not zipfile.is_zipfile(path):  # Mapped, so that a damaged header cannot ask for all memory.
        return {"array": np.array(np.lib.format.open_memmap(path, "r"))}
    with open(path, "rb") as file, np.load(file, allow_pickle=False) as archive:
        check_bytes(sum(member.file_size for member in archive.zip.infolist()))
        return {name: np.asarray(archive[name]) for name in archive.files}


def _read_matlab(path: Path, columns: tuple[str, ...]) -> Recording:
    with open(path, "rb") as file:
        if file.read(10) == b"MATLAB 7.3":
            return _read_hdf5(path, columns, transposed=True)
    check_bytes(path.stat().st_size)
    arrays = decode_matlab(path.read_bytes())
    # A single number is a matrix there, and must not pass for a table.
    return _from_arrays({name: a.ravel() if a.size == 1 else a for name, a in arrays.items()}, columns)


def _read_hdf5(path: Path, columns: tuple[str, ...], transposed: bool = False) -> Recording:
    """MATLAB writes its arrays `transposed`, with their axes in the opposite order."""
    import h5py

    with opened_hdf5(path) as file:
        nodes = [file]
        file.visititems(lambda _, node: nodes.append(node))
        arrays = [node for node in nodes if isinstance(node, h5py.Dataset)]
        found = [node for node in nodes if isinstance(node, h5py.Group) and has_events(node)]
        found += [array for array in arrays if has_events(array.dtype.names or ())]
        found = found or [array for array in arrays if array.ndim == 2 and array.size != 1]
        found = found or [array for array in arrays if array.ndim > 2]
        if len(found) != 1:
            names = [node.name for node in found or arrays][:12]
            raise ValueError(f"expected one group or table with t, x and perhaps y and p, found {names}")
        (node,) = found
        if isinstance(node, h5py.Dataset):
            array = contents_of(node).T if transposed else contents_of(node)
            return _from_arrays({node.name.split("/")[-1]: array}, columns, stated_unit([node, file]))
        fields = {a.name.split("/")[-1]: a for a in arrays if a.parent == node}
        times = [array for name, array in fields.items() if field_of(name)[0] == "t"]
        values = {name: contents_of(array) for name, array in fields.items() if field_of(name)[0]}
        return recording_of(values, stated_unit([*times, node, file]))


@contextlib.contextmanager
def opened_hdf5(path: Path) -> Iterator[Any]:
    """Whatever goes wrong in reading it becomes a `ValueError`."""
    import h5py

    with contextlib.suppress(ImportError):
        import hdf5plugin  # noqa: F401  Importing it registers the compression that some data sets use.

    try:
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, KeyError, RuntimeError, TypeError) as error:
        raise ValueError(f"cannot be read as HDF5: {error}") from None


def contents_of(array: Any) -> np.ndarray:
    check_count(max(array.shape or [0], default=0))
    check_bytes(array.nbytes if array.shape else 0)
    return np.asarray(array[()])


def stated_unit(nodes: list[Any]) -> str:
    for node in nodes:
        for key in ("time_unit", "unit", "units"):
            value = node.attrs.get(key)
            text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
            if text.strip().lower() in UNIT_NAMES:
                return UNIT_NAMES[text.strip().lower()]
    return ""
