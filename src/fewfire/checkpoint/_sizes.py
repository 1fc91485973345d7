"""Amounts of memory as people write them."""

import math
import numbers
import re

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b?|b)\s*", re.IGNORECASE | re.ASCII)


def parse_size(size: int | str, name: str = "memory") -> int:
    """Bytes, from a count of them or from text such as "128MB" (10^6) or "1.5 GiB" (2^30)."""
    count = 0.0
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size):
            number, prefix, binary = match.groups()
            power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
            count = float(number) * (1024 if binary else 1000) ** power
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        count = float(size)
    if not 1 <= count < 2**63:
        raise ValueError(
            f'expected {name} as a positive size with a unit, such as "256MB" or "2GiB", got {size!r}'
        )
    return round(count)


def format_size(size: float) -> str:
    """Three digits, rounded up, so that the text is enough as a budget."""
    power = min(int(math.log10(max(size, 1))) // 3, 4)
    scaled = size / 1000**power
    digits = 0 if scaled >= 100 or power == 0 else 1 if scaled >= 10 else 2
    return f"{math.ceil(round(scaled * 10**digits, 6)) / 10**digits:.{digits}f}{['', *'kMGT'][power]}B"
