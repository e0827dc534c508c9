"""Random calls of every public op give what the reference gives, or its error.

Each draws its shapes, dtype, strides and thread count. FASTRNN_TEST_TRIALS sets how many are made,
and `.ci/sanitize` runs them under AddressSanitizer and UndefinedBehaviorSanitizer.
"""

import random

import pytest
import torch
from torch.utils import _pytree as pytree

import fastrnn
from fastrnn import Ragged
from fastrnn._backend import KERNEL_DTYPES
from fastrnn._comparison import TOLERANCE, placed, relative_error, tensors_in, verify
from tests.support.cases import all_cases
from tests.support.fuzzing import (
    error_of,
    other_dtypes,
    other_indices,
    other_layouts,
    other_shapes,
    trials,
)
from tests.support.random_cases import DRAWS


def levels(tree):
    """Every level of every Ragged."""
    for leaf in pytree.tree_leaves(tree, is_leaf=lambda node: isinstance(node, Ragged)):
        while isinstance(leaf, Ragged):
            yield leaf
            leaf = leaf.values


def disturbed(function, seed, change=None):
    """`function` on arguments in random layouts, which `change` may then make invalid."""

    def call(*args):
        draw = random.Random(seed)

        def relaid(tensor):
            return draw.choice([*other_layouts(tensor)])[1] if draw.random() < 0.6 else tensor

        args = pytree.tree_map_only(torch.Tensor, relaid, args)
        return function(*(change(args, draw) if change else args))

    return call


def edit_a_tensor(args, draw):
    flat, structure = pytree.tree_flatten(args)
    at = draw.choice([i for i, leaf in enumerate(flat) if isinstance(leaf, torch.Tensor)])
    kinds = [[*other_shapes(flat[at])]]
    # Mixed floating-point dtypes would be another call for the float64 reference.
    if not flat[at].is_floating_point():
        kinds += [[*other_dtypes(flat[at])], *[[*other_indices(flat[at], draw)]] * 3]
    flat[at] = draw.choice(draw.choice([kind for kind in kinds if kind]))[1]
    return structure.unflatten(flat)


def edit_offsets(args, draw):
    """Change an offset after its Ragged has noted the longest row."""
    found = list(levels(args))
    for level in found:
        assert level.max_length >= 0
    if not found:
        return edit_a_tensor(args, draw)
    level = draw.choice(found)
    level.offsets = level.offsets.clone()
    level.offsets[draw.randrange(len(level.offsets))] += draw.choice([-9, -1, 1, 2, 9, 2**40])
    return args


def drawn(op, backend, threads):
    """Each trial's generator, function, arguments and dtype. A failure prints its number."""
    for trial in range(trials(backend.name) // 4):
        print("trial", trial)
        draw = random.Random(f"{op} {trial}")
        torch.manual_seed(trial)
        threads(draw.choice([1, 1, 2, 3]))
        case = DRAWS[op](draw)
        yield draw, case.function, case.build(), draw.choice([torch.float32, *KERNEL_DTYPES])


def test_every_op_is_drawn():
    assert set(DRAWS) == {name.split("-")[0] for name in all_cases()}


@pytest.mark.parametrize("op", DRAWS)
def test_valid_calls(kernel_backend, threads, op):
    for draw, function, args, dtype in drawn(op, kernel_backend, threads):
        verify(disturbed(function, draw.random()), args, dtype, kernel_backend.device)


@pytest.mark.parametrize("op", DRAWS)
def test_invalid_calls(host_kernels, threads, op):
    """The kernels raise the reference's error, or neither raises and they agree."""
    refused = 0
    for draw, function, args, dtype in drawn(op, host_kernels, threads):
        call = disturbed(function, draw.random(), draw.choice([edit_a_tensor, edit_offsets]))
        for tensor in tensors_in(args):  # A changed length may make NaN in the padding a token.
            tensor.nan_to_num_(0, torch.inf, -torch.inf)
        with fastrnn.backend("reference"):
            function(*args)  # So the change is the cause of any error.
            error, _ = error_of(call, *placed(args, dtype, "cpu"))
        if error is None:
            verify(call, args, dtype, "cpu")
            continue
        refused += 1
        for tracked in (True, False):
            with torch.set_grad_enabled(tracked):
                assert error_of(call, *placed(args, dtype, "cpu"))[0] == error
    assert refused


@pytest.mark.parametrize("op", DRAWS)
@torch.no_grad()
def test_nan_and_infinity_reach_only_what_depends_on_them(kernel_backend, threads, op):
    for draw, function, args, dtype in drawn(op, kernel_backend, threads):
        args = placed(args, dtype, kernel_backend.device)
        tensors = [t for t in tensors_in(args) if t.is_floating_point() and t.numel()]
        if not tensors:
            continue
        tensor = draw.choice(tensors[:3])  # The sequences come before the weights.
        at, poisons = tuple(map(draw.randrange, tensor.shape)), [torch.nan, torch.inf, -torch.inf]
        expected = []
        for value in (tensor[at].item(), *poisons):
            tensor[at] = value
            with fastrnn.backend("reference"):
                expected.append(tensors_in(function(*placed(args, torch.float64, "cpu"))))
        tensor[at] = draw.choice(poisons)
        for actual, clean, *poisoned in zip(tensors_in(function(*args)), *expected, strict=True):
            apart = (torch.stack(poisoned) == clean).all(0)
            assert relative_error(actual.cpu().where(apart, clean), clean) <= TOLERANCE[dtype]
