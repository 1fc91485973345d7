"""The few pieces of Markdown that the generated pages are made of."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tomlkit

DOCS = Path(__file__).parent.parent
REFERENCE = DOCS / "reference"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def sentence(text: str) -> str:
    """A comment or a line of help, as a sentence on one line."""
    text = " ".join(text.split())
    if re.match(r"[a-z]+\b(?![_=.-])", text):  # A word, and not a name such as train.keep or max_steps.
        text = text[0].upper() + text[1:]
    return text if not text or text.endswith(".") else text + "."


def listing(words: Iterable[str], last: str = "and") -> str:
    *others, final = words
    return f"{', '.join(others)} {last} {final}" if others else final


def literal(value: Any) -> str:
    """A value as a recipe spells it."""
    return f"`{tomlkit.item(list(value) if isinstance(value, tuple) else value).as_string()}`"


def page(title: str, source: str, *blocks: str) -> str:
    notice = f"<!-- `make reference` writes this page from {source}. Edit those, and not this. -->"
    text = "\n\n".join([f"# {title}", notice, *filter(None, blocks)]) + "\n"
    return re.sub(r"(?<=\]\()[\w-]+\.md", _located, text)


def _located(name: re.Match[str]) -> str:
    """The code links to a page by its file's name alone, wherever that lies."""
    (file,) = DOCS.rglob(name[0])
    return Path(os.path.relpath(file, REFERENCE)).as_posix()
