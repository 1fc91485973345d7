"""Lets "auto" use Triton on a GPU, once a short check of each cell has passed there."""

import functools
import hashlib
import shutil
import subprocess
import warnings
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewfire.cells import Cell
from fewfire.connections import Connection, Delays, Matrix
from fewfire.engine import agreement, reference, tracing
from fewfire.engine.call import Call, Cap, Dropout, Result, Synapses
from fewfire.engine.cell_noise import COUNTER, UNIT
from fewfire.engine.protocol import Backend, FallbackWarning
from fewfire.events import Events, from_mask
from fewfire.surrogate import Surrogate, map_tensors

Runner = Callable[[Backend, Sequence[Call]], list[Result]]

DEVICE_TYPES = {"cuda"}  # Tests add the CPU, for Triton's interpreter.
# Several warps, a second program for each sample of a feed-forward layer, and a ragged last tile.
UNITS, STEPS, LENGTHS = 160, 4, (4, 2)
_SOURCES, _LONGEST, _CAP = 200, 2, 9
# The shares of listed inputs: the first takes the products that follow lists, and the second the dense ones.
_LISTED = 0.005, 0.2
_TF32_TOLERANCE = 5e-3


class _Kind(NamedTuple):
    """All that decides which kernels a call takes, but its sizes."""

    cell: Cell
    signature: Hashable
    input: Connection | None
    recurrent: Connection | None
    capped: bool
    drops: bool


_verdicts: dict[tuple[torch.device, _Kind], bool] = {}
_failed: set[torch.device] = set()


def passes(calls: Sequence[Call], device: torch.device, run: Runner) -> bool:
    """Whether Triton can be trusted with these calls. A verdict holds for the rest of the process."""
    for call in calls:
        constants = {name: _map_tensors(x, Tensor.detach) for name, x in call.constants.items()}
        connections = _stand_in(call.input, _SOURCES), _stand_in(call.recurrent, UNITS)
        signature = tracing.split_constants(constants).signature
        kind = _Kind(call.cell, signature, *connections, call.cap is not None, call.dropout is not None)
        if (device, kind) not in _verdicts:
            _verdicts[device, kind] = device not in _failed and _judge(kind, call, device, run)
        if not _verdicts[device, kind]:
            return False
    return True


def _stand_in(synapses: Synapses | None, sources: int) -> Connection | None:
    """A small connection that takes the same kernels. Torch gives the currents of all but two kinds."""
    return (
        None if synapses is None else _small(type(c := synapses.connection), getattr(c, "per", ""), sources)
    )


@functools.cache
def _small(kind: type, per: str, sources: int) -> Connection:
    if kind is Matrix:
        return Matrix(sources)
    return Delays(sources, _LONGEST, "source" if kind is Delays and per == "source" else "synapse")


def _judge(kind: _Kind, call: Call, device: torch.device, run: Runner) -> bool:
    try:
        # A new thread has none of the caller's modes, hooks or streams.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_check_once, kind, call, device, run).result()
    except tracing.UnsupportedOperator as error:
        message = f"fewfire runs a layer on {device} in a slow Python loop, because {error}"
    except Exception as error:
        _failed.add(device)  # Whatever is wrong would fail the other cells too, each after its compilation.
        cause = str(error) if isinstance(error, _Mismatch) else f"{type(error).__name__}: {error}"
        message = (
            f"fewfire's GPU kernels failed their check on {device}, so layers run in torch's own operators, "
            f"which is correct and slower. The cause: {cause.strip()[-500:]}. "
            f"`fewfire check --device {device} --json` gives all that a bug report needs"
        )
    else:
        return True
    warnings.warn(message, FallbackWarning, stacklevel=2)
    return False


class _Mismatch(Exception):
    pass


def _check_once(kind: _Kind, call: Call, device: torch.device, run: Runner) -> None:
    """Only a pass is remembered on disk, since a failure may have come of a full memory or a missing tool."""
    from fewfire.engine import gpu
    from fewfire.engine.cpu.compiler.cache import cached

    def check() -> bytes:
        tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        # Torch's convolutions, which give the currents of delayed synapses, take TF32 unless told not to.
        tf32 |= device.type == "cuda" and any(isinstance(each, Delays) for each in kind)
        tolerance = _TF32_TOLERANCE if tf32 else agreement.TOLERANCE
        for listed in _LISTED if kind.input else [1.0]:
            experiment = functools.partial(_experiment, kind, call, listed, gpu, run)
            # The caller may be autograd's own thread for this device, which cannot serve us while it waits.
            with torch.autograd.set_multithreading_enabled(False):
                difference = agreement.compare(experiment, device, tolerance)
            if difference.error > tolerance:
                raise _Mismatch(str(difference))
        return b"passed"

    signature = tracing.split_constants(_constants(call, lambda x: x)).signature
    program = tracing.program(kind.cell, signature, kind.recurrent is not None, True)
    if (about := describe(device))["driver"] is None:  # Then nothing would show that it had been replaced.
        check()
    else:
        cached(repr(("vetted", about, _source_key(), program, kind[2:])), check)


def describe(device: torch.device) -> dict[str, str | None]:
    """A GPU and what drives it. When any of these changes, the cells are checked again."""
    properties = torch.cuda.get_device_properties(device)
    return {
        "name": f"{properties.name} (sm_{properties.major}{properties.minor})",
        "driver": driver_version(),
        "cuda": torch.version.cuda,
        "torch": torch.__version__,
        "triton": next((each.version for each in metadata.distributions(name="triton")), None),
    }


@functools.cache
def driver_version() -> str | None:
    """Torch does not tell it."""
    if (tool := shutil.which("nvidia-smi")) is None:
        return None
    done = subprocess.run([tool, "--query-gpu=driver_version", "--format=csv,noheader"], capture_output=True)
    return next(iter(done.stdout.decode(errors="replace").split()), None) if done.returncode == 0 else None


@functools.cache
def _source_key() -> str:
    files = sorted(Path(__file__).parent.glob("gpu/**/*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in [Path(__file__), *files])).hexdigest()


def _constants(call: Call, convert: Callable[[Tensor], Tensor]) -> dict[str, object]:
    """The call's own, repeated or cut to the check's width. All that can take a gradient get one."""

    def resized(learns: bool, x: Tensor) -> Tensor:
        return convert(x.detach().cpu()[torch.arange(UNITS) % len(x)]).requires_grad_(learns)

    # A surrogate's own tensors shape gradients, and take none.
    return {
        name: _map_tensors(x, functools.partial(resized, isinstance(x, Tensor) and name != UNIT))
        for name, x in call.constants.items()
    }


def _map_tensors(constant: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(constant, Surrogate):
        return map_tensors(constant, lambda _owner, _name, field: convert(field))
    return convert(constant) if isinstance(constant, Tensor) else constant


def _experiment(
    kind: _Kind,
    call: Call,
    listed: float,
    gpu: Backend,
    run: Runner,
    seed: int,
    convert: Callable[[Tensor], Tensor],
    exact: bool,
) -> agreement.Results:
    generator, leaves = torch.Generator().manual_seed(seed), {}
    like, batch, width = convert(torch.zeros(())), len(LENGTHS), kind.cell.gates * UNITS

    def draw(name: str, *shape: int, low: float = 0, high: float = 1, grid: int = 0) -> Tensor:
        """On a coarse grid, a product is exact even in TF32."""
        x = low + (high - low) * torch.rand(shape, generator=generator, dtype=torch.float32)
        leaves[name] = convert((x * grid).round() / grid if grid else x).requires_grad_()
        return leaves[name]

    def synapses(role: str, connection: Connection | None, size: float) -> Synapses | None:
        if connection is None:
            return None
        parameters = {
            "weight": draw(f"{role} weight", connection.sources, width, low=-size, high=size, grid=64)
        }
        if shape := connection.parameters(width).get("delay"):
            parameters["delay"] = draw(f"{role} delay", *shape, low=0.2, high=_LONGEST - 0.2, grid=4)
            parameters["spread"] = like
        return Synapses(connection, parameters)

    x: Events | Tensor = draw("the input", STEPS, batch, _SOURCES if kind.input else width, high=1.5, grid=8)
    if kind.input:
        x = from_mask(
            leaves["the input"], (torch.rand(x.shape, generator=generator) < listed).to(like.device)
        )
    state = {n: draw(f"the first {n}", batch, UNITS, high=1.5) for n in kind.cell.state if n not in COUNTER}
    constants = _constants(call, lambda x: x.to(like))
    params = enumerate(tracing.split_constants(constants).params)
    leaves |= {f"constant {number}": param for number, param in params if param.requires_grad}
    lengths = torch.tensor(LENGTHS, device=like.device)
    small = Call(
        kind.cell,
        constants,
        UNITS,
        x,
        state,
        synapses("the input", kind.input, 0.5),
        synapses("the recurrent", kind.recurrent, 0.125),
        draw("the last spikes", batch, UNITS, high=0.55, grid=1) if kind.recurrent else None,
        lengths,
        Cap(_CAP, lengths, lengths) if kind.capped else None,
        Dropout(0.25, lengths, lengths) if kind.drops else None,
    )
    [result] = run(reference if exact else gpu, [small])
    outputs = {f"the last {name}": value for name, value in result.state.items()}
    outputs |= {f"output {number}": value for number, value in enumerate(result.outputs)}
    more = {"the events": result.events, "the last events": result.emitted, "the cap's count": result.dropped}
    return agreement.with_gradients({**outputs, **{k: y for k, y in more.items() if y is not None}}, leaves)
