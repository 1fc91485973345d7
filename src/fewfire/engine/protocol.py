"""What a backend is."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from fewfire.connections import Connection
from fewfire.engine.call import Call, Dropout, Footprint, Result
from fewfire.engine.pooling import Pool
from fewfire.events import Events


class Backend(Protocol):
    """The package of each backend is such an object."""

    NAME: str

    def declines(self, dtype: torch.dtype, device: torch.device) -> Exception | None:
        """Why it cannot run calls on such tensors at this moment."""

    def has_products(self, connection: Connection) -> bool:
        """If not, it is never given this connection, but the currents that torch makes with it."""

    def fuses(self, call: Call) -> bool:
        """Whether it runs this call in one piece. If not, it is given the products and the cell apart.

        It must fuse currents with any cell and cap, and a connection that it has products for with `CURRENT`.
        """

    def prepare_dense(self, inputs: Tensor) -> Events | Tensor:
        """The form in which a dense input is best given to a connection. Torch multiplies a tensor."""

    def run(self, calls: Sequence[Call]) -> list[Result]:
        """Runs the first call, and as many of the following as it can fuse with it.

        It applies the dropout between those, but not that of the last. Only the last may have a pool, which
        it is free to leave.
        """

    def footprint(self, calls: Sequence[Call]) -> Footprint:
        """Of calls that it has just run together."""

    def dropout_scale(self, x: Events | Tensor, dropout: Dropout) -> Tensor:
        """0 or 1 / (1 - p), for each listed entry of events or each element of a tensor."""

    def pool_events(self, x: Events, pool: Pool) -> Events:
        """As `pooling.pool_events`."""


class FallbackWarning(UserWarning):
    """fewfire is taking a slower path than usual, and says why.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=ff.FallbackWarning):
        ...     spikes, state = ff.nn.LIF(8, 16)(torch.rand(5, 2, 8))  # A slow path would raise here.
    """
