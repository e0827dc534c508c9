"""The comparison behind the table of cases fails when it should, at any scale."""

import pytest
import torch

from fastrnn._backend import KERNEL_DTYPES
from fastrnn._comparison import TOLERANCE, relative_error, verify


def with_faulty_gradient(scale, kept):
    """x + scale * w, of whose gradient by w only float64 gets all, and other dtypes `kept`."""

    def function(x, w):
        share = 1 if w.dtype == torch.float64 else kept
        return x + scale * (share * w + (1 - share) * w.detach())

    return function


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("scale", [1e3, 1, 1e-3, 1e-4])
def test_a_small_gradient_is_held_to_its_own_scale(dtype, scale):
    args = torch.randn(2, 9).unbind()
    verify(with_faulty_gradient(scale, 1), args, dtype, "cpu")
    for kept in (0, 0.9):
        with pytest.raises(AssertionError, match="off are gradient 1 by"):
            verify(with_faulty_gradient(scale, kept), args, dtype, "cpu")


def test_a_call_whose_values_are_all_tiny_gets_no_slack():
    def function(x):
        return x * 1e-20 * (1 if x.dtype == torch.float64 else 1 + 2 * TOLERANCE[x.dtype])

    with pytest.raises(AssertionError, match="result 0 by"):
        verify(function, [torch.randn(9)], torch.float32, "cpu")


@pytest.mark.parametrize(
    ("actual", "expected"),
    [([1e-30], [0.0]), ([torch.nan], [1.0]), ([1.0], [torch.inf]), ([1], [2]), ([[1.0]], [1.0])],
)
def test_some_differences_are_never_small(actual, expected):
    assert relative_error(torch.tensor(actual), torch.tensor(expected)) == torch.inf
