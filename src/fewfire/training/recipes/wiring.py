"""Infers the shapes and connections of a recipe's layers. It allocates nothing, so it can size a model."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from fewfire import nn
from fewfire.connections import Connection, Matrix, Shape
from fewfire.training.recipes.cells import CELLS, SPIKING
from fewfire.training.recipes.connections import CONNECTIONS, MATRIX, for_each_axis
from fewfire.training.recipes.layer_tables import Conv, Pool, naming_layer
from fewfire.training.recipes.model_settings import ModelSettings
from fewfire.training.recipes.recipe import Recipe
from fewfire.training.recipes.registry import arguments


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
        channels, *axes = self.input.out_shape(self.channels)
        return (channels * self.directions, *axes)

    @property
    def directions(self) -> int:
        return 1 + self.settings.bidirectional

    def parameters(self, connection: Connection | None) -> int:
        width = CELLS[self.settings.cell].gates * math.prod(self.input.out_shape(self.channels))
        return (
            self.directions * sum(map(math.prod, connection.parameters(width).values())) if connection else 0
        )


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
    units = settings.hidden[0]
    if conv:
        connection = CONNECTIONS["conv"].factory(
            shape, **{k: v for k, v in vars(conv).items() if k != "channels"}
        )
    else:
        connection = _connection(settings, "", shape)
    recurrence: Connection | None = None
    if settings.recurrent_delays or settings.recurrent_connection:
        recurrence = _connection(settings, "recurrent_", connection.out_shape(units))
    elif settings.recurrent or SPIKING not in settings.cases:
        recurrence = connection.recurrence(units) or Matrix(units)
    layer = Wired(settings, connection, recurrence)
    layer.parameters(connection)  # Raises here, where the layer's number is known, if the groups do not fit.
    return layer


def _connection(settings: ModelSettings, prefix: str, shape: Shape) -> Connection:
    name, longest, per = (getattr(settings, prefix + key) for key in ("connection", "delays", "delays_per"))
    if longest and name not in ("", MATRIX):
        raise ValueError(f"expected {prefix}delays or the {prefix}connection {name!r}, not both")
    if longest:
        return CONNECTIONS["delays"].factory(shape, longest, per)
    entry = CONNECTIONS[name]
    connection = entry.factory(shape, **arguments(entry, dict(settings.own), "model", name))
    if not isinstance(connection, Connection) or connection.sources != math.prod(shape):
        raise ValueError(
            f"expected the factory of {name!r} to give a Connection from {math.prod(shape):,} sources, "
            f"got {connection!r}"
        )
    return connection


def _pool(pool: Pool, shape: Shape) -> tuple[nn.MaxPool2d | nn.AvgPool2d, Shape]:
    """A row, with or without channels, is pooled as a map of height 1."""
    given = {"kernel": pool.kernel, "stride": pool.stride or pool.kernel, "padding": pool.padding}
    sizes = {name: for_each_axis(f"pool.{name}", value, shape) for name, value in given.items()}
    kind = nn.MaxPool2d if pool.kind == "max" else nn.AvgPool2d
    if len(shape) == 3:
        module = kind(shape, **sizes)
        return module, module.out_shape
    sizes = {name: (0 if name == "padding" else 1, *value) for name, value in sizes.items()}
    module = kind((math.prod(shape[:-1]), 1, shape[-1]), **sizes)
    return module, (*shape[:-1], module.out_shape[-1])
