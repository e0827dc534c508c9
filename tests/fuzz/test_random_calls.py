"""Random calls of every public op give what the reference gives, or a clear error.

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
from tests.support.fuzzing import CLEAR_ERRORS, damage, trials
from tests.support.random_cases import DRAWS


def relaid(tensor, draw):
    """The same values, in some other layout."""
    layouts = [lambda: tensor, lambda: tensor]
    layouts.append(
        lambda: torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)
    )
    if tensor.dim():
        axis = draw.randrange(tensor.dim())
        layouts.append(lambda: tensor.transpose(0, axis).contiguous().transpose(0, axis))
        layouts.append(lambda: torch.stack([tensor, tensor], axis + 1).select(axis + 1, 1))
    return draw.choice(layouts)()


def levels(tree):
    """Every level of every Ragged."""
    for leaf in pytree.tree_leaves(tree, is_leaf=lambda node: isinstance(node, Ragged)):
        while isinstance(leaf, Ragged):
            yield leaf
            leaf = leaf.values


def disturbed(function, seed, harm=None):
    """`function` on arguments in random layouts, one of which `harm` may then spoil."""

    def call(*args):
        draw = random.Random(seed)
        args = pytree.tree_map_only(torch.Tensor, lambda tensor: relaid(tensor, draw), args)
        return function(*(harm(args, draw) if harm else args))

    return call


def spoil_a_tensor(args, draw):
    flat, structure = pytree.tree_flatten(args)
    at = draw.choice([i for i, leaf in enumerate(flat) if isinstance(leaf, torch.Tensor)])
    spoilt = damage(flat[at], draw)
    # Mixed floating-point dtypes would be another call for the float64 reference.
    if not flat[at].is_floating_point() or spoilt.shape != flat[at].shape:
        flat[at] = spoilt
    return structure.unflatten(flat)


def edit_offsets(args, draw):
    """Change an offset after its Ragged has noted the longest row."""
    found = list(levels(args))
    for level in found:
        assert level.max_length >= 0
    if not found:
        return spoil_a_tensor(args, draw)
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
def test_spoilt_calls(host_kernels, threads, op):
    for draw, function, args, dtype in drawn(op, host_kernels, threads):
        call = disturbed(function, draw.random(), draw.choice([spoil_a_tensor, edit_offsets]))
        for tensor in tensors_in(args):  # A spoilt length may make NaN in the padding a token.
            tensor.nan_to_num_(0, torch.inf, -torch.inf)
        try:
            results = [y for y in tensors_in(call(*placed(args, dtype, "cpu"))) if y.requires_grad]
        except CLEAR_ERRORS:
            continue
        torch.autograd.backward(results, [torch.ones_like(y) for y in results])
        verify(call, args, dtype, "cpu")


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
