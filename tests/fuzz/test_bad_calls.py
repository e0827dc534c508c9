"""Damaged direct calls of every op raise a clear error, or give what the reference gives.

The emulator reports any access outside a tensor; `.ci/sanitize` does the same for the CPU kernels.
"""

import random
import sys

import pytest
import torch
from torch.utils import _pytree as pytree

from fastrnn._op import Op
from tests.support.backends import HOST_KERNELS, Backend
from tests.support.calls import CORE, assert_agree, recorded_calls
from tests.support.fuzzing import CLEAR_ERRORS, damage, trials

OPS = {
    op.overload: op
    for name, module in list(sys.modules.items())
    if name.startswith("fastrnn.ops.")
    for op in vars(module).values()
    if isinstance(op, Op)
}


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
