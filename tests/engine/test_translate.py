"""The compiler of kernels gives what Python gives for the same function."""

import array
import ctypes
import random
from typing import NamedTuple

import pytest

from fewfire.engine.cpu.compiler import library
from fewfire.engine.cpu.compiler.language import Longs
from fewfire.engine.cpu.runtime.jobs import Span
from fewfire.engine.cpu.runtime.memory import Memory, number
from fewfire.engine.cpu.runtime.tasks import Tasks, Work
from fewfire.engine.cpu.runtime.workspace import Workspace


def ordered(a, b, descending=False):
    return (max(a, b), min(a, b)) if descending else (min(a, b), max(a, b))


def clear_unless_negative(out, place):
    if out[place] < 0:
        return
    out[place] = 0


def everything(out: Longs, a: int, b: int) -> None:
    low, high = ordered(a, b)
    out[0], out[1] = ordered(low, high, True)
    out[2] = (a * a // 3 % 7 << 2 ^ b) - (b * b >> 1 | a & -4)
    out[3] = 1 if -5 < a <= b != 3 or (not b and a) else -1
    for k in range(high, low, -2):
        for factor in (1, 10):
            out[4] += factor * k
    a, b = b, a
    while True:
        a += 3
        if a > b:
            break
        out[5] += a > 0
    out[6] = a
    clear_unless_negative(out, 6)


def test_control_flow_and_arithmetic():
    compiled = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(library.address(everything))
    draw = random.Random(0).randint
    for _ in range(300):
        a, b, expected, found = draw(-9, 9), draw(-9, 9), [0] * 7, array.array("q", [0] * 7)
        everything(expected, a, b)
        compiled(found.buffer_info()[0], a, b)
        assert list(found) == expected, (a, b)


def unsupported(out: Longs) -> None:
    out[0] = [1]


def test_what_it_cannot_compile_is_named():
    with pytest.raises(SyntaxError, match=r"the kernel unsupported cannot use: \[1\]"):
        library.address(unsupported)


class Sum(NamedTuple):
    a: int
    b: int
    total: Longs


def add_up(job: Sum) -> None:
    job.total[0] = job.a + job.b


@pytest.mark.parametrize("constant", [-1, -(2**60), 2**60])
def test_no_number_in_a_job_is_taken_for_a_symbol(constant):
    memory = Memory()
    tasks = Tasks(memory, Span(1, 1, 1, 1, False, 0), workers=1)
    tasks.add([Work(add_up, Sum(constant, number("b"), memory.report("total")))])
    launch = tasks.finish()
    with Workspace(memory, {}) as space:
        space.numbers["b"] = -7
        space.launch(launch)
    assert space.reported("total") == constant - 7
