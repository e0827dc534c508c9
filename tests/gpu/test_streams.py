"""What no emulator covers: the device, stream and thread that a native call runs on."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastrnn._comparison import placed, results_and_gradients, tensors_in
from tests.support.backends import HAS_GPU
from tests.support.cases import all_cases

CASES = all_cases()
# By op.
FIRST_CORE_CASES = {name.split("-")[0]: name for name in reversed(CASES) if CASES[name].core}

pytestmark = [
    pytest.mark.skipif(not HAS_GPU, reason="needs a GPU"),
    pytest.mark.parametrize("name", FIRST_CORE_CASES.values()),
]


def arguments(name, device="cuda:0"):
    return placed(CASES[name].args(), torch.float32, device)


def run(name, args):
    return results_and_gradients(CASES[name].function, args, torch.float32)


def test_on_a_side_stream(name):
    """The default stream is kept busy, so a kernel that went there would be late."""
    expected, side = run(name, arguments(name)), torch.cuda.Stream()
    busy = torch.ones(8192, 8192, device="cuda")
    with torch.cuda.stream(side):
        args = arguments(name)
    torch.cuda.synchronize()
    busy = busy @ busy @ busy
    with torch.cuda.stream(side):
        found = [tensor.cpu() for tensor in tensors_in(run(name, args))]
    torch.testing.assert_close(found, tensors_in(expected), check_device=False, equal_nan=True)


def test_on_a_new_thread(name):
    """It has no CUDA context until something gives it one, as autograd's thread has none."""
    args = arguments(name)
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(run, name, args).result()
    torch.testing.assert_close(found, run(name, args), equal_nan=True)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_on_a_device_that_is_not_the_current_one(name):
    found = run(name, arguments(name, "cuda:1"))
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close(
        found, run(name, arguments(name)), check_device=False, equal_nan=True
    )
