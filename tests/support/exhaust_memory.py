"""Calls a large case of each op under ever higher limits on memory, until it succeeds.

Prints each op's number of errors. A crash or a hang is the failure looked for.
"""

import ctypes
import resource
from pathlib import Path

import torch

from fastrnn import _backend
from fastrnn._comparison import placed, results_and_gradients
from tests.support.cases import first_of_each_op

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8
malloc = ctypes.CDLL(None).malloc
malloc.restype = ctypes.c_void_p


def errors(case):
    args = placed(case.args(), torch.float32, "cpu")
    expected = results_and_gradients(case.function, args, torch.float32)
    limits = resource.getrlimit(resource.RLIMIT_AS)
    for count in range(100):
        _backend.cpu_extension().free_scratch({})
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        try:
            resource.setrlimit(resource.RLIMIT_AS, (used, limits[1]))
            while malloc(2**14):  # The heap's free blocks would serve a small case.
                pass
            resource.setrlimit(resource.RLIMIT_AS, (used + int(2**17 * 1.3**count), limits[1]))
            found = results_and_gradients(case.function, args, torch.float32)
        except (MemoryError, RuntimeError) as error:
            assert isinstance(error, MemoryError) or "alloc" in str(error), error
            continue
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        return count


if __name__ == "__main__":
    # Freed blocks then go back to the system, and no thread has a reserve of its own.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**15)
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    torch.set_num_threads(2)
    for op, case in first_of_each_op(lambda case: case.large).items():
        print(op, errors(case), flush=True)
