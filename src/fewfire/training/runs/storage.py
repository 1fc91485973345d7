"""Files that are written whole or not at all, carry a version and a checksum, and hold no code."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fewfire._atomic import write_atomically

VERSION = 1
Tensors = dict[str, Tensor]


def save(path: Path, kind: str, tensors: Mapping[str, Tensor], info: Mapping[str, Any]) -> None:
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    header = {"kind": kind, "version": VERSION, "info": info, "sha256": _checksum(plain, info)}
    # One entry, because safetensors writes several in a random order and equal runs should give equal files.
    write_atomically(path, safetensors.torch.save(plain, {"fewfire": json.dumps(header)}))


def load(path: Path, kind: str) -> tuple[Tensors, dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            text, names = (file.metadata() or {}).get("fewfire", "{}"), file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
        header = json.loads(text)
    except (safetensors.SafetensorError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(header, dict) or header.get("kind") != kind:
        raise ValueError(f"{path} is not a {kind} file of fewfire")
    if header.get("version") != VERSION:
        raise ValueError(
            f"{path} has format version {header.get('version')!r}, and this fewfire reads version "
            f"{VERSION}; upgrade fewfire"
        )
    if header.get("sha256") != _checksum(tensors, header.get("info")):
        raise ValueError(f"{path} is damaged: its content does not match its checksum")
    return tensors, header["info"]


def pack(**groups: Mapping[str, Tensor]) -> Tensors:
    return {f"{group}/{name}": tensor for group, part in groups.items() for name, tensor in part.items()}


def unpack(tensors: Mapping[str, Tensor], group: str) -> Tensors:
    prefix = f"{group}/"
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def _checksum(tensors: Mapping[str, Tensor], info: Any) -> str:
    digest = hashlib.sha256(json.dumps(info, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
