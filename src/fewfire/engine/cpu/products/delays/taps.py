"""The taps of delays, which `Delays.taps` defines. Only the few around each delay are made."""

import math
from typing import Any, NamedTuple

from fewfire.engine.cpu.compiler.language import Floats
from fewfire.engine.cpu.compiler.vectors import as_floats, filled, lanes, load, store, truncated, where


class Taps(NamedTuple):
    delays: Floats
    spread: Floats  # One number.
    longest: int
    used: int  # So many consecutive taps, outside which a delay has neither a share nor a slope.


def tap_count(longest: int, spread: float) -> int:
    return min(math.ceil(2 * spread) + 2, longest + 1)


def make_taps(taps: Taps, at: int, number: int, shares: Floats, slopes: Floats, stride: int) -> Any:
    """For up to a register of delays, writes a row of each tap's shares and one of their derivatives.

    Returns the first tap of each. That is within range for any delay, and a NaN gets shares of NaN.
    """
    given, longest, spread = (
        load(taps.delays + at, lanes(), number),
        filled(lanes(), taps.longest),
        taps.spread[0],
    )
    delay = where(given < 0, filled(lanes(), 0), where(given > longest, longest, given))
    latest = filled(lanes(), taps.longest + 1 - taps.used)
    first = truncated(where(delay > spread, where(delay - spread < latest, delay - spread, latest), 0))
    is_longest, is_inside, reach = delay == longest, delay == given, 1 + spread
    total = total_slope = filled(lanes(), 0)
    for tap in range(taps.used):
        ahead = as_floats(first + tap) - delay
        rises = _between(ahead, 0, reach, is_longest)
        falls = _between(ahead, 0 - reach, 0, is_longest)
        share = where(rises, reach - ahead, where(falls, reach + ahead, 0))
        slope = where(rises, filled(lanes(), 1), where(falls, filled(lanes(), -1), 0))
        store(shares + tap * stride, share)
        store(slopes + tap * stride, slope)
        total, total_slope = total + share, total_slope + slope
    for tap in range(taps.used):
        share = load(shares + tap * stride, lanes()) / total
        slope = (load(slopes + tap * stride, lanes()) - share * total_slope) / total
        store(shares + tap * stride, share)
        store(slopes + tap * stride, where(is_inside, slope, 0))
    return first


def _between(x: Any, low: Any, high: Any, includes_low: int) -> int:
    """Each lane includes one of the ends."""
    return (x >= low) & (x < high) & includes_low | (x > low) & (x <= high) & (includes_low ^ -1)
