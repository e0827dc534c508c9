"""Damaged direct calls of every op raise a clear error, or give what the reference gives.

The emulator reports any access outside a tensor; `.ci/sanitize` does the same for the CPU kernels.
"""

import os
import random
import sys

import pytest
import torch
from torch.utils import _pytree as pytree

from fastrnn._op import Op
from tests.conftest import HOST_KERNELS, Backend
from tests.ops.test_op_recipe import CORE, assert_agree, recorded_calls

OPS = {
    op.overload: op
    for name, module in list(sys.modules.items())
    if name.startswith("fastrnn.ops.")
    for op in vars(module).values()
    if isinstance(op, Op)
}
TRIALS = int(os.environ.get("FASTRNN_TEST_TRIALS", "100"))
CLEAR_ERRORS = (ValueError, TypeError, IndexError, NotImplementedError)


def trials(backend_name):
    return TRIALS // 4 if backend_name == "emulated" else TRIALS


def damage(value, draw):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return draw.choice([-1, 0, value - 1, value + 1, value + 1000])
    if not isinstance(value, torch.Tensor):
        return value
    if not value.is_floating_point() and value.numel() and draw.random() < 0.7:
        flat = value.flatten().clone()
        at = draw.randrange(len(flat))
        shifts = [-(2**62), -1000, -2, -1, 1, 2, 1000, 2**32, 2**62]
        flat[at] = ~flat[at] if value.dtype == torch.bool else flat[at] + draw.choice(shifts)
        return flat.view(value.shape)
    axis = draw.randrange(value.dim()) if value.dim() else None
    changes = [lambda: value[None], lambda: value.to(draw.choice([torch.int32, torch.float16]))]
    if axis is not None and value.shape[axis]:
        changes += [
            lambda: value.narrow(axis, 0, draw.choice([0, value.shape[axis] - 1])).clone(),
            lambda: torch.cat([value, value], axis),
            lambda: value.select(axis, 0).clone(),
            lambda: torch.stack([value, value], -1)[..., 0],
        ]
    return draw.choice(changes)()


@pytest.mark.parametrize("backend_name", HOST_KERNELS)
@pytest.mark.parametrize("name", CORE)
def test_damaged_calls(name, backend_name):
    draw, refused = random.Random(name), 0
    with Backend(backend_name).active():
        calls = recorded_calls(CORE[name], "cpu")
        for _ in range(trials(backend_name)):
            overload, args = draw.choice(calls)
            flat, structure = pytree.tree_flatten(args)
            flat = [leaf.detach() if isinstance(leaf, torch.Tensor) else leaf for leaf in flat]
            at = draw.choice([i for i, leaf in enumerate(flat) if leaf is not None])
            flat[at] = damage(flat[at], draw)
            args = structure.unflatten(flat)
            try:
                results = overload(*args)
            except CLEAR_ERRORS:
                refused += 1
                continue
            except RuntimeError as error:  # From torch, which refuses to allocate a negative size.
                assert "negative dimension" in str(error)
                continue
            if "backward" not in overload.name():
                op = OPS[overload]
                count = op.gradient.outputs
                op.check_values(*args)
                actual, expected = pytree.tree_leaves(results)[:count], op.reference(*args)[:count]
                assert_agree(
                    actual,
                    expected,
                    torch.float16 if actual[0].dtype == torch.float16 else torch.float32,
                )
    assert refused > 0
