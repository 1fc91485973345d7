"""Infers the shapes and connections of a recipe's layers. It allocates nothing, so it can size a model."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from fewfire import nn
from fewfire.connections import Connection, Conv1d, Conv2d, Delays, Matrix, Shape
from fewfire.training.recipes.cells import CELLS, SPIKING
from fewfire.training.recipes.layer_tables import Conv, Pool, naming_layer
from fewfire.training.recipes.model_settings import ModelSettings
from fewfire.training.recipes.recipe import Recipe


class Wired(NamedTuple):
    """A layer that is yet to be built. `settings` are its own."""

    settings: ModelSettings
    input: Connection
    recurrence: Connection | None

    @property
    def channels(self) -> int:
        return self.settings.hidden[0]

    @property
    def out_shape(self) -> Shape:
        return self.input.out_shape(self.channels)

    def parameters(self, connection: Connection | None) -> int:
        width = CELLS[self.settings.cell].gates * math.prod(self.out_shape)
        return sum(map(math.prod, connection.parameters(width).values())) if connection else 0


def wire(recipe: Recipe) -> list[Wired | nn.MaxPool2d | nn.AvgPool2d]:
    """The hidden layers and the pools, in order."""
    return [part for part, _ in _parts(recipe)]


def features_of(recipe: Recipe) -> int:
    """The width of what the readout is given."""
    return math.prod(list(_parts(recipe))[-1][1])


def count_weights(recipe: Recipe, widening: float = 1) -> float:
    """About how many the hidden layers have, delays included, or would have if so many times wider."""
    layers = [part for part in wire(recipe) if isinstance(part, Wired)]
    first = layers[0].parameters(layers[0].input)  # Only its inputs do not widen.
    total = sum(layer.parameters(layer.input) + layer.parameters(layer.recurrence) for layer in layers)
    return first * widening + (total - first) * widening**2


def outline(recipe: Recipe, outputs: int | None = None) -> str:
    """Such as "512-256-10 lif", or "2x34x34-16x17x17-10 lif", with each layer's shape after its pool."""
    parts = list(_parts(recipe))
    pooled = [not isinstance(part, Wired) for part, _ in parts[1:]] + [False]
    shapes = [shape for (_, shape), is_pooled in zip(parts, pooled, strict=True) if not is_pooled]
    first = recipe.model.tables[0]
    shapes.insert(0, (recipe.data.inputs,) if first.units else recipe.data.shape)
    sizes = ["x".join(map(str, shape)) for shape in shapes] + ([str(outputs)] if outputs else [])
    return f"{'-'.join(sizes)} {', '.join(recipe.model.cells)}" + " with delays" * recipe.model.has_delays


def widest(recipe: Recipe) -> int:
    """The most units, or channels, of a hidden layer."""
    return max(part.channels for part in wire(recipe) if isinstance(part, Wired))


def size_key(recipe: Recipe) -> str:
    return "model.layers" if recipe.model.layers else "model.hidden"


def _parts(recipe: Recipe) -> Iterator[tuple[Any, Shape]]:
    """Each with the shape of its output."""
    shape = recipe.data.shape
    for index, table in enumerate(recipe.model.tables):
        with naming_layer(index):
            if table.has_cell:
                layer = _layer(recipe.model.of_layer(table), table.conv, shape)
                shape = layer.out_shape
                yield layer, shape
            if table.pool:
                pool, shape = _pool(table.pool, shape)
                yield pool, shape


def _layer(settings: ModelSettings, conv: Conv | None, shape: Shape) -> Wired:
    units, inputs = settings.hidden[0], math.prod(shape)
    connection: Connection = Matrix(inputs)
    if conv:
        shape = shape if len(shape) > 1 else (1, inputs)
        sizes = {name: _sizes(f"conv.{name}", getattr(conv, name), shape) for name in _WINDOW}
        connection = (Conv2d if len(shape) == 3 else Conv1d)(shape, groups=conv.groups, **sizes)
    elif settings.delays:
        connection = Delays(inputs, settings.delays, settings.delays_per)
    recurrence: Connection | None = None
    if settings.recurrent_delays:
        recurrence = Delays(units, settings.recurrent_delays, settings.recurrent_delays_per)
    elif settings.recurrent or SPIKING not in settings.cases:
        recurrence = connection.recurrence(units) or Matrix(units)
    layer = Wired(settings, connection, recurrence)
    layer.parameters(connection)  # Raises here, where the layer's number is known, if the groups do not fit.
    return layer


_WINDOW = ("kernel", "stride", "padding", "dilation")


def _pool(pool: Pool, shape: Shape) -> tuple[nn.MaxPool2d | nn.AvgPool2d, Shape]:
    """A row, with or without channels, is pooled as a map of height 1."""
    given = {"kernel": pool.kernel, "stride": pool.stride or pool.kernel, "padding": pool.padding}
    sizes = {name: _sizes(f"pool.{name}", value, shape) for name, value in given.items()}
    kind = nn.MaxPool2d if pool.kind == "max" else nn.AvgPool2d
    if len(shape) == 3:
        module = kind(shape, **sizes)
        return module, module.out_shape
    sizes = {name: (0 if name == "padding" else 1, *value) for name, value in sizes.items()}
    module = kind((math.prod(shape[:-1]), 1, shape[-1]), **sizes)
    return module, (*shape[:-1], module.out_shape[-1])


def _sizes(name: str, given: Shape, shape: Shape) -> Shape:
    axes = max(len(shape) - 1, 1)
    if len(given) not in (1, axes):
        wanted = "one number, or [height, width]," if axes == 2 else "one number"
        raise ValueError(f"expected {name} to be {wanted} for an input of shape {shape}, got {list(given)}")
    return given * (axes // len(given))
