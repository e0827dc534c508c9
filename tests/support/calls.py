"""Helpers that call a case, record the ops that it reaches, and compare results."""

import pkgutil
from importlib import import_module

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fastrnn import ops
from fastrnn._comparison import (
    TOLERANCE,
    placed,
    relative_errors,
    results_and_gradients,
    tensors_in,
)
from tests.support.backends import DEVICE
from tests.support.cases import all_cases

CORE = {name: case for name, case in all_cases().items() if case.core}


def defined_ops():
    """The name of every op that a module of `fastrnn.ops` defines."""
    for module in pkgutil.walk_packages(ops.__path__, "fastrnn.ops."):
        import_module(module.name)
    return {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fastrnn::")}


def assert_agree(actual, expected, dtype=torch.float32):
    assert max(relative_errors(tensors_in(actual), tensors_in(expected))) <= TOLERANCE[dtype]


def as_function_of_leaves(case, dtype=torch.float32, device=DEVICE):
    """The case as a function from its differentiable tensors to its floating-point results."""
    flat, structure = pytree.tree_flatten(placed(case.args(), dtype, device))
    slots = [i for i, leaf in enumerate(flat) if getattr(leaf, "requires_grad", False)]

    def function(*leaves):
        given = dict(zip(slots, leaves, strict=True))
        args = structure.unflatten([given.get(i, leaf) for i, leaf in enumerate(flat)])
        return tuple(y for y in tensors_in(case.function(*args)) if y.is_floating_point())

    return function, tuple(flat[i] for i in slots)


def loss_of(function):
    return lambda *leaves: sum(y.nan_to_num(0, 0, 0).sin().sum() for y in function(*leaves))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fastrnn":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def recorded_calls(case, device=DEVICE):
    with Recorder() as recorder:
        args = placed(case.args(), torch.float32, device)
        results_and_gradients(case.function, args, torch.float32)
    return recorder.calls
