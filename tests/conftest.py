import os

import pytest
import torch

from fastrnn import _backend
from tests.support import THOROUGH
from tests.support.backends import CPU_BACKENDS, GPU_BACKEND, HAS_GPU, HOST_KERNELS, backend_fixture
from tests.support.libraries import configure

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# Triton decides between interpreting and compiling once, when it is imported.
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_configure():
    if reason := _backend.reason_unavailable(torch.device("cpu"), needs_cuda_build=False):
        raise pytest.UsageError(f"the tests need the native build (run `make test`): {reason}")
    # Fresh memory then holds NaN, so a kernel that skips part of an output cannot pass by luck.
    torch.use_deterministic_algorithms(True, warn_only=True)
    configure()
    # The older switch, because torch.export reads it and raises if `fp32_precision` disagrees.
    torch.backends.cudnn.allow_tf32 = False


def pytest_runtest_setup(item):
    slow = item.get_closest_marker("slow")
    if slow and all(text in item.name for text in slow.args) and not THOROUGH:
        pytest.skip("slow: set FASTRNN_TEST_THOROUGH=1, as `make release` does")


backend = backend_fixture(["reference", *CPU_BACKENDS, GPU_BACKEND])
# The kernels alone: the best CPU build and the GPU's.
kernel_backend = backend_fixture([CPU_BACKENDS[-1], GPU_BACKEND])
host_kernels = backend_fixture(HOST_KERNELS)
host_backend = backend_fixture(["reference", *HOST_KERNELS])


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
