"""Native code accepts and refuses the same direct calls as each op's checks in Python.

Every argument of every op, in both passes, is changed in every way that `changes` knows. A call
that `check_shapes` or `check_values` refuses must raise that very error. Any other must run on the
kernels and give what the reference gives.

The emulator reports any access outside a tensor; `.ci/sanitize` does the same for the CPU kernels.
"""

import gc
import random
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import pytest
import torch
from torch.utils import _pytree as pytree

from fastrnn._backend import KERNEL_DTYPES
from fastrnn._comparison import tensors_in
from fastrnn._op import Op
from tests.support.backends import HOST_KERNELS
from tests.support.calls import CORE, FROZEN, assert_agree, recorded_calls
from tests.support.fuzzing import (
    error_of,
    other_dtypes,
    other_indices,
    other_layouts,
    other_shapes,
    resized,
    trials,
)

CASES = CORE | FROZEN
each_case = pytest.mark.parametrize(
    ("host_kernels", "name"),
    [(k, name) for k in HOST_KERNELS for name in (CORE if k == "emulated" else CASES)],
    indirect=["host_kernels"],
)


@cache
def op_of(overload):
    ops = [item for item in gc.get_objects() if issubclass(type(item), Op)]
    return next(op for op in ops if op.overload is overload)


def calls_of(case):
    """Each op that the case reaches, with all the arguments of its first call."""
    first = dict(reversed(recorded_calls(case, "cpu")))
    for overload, args in first.items():
        defaults = [argument.default_value for argument in overload._schema.arguments]
        args = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, list(args))
        yield op_of(overload), [*args, *defaults[len(args) :]]


def other_values(value, kind, tensors, draw):
    """What else the dispatcher would pass for an argument of this `kind`."""
    if kind.kind() == "OptionalType":
        kind = kind.getElementType()
        if value is not None:
            yield "None", None
        elif kind.kind() == "TensorType":
            yield from ((f"a {t.dtype} {list(t.shape)}", t) for t in tensors)
        else:
            yield from ((size, size) for size in (-1, 0, 2, 50))
    if isinstance(value, torch.Tensor):
        yield from (*other_shapes(value), *other_dtypes(value), *other_indices(value, draw))
        yield "on another device", value.to("meta")
    elif isinstance(value, bool):
        yield not value, not value
    elif isinstance(value, int):
        yield from ((n, n) for n in sorted({-1, 0, value - 1, value + 1, value + 3000} - {value}))
    elif isinstance(value, float):
        yield from ((x, x) for x in (-0.5, 0.0, 1.0, 1.5))
    elif isinstance(value, str):
        yield from ((text, text) for text in ("", "none", "sum", "mean", "summed"))
    elif isinstance(value, list):
        yield from (("shorter", value[:-1]), ("longer", value + value[-1:]))
        yield from (("halved", value[: len(value) // 2]), ("doubled", 2 * value), ("empty", []))
        for i, item in enumerate(value):
            for what, other in other_values(item, kind.getElementType(), tensors, draw):
                yield f"[{i}] {what}", [*value[:i], other, *value[i + 1 :]]


def with_size(args, old, new):
    """Every size `old` becomes `new`, which often leaves the call valid."""

    def resize(leaf):
        if not isinstance(leaf, torch.Tensor):
            return new if type(leaf) is int and leaf == old else leaf
        for axis in [axis for axis, size in enumerate(leaf.shape) if size == old]:
            leaf = resized(leaf, axis, new)
        return leaf

    return pytree.tree_map(resize, args)


def changes(op, args, draw):
    """Words for each changed call, and its arguments."""
    tensors = [*{(t.dtype, t.shape): t for t in tensors_in(args)}.values()]
    singles = [
        (f"{argument.name}: {what}", i, other)
        for i, argument in enumerate(op.overload._schema.arguments)
        for what, other in other_values(args[i], argument.type, tensors, draw)
    ]
    for what, i, other in singles:
        yield what, [*args[:i], other, *args[i + 1 :]]
    for _ in range(40):
        pair = draw.sample(singles, 2)
        others = {i: other for _, i, other in pair}
        yield f"{pair[0][0]}, {pair[1][0]}", [others.get(i, arg) for i, arg in enumerate(args)]
    for old in sorted({size for tensor in tensors for size in tensor.shape}):
        for new in (0, 1, old + 1):
            yield f"every {old} is {new}", with_size(args, old, new)


@contextmanager
def kernels_only(op):
    """A call that native code wrongly declines must not get its answer some other way."""

    def fail(*_):
        raise AssertionError("a valid call did not reach the kernels")

    with patch.object(op, "reference", fail), patch.object(op, "fallback", op.fallback and fail):
        yield


def has_kernels(args):
    """The first tensor sets the device and dtype."""
    first = tensors_in(args[0])[:1]
    return any(tensor.is_cpu and tensor.dtype in KERNEL_DTYPES for tensor in first)


def reads_indices(op, args):
    """The vocabulary loss's backward pass may only scale the gradients that forward computed."""
    if op.name != "vocab_cross_entropy_backward":
        return True
    needs, grad, early = args[-3:]
    late = [
        need and (found is None or grad.dim()) for need, found in zip(needs, early, strict=True)
    ]
    return any(late)


def check_valid_call(op, args):
    with kernels_only(op):
        results = tensors_in(op(*args))
    if op.gradient:
        count = op.gradient.outputs
        assert_agree(results[:count], op.reference(*args)[:count], tensors_in(args)[0].dtype)
    else:  # What the forward pass saved no longer fits, so only the shapes are defined.
        expected = tensors_in(op.fake(*args))
        assert [(y.shape, y.dtype) for y in results] == [(y.shape, y.dtype) for y in expected]


def check_invalid_call(op, args, error):
    assert error_of(op, *args)[0] == error
    assert error_of(op.overload, *args)[0] == error


@each_case
def test_changed_arguments(host_kernels, name):
    draw, wrong = random.Random(name), []
    for op, given in calls_of(CASES[name]):
        check_valid_call(op, given)
        calls = [
            (what, args, error_of(op.check_shapes, *args)[0])
            for what, args in changes(op, given, draw)
            if has_kernels(args)
        ]
        refused = [call for call in calls if call[2]]
        rest = [call for call in calls if not call[2]]
        assert refused and rest
        if host_kernels.name == "emulated":  # These reach the kernels, which are slow to emulate.
            rest = draw.sample(rest, min(len(rest), trials("emulated") // 5))
        for what, args, error in refused + rest:
            try:
                if not error and reads_indices(op, args):
                    error = error_of(op.check_values, *args)[0]
                if error:
                    check_invalid_call(op, args, error)
                else:
                    check_valid_call(op, args)
            except Exception as failure:
                wrong.append(f"{op.name}({what}): Python says {error}, but {failure!r:.300}")
    if wrong:
        pytest.fail("\n".join(wrong), pytrace=False)


def test_a_search_of_no_steps_has_no_device_and_is_refused(host_kernels):
    with pytest.raises((ValueError, IndexError, NotImplementedError)):
        torch.ops.fastrnn.cross_entropy_over_beam([], [], [], [], [], "sum")


@each_case
@pytest.mark.slow("emulated")
def test_layouts_change_nothing(host_kernels, name):
    draw = random.Random(name)
    for op, given in calls_of(CASES[name]):
        expected = op(*given)[: op.gradient and op.gradient.outputs]
        for _ in range(trials(host_kernels.name) // 10):
            args = pytree.tree_map_only(
                torch.Tensor, lambda t: draw.choice([*other_layouts(t)])[1], given
            )
            with kernels_only(op):
                assert_agree(op(*args)[: len(expected)], expected)
