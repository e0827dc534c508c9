"""Every op leaves its process as it found it, and shares it with threads and workers."""

import ctypes
import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

from fastrnn._comparison import placed, results_and_gradients, tensors_in
from tests.support import ROOT
from tests.support.cases import first_of_each_op

SMALL = first_of_each_op(lambda case: case.core)
LARGE = first_of_each_op(lambda case: case.large)  # These use every thread.


def prepared(case):
    args = placed(case.args(), torch.float32, "cpu")
    return lambda _=None: results_and_gradients(case.function, args, torch.float32)


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("op", LARGE)
def test_calls_from_several_python_threads(op, threads):
    threads(2)
    call = prepared(LARGE[op])
    with ThreadPoolExecutor(3, initializer=torch.set_num_threads, initargs=(2,)) as pool:
        assert_same(list(pool.map(call, range(6))), [call()] * 6)


def test_calls_from_forked_data_loader_workers(threads):
    @torch.no_grad()
    def results(op):
        return [y.detach().numpy() for y in tensors_in(LARGE[op].function(*LARGE[op].args()))]

    threads(2)
    results("lstm")  # The fork then copies a process whose thread pool has started.
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    found = list(DataLoader(list(LARGE), batch_size=None, collate_fn=results, **options))
    threads(1)  # As in a worker.
    assert_same(found, [results(op) for op in LARGE])


@pytest.mark.parametrize("flushing", [False, True])
@pytest.mark.parametrize("op", LARGE)
def test_the_floating_point_mode_of_every_thread_is_kept(op, flushing):
    def denormals():
        return (torch.full((1 << 18,), 1e-30) * 1e-10).view(torch.int32) != 0

    assert denormals().all()
    call = prepared(LARGE[op])
    try:
        torch.set_flush_denormal(flushing)
        before = denormals()
        call()
        assert torch.equal(denormals(), before)
    finally:
        torch.set_flush_denormal(False)


def bytes_in_use():
    """By malloc's own account, and roughly by Python's."""

    class Info(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    gc.collect()
    read = ctypes.CDLL(None).mallinfo2
    read.restype = Info
    counts = read().counts
    mapped, on_heap = counts[4], counts[7]
    return mapped + on_heap + 16 * sys.getallocatedblocks()


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
@pytest.mark.parametrize("op", SMALL)
def test_calls_leak_nothing(op):
    calls = 10_000 if os.environ.get("FASTRNN_TEST_HUGE") else 1_200
    args = placed(SMALL[op].args(), torch.float32, "cpu")
    leaves = [tensor for tensor in tensors_in(args) if tensor.requires_grad]

    def call(count):
        for index in range(count):
            results = [y for y in tensors_in(SMALL[op].function(*args)) if y.requires_grad]
            if index % 4 == 0:  # The other graphs are dropped unused.
                torch.autograd.grad(results, leaves, results, allow_unused=True)

    call(100)
    before = bytes_in_use()
    call(calls)
    assert bytes_in_use() - before < 7 * calls  # One block in every fourth call would be more.


def test_running_out_of_memory_raises():
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.exhaust_memory"],
        cwd=ROOT,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    errors = dict(line.split() for line in done.stdout.splitlines())
    assert set(errors) == set(LARGE) and all(int(count) > 0 for count in errors.values())
