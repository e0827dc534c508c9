import os
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import fastrnn
from fastrnn import _backend
from tests.support.arm import ArmExtension
from tests.support.emulator import emulate

# Data sets that cannot be shipped. The tests that read them skip when they are absent.
DATA = Path(os.environ.get("FASTRNN_TEST_DATA", Path(__file__).parents[2] / "shared/data"))
HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
_ONLY = os.environ.get("FASTRNN_INSTRUCTION_SET")
CPU_BACKENDS = [f"cpu-{name}" for name in _backend.instruction_sets() if _ONLY in (None, name)]
if os.environ.get("FASTRNN_TEST_ARM"):
    CPU_BACKENDS.append("cpu-arm")
# Triton decides between interpreting and compiling once, when it is imported.
GPU_BACKEND = "cuda" if HAS_GPU else "emulated"
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_configure():
    if reason := _backend.obstacle(torch.device("cpu"), needs_cuda_build=False):
        raise pytest.UsageError(f"the tests need the native build (run `make test`): {reason}")
    # Fresh memory then holds NaN, so a kernel that skips part of an output cannot pass by luck.
    torch.use_deterministic_algorithms(True, warn_only=True)
    # The older switch, because torch.export reads it and raises if `fp32_precision` disagrees.
    torch.backends.cudnn.allow_tf32 = False


@dataclass(frozen=True)
class Backend:
    name: str

    @property
    def device(self):
        return torch.device("cuda" if self.name == "cuda" else "cpu")

    @contextmanager
    def active(self):
        if self.name == "reference":
            with fastrnn.backend("reference"):
                yield self
        elif self.name == "emulated":
            with patch.object(_backend, "on_gpu", lambda tensor: True), emulate():
                yield self
        elif self.name == "cuda":
            assert _backend.obstacle(self.device, needs_cuda_build=True) is None
            yield self
        else:
            name = self.name.removeprefix("cpu-")
            extension = ArmExtension() if name == "arm" else import_module(f"fastrnn._cpu_{name}")
            with patch.object(_backend, "cpu_extension", lambda: extension):
                yield self


def backend_fixture(names):
    @pytest.fixture(params=names)
    def fixture(request):
        with Backend(request.param).active() as active:
            yield active

    return fixture


backend = backend_fixture(["reference", *CPU_BACKENDS, GPU_BACKEND])
# The kernels alone: the best CPU build and the GPU's.
kernel_backend = backend_fixture([CPU_BACKENDS[-1], GPU_BACKEND])
# Where bad indices raise. On a real GPU they end the CUDA context: see test_device_asserts.py.
HOST_KERNELS = [CPU_BACKENDS[-1], *([] if HAS_GPU else ["emulated"])]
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
