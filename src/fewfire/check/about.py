"""The facts that a bug report needs."""

import platform
from importlib import metadata
from typing import Any

import torch

from fewfire import __version__, bench, engine

_PACKAGES = {"numpy", "llvmlite", "numba", "triton"}


def about(device: torch.device) -> dict[str, Any]:
    machine, target = bench.machine(), engine.host()
    installed = {
        name: each.version for name in sorted(_PACKAGES) for each in metadata.distributions(name=name)
    }
    facts = {
        "versions": {
            "fewfire": __version__,
            "python": machine["python"],
            "torch": machine["torch"],
            **installed,
        },
        "system": platform.platform(),
        "processor": machine["processor"],
        "compiled_for": f"{target.triple}, {target.cpu}",
        "vector_width": target.lanes,
        "threads": machine["threads"],
        "cache": str(engine.folder()),
        "device": str(device),
    }
    return facts | {"gpu": engine.describe_gpu(device)} if device.type == "cuda" else facts
