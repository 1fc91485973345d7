"""Wording that messages share."""


def counted(count: int, noun: str) -> str:
    """Such as "1 run" or "1,200 runs", for a noun whose plural ends in a plain s."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
