"""Writes one traced step as a pure Triton function, from tuples of tiles to tuples of tiles."""

import functools
import hashlib
import linecache
import math
from typing import Any

import triton
import triton.language as tl

from fewfire.engine.gpu.kernels import draws, tiles
from fewfire.engine.tracing import Kernel, Node, Program, Slot

FLAGS_PER_BYTE = 8

_EXPRESSIONS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "tl.div_rn({}, {})",
    "neg": "{} * -1.0",
    "abs": "tl.abs({})",
    "sqrt": "tl.sqrt_rn({})",
    "floor": "tl.floor({})",
    "exp": "tl.exp({})",
    "log": "tl.log({})",
    "sin": "tl.sin({})",
    "cos": "tl.cos({})",
    "tanh": "tanh({})",
    "sigmoid": "1.0 / (1.0 + tl.exp(-{}))",
    "uniform": "uniform({}, {}, {}, {})",
    "where": "tl.where({}, {}, {})",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "not": "~{}",
}


@functools.lru_cache(maxsize=512)
def forward(program: Program) -> Any:
    kernel = program.forward
    bits = [
        f"({name}.to(tl.uint8) << {k % FLAGS_PER_BYTE})" for k, name in enumerate(_stored(kernel, "flag"))
    ]
    flags = [" | ".join(bits[k : k + FLAGS_PER_BYTE]) for k in range(0, len(bits), FLAGS_PER_BYTE)]
    results = [_stored(kernel, kind) for kind in ("state", "output", "saved")]
    emission = _stored(kernel, "emit") + _stored(kernel, "listed")
    return _define(kernel, "state, input, recurrent, param, scalar", [*results, flags, emission])


@functools.lru_cache(maxsize=512)
def backward(program: Program) -> Any:
    kernel = program.backward
    assert kernel is not None
    stores = dict(kernel.stores)
    results = [_stored(kernel, kind) for kind in ("grad_state", "grad_input", "grad_recurrent")]
    learned = [f"v{stores[Slot('grad_param', number)]}" for number in program.learned]
    return _define(
        kernel, "grad_state, grad_output, grad_emit, saved, flag, param, scalar", [*results, learned]
    )


def _stored(kernel: Kernel, kind: str) -> list[str]:
    return [f"v{node}" for slot, node in sorted(kernel.stores) if slot.kind == kind]


def _expression(node: Node) -> str:
    if node.op == "const":
        number = repr(node.value) if math.isfinite(node.value) else f'float("{node.value}")'
        return f"tl.full((TILE,), {number}, {'tl.int1' if node.is_mask else 'tl.float32'})"
    if node.op != "load":
        return _EXPRESSIONS[node.op].format(*(f"v{arg}" for arg in node.args))
    kind, number = node.value
    if kind == "flag":
        return f"(flag[{number // FLAGS_PER_BYTE}] & {1 << number % FLAGS_PER_BYTE}) != 0"
    return f"{kind}[{number}]"


def _define(kernel: Kernel, parameters: str, results: list[list[str]]) -> Any:
    lines = [f"v{position} = {_expression(node)}" for position, node in enumerate(kernel.nodes)]
    lines.append("return " + ", ".join(f"({''.join(f'{name}, ' for name in names)})" for names in results))
    return _jit(f"({parameters}, TILE: tl.constexpr):\n" + "".join(f"    {line}\n" for line in lines))


@functools.lru_cache(maxsize=1024)
def _jit(definition: str) -> Any:
    """Triton reads a function's source, and keys its cache on disk by that."""
    name = "step_" + hashlib.sha256(definition.encode()).hexdigest()[:16]
    source, file = f"@triton.jit\ndef {name}{definition}", f"<fewfire {name}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    namespace = {
        "__name__": __name__,
        "triton": triton,
        "tl": tl,
        "tanh": tiles.tanh,
        "uniform": draws.uniform,
    }
    exec(compile(source, file, "exec"), namespace)
    return namespace[name]
