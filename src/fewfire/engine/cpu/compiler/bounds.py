"""A debugging mode, set by FEWFIRE_CHECK_BOUNDS=1: checks each access and fills scratch memory with NaN.

It is for one Python thread at a time, and many times slower.
"""

import ctypes
import os

import llvmlite.binding as llvm
import numpy as np

enabled = os.environ.get("FEWFIRE_CHECK_BOUNDS") == "1"

# The count of regions, the last stray address, then (start, stop) of each region that the pass may touch.
_table = np.zeros(2 + 2 * 4096, np.int64)

_CHECK = """
@fewfire_regions = external global i64
define void @fewfire_access(i64 %address, i64 %size) noinline {
entry:
    %count = load i64, ptr @fewfire_regions
    %end = add i64 %address, %size
    %empty = icmp eq i64 %size, 0
    br i1 %empty, label %done, label %next
next:
    %k = phi i64 [%count, %entry], [%before, %region]
    %exhausted = icmp eq i64 %k, 0
    br i1 %exhausted, label %stray, label %region
region:
    %before = sub i64 %k, 1
    %start_at = getelementptr [2 x i64], ptr @fewfire_regions, i64 %k, i64 0
    %stop_at = getelementptr [2 x i64], ptr @fewfire_regions, i64 %k, i64 1
    %start = load i64, ptr %start_at
    %stop = load i64, ptr %stop_at
    %after_start = icmp uge i64 %address, %start
    %before_stop = icmp ule i64 %end, %stop
    %inside = and i1 %after_start, %before_stop
    br i1 %inside, label %done, label %next
stray:
    %stray_at = getelementptr i64, ptr @fewfire_regions, i64 1
    store i64 %end, ptr %stray_at
    br label %done
done:
    ret void
}
"""


def check() -> str | None:
    """The IR that kernels call before each access, or None."""
    if not enabled:
        return None
    llvm.add_symbol("fewfire_regions", _table.ctypes.data)
    return _CHECK


def allow(regions: list[tuple[int, int]]) -> None:
    """Sets the (address, size) regions that the next kernel may touch."""
    _table[:2] = len(regions), 0
    _table[2 : 2 + 2 * len(regions)] = np.cumsum(regions, axis=1).ravel()


def poison(address: int, size: int) -> None:
    """As floats these bytes are NaN, so a result that reads them before they are written shows it."""
    ctypes.memset(address, 255, size)


def verify() -> None:
    if _table[1]:
        raise AssertionError(f"a kernel went outside its buffers, up to address {_table[1]:#x}")
