"""Helpers that call a case, record the ops that it reaches, and compare results."""

import pkgutil
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fastrnn import freeze, ops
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


def _frozen_case(kind, format, *shape, **options):
    def args():
        return torch.randn(*shape, 5), options

    def function(x, options):
        return freeze(kind(5, 7), format)(x, **options)

    return SimpleNamespace(args=args, function=function)


# These have no gradients, and run on CPU.
FROZEN = {
    "frozen-lstm": _frozen_case(
        partial(torch.nn.LSTM, proj_size=6, bidirectional=True), torch.int8, 4, 3, lengths=[4, 0, 2]
    ),
    "frozen-gru": _frozen_case(partial(torch.nn.GRU, num_layers=2), torch.bfloat16, 4, 3),
    "frozen-cell": _frozen_case(torch.nn.LSTMCell, torch.float32, 3),
}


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
    frozen = any(case is other for other in FROZEN.values())
    with Recorder() as recorder, torch.set_grad_enabled(not frozen):
        args = placed(case.args(), torch.float32, "cpu" if frozen else device)
        results_and_gradients(case.function, args, torch.float32)
    return recorder.calls
