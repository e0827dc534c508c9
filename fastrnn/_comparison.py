"""Compares a call's results and gradients with those of the float64 reference."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fastrnn._backend import backend
from fastrnn._torch_internals import pytree

# The largest error allowed in a tensor, as a share of its largest reference entry.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}

# A sum that cancels keeps the rounding error of its terms, up to this many units in the last place.
_ROUNDINGS = 4


@contextmanager
def fp32_precision(switch: Any, value: str) -> Iterator[None]:
    """Set one of torch's switches, such as `torch.backends.cudnn.rnn`, within this context."""
    before, switch.fp32_precision = switch.fp32_precision, value
    try:
        yield
    finally:
        switch.fp32_precision = before


def relative_error(actual: Tensor, expected: Tensor, slack: float = 0.0) -> float:
    """The largest difference, less `slack`, over the largest expected entry, however small.

    It is infinite if shapes, integers, or the places of NaN and infinity differ.
    """
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    if actual.shape != expected.shape:
        return torch.inf
    if not expected.is_floating_point() or expected.numel() == 0:
        return 0.0 if torch.equal(actual, expected) else torch.inf
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    difference = (actual.double() - expected).abs().masked_fill(same, 0)
    excess = difference.nan_to_num(torch.inf, torch.inf).max() - slack
    return float(excess / _scale(expected)) if excess > 0 else 0.0


def relative_errors(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
    """Of the results and gradients of one call.

    One of them may be all sums that cancel, as a gradient is beside a probability near 1. Sums are
    float32 at least, so each tensor is allowed that rounding of the call's largest entry, or of 1.
    """
    terms = min(1.0, max(map(_scale, expected), default=0.0))
    return [
        relative_error(ours, wanted, _ROUNDINGS * terms * _sum_epsilon(ours))
        for ours, wanted in zip(actual, expected, strict=True)
    ]


def _scale(tensor: Tensor) -> float:
    if not tensor.is_floating_point() or tensor.numel() == 0:
        return 0.0
    return float(tensor.detach().nan_to_num(0, 0, 0).abs().max())


def _sum_epsilon(tensor: Tensor) -> float:
    return torch.finfo(torch.promote_types(tensor.dtype, torch.float32)).eps


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def placed(args: Any, dtype: torch.dtype, device: torch.device | str) -> Any:
    """A copy of `args` on `device`, its floating-point tensors in `dtype` and needing gradients."""

    def place(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return tensor.detach().to(device, dtype, copy=True).requires_grad_()
        return tensor.to(device)

    return pytree.tree_map_only(Tensor, place, args)


def results_and_gradients(
    function: Callable[..., Any], args: Sequence[Any], rounding: torch.dtype
) -> dict[str, Tensor]:
    """Every result, and every gradient under seeded upstream gradients that `rounding` holds.

    Under `torch.no_grad()`, the results alone.
    """
    results = tensors_in(function(*args))
    found = {f"result {i}": result for i, result in enumerate(results)}
    if not torch.is_grad_enabled():
        return found
    generator = torch.Generator().manual_seed(0)
    outputs = [result for result in results if result.is_floating_point()]
    upstream = [torch.randn(y.shape, generator=generator).to(rounding).to(y) for y in outputs]
    leaves = [tensor for tensor in tensors_in(args) if tensor.requires_grad]
    grads = torch.autograd.grad(outputs, leaves, upstream, materialize_grads=True)
    return found | {f"gradient {i}": grad for i, grad in enumerate(grads)}


def expected_of(
    function: Callable[..., Any], args: Sequence[Any], dtype: torch.dtype
) -> dict[str, Tensor]:
    """The float64 reference's results and gradients, on `args` as `dtype` rounds them."""
    rounded = placed(placed(args, dtype, "cpu"), torch.float64, "cpu")
    with backend("reference"):
        return results_and_gradients(function, rounded, dtype)


def verify(
    function: Callable[..., Any],
    args: Sequence[Any],
    dtype: torch.dtype,
    device: torch.device | str,
    tolerance: float | None = None,
    expected: dict[str, Tensor] | None = None,
) -> float:
    """Run `function(*args)` in `dtype` on `device`, with and without gradients.

    `args` may nest CPU tensors and `Ragged`s. Returns the largest relative error, or raises
    AssertionError if it is above the tolerance, which by default is the dtype's. Calls on several
    back ends can share one `expected`, from `expected_of`.
    """
    expected = dict(expected or expected_of(function, args, dtype))
    args = placed(args, dtype, device)
    actual = results_and_gradients(function, args, dtype)
    with torch.no_grad():
        for name, result in results_and_gradients(function, args, dtype).items():
            actual[f"{name} without gradients"] = result
            expected[f"{name} without gradients"] = expected[name]
    found = relative_errors([*actual.values()], [*expected.values()])
    errors = dict(zip(expected, found, strict=True))
    tolerance = tolerance or TOLERANCE[dtype]
    wrong = [f"{name} by {error:.1e}" for name, error in errors.items() if error > tolerance]
    if wrong:
        raise AssertionError(f"{tolerance:.0e} is allowed, but off are {', '.join(wrong)}")
    return max(errors.values())
