"""What both kinds of time loop are launched with."""

from typing import NamedTuple

import torch
from torch import Tensor

from fewfire.engine.call import Cap
from fewfire.engine.gpu import codegen, tuning
from fewfire.engine.tracing import Program


class Plan(NamedTuple):
    """The arguments that take no gradient."""

    program: Program
    loop: tuning.Loop
    scalars: Tensor
    lengths: Tensor | None
    cap: Cap | None

    @property
    def flag_bytes(self) -> int:
        return -(-self.program.flags // codegen.FLAGS_PER_BYTE)

    def sizes(self, params: Tensor) -> dict[str, int]:
        """What the loops are compiled for."""
        return {
            "UNITS": params.shape[1],
            "TILE": self.loop.tile,
            "GATES": self.program.gates,
            "STATES": self.program.states,
            "OUTPUTS": self.program.outputs,
            "SAVED": self.program.saved,
            "FLAGS": self.flag_bytes,
            "PARAMS": len(params),
            "SCALARS": len(self.scalars),
            "num_warps": self.loop.warps,
            # Left alone, the assembler spills to fit two programs on a multiprocessor, which gets only one.
            "maxnreg": min(tuning.REGISTERS // (32 * self.loop.warps), 255),
        }

    def over_time(self, like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """A buffer that the loop fills up to each sample's length, and that is zero after it."""
        return (like.new_empty if self.lengths is None else like.new_zeros)(shape, dtype=dtype)

    def buffers(self, currents: Tensor, units: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """A forward loop's lengths, and the room for its outputs, its saved floats and its flags."""
        (steps, batch, _), new = currents.shape, currents.new_empty
        return (
            new(batch, dtype=torch.int64).fill_(steps) if self.lengths is None else self.lengths,
            self.over_time(currents, self.program.outputs, steps, batch, units),
            new(steps, batch, self.program.saved, units),
            new(steps, batch, self.flag_bytes, units, dtype=torch.uint8),
        )

    def grad_params(self, carried: Tensor, params: Tensor) -> Tensor | None:
        """From each sample's share of them, which follows the state's gradients in `carried`."""
        if not self.program.learned:
            return None
        shares = dict(zip(self.program.learned, carried[self.program.states :].sum(1), strict=True))
        unused = params.new_zeros(params.shape[1])
        return torch.stack([shares.get(number, unused) for number in range(len(params))])
