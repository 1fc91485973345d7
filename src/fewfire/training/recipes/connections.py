"""The table of connections that a recipe can name."""

import math
from collections.abc import Callable

from fewfire.connections import Connection, Conv1d, Conv2d, Delays, Matrix, Shape
from fewfire.training.recipes.cells import OF_THE_RECIPE, OPTIONS
from fewfire.training.recipes.registry import Entry, Registry, keywords_of

MATRIX = "matrix"


def _matrix(shape: Shape) -> Connection:
    return Matrix(math.prod(shape))


def _delays(shape: Shape, longest: int = 8, per: str = "synapse") -> Connection:
    return Delays(math.prod(shape), longest, per)


def _conv(
    shape: Shape,
    kernel: Shape = (3,),
    stride: Shape = (1,),
    padding: Shape = (0,),
    dilation: Shape = (1,),
    groups: int = 1,
) -> Connection:
    shape = shape if len(shape) > 1 else (1, *shape)
    window = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
    sizes = {name: for_each_axis(f"conv.{name}", given, shape) for name, given in window.items()}
    return (Conv2d if len(shape) == 3 else Conv1d)(shape, groups=groups, **sizes)


def for_each_axis(name: str, given: Shape | int, shape: Shape) -> Shape:
    given, axes = given if isinstance(given, tuple) else (given,), max(len(shape) - 1, 1)
    if len(given) not in (1, axes):
        wanted = "one number, or [height, width]," if axes == 2 else "one number"
        raise ValueError(f"expected {name} to be {wanted} for an input of shape {shape}, got {list(given)}")
    return given * (axes // len(given))


def _entry(factory: Callable[..., Connection]) -> Entry:
    return Entry(factory, keywords_of(factory, ("shape",), {*OF_THE_RECIPE, *OPTIONS}))


CONNECTIONS = Registry(
    "connection", {MATRIX: _entry(_matrix), "conv": _entry(_conv), "delays": _entry(_delays)}
)


def register_connection(name: str, factory: Callable[..., Connection]) -> None:
    """Lets a recipe name a connection, as its `connection` or its `recurrent_connection`.

    Args:
        name: Any but "matrix", "conv" and "delays".
        factory: Gives a `Connection` from the shape of its sources, such as `(700,)` or `(2, 34, 34)`. Its
            keywords become keys of [model], as in `register_cell`.

    Example:
        >>> def patches(shape, patch=4):
        ...     return ff.connections.Conv2d(shape, kernel=patch, stride=patch)
        >>> ff.training.register_connection("patches", patches)
        >>> recipe = ff.training.Recipe.read("digits").replace({"hidden": [8], "connection": "patches"})
    """
    CONNECTIONS.add(name, _entry(factory))
