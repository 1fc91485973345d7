"""Processors that any x86 machine can stand in for."""

import platform

import pytest

from fewfire.engine.cpu.compiler import machine

on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="runs x86 code")
SSE2 = machine.Target(machine.host().triple, "x86-64", "")


class Wide(machine.Target):
    """The vector width of AVX-512, in instructions that any x86 processor has."""

    lanes = 16
