"""The engine's random keys, compiled."""

import types
from typing import Any

from fewfire.engine import noise
from fewfire.engine.cpu.kernels.language import inlined


def _compile(function: Any, **callees: Any) -> Any:
    """Compiles a function of `noise` for integers, with its callees compiled too."""
    copy = types.FunctionType(function.__code__, {**vars(noise), **callees})
    copy.__annotations__ = dict.fromkeys(function.__annotations__, int)
    return inlined(copy)


_mix = _compile(noise.mix)
row_keys = _compile(noise.row_keys, mix=_mix)
unit_keys = _compile(noise.unit_keys, mix=_mix)
