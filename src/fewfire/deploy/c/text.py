"""Numbers, names and tables as C writes them."""

import re
from typing import NamedTuple

import numpy as np

_TYPES = {"f4": "float", "f8": "double", "i1": "signed char", "u1": "unsigned char", "i2": "short"}
_TYPES |= {"u2": "unsigned short", "i4": "long"}
_PER_LINE = {"f": 6, "i": 18, "u": 18}
_LONGEST_STRING = 4095  # That C99 promises to compile.
# Files of these names would hide the headers that the export and its test include, or be that test.
_TAKEN = {"main", "math", "stdio"}


def check_name(name: str) -> str:
    if not (isinstance(name, str) and re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,39}", name)):
        raise ValueError(
            f"expected the name to be a letter and then up to 39 letters, digits or underscores, got {name!r}"
        )
    if name.lower() in _TAKEN:
        raise ValueError(f"expected a name other than {sorted(_TAKEN)}, whose files C needs, got {name!r}")
    return name


def number(value: float) -> str:
    """The shortest text that gives this float32 back."""
    with np.errstate(over="ignore"):
        text = str(np.float32(value))
    return {"nan": "NAN", "inf": "INFINITY", "-inf": "-INFINITY"}.get(text, text + "f")


def string(text: str) -> str:
    """In UTF-8. All but the plainest bytes are octal escapes, which leaves no quote, trigraph or comment."""
    encoded = text.encode(errors="backslashreplace")
    if len(encoded) > _LONGEST_STRING or 0 in encoded:
        raise ValueError(
            f"a C string holds up to {_LONGEST_STRING:,} bytes and no zero, unlike {text[:40]!r}"
        )
    escaped = re.sub(rb"[^A-Za-z0-9 _.,:+-]", lambda byte: b"\\%03o" % ord(byte[0]), encoded)
    return f'"{escaped.decode()}"'


class Table(NamedTuple):
    name: str
    values: np.ndarray

    def __str__(self) -> str:
        kind, flat = self.values.dtype.str[1:], self.values.ravel()
        texts, step = flat.astype(str).tolist(), _PER_LINE[kind[0]]
        after = "f," if kind == "f4" else ","
        lines = (f"    {f'{after} '.join(texts[k : k + step])}{after}\n" for k in range(0, len(texts), step))
        return f"static const {_TYPES[kind]} {self.name}[{len(texts)}] = {{\n{''.join(lines)}}};"


class Member(NamedTuple):
    """Of the state. A length of None is a single number."""

    kind: str
    name: str
    length: int | None = None

    def __str__(self) -> str:
        return f"{self.kind} {self.name}{'' if self.length is None else f'[{self.length}]'};"

    @property
    def item_size(self) -> int:
        return 8 if self.kind.endswith("long long") else 4
