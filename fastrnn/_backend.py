"""The one place that chooses between our CPU and GPU kernels, torch's op and the reference."""

import ctypes
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from fastrnn._torch_internals import (
    constant_when_compiled,
    facts_for_native_code,
    no_autocast,
    restore_in_checkpoints,
)

# What the kernels compute in, with the codes of `DType` in csrc/common/dtype.h.
KERNEL_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


class _Choice(threading.local):
    def __init__(self) -> None:
        # Not a default on the class, which is all that the compiler of torch 2.11 would read.
        self.reference = False


choice = _Choice()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Within this context, in this thread, run ops on "auto" (the fastest) or "reference"."""
    if name not in ("auto", "reference"):
        raise ValueError(f'backend must be "auto" or "reference", got {name!r}')
    previous, choice.reference = choice.reference, name == "reference"
    try:
        yield
    finally:
        choice.reference = previous


restore_in_checkpoints(lambda: partial(backend, "reference" if choice.reference else "auto"))


def instruction_sets() -> list[str]:
    """The CPU builds that this processor can run, fastest last. Honours ATEN_CPU_CAPABILITY."""
    extra = {"AVX2": ["avx2"], "AVX512": ["avx2", "avx512"]}
    return ["baseline", *extra.get(torch.backends.cpu.get_cpu_capability(), [])]


class _TritonLaunchers:
    """Has `kernels.<op>.<name>` as the method `<op>_<name>`."""

    def __getattr__(self, kernel: str) -> Callable[[dict[str, Any]], None]:
        op, _, name = kernel.rpartition("_")
        launcher = getattr(import_module(f"fastrnn.kernels.{op}"), name)

        def launch(params: dict[str, Any]) -> None:
            with no_autocast():
                launcher(**params)

        setattr(self, kernel, launch)
        return launch


@cache
def native() -> ModuleType:
    """The ops' native side, csrc/torch/. Raises ImportError if it is missing or does not fit."""
    module = import_module("fastrnn._native")
    facts = facts_for_native_code()
    facts["probes"].append((partial(getattr, choice, "reference"), False))
    library = Path(torch.__file__).with_name("lib") / "libtorch_python.so"
    try:
        module.connect(str(library), facts, sys.modules[__name__])
    except RuntimeError as error:
        raise ImportError(str(error)) from None
    module.use("triton", _TritonLaunchers())
    return module


class Kernels:
    """A shared library of kernels. Each is a method, which takes a dictionary of arguments."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            self.table = native().load(path)
        except RuntimeError as error:
            raise ImportError(str(error)) from None

    @classmethod
    def named(cls, name: str) -> "Kernels":
        if (spec := find_spec(f"fastrnn.{name}")) is None:
            raise ImportError(f"fastrnn.{name} was not built")
        return cls(str(spec.origin))

    def __getattr__(self, kernel: str) -> Callable[[dict[str, Any]], int]:
        return partial(native().launch, self.table, kernel)


@cache
def cpu_extension() -> Kernels:
    extension = Kernels.named(f"_cpu_{instruction_sets()[-1]}")
    _end_threads_before_forks(extension)
    native().use("cpu", extension.table)
    return extension


@cache
def cuda_extension() -> Kernels:
    extension = Kernels.named("_cuda")
    native().use("cuda", extension.table)
    return extension


def _end_threads_before_forks(extension: Kernels) -> None:
    """A forked child would wait forever for its parent's OpenMP threads, which it does not have.

    Once they are ended, each process starts its own at its next parallel region.
    """
    # Looked up through the extension, so that it is the OpenMP library that the kernels use.
    if pause := getattr(ctypes.CDLL(extension.path), "omp_pause_resource_all", None):
        omp_pause_soft = 1
        os.register_at_fork(before=partial(pause, omp_pause_soft))


def has_cuda_build() -> bool:
    return find_spec("fastrnn._cuda") is not None


def reason_unavailable(device: torch.device, needs_cuda_build: bool) -> str | None:
    """Why kernels cannot run on this CPU or CUDA device, with the cure; None if they can."""
    try:
        cpu_extension() if device.type == "cpu" else native()
    except ImportError as error:
        return f"the native code did not load ({error}); reinstall with `pip install .`"
    if device.type == "cpu":
        return None
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        name = torch.cuda.get_device_name(device)
        return f"the GPU kernels need an NVIDIA GPU of compute capability 8.0 or more, not {name}"
    if find_spec("triton") is None:
        return "Triton is not installed; run `pip install triton`"
    if needs_cuda_build:
        if not has_cuda_build():
            return "it was built without CUDA; put nvcc on PATH and reinstall"
        try:
            with torch.cuda.device(device):
                import_module("fastrnn.kernels.cuda").launch("probe", device)
        except (ImportError, RuntimeError) as error:
            return (
                f"the CUDA build does not run on this GPU ({error}); update the driver, or "
                "reinstall on this machine with an nvcc that the driver supports"
            )
    return None


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        "fastrnn is using torch's kernels for recurrent layers, and its slow reference code for "
        f"the other ops: {reason}",
        stacklevel=2,
    )


@cache
def _ready(device: torch.device, needs_cuda_build: bool) -> bool:
    if device.type not in ("cpu", "cuda"):
        return False
    reason = reason_unavailable(device, needs_cuda_build)
    if reason:
        _warn_once(reason)
    return reason is None


@constant_when_compiled
def has_kernels(device: torch.device, dtype: torch.dtype, needs_cuda_build: bool) -> bool:
    return dtype in KERNEL_DTYPES and _ready(device, needs_cuda_build)


def prefers_torch(x: torch.Tensor, cpu_only: bool) -> bool:
    """Whether a recurrent layer over `x` should run on torch's fused op, if that can do the job.

    Otherwise it runs on our kernels, or failing those on the reference. A module also asks this of
    its first weight, to know whether cuDNN needs its weights in one storage. `cpu_only` says that
    a GPU has no kernel for this kind of layer.
    """
    return (cpu_only and on_gpu(x)) or not has_kernels(x.device, x.dtype, True)


def cpu_multiplies_bfloat16() -> bool:
    """Whether the CPU kernels multiply bfloat16 as it is, and so faster than float32."""
    return _ready(torch.device("cpu"), False) and bool(cpu_extension().has_bfloat16_dot({}))


def describe_choice(device: torch.device, dtype: torch.dtype) -> str:
    """Which code runs, in words, with the reason if it is not our kernels."""
    if device.type not in ("cpu", "cuda"):
        reason: str | None = f"there are no kernels for {device.type} devices"
    elif dtype not in KERNEL_DTYPES:
        reason = f"there are no kernels for {str(dtype).removeprefix('torch.')}"
    elif (reason := reason_unavailable(device, needs_cuda_build=True)) is None:
        return "fastrnn's kernels"
    elif reason_unavailable(device, needs_cuda_build=False) is None:
        return f"torch's fused op for RNNs, Triton or the reference for the rest, because {reason}"
    return f"torch's fused op for RNNs, the reference for the rest, because {reason}"


@constant_when_compiled  # Dynamo would answer False by itself.
def exporting_to_onnx() -> bool:
    return torch.onnx.is_in_onnx_export()


def on_gpu(tensor: torch.Tensor) -> bool:
    """Whether the GPU kernels serve this tensor. Tests replace this to drive them on the host."""
    return tensor.is_cuda


# Native code calls the rest: see csrc/torch/backend.cpp. It numbers the CPU -1.


def _device(index: int) -> torch.device:
    return torch.device("cpu") if index < 0 else torch.device("cuda", index)


def is_ready(device: int, needs_cuda_build: int) -> bool:
    return _ready(_device(device), bool(needs_cuda_build))


def gpu_settings(decoder: int, variant: str | None) -> tuple[int, ...]:
    return _rnn_launcher().settings(decoder, variant)


_rnn_launcher = cache(partial(import_module, "fastrnn.kernels.rnn"))


def cublas_handle() -> int:
    return torch.cuda.current_blas_handle()


def try_allocating(device: int, size: int) -> None:
    torch.empty(size, dtype=torch.uint8, device=_device(device))
