"""Spells a traced step in as few of torch's operators as it can, since each costs a launch on a device."""

import collections
from collections.abc import Callable

import torch
from torch import Tensor

from fewfire.engine import cell_noise
from fewfire.engine.tracing import Kernel, Node, Slot

_SAME_NAME = "add sub mul div neg abs sqrt floor exp log sin cos tanh sigmoid where lt le eq".split()  # noqa: SIM905
OPERATORS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME},
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
    "uniform": lambda low, high, unit, draw: cell_noise.uniform.get()(low, high, unit, draw.long()),
    # The rest come from the rewrites below.
    "float": Tensor.float,
    "spike": lambda d, out=None: torch.clamp(d, 0, 1, out=out).ceil_(),  # 1 above zero, and a NaN stays.
    "addcmul": torch.addcmul,
}
TAKE_OUT = OPERATORS.keys() - {"uniform", "float"}  # These can write over an operand.

_ZERO, _ONE = Node("const", value=0.0), Node("const", value=1.0)
EMIT, LISTED = Slot("emit"), Slot("listed")


def forward(kernel: Kernel) -> tuple[Kernel, bool]:
    """A kernel whose emission is zero wherever it is not listed, and whether that is a plain `fire`.

    No rewrite here changes a bit. So a step rounds alike whatever it saves, and recomputing flips no spike.
    """
    nodes, stores = [_cheaper(kernel.nodes, node) for node in kernel.nodes], dict(kernel.stores)
    fires = EMIT in stores and _is_fire(nodes, nodes[stores[EMIT]], nodes[stores[LISTED]])
    if EMIT in stores and not fires:
        nodes += [_ZERO, Node("where", (stores[LISTED], stores[EMIT], len(nodes)))]
        stores[EMIT] = len(nodes) - 1
    return Kernel(tuple(nodes), tuple(stores.items())), fires


def backward(kernel: Kernel) -> Kernel:
    """Joins each product of a gradient with the one sum that uses it."""
    nodes = [_cheaper(kernel.nodes, node) for node in kernel.nodes]
    uses = collections.Counter([*(a for node in nodes for a in node.args), *(a for _, a in kernel.stores)])
    for position, node in enumerate(nodes):
        for product, other in [node.args, node.args[::-1]] if node.op == "add" else ():
            if nodes[product].op == "mul" and uses[product] == 1:
                nodes[position] = Node("addcmul", (other, *nodes[product].args))
                break
    return Kernel(tuple(nodes), kernel.stores)


def _cheaper(nodes: tuple[Node, ...], node: Node) -> Node:
    if node.op != "where":
        return node
    condition, chosen, other = (nodes[arg] for arg in node.args)
    if (chosen, other) == (_ONE, _ZERO):
        return Node("float", node.args[:1])
    d = node.args[1]
    if condition.op == "not" and nodes[condition.args[0]][:2] == ("eq", (d, d)):
        step = _cheaper(nodes, other)
        test = nodes[step.args[0]] if step.op == "float" else step
        if test.op == "lt" and nodes[test.args[0]] == _ZERO and test.args[1] == d:
            return Node("spike", (d,))
    return node


def _is_fire(nodes: list[Node], emit: Node, listed: Node) -> bool:
    """Whether all that is not zero is sure to be listed, as `~(d <= 0) | ...` lists it."""
    if emit.op != "spike":
        return False
    terms = [nodes[arg] for arg in listed.args] if listed.op == "or" else [listed]
    tests = [nodes[term.args[0]] for term in terms if term.op == "not"]
    below = [test.args for test in tests if test.op == "le"]
    return listed == Node("const", value=True, is_mask=True) or any(
        d == emit.args[0] and nodes[bound] == _ZERO for d, bound in below
    )
