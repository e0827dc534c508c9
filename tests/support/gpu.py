"""What the tests of CUDA kernels share: error bounds, schedules, and the sites of barriers."""

import re
from contextlib import nullcontext

import pytest
import torch

import fastrnn
from fastrnn._comparison import placed, relative_error, results_and_gradients
from tests.support import ROOT
from tests.support.backends import HAS_GPU
from tests.support.emulator import emulate

described = pytest.mark.skipif(HAS_GPU, reason="needs the emulator")

# The dtype, and the error bound that docs/gpu.md states.
PRECISIONS = {
    "strict": (torch.float32, 1e-5),
    "tf32": (torch.float32, 4e-3),
    "float16": (torch.float16, 4e-3),
    "bfloat16": (torch.bfloat16, 2e-2),
}
VARIANTS = ["step", "block", "cluster", "group"]
CELLS = ["lstm", "gru"]
SYNCHRONISES = re.compile(r"\b(sync_\w+|wait_for_\w+(<.*>)?|signal_counter|expect_bytes)\(")


def schedule(seed, spec="H100"):
    return nullcontext() if HAS_GPU else emulate(spec, seed)


def expected_of(function, args, dtype):
    with fastrnn.backend("reference"):
        return results_and_gradients(function, placed(args, torch.float64, "cpu"), dtype)


def errors(function, args, dtype, device):
    """Of each result and gradient, relative to its largest entry, however small that is."""
    args = placed(args, dtype, device)
    actual, found = results_and_gradients(function, args, dtype), {}
    for name, wanted in expected_of(function, args, dtype).items():
        scale = wanted.detach().abs().max().clamp(min=1e-300) if wanted.numel() else 1
        found[name] = relative_error(actual[name].double() / scale, wanted / scale)
    return found


def assert_within(bound, function, args, dtype, device):
    found = errors(function, args, dtype, device)
    assert {name: error for name, error in found.items() if error > bound} == {}


def sites_in(pattern):
    """The "file:line" of every barrier and wait in these CUDA sources."""
    return {
        f"{path.name}:{number}"
        for path in (ROOT / "csrc/cuda").glob(pattern)
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if SYNCHRONISES.search(line)
    }
