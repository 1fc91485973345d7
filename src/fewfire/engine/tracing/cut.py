"""Chooses what the forward pass saves for the backward pass, which computes all else again.

The traced graph holds both passes. On one side are the values that only the forward pass has: the state and
the currents. On the other are those that only the backward pass can compute, because they depend on a
gradient. Any set of nodes that separates the two sides is enough to save, since what lies behind it can be
computed from it. Arithmetic is cheap and memory is not, so the best set is the one with the fewest bits: a
minimum cut, where a float costs 32 and a mask 1. For a LIF with a boxcar it is the one mask |u - threshold| <
width / 2, in the place of u. Constants cost nothing, as both passes have them.

A minimum cut is found from a maximum flow. This pushes flow along shortest paths until none is left (Edmonds
and Karp), and then cuts as near the gradients as it can, which leaves the least to compute again.
"""

import math
from collections import defaultdict, deque
from collections.abc import Collection

from fewfire.engine.tracing.graph import Graph

_SOURCE, _SINK = -1, -2


def choose_saved(graph: Graph, gradients: Collection[int]) -> list[int]:
    """The fewest bits from which `gradients` can be computed, and of those the latest values."""
    nodes = graph.ancestors(gradients)
    kinds: dict[int, set[str]] = {}  # Of the loads that each node depends on, constants aside.
    capacity: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for position in nodes:
        node = graph.nodes[position]
        own = {node.value.kind} - {"param", "scalar"} if node.op == "load" else set()
        kinds[position] = own.union(*(kinds[arg] for arg in node.args))
        if not kinds[position]:
            continue
        # Flows cut edges, and we want to cut nodes. So node n becomes an edge from 2n to 2n + 1, whose
        # capacity is its size, and the graph's own edges get no limit.
        enter, leave = 2 * position, 2 * position + 1
        for arg in node.args:
            capacity[2 * arg + 1][enter] = math.inf
        if any(kind.startswith("grad") for kind in kinds[position]):
            capacity[enter][_SINK] = math.inf
            continue
        capacity[enter][leave] = 1 if node.is_mask else 32
        if node.op == "load":
            capacity[_SOURCE][enter] = math.inf
        if position in gradients:
            capacity[leave][_SINK] = math.inf

    while _SOURCE in (onward := _reach_sink(capacity)):
        path = [(_SOURCE, onward[_SOURCE])]
        while (last := path[-1][1]) != _SINK:
            path.append((last, onward[last]))
        flow = min(capacity[a][b] for a, b in path)
        for a, b in path:
            capacity[a][b] -= flow
            capacity[b][a] += flow
    return [n for n in nodes if kinds[n] and 2 * n + 1 in onward and 2 * n not in onward]


def _reach_sink(capacity: dict[int, dict[int, float]]) -> dict[int, int]:
    """For each vertex from which flow can still reach the sink, the next vertex on the way."""
    feeders = defaultdict(list)
    for a, edges in capacity.items():
        for b, room in edges.items():
            if room > 0:
                feeders[b].append(a)
    onward, queue = {_SINK: _SINK}, deque([_SINK])
    while queue:
        b = queue.popleft()
        for a in feeders[b]:
            if a not in onward:
                onward[a] = b
                queue.append(a)
    return onward
