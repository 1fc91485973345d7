"""Reads a NIR graph, and orders it as a chain in which neurons may feed back to themselves."""

import contextlib
import dataclasses
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from types import ModuleType
from typing import Any

Edges = list[tuple[str, str]]
SPIKING = ("LIF", "CubaLIF", "IF")
NEURONS = (*SPIKING, "LI", "CubaLI", "I")
WEIGHTS = ("Linear", "Affine")
CONVOLUTIONS = ("Conv1d", "Conv2d")
# The ways in which spiking neurons may feed back to themselves.
_LOOPS = [
    *([kind] for kind in WEIGHTS + CONVOLUTIONS),
    *(["Delay", kind] for kind in WEIGHTS),
    ["Linear", "Delay"],
]


def import_nir() -> ModuleType:
    try:
        import nir
    except ImportError:
        raise ImportError("NIR needs its package: pip install 'fewfire[nir]'") from None
    if "v_reset" not in {field.name for field in dataclasses.fields(nir.LIF)}:
        raise ImportError(
            "this NIR is too old to say how a neuron resets: pip install --upgrade 'fewfire[nir]'"
        )
    return nir


def check_dt(dt: Any) -> float:
    if dt is None or not 0 < float(dt) < math.inf:
        raise ValueError(
            f"expected dt, the positive length of a step in the graph's unit of time, got {dt}; NIR is "
            "continuous, and graphs are commonly made for dt=1e-4 (snnTorch), 1e-3 (Norse) or 1 (Sinabs)"
        )
    return float(dt)


def kind_of(node: Any) -> str:
    return type(node).__name__


def read(path: str | os.PathLike[str]) -> Any:
    nir = import_nir()
    os.stat(path)
    try:
        # NIR's check refuses graphs that other libraries write, such as those with extra axes of length
        # one. The import checks every shape itself, so NIR only adds the ports that a graph leaves out.
        graph = nir.read(path, type_check=False)
        with contextlib.suppress(ValueError):
            graph.infer_types()
        return graph
    except (OSError, KeyError, ValueError, TypeError, AssertionError, AttributeError, IndexError) as error:
        raise ValueError(f"{path} cannot be read as a NIR graph: {error}") from None


def ordered(graph: Any) -> Iterator[tuple[str, Any, list[Any]]]:
    """(name, node, the nodes that lead from it back to itself), from the input to the output."""
    nodes, edges = _inlined(graph)
    targets = defaultdict(list)
    for source, target in edges:
        if source not in nodes or target not in nodes:
            raise ValueError(f"the edge from {source!r} to {target!r} names a node that does not exist")
        targets[source].append(target)
    name, left = _only(nodes, "Input"), set(nodes)
    while name in left:
        following = targets[name]
        ways = [[first, *rest] for first in following for rest in ([], targets[first])]
        loops = [w for w in ways if targets[w[-1]] == [name] and [kind_of(nodes[n]) for n in w] in _LOOPS]
        loop = loops[0] if loops and kind_of(nodes[name]) in SPIKING else []
        left -= {name, *loop}
        yield name, nodes[name], [nodes[each] for each in loop]
        following = [each for each in following if each not in loop]
        if kind_of(nodes[name]) == "Output" and not following and not left:
            return
        if len(following) != 1:
            break
        name = following[0]
    raise ValueError(
        f"the graph branches, joins or ends at {name!r}; expected a chain of nodes, in which spiking "
        "neurons may feed back to themselves through one convolution, or a Linear or Affine and its Delay"
    )


def _only(nodes: dict[str, Any], kind: str) -> str:
    found = [name for name, node in nodes.items() if kind_of(node) == kind]
    if len(found) != 1:
        raise ValueError(f"expected one {kind} node, got {found}")
    return found[0]


def _inlined(graph: Any) -> tuple[dict[str, Any], Edges]:
    """The nodes and edges, with each subgraph replaced by its contents."""
    nodes, edges = dict(graph.nodes), [(source, target) for source, target in graph.edges]
    for name in [name for name, node in nodes.items() if kind_of(node) == "NIRGraph"]:
        inner, inner_edges = _inlined(nodes.pop(name))
        first, last = (f"{name}.{_only(inner, kind)}" for kind in ("Input", "Output"))
        if clash := [key for key in inner if f"{name}.{key}" in nodes]:
            raise ValueError(f"two nodes are named '{name}.{clash[0]}'")
        nodes |= {f"{name}.{key}": node for key, node in inner.items()}
        edges = [(last if a == name else a, first if b == name else b) for a, b in edges]
        edges += [(f"{name}.{a}", f"{name}.{b}") for a, b in inner_edges]
        for port in first, last:
            through = [(a, d) for a, b in edges if b == port for c, d in edges if c == port]
            edges = [edge for edge in edges if port not in edge] + through
            del nodes[port]
    return nodes, edges
