"""The numeric arrays in a MATLAB file of version 5 to 7.

SciPy reads these too, but it indexes a table by a type code from the file, so one wrong byte can crash it.
"""

import struct
import zlib
from collections.abc import Iterator

import numpy as np

from fewfire.data.formats.recording import MAX_EVENTS, check_count

_HEADER = 128
_NUMBERS = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
_MATRIX, _COMPRESSED = 14, 15  # The other types of element.
_STRUCT, _NUMERIC = 2, range(6, 16)  # Classes of matrix.
_COMPLEX, _LOGICAL = 0x800, 0x200  # Flags beside the class.
_MAX_BYTES = 32 * MAX_EVENTS


def decode_matlab(raw: bytes) -> dict[str, np.ndarray]:
    """The arrays by name, with those in a single struct, as in `TD.ts`, under the name of their field."""
    order = {b"\0\1IM": "<", b"\1\0MI": ">"}.get(raw[_HEADER - 4 : _HEADER])
    if not order:
        raise ValueError("is no MATLAB file of version 5 or later; save it with save(file, '-v7')")
    try:
        found = list(_variables(memoryview(raw)[_HEADER:], order))
    except (struct.error, zlib.error, ValueError, KeyError, IndexError, RecursionError) as error:
        raise ValueError(f"is truncated or damaged: {error}") from None
    arrays = dict(found)
    check_count(max((array.size // 4 for array in arrays.values()), default=0))
    if len(arrays) < len(found):
        raise ValueError(
            f"holds several arrays of one name, {[name for name, _ in found][:12]}; keep one set"
        )
    if not arrays:
        raise ValueError("holds no plain array of numbers; cells, tables and sparse matrices cannot be read")
    return arrays


def _elements(data: memoryview, order: str) -> Iterator[tuple[int, memoryview]]:
    """Each element's type and contents. One of up to four bytes shares a word between its size and type."""
    while data:
        kind, size = struct.unpack_from(f"{order}II", data)
        start, kind, size = (4, kind & 0xFFFF, kind >> 16) if kind >> 16 else (8, kind, size)
        if (end := start + size) > len(data):
            raise ValueError("an array ends early")
        yield kind, data[start:end]
        data = data[end if kind == _COMPRESSED else end + -end % 8 :]


def _variables(data: memoryview, order: str) -> Iterator[tuple[str, np.ndarray]]:
    for kind, contents in _elements(data, order):
        if kind == _COMPRESSED:
            inflater = zlib.decompressobj()
            inflated = inflater.decompress(contents, _MAX_BYTES)
            if not inflater.eof:
                raise ValueError("a compressed array does not end")
            yield from _variables(memoryview(inflated), order)
        elif kind == _MATRIX:
            yield from _matrix(contents, order, "")
        else:
            raise ValueError(f"an element has the unknown type {kind}")


def _matrix(data: memoryview, order: str, field: str) -> Iterator[tuple[str, np.ndarray]]:
    parts = list(_elements(data, order))
    flags = struct.unpack_from(f"{order}I", parts[0][1])[0] if parts else 0
    if flags & _COMPLEX or flags & 0xFF not in (_STRUCT, *_NUMERIC):
        return
    shape = np.frombuffer(parts[1][1], f"{order}i4").tolist()
    name = field or bytes(parts[2][1]).decode(errors="replace")
    if flags & 0xFF != _STRUCT:
        values = np.frombuffer(parts[3][1], order + _NUMBERS[parts[3][0]]).reshape(shape, order="F")
        if name:  # MATLAB keeps the data of its objects in an array without a name.
            yield name, values.astype(bool if flags & _LOGICAL else values.dtype.newbyteorder("="))
    elif shape == [1, 1]:
        (width,) = struct.unpack(f"{order}i", parts[3][1])
        for index, (_, contents) in enumerate(parts[5:]):
            key = bytes(parts[4][1][index * width : (index + 1) * width]).partition(b"\0")[0]
            yield from _matrix(contents, order, key.decode(errors="replace"))
