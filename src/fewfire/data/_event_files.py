"""Reads a file of events, by its extension."""

import contextlib
import dataclasses
import io
import re
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from fewfire.data import _cameras
from fewfire.data._frames import may_list_events, recording_of_frames
from fewfire.data._recording import UNIT_NAMES, Recording, check_count, field_of, recording_of
from fewfire.data._tables import ROUNDED, Table, find_table, numbers, read_text

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
SUFFIXES = (".npy", ".npz", *_HDF5_SUFFIXES, *TEXT_SUFFIXES, *_cameras.SUFFIXES)
_NAME_COLUMNS = 'name them, or give their order in the setting columns, such as ["t", "x", "y", "p"]'
_TRUTH = {"true": "1", "on": "1", "+": "1", "false": "0", "off": "0", "-": "0"}


def read_events(path: Path, columns: tuple[str, ...] = ()) -> Recording:
    """`columns` names the columns of a file that does not."""
    suffix = path.suffix.lower()
    if path.stat().st_size == 0:
        raise ValueError("is empty")
    if suffix not in SUFFIXES or path.is_dir():
        raise ValueError(f"expected a file of events, ending in one of {' '.join(SUFFIXES)}")
    if suffix in _cameras.SUFFIXES:
        return _cameras.read_camera(path)
    if suffix in TEXT_SUFFIXES:
        return _read_table(path, columns)
    return _read_hdf5(path, columns) if suffix in _HDF5_SUFFIXES else _read_numpy(path, columns)


def _has_events(names: Any) -> bool:
    return {"t", "x"} <= {field_of(name)[0] for name in names}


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
            f"{_NAME_COLUMNS}; if they are frames, save it with numpy.savez(file, frames=array)"
        )
    return recording_of_frames(array)


def _from_arrays(arrays: dict[str, np.ndarray], columns: tuple[str, ...]) -> Recording:
    """An array for each field, or else one array of events or frames. Others may hold labels and notes."""
    if _has_events(arrays):
        return recording_of(arrays)
    tables = {name: array for name, array in arrays.items() if array.dtype.names or array.ndim >= 2}
    # A camera's events may be saved beside its pictures.
    lists = [a for name, a in tables.items() if a.dtype.names or (a.ndim == 2 and name != "frames")]
    if "frames" in tables and not any(array.dtype.names or columns for array in lists):
        return recording_of_frames(tables["frames"])
    found = lists or list(tables.values())
    return _from_array(found[0], columns) if len(found) == 1 else recording_of(arrays)


def _read_numpy(path: Path, columns: tuple[str, ...]) -> Recording:
    with open(path, "rb") as file:
        if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
            raise ValueError("is not a NumPy file")
    try:
        arrays = _load_arrays(path)
    except (
        *(ValueError, EOFError, RuntimeError, SyntaxError, TypeError, OverflowError, MemoryError),
        *(zipfile.BadZipFile, zlib.error, tokenize.TokenError),
    ) as error:
        if "objects" in str(error).lower() or "allow_pickle" in str(error):
            raise ValueError("holds pickled objects, which could run code; save plain arrays") from None
        raise ValueError(f"is truncated or damaged: {error}") from None
    return _from_arrays(arrays, columns)


def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    if not zipfile.is_zipfile(path):  # Mapped, so that a damaged header cannot ask for all memory.
        return {"array": np.array(np.lib.format.open_memmap(path, "r"))}
    with open(path, "rb") as file, np.load(file, allow_pickle=False) as archive:
        check_count(sum(member.file_size for member in archive.zip.infolist()) // 32)
        return {name: np.asarray(archive[name]) for name in archive.files}


def _read_hdf5(path: Path, columns: tuple[str, ...]) -> Recording:
    import h5py

    with contextlib.suppress(ImportError):
        import hdf5plugin  # noqa: F401  Importing it registers the compression that some camera data sets use.

    try:
        with h5py.File(path, "r") as file:
            nodes = [file]
            file.visititems(lambda _, node: nodes.append(node))
            arrays = [node for node in nodes if isinstance(node, h5py.Dataset)]
            found = [node for node in nodes if isinstance(node, h5py.Group) and _has_events(node)]
            found += [array for array in arrays if _has_events(array.dtype.names or ())]
            found = found or [array for array in arrays if array.ndim == 2]
            if len(found) != 1:
                names = [node.name for node in found or arrays][:12]
                raise ValueError(f"expected one group or table with t, x and perhaps y and p, found {names}")
            (node,) = found
            if isinstance(node, h5py.Dataset):
                return _from_array(_contents(node), columns, _stated_unit([node, file]))
            fields = {a.name.split("/")[-1]: a for a in arrays if a.parent == node}
            times = [array for name, array in fields.items() if field_of(name)[0] == "t"]
            values = {name: _contents(array) for name, array in fields.items() if field_of(name)[0]}
            return recording_of(values, _stated_unit([*times, node, file]))
    except (OSError, KeyError, RuntimeError, TypeError) as error:
        raise ValueError(f"cannot be read as HDF5: {error}") from None


def _contents(array: Any) -> np.ndarray:
    check_count(max(array.shape or [0], default=0))
    check_count(array.nbytes // 32 if array.shape else 0)
    return np.asarray(array[()])


def _stated_unit(nodes: list[Any]) -> str:
    for node in nodes:
        for key in ("time_unit", "unit", "units"):
            value = node.attrs.get(key)
            text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
            if text.strip().lower() in UNIT_NAMES:
                return UNIT_NAMES[text.strip().lower()]
    return ""


def _read_table(path: Path, columns: tuple[str, ...]) -> Recording:
    text = read_text(path)
    table = find_table(text, _has_events)
    if table and table.delimiter == " " and table.header[0] in "#%":
        table = dataclasses.replace(table, header=table.header[1:])
    if table is None and columns:
        table = find_table(text, lambda cells: len(cells) == len(columns) and all(map(_is_value, cells)))
        if table is None:
            raise ValueError(f"has no row of {len(columns)} numbers, as the setting columns promises")
        skipped = text.split("\n", table.first_line - 2)
        if wrong := [n for n, line in enumerate(skipped[:-1], 1) if re.fullmatch(r"\W*[0-9][\W0-9]*", line)]:
            raise ValueError(f"line {wrong[0]} does not have {len(columns)} numbers")
        table = Table(list(columns), table.delimiter, skipped[-1], table.first_line - 1)
    if table is None:
        raise ValueError(
            f"has no row that names its columns, as t,x,y,p or time,channel does; {_NAME_COLUMNS}"
        )
    wanted = {name: index for index, name in enumerate(table.header) if field_of(name)[0]}
    if repeated := [name for name in wanted if table.header.count(name) > 1]:
        raise ValueError(f"has two columns named {repeated[0]!r}")
    if (plain := _plain_numbers(table)) is not None:
        return recording_of({name: plain[:, index] for name, index in wanted.items()})
    rows = list(table.rows())
    lines, values = [line for line, _ in rows], {}
    for name, index in wanted.items():
        cells = [row[index] for _, row in rows]
        if field_of(name)[0] == "p":
            cells = [_TRUTH.get(cell.lower(), cell) for cell in cells]
        values[name] = numbers(cells, lines, name, table.delimiter)
    return recording_of(values)


def _is_value(cell: str) -> bool:
    return cell.lower() in _TRUTH or bool(re.fullmatch(r"[-+]?[.,]?[0-9][-+0-9.,eE]*", cell))


def _plain_numbers(table: Table) -> np.ndarray | None:
    """The quick way, for a table that a program wrote; None if anything in it needs a closer look."""
    body = table.body
    if (
        not body.strip()
        or (table.delimiter == ";" and "." in body)
        or ("E+" in body and ROUNDED.search(body))
    ):
        return None
    delimiter = None if table.delimiter == " " else table.delimiter
    for dtype in (np.int64, np.float64):
        with contextlib.suppress(ValueError):
            values = np.loadtxt(io.StringIO(body), dtype, comments=None, delimiter=delimiter, ndmin=2)
            return values if values.shape[1] == len(table.header) and np.isfinite(values).all() else None
    return None
