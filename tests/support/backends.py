"""The back ends that this machine can test, and how to run on each."""

import os
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch

import fastrnn
from fastrnn import _backend
from tests.support.arm import ArmExtension
from tests.support.emulator import emulate
from tests.support.libraries import host_as_gpu, using_cpu

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
_ONLY = os.environ.get("FASTRNN_INSTRUCTION_SET")
CPU_BACKENDS = [f"cpu-{name}" for name in _backend.instruction_sets() if _ONLY in (None, name)]
if os.environ.get("FASTRNN_TEST_ARM"):
    CPU_BACKENDS.append("cpu-arm")
GPU_BACKEND = "cuda" if HAS_GPU else "emulated"
# Where bad indices raise. On a real GPU they end the CUDA context: see test_device_asserts.py.
HOST_KERNELS = [CPU_BACKENDS[-1], *([] if HAS_GPU else ["emulated"])]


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
            with host_as_gpu(), emulate():
                yield self
        elif self.name == "cuda":
            assert _backend.reason_unavailable(self.device, needs_cuda_build=True) is None
            yield self
        else:
            name = self.name.removeprefix("cpu-")
            extension = ArmExtension() if name == "arm" else _backend.Kernels.named(f"_cpu_{name}")
            with using_cpu(extension):
                yield self


def backend_fixture(names):
    @pytest.fixture(params=names)
    def fixture(request):
        with Backend(request.param).active() as active:
            yield active

    return fixture
