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

    def describe(name: str, value: Any) -> tuple[str, str, Any]:
        if is_number(value):
            scalars.append(value)
            return name, "scalar", len(scalars) - 1
        if isinstance(value, Tensor):
            params.append(value)
            return name, "param", (len(params) - 1, value.requires_grad and torch.is_grad_enabled())
        if isinstance(value, Surrogate):
            return name, "surrogate", (type(value), tuple(describe(*field) for field in vars(value).items()))
        if not isinstance(value, Hashable):
            raise TypeError(
                f"expected the constant {name} to be a number, a tensor or hashable, got {value!r}"
            )
        return name, "setting", value

    return Constants(tuple(describe(*item) for item in constants.items()), scalars, params)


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
