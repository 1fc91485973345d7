"""Separates the constants that a kernel takes as arguments from the settings that it is compiled for."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewfire.engine.call import is_number
from fewfire.surrogate import Surrogate

Signature = tuple[tuple[str, str, Any], ...]  # (name, kind, detail)


class Constants(NamedTuple):
    signature: Signature
    scalars: list[float]  # Slot("scalar", i)
    params: list[Tensor]  # Slot("param", i), of shape [N]


def split_constants(constants: Mapping[str, Any]) -> Constants:
    scalars: list[float] = []
    params: list[Tensor] = []
    return Constants(_describe(constants, scalars, params), scalars, params)


def _describe(constants: Mapping[str, Any], scalars: list[float], params: list[Tensor]) -> Signature:
    signature: list[tuple[str, str, Any]] = []
    for name, value in constants.items():
        if is_number(value):
            signature.append((name, "scalar", len(scalars)))
            scalars.append(value)
        elif isinstance(value, Tensor):
            signature.append((name, "param", (len(params), value.requires_grad and torch.is_grad_enabled())))
            params.append(value)
        elif isinstance(value, Surrogate):
            signature.append((name, "surrogate", (type(value), _describe(vars(value), scalars, params))))
        elif isinstance(value, Hashable):
            signature.append((name, "setting", value))
        else:
            raise TypeError(
                f"expected the constant {name} to be a number, a tensor or hashable, got {value!r}"
            )
    return tuple(signature)


def rebuild(
    signature: Signature, scalar: Callable[[int], Tensor], param: Callable[..., Tensor]
) -> dict[str, Any]:
    """Constants of this signature, with stand-ins for their numbers."""
    constants = {}
    for name, kind, detail in signature:
        if kind == "surrogate":
            constants[name] = object.__new__(detail[0])
            vars(constants[name]).update(rebuild(detail[1], scalar, param))
        else:
            constants[name] = (
                scalar(detail) if kind == "scalar" else param(*detail) if kind == "param" else detail
            )
    return constants
