"""The table of cases on every back end, against the float64 reference."""

from functools import lru_cache

import pytest
import torch

from fastrnn._backend import KERNEL_DTYPES
from fastrnn._comparison import expected_of, placed, results_and_gradients, verify
from tests.support import THOROUGH
from tests.support.backends import CPU_BACKENDS, GPU_BACKEND
from tests.support.cases import all_cases

CASES = all_cases()
TORCHS_ON_A_GPU = ("rnn-", "lstm-projected")


def is_run(number, name, dtype, backend):
    case = CASES[name]
    if backend == GPU_BACKEND and name.startswith(TORCHS_ON_A_GPU) and dtype != torch.float32:
        return case.core  # torch's op rounds its state at each step, which longer cases show.
    if case.large and backend in ("reference", "emulated", "cpu-arm"):
        return False  # The reference takes the same path at any size.
    slow = backend == "emulated" or (case.large and backend == "cpu-baseline")
    if slow and not (case.core or THOROUGH):
        # One source serves all dtypes, so the 16-bit ones take turns.
        return dtype != (torch.float16, torch.bfloat16)[number % 2]
    return True


# The back end changes fastest, so that neighbours share their reference.
RUNS = [
    pytest.param(
        backend,
        name,
        dtype,
        id=f"{backend}-{name}-{str(dtype).removeprefix('torch.')}",
        marks=[pytest.mark.core] * case.core,
    )
    for number, (name, case) in enumerate(CASES.items())
    for dtype in KERNEL_DTYPES
    for backend in ("reference", *CPU_BACKENDS, GPU_BACKEND)
    if is_run(number, name, dtype, backend)
]


@lru_cache(1)
def args_and_expected(name, dtype):
    args = CASES[name].args()
    expected = expected_of(CASES[name].function, args, dtype)
    return args, {what: tensor.detach() for what, tensor in expected.items()}


@pytest.mark.parametrize(("backend", "name", "dtype"), RUNS, indirect=["backend"])
def test_matches_reference(backend, name, dtype):
    args, expected = args_and_expected(name, dtype)
    verify(CASES[name].function, args, dtype, backend.device, expected=expected)


@pytest.mark.parametrize(
    ("kernel_backend", "name"),
    [
        (backend, name)
        for name, case in CASES.items()
        for backend in (CPU_BACKENDS[-1], GPU_BACKEND)
        if case.core or (case.large and backend not in ("emulated", "cpu-arm"))
    ],
    indirect=["kernel_backend"],
)
@pytest.mark.slow("emulated")
def test_repeats_bit_for_bit(kernel_backend, name):
    case = CASES[name]
    args = placed(case.args(), torch.float32, kernel_backend.device)
    first, second = (results_and_gradients(case.function, args, torch.float32) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
