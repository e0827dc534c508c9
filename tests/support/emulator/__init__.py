"""Runs the real CUDA sources on the host, on CPU tensors. docs/design/gpu.md says what it checks.

A fault (a data race, a deadlock, an access out of bounds or misaligned, a launch past the GPU's
limits) raises RuntimeError. A device assertion raises IndexError, as a CPU kernel does.
"""

import ctypes
import re
import subprocess
import threading
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import count, takewhile

import torch

from fastrnn._comparison import tensors_in
from tests.support.emulator.build import LIBRARY, native
from tests.support.libraries import using_cuda


@dataclass(frozen=True)
class GpuSpec:
    """A described device.

    shared_bytes: the most that one block may ask for.
    cluster_multiprocessors: how many can host one cluster together, or 0 without clusters.
    cooperative: whether it offers cooperative launches, which under MPS it does not.
    refuses_cooperation: whether it turns them down all the same.
    """

    capability: int
    multiprocessors: int
    shared_bytes: int
    cluster_multiprocessors: int = 0
    cooperative: bool = True
    refuses_cooperation: bool = False


GPUS = {
    "H100": GpuSpec(90, 132, 227 * 1024, 16),
    "H100 slice": GpuSpec(90, 16, 227 * 1024, 4),
    "A100": GpuSpec(80, 108, 163 * 1024),
    "RTX 4090": GpuSpec(89, 128, 99 * 1024),
    "RTX 5090": GpuSpec(120, 170, 99 * 1024, 14),
}

_one_call_at_a_time = threading.Lock()


@dataclass
class Emulator:
    """Stands in for the CUDA extension.

    seed: picks the schedule. Under an odd one, a block runs as far ahead of the others as it can.
    omit: a barrier or wait to leave out, as one of the numbers in `sites`.
    sites: the "file:line" of every barrier and wait that calls have reached, by number.
    """

    spec: GpuSpec = GPUS["H100"]
    seed: int = 0
    omit: int = -1
    sites: dict[int, str] = field(default_factory=dict)

    def __getattr__(self, name):
        kernel = getattr(native(), name)
        return lambda params: self._call(kernel, params)

    def _call(self, kernel, params):
        extents = [_extent(tensor) for tensor in tensors_in(params) if tensor.numel()]
        with _one_call_at_a_time:
            run = {"seed": self.seed, "omitted_site": self.omit, "extents": extents}
            native().emulator_prepare(asdict(self.spec) | run)
            try:
                return kernel(params)
            except RuntimeError as error:
                raise RuntimeError(re.sub(r"\[(0x\w+)\]", _source_lines, str(error))) from None
            finally:
                self.sites |= _reached_sites()


@contextmanager
def emulate(spec="H100", seed=0, omit=-1):
    """Within this context, calls into the CUDA extension run on an `Emulator`, which it yields."""
    emulator = Emulator(GPUS.get(spec, spec), seed, omit)
    with using_cuda(emulator):
        yield emulator


def _extent(tensor: torch.Tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _reached_sites():
    numbers = (native().emulator_reached_site({"index": index}) for index in count())
    return {
        number: ctypes.string_at(native().emulator_site_name({"number": number})).decode()
        for number in takewhile(lambda number: number >= 0, numbers)
    }


def _source_lines(address):
    command = ["addr2line", "--inlines", "--basenames", "--exe", LIBRARY, address[1]]
    lines = subprocess.run(command, capture_output=True, text=True).stdout
    return f"({' in '.join(re.findall(r'^[^ ]+?:[0-9]+', lines, re.MULTILINE))})"
