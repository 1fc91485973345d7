"""Reads TOML as people save and type it, and writes it with comments."""

import re
import tomllib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fewfire.data import decode

MAX_BYTES = 2**20
_COMMENT_COLUMN = 29
# What to tell the author of a line that is not TOML. The first pattern that the line matches decides.
_HINTS = {
    r"\xa0": "replace the non-breaking space with a plain one",
    r"[\u2018\u2019\u201c\u201d]": 'use straight quotes, "',
    r'"[^"]*\\': "write a path with / or in single quotes",
    r"=\s*-?\d+,\d": "write a decimal with a point, and a list in [ ]",
    r"=\s*-?\.\d": "write a 0 before the point",
    r"(?i)=\s*(true|false|yes|no)\b": "write true or false, in lower case",
    r"^[^=]*:": "write key = value",
    r"=\s*[A-Za-z~./]": "put text in quotes",
}


def read(file: Path) -> dict[str, Any]:
    with open(file, "rb") as stream:
        raw = stream.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise ValueError(f"is larger than the limit for a recipe, {MAX_BYTES:,} bytes")
    text, encoding = decode(raw)
    if encoding == "cp1252" and not text.isascii():
        warnings.warn(f"{file} is not UTF-8, so it was read as Windows-1252", stacklevel=3)
    lines = re.split(r"\r\n|\r|\n", text)
    try:
        return tomllib.loads("\n".join([*lines, ""]))
    except RecursionError:
        raise ValueError("is not a recipe: its lists are nested too deeply") from None
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        if place is None:
            raise ValueError(f"is not valid TOML: {error}") from None
        wrong = lines[int(place[1]) - 1].split(" #")[0].strip()[:100]
        hint = next((f"; {hint}" for pattern, hint in _HINTS.items() if re.search(pattern, wrong)), "")
        raise ValueError(f"is not valid TOML: {error}: {wrong!r}{hint}") from None


def assignment(text: str) -> tuple[str, Any]:
    """KEY=VALUE from a command line, where the shell has taken the quotes off text."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise ValueError(f"expected KEY=VALUE, such as train.epochs=5, got {text!r}")
    return key, _value(value)


def _value(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for spelling in (text, f"0{text}" if text.startswith(".") else text):
        try:
            return tomllib.loads(f"value = {spelling}")["value"]
        except (tomllib.TOMLDecodeError, RecursionError):
            continue
    if text.startswith("[") and text.endswith("]"):
        return [item.strip() for item in text.strip("[]").split(",")]
    return text


def write(values: Mapping[str, Any], comments: Mapping[str, Mapping[str, str]]) -> str:
    """`comments` has a line for each key of each section."""
    import tomlkit

    layers = values["model"].get("layers", [])
    values = {**values, "model": {key: value for key, value in values["model"].items() if key != "layers"}}
    document = tomlkit.item(values)
    for section, lines in comments.items():
        for key in values[section]:
            item = document[section].item(key).comment(lines[key])
            item.trivia.comment_ws = " " * max(_COMMENT_COLUMN - len(f"{key} = {item.as_string()}"), 1)
    if layers:
        document["model"]["layers"] = tables = tomlkit.aot()
        for layer in layers:
            tables.append({key: _on_one_line(value) for key, value in layer.items()})
    return document.as_string()


def _on_one_line(value: Any) -> Any:
    import tomlkit

    if not isinstance(value, dict):
        return value
    table = tomlkit.inline_table()
    table.update(value)
    return table
