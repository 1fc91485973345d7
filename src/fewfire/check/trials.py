"""Runs a case on a device, forward and backward, beside the float64 reference."""

import contextlib
import functools
import math
import time
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fewfire import engine
from fewfire._torch import pytree
from fewfire.bench import Workload
from fewfire.check.cases import Case
from fewfire.events import from_mask

TIMED = Workload((700, 256, 256), steps=100, batch=32)


def backend_for(device: str) -> tuple[torch.device, str]:
    """The device, and the backend that "auto" would like to use on it."""
    try:
        found = torch.zeros(1, device=device)
        found.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use the device {device!r}: {str(error).splitlines()[0]}") from None
    return found.device, {"cpu": "cpu", "cuda": "triton"}.get(found.device.type, "torch")


def outcome(case: Case, device: torch.device, backend: str) -> dict[str, Any]:
    """Has "passed", "seconds", the largest "difference" or a "traceback", and for a failure its "cause"."""
    start, found = time.perf_counter(), dict[str, Any]()
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(devices=[]))
            if device.type == "cuda":  # Unless told not to, it convolves in TF32.
                stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
            difference = engine.compare(functools.partial(experiment, case, backend), device)
    except Exception as error:
        found |= {"cause": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
    else:
        found["difference"] = difference.error if math.isfinite(difference.error) else None
        if difference.error > engine.TOLERANCE:
            found["cause"] = str(difference)
    return {"passed": "cause" not in found, "seconds": time.perf_counter() - start, **found}


def experiment(
    case: Case, backend: str, seed: int, convert: Callable[[Tensor], Tensor], exact: bool
) -> dict[str, Tensor]:
    """Two calls with uneven lengths, of which the second starts from the first one's state."""
    torch.default_generator.manual_seed(seed)
    model = case.build().to(convert(torch.zeros(())))
    for parameter in model.parameters():
        parameter.data = convert(parameter.data.cpu())
    shape = 2, case.steps // 2, case.batch, case.inputs
    # The values are positive, so that every model fires. Some are listed only to take a gradient.
    x = convert(2 * torch.rand(shape) * (torch.rand(shape) < 0.8)).requires_grad_()
    listed = (torch.rand(shape) < (case.listed or 1)).to(x.device)
    outputs, state = {}, None
    with engine.backend("reference" if exact else backend):
        for call, lengths in enumerate([None, torch.arange(case.batch) * 2 % (shape[1] + 1)]):
            part = from_mask(x[call], listed[call]) if case.listed else x[call]
            outputs[f"output {call + 1}"], state = model(part, state, lengths=lengths)
    for number, value in enumerate(pytree.tree_leaves(state)):
        outputs[f"part {number} of the state"] = value.as_subclass(Tensor)
    outputs |= dict(model.named_buffers())
    return engine.with_gradients(outputs, {"the input": x, **dict(model.named_parameters())})
