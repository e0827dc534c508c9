"""The table of cases on every back end, against the float64 reference."""

import pytest
import torch

from fastrnn._backend import KERNEL_DTYPES
from fastrnn._comparison import placed, results_and_gradients, verify
from tests.support.cases import all_cases

CASES = all_cases()


def case_for(backend, name):
    if CASES[name].large and backend.name in ("emulated", "cpu-arm"):
        pytest.skip("too large to emulate")
    return CASES[name]


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=lambda dtype: str(dtype).split(".")[1])
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.core] * case.core) for name, case in CASES.items()],
)
def test_matches_reference(backend, name, dtype):
    case = case_for(backend, name)
    verify(case.function, case.args(), dtype, backend.device)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.core or case.large])
def test_repeats_bit_for_bit(kernel_backend, name):
    case = case_for(kernel_backend, name)
    args = placed(case.args(), torch.float32, kernel_backend.device)
    first, second = (results_and_gradients(case.function, args, torch.float32) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
