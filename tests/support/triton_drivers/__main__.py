"""Runs one driver and prints, as JSON, what was compiled and which functions were never reached."""

import json
import os
import re
import sys
from importlib import import_module
from unittest.mock import patch

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from fastrnn import _backend
from tests.support import THOROUGH
from tests.support.libraries import host_as_gpu

# The shared memory that one block may have, by compute capability. Triton lays it out alike for all
# of 8.x, so 8.0 stands for them, with the limit of the smallest.
SHARED_KIB = {80: 99, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
CAPABILITIES = [int(name) for name in os.environ.get("FASTRNN_TEST_GPUS", "80,90").split(",")]
GRID_LIMITS = (2**31 - 1, 65535, 65535)


class Driver:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def widened(kernel, args):
    """The arguments with every integer past 32 bits, which changes its type in the kernel."""
    return [
        arg + 2**32 if type(arg) is int and not parameter.is_constexpr else arg
        for arg, parameter in zip(args, kernel.params, strict=False)
    ]


def main(name):
    compiled, sources, run = {}, [], JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **kwargs):
        assert all(size <= limit for size, limit in zip(grid, GRID_LIMITS, strict=False))
        variants = [(capability, args) for capability in CAPABILITIES]
        if not THOROUGH:  # The GPUs take turns.
            variants = variants[dtype == torch.float32 :: 2] or variants
        if dtype == torch.bfloat16:  # One dtype and GPU show whether the integer types agree.
            variants.append((CAPABILITIES[0], widened(kernel, args)))
        for capability, variant in variants:
            driver.set_active(Driver(capability))
            binary = run(kernel, *variant, grid=grid, warmup=True, **kwargs)
            if binary.hash not in compiled:
                sources.append(binary.asm["source"])
                compiled[binary.hash] = {
                    "kernel": kernel.__name__,
                    "capability": capability,
                    "shared": binary.metadata.shared,
                    "shared_limit": SHARED_KIB[capability] * 1024,
                    "checks_bounds": "require_in_bounds" in sources[-1],
                    "fuses": binary.metadata.enable_fp_fusion,
                    "asserts": "__assertfail" in binary.asm["ptx"],
                }

    with (
        patch.object(JITFunction, "run", compile_only),
        host_as_gpu(),
    ):
        for dtype in _backend.KERNEL_DTYPES if THOROUGH else (torch.float32, torch.bfloat16):
            import_module(f"tests.support.triton_drivers.{name}").drive(dtype)

    # Before inlining, a kernel's source names every function that it calls.
    text, own = "".join(sources), re.compile(rf"fastrnn\.kernels\.{name}(_\w+)?")
    modules = [module for path, module in sys.modules.items() if own.fullmatch(path)]
    assert modules
    unreached = [
        function.__name__
        for module in modules
        for function in vars(module).values()
        if isinstance(function, JITFunction)
        and function.__module__ == module.__name__
        and not re.search(rf'func \w+ @"?([\w.]+\.)?{function.__name__}(__|\()', text)
    ]
    print(json.dumps({"compiled": list(compiled.values()), "unreached": unreached}))


if __name__ == "__main__":
    main(sys.argv[1])
