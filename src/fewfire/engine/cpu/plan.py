"""What the forward and backward passes of one call have in common."""

from typing import NamedTuple

import torch
from torch import Tensor

from fewfire.engine.call import Cap
from fewfire.engine.cpu import cell_code
from fewfire.engine.cpu.library import CellFunctions
from fewfire.engine.cpu.workspace import Workspace
from fewfire.engine.tracing import Program, Slot


class Plan(NamedTuple):
    program: Program
    functions: CellFunctions
    scalars: list[float]
    steps: int
    batch: int
    sources: int  # The width of event input; 0 where the input is currents.
    units: int
    cap: Cap | None

    @property
    def rows(self) -> int:
        return self.steps * self.batch

    @property
    def width(self) -> int:
        return self.program.gates * self.units

    def block_steps(self, rows: int) -> int:
        """The steps of a block of about so many rows, with all blocks nearly equal."""
        blocks = max(-(-self.rows // rows), 1)
        return max(-(-self.steps // blocks), 1)

    def saved_bytes(self) -> int:
        return self.rows * cell_code.saved_layout(self.program, self.units)[1]

    def shared_streams(
        self, space: Workspace, saved: Tensor, params: list[Tensor]
    ) -> dict[Slot, tuple[int, int]]:
        starts, row_bytes = cell_code.saved_layout(self.program, self.units)
        base = space.address(saved, (self.rows * row_bytes,), torch.uint8)
        streams = {slot: (base + start, row_bytes) for slot, start in starts.items()}
        for number, param in enumerate(params):
            streams[Slot("param", number)] = space.address(param, (self.units,)), 0
        return streams
