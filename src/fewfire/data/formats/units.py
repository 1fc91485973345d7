"""The row of units that loggers write under a header."""

import dataclasses
import re

from fewfire.data.formats.recording import UNIT_NAMES
from fewfire.data.formats.tables import Table

_BASE = (
    r"[kmcnpuµμ]?(?:m|g|s|v|a|w|t|n|pa|hz|ohm|Ω|ω|bar|l|j)|°[cf]?|deg(?:rees?|c|f)?|rad(?:ians?)?|c|f|k|%|db[am]?"
    r"|px|pixels?|dps|[rb]pm|ppm|lux|lx|gauss|volts?|amps?|counts?|lsb|adc|raw|min|h|mmhg|a\.?u\.?|arb\.?"
    r"|bool(?:ean)?|int(?:eger)?|float|id|index|none|unitless|ts|rn|[-\u2013]+|0/1|\+/-1?|hh:mm:ss\S*|yyyy.*"
)
_FACTOR = rf"(?:{_BASE}|{'|'.join(UNIT_NAMES)})(?:\^?-?[23²³]|\^?-1)?"
_UNIT = re.compile(rf"(?:1/)?{_FACTOR}(?: ?[/*·. ] ?{_FACTOR}){{0,3}}|\[.*\]|\(.*\)")
_LONGEST_UNIT = 24
_NUMBER = re.compile(r"[-+\u2212]?[.,]?[0-9][-+0-9.,eE '\u00a0\u202f]*")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def is_unit_row(cells: list[str]) -> bool:
    """Whether it holds no number, and at least half of what it holds are units that are known here."""
    filled = [cell.lower() for cell in cells if cell]
    known = sum(len(cell) <= _LONGEST_UNIT and bool(_UNIT.fullmatch(cell)) for cell in filled)
    return known > 0 and 2 * known >= len(filled) and not any(map(is_number, filled))


def words_of(name: str) -> list[str]:
    """In lower case: "timeStamp (ms)" has time, stamp and ms."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:100]).lower())


def time_unit_in(text: str) -> str:
    """The unit that a column's name or its unit ends with: "ms" for "Time [ms]", and for "(ms)"."""
    words = words_of(text)
    return UNIT_NAMES.get(words[-1], "") if words else ""


def without_units(table: Table) -> tuple[Table, list[str]]:
    """The table from below its row of units, and that row; or the same table and no units."""
    start = dataclasses.replace(table, body="\n".join(table.body[: 2**16].split("\n")[:3]))
    try:
        line, cells = next(start.rows(), (0, []))
    except ValueError:  # Reading the table itself will say what is wrong.
        return table, []
    if not is_unit_row(cells):
        return table, []
    body = "".join(table.body.split("\n", line - table.first_line + 1)[line - table.first_line + 1 :])
    return dataclasses.replace(table, body=body, first_line=line + 1), cells
