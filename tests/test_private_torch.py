"""One test for each name in `fewfire._torch`. If a new torch fails one, mend that name there.

Names that `fewfire._torch` looks up on import fail the whole module, with torch's own error.
"""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.modules import module as all_modules

from fewfire import _torch


def test_every_name_has_a_test():
    defined = list(_torch.__all__)
    for node in ast.parse(inspect.getsource(_torch)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.append(node.name)
        elif isinstance(node, ast.AnnAssign):
            defined.append(node.target.id)
    tested = set(re.findall(r"_torch\.(\w+)", Path(__file__).read_text()))
    assert not [name for name in defined if name not in tested and not name.startswith("_")]


def test_the_bases_of_normalisation():
    assert issubclass(torch.nn.BatchNorm2d, _torch.BatchNorm) and issubclass(
        _torch.BatchNorm, _torch.NormBase
    )
    assert issubclass(torch.nn.InstanceNorm1d, _torch.NormBase)
    assert not issubclass(torch.nn.InstanceNorm1d, _torch.BatchNorm)


def test_pytree():
    class Box(list):
        pass

    pytree = _torch.pytree
    pytree.register_pytree_node(
        Box,
        lambda box: (list(box), None),
        lambda leaves, _: Box(leaves),
        flatten_with_keys_fn=lambda box: ([(pytree.SequenceKey(k), x) for k, x in enumerate(box)], None),
    )
    tree = {"a": (1, "b"), "c": Box([2])}
    leaves, shape = pytree.tree_flatten(tree)
    assert leaves == pytree.tree_leaves(tree) == [1, "b", 2] and isinstance(shape, pytree.TreeSpec)
    assert pytree.tree_unflatten(leaves, shape) == tree
    assert pytree.tree_map(str, tree) == pytree.tree_map_only(int, str, tree) == {"a": ("1", "b"), "c": ["2"]}


def test_plain_results():
    class Marked(torch.Tensor):
        __torch_function__ = _torch.plain_results

    assert type(torch.ones(1).as_subclass(Marked) + 1) is torch.Tensor


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap])
def test_under_func_transform(transform):
    seen = []
    transform(lambda x: seen.append(_torch.under_func_transform()) or x.sum())(torch.ones(2))
    assert seen == [True] and not _torch.under_func_transform()


def test_a_dispatch_mode_sees_operators_and_is_not_wrapped_for_the_compiler():
    seen = []

    def record(self, operator, types, args=(), kwargs=None):
        seen.append(operator)
        return operator(*args, **(kwargs or {}))

    mode, x = type("Mode", (_torch.DispatchMode,), {"__torch_dispatch__": record}), torch.ones(1)
    with mode():
        x.exp()
    assert seen == [torch.ops.aten.exp.default] and mode.__torch_dispatch__ is record


def test_under_forward_mode():
    with forward_ad.dual_level():
        assert _torch.under_forward_mode()
    assert not _torch.under_forward_mode()


def test_in_custom_forward():
    class Ask(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.tensor(_torch.in_custom_forward())

    assert Ask.apply(torch.ones(1, requires_grad=True))
    for context in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with context():
            assert not _torch.in_custom_forward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_under_tracer():
    seen = []

    def ask(x):
        seen.append(_torch.under_tracer())
        return x + 1

    ask(torch.ones(1))
    with torch._subclasses.FakeTensorMode():
        ask(torch.ones(1))
    assert seen == [False, True]
    if hasattr(torch.jit, "trace"):  # Torch 2.16 has none.
        torch.jit.trace(ask, torch.ones(1), check_trace=False)
        assert seen[2:] == [True]


def test_is_implicit_zero():
    assert _torch.is_implicit_zero(torch._efficientzerotensor(2))
    assert not _torch.is_implicit_zero(torch.zeros(2))


def test_has_storage():
    x, seen = torch.ones(2, requires_grad=True), []
    (y := x * 2).register_hook(lambda grad: seen.append(_torch.has_storage(grad)))
    torch.autograd.grad(y, x, torch.ones(2), retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [True, False]


def test_version():
    x = torch.ones(2)
    before = _torch.version(x)
    x[:1].add_(1)
    assert _torch.version(x) > before
    with torch.inference_mode():
        assert _torch.version(torch.ones(1)) == 0


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_has_gradient_hooks(register):
    weight = torch.ones(1, requires_grad=True)
    with getattr(weight, register)(print):
        assert _torch.has_gradient_hooks(weight)
    assert not _torch.has_gradient_hooks(weight)


HOOKS = ["forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"]


@pytest.mark.parametrize("kind", HOOKS)
def test_a_modules_hooks(kind):
    module = torch.nn.Identity()
    with getattr(module, f"register_{kind}")(print):
        assert _torch.is_hooked(module)
        assert _torch.has_forward_hooks(module) == ("forward" in kind)
        assert _torch.has_backward_hooks(module) == ("backward" in kind)
        assert _torch.forward_pre_hooks(module) == [print] * (kind == "forward_pre_hook")
    assert not _torch.is_hooked(module)


@pytest.mark.parametrize("kind", HOOKS)
def test_has_global_hooks(kind):
    with getattr(all_modules, f"register_module_{kind}")(print):
        assert _torch.has_global_hooks(backward=True) and _torch.is_hooked(torch.nn.Identity())
        assert _torch.has_global_hooks(backward=False) == ("forward" in kind)
    assert not _torch.has_global_hooks(backward=True)


def test_children():
    twice = torch.nn.Identity()
    assert _torch.children(torch.nn.Sequential(twice, twice)) == {"0": twice, "1": twice}


def test_own_parameters():
    linear = torch.nn.Linear(1, 1, bias=False)
    _torch.own_parameters(linear)["weight"] = torch.tensor([[3.0]])
    assert linear(torch.ones(1)).item() == 3


def test_backward_pass():
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append(_torch.backward_pass()))
    for _ in range(2):
        (2 * x).backward()
    assert _torch.backward_pass() == -1 and len({-1, *seen}) == 3
