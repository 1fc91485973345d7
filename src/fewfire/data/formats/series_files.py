"""Reads a table with a row for each step, by its extension."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fewfire.data.formats import event_files
from fewfire.data.formats.columns import MAX_COLUMNS, Columns, counted_names
from fewfire.data.formats.series_text import read_text_columns
from fewfire.data.formats.tables import read_text

SUFFIXES = (*event_files.TEXT_SUFFIXES, ".npy", ".npz", *event_files.HDF5_SUFFIXES)


def read_series(path: Path, columns: Sequence[str] = ()) -> Columns:
    """`columns` names the columns of a file that does not."""
    suffix = path.suffix.lower()
    if path.stat().st_size == 0:
        raise ValueError("is empty")
    if suffix not in SUFFIXES or path.is_dir():
        raise ValueError(f"expected a table, ending in one of {' '.join(SUFFIXES)}")
    if suffix in event_files.TEXT_SUFFIXES:
        table = read_text_columns(read_text(path), columns)
    elif suffix in event_files.HDF5_SUFFIXES:
        table = _read_hdf5(path, columns)
    else:
        table = _from_arrays(event_files.read_arrays(path), columns, {})
    if len(table.names) > MAX_COLUMNS:
        raise ValueError(f"has {len(table.names):,} columns, and the limit is {MAX_COLUMNS:,}")
    return table


def _from_arrays(arrays: Mapping[str, np.ndarray], given: Sequence[str], units: Mapping[str, str]) -> Columns:
    """A vector is a column, and so is each field of a record and each column of a matrix."""
    usable = {name: array for name, array in arrays.items() if array.ndim in (1, 2) and array.size}
    if not usable:
        shapes = {name: list(array.shape) for name, array in arrays.items()}
        raise ValueError(f"expected arrays of shape [steps] or [steps, columns], got {shapes}")
    sizes: Counter[int] = Counter()
    for array in usable.values():
        sizes[len(array)] += array.size
    steps = sizes.most_common(1)[0][0]  # Arrays of another length hold notes, such as the rate.
    usable = {name: array for name, array in usable.items() if len(array) == steps}
    columns: list[tuple[str, np.ndarray]] = []
    for name, array in usable.items():
        if array.dtype.names:
            columns += [(field, array[field]) for field in array.dtype.names]
        elif array.ndim == 1 or array.shape[1] == 1:
            columns.append((name, array.ravel()))
        elif array.shape[1] > steps and len(given) != array.shape[1]:
            raise ValueError(
                f"holds an array of shape {list(array.shape)}, with more columns than rows; save it with a "
                "row for each step, or name its columns in the setting columns"
            )
        else:
            columns += [(f"{name}_{k}", column) for k, column in enumerate(array.T)]
    names, values = [name for name, _ in columns], [_column(*column) for column in columns]
    is_bare = len(usable) == 1 and not next(iter(usable.values())).dtype.names
    if is_bare and (given or len(names) > 1 or names == ["array"]):
        return Columns(counted_names(len(names), given), values, np.arange(steps), named=bool(given))
    return Columns(names, values, np.arange(steps), [units.get(name, "") for name in names])


def _column(name: str, values: np.ndarray) -> np.ndarray:
    if values.ndim == 1 and values.dtype.kind in "biuf":
        return values
    if values.ndim == 1 and values.dtype.kind in "USOM":
        return np.array(
            [_text(value) for value in (values.astype(str) if values.dtype.kind == "M" else values)], object
        )
    fix = "; save its real and imaginary parts as two columns" if values.dtype.kind == "c" else ""
    raise ValueError(f"expected {name!r} to hold one number or label for each step, got {values.dtype}{fix}")


def _text(value: Any) -> str:
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()


def _read_hdf5(path: Path, given: Sequence[str]) -> Columns:
    import h5py

    with event_files.opened_hdf5(path) as file:
        nodes: list[Any] = []
        file.visititems(lambda _, node: nodes.append(node))
        found = [node for node in nodes if isinstance(node, h5py.Dataset) and node.shape]
        short = Counter(node.name.split("/")[-1] for node in found)
        named = {(n if short[n := node.name.split("/")[-1]] == 1 else node.name[1:]): node for node in found}
        stated = found[0].attrs.get("columns", ()) if len(found) == 1 else ()
        arrays = {name: event_files.contents_of(node) for name, node in named.items()}
        units = {name: event_files.stated_unit([node]) for name, node in named.items()}
        return _from_arrays(arrays, given or list(map(_text, stated)), units)
