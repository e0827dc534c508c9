"""Clocks, peak memory and the machine's own rates."""

import ctypes
import re
import statistics
import time
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch

from fastrnn._backend import cpu_extension
from fastrnn._comparison import fp32_precision, tensors_in

Job = Callable[[], object]

FEWEST_ROUNDS, FEWEST_SLOW_ROUNDS = 7, 4
SLOW_SECONDS = 0.1
SPIN_SECONDS = 0.015


@dataclass(frozen=True)
class Timing:
    seconds: float  # The lower quartile: a shared machine only ever adds time.
    spread: float  # The interquartile range over the median.
    fastest: float


def _clock(job: Job, calls: int, device: torch.device) -> float:
    """Wall time of a call, host overhead included, as a training loop would see it."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        job()
    wait()
    return (time.perf_counter() - start) / calls


def _keep_running(job: Job, seconds: float) -> None:
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        job()


def race(
    jobs: Mapping[str, Job], device: torch.device, seconds: float, apart: Container[str] = ()
) -> dict[str, Timing]:
    """Time the jobs in turns, so that a noisy moment costs them all alike.

    The jobs in `apart` have threads of their own. Idle threads spin for a while, so after a change
    of pool the next job first runs untimed.
    """
    for job in jobs.values():
        _clock(job, 1, device)  # A first call may compile or plan.
    guesses = {name: _clock(job, 1, device) for name, job in jobs.items()}
    calls = {name: max(1, int(0.01 / guess)) for name, guess in guesses.items()}
    fewest = FEWEST_ROUNDS if min(guesses.values()) < SLOW_SECONDS else FEWEST_SLOW_ROUNDS
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < fewest or time.perf_counter() < deadline:
        rounds += 1
        for last, name in pairwise([list(jobs)[-1], *jobs]):
            if (name in apart) != (last in apart) and guesses[name] < SLOW_SECONDS:
                _keep_running(jobs[name], SPIN_SECONDS)
            samples[name].append(_clock(jobs[name], calls[name], device))
    quartiles = {name: statistics.quantiles(s, method="inclusive") for name, s in samples.items()}
    return {
        name: Timing(low, (high - low) / mid, min(samples[name]))
        for name, (low, mid, high) in quartiles.items()
    }


def thread_gain(job: Job, seconds: float) -> float:
    """The best time of `job` on one CPU thread over that on all of torch's."""

    def on(threads: int) -> None:
        torch.set_num_threads(threads)
        job()

    jobs = {"one": partial(on, 1), "all": partial(on, torch.get_num_threads())}
    timings = race(jobs, torch.device("cpu"), seconds)
    return timings["one"].fastest / timings["all"].fastest


def replayed(job: Job) -> Job:
    """`job` as a CUDA graph, which leaves out the host's share of its time."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        job()
    with torch.cuda.graph(graph, stream=stream):
        job()
    return graph.replay


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_memory(job: Job, device: torch.device) -> int:
    """Bytes that a call adds at its peak, beyond the tensors that it returns.

    On CPU this is resident memory, which also sees the scratch that native libraries allocate.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = job()
        peak = torch.cuda.max_memory_allocated()
    else:
        cpu_extension().free_scratch({})
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        before = _resident("VmRSS")
        result = job()
        peak = _resident("VmHWM")
    return max(0, peak - before - sum(tensor.nbytes for tensor in tensors_in(result)))


def warm_up(threads: int) -> None:
    """Threads and clocks run slowly in a process's first moments.

    The heap is also told to keep freed memory, as that of a busy program does. Otherwise chance
    decides which contender's results are handed back to the system and faulted in at every call.
    """
    trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 1 << 30)
    libc.mallopt(mmap_threshold, 32 << 20)  # Where glibc's own setting ends up.
    torch.set_num_threads(threads)
    square = torch.randn(256, 256)
    race({"mm": lambda: square @ square}, square.device, 0.5)


def machine_rates(device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """The best that torch reaches: matrix operations a second, and bytes read and written."""
    size = 8192 if device.type == "cuda" else 1536
    square = torch.randn(size, size, device=device, dtype=dtype)
    # On CPU a 16-bit product can be far slower than a float32 one, and torch.mm than oneDNN.
    wide = square.float() if device.type == "cpu" else square
    products: dict[str, Job] = {"mm": lambda: wide @ wide}
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        linear = torch.ops.mkldnn._linear_pointwise
        products["oneDNN"] = lambda: linear(wide, wide, None, "none", [], "")
        if dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported():
            products["oneDNN bfloat16"] = lambda: linear(square, square, None, "none", [], "")

    def matrix_rate(precision: str) -> float:
        with fp32_precision(torch.backends.cuda.matmul, precision):
            timings = race(products, device, 1.5 if device.type == "cpu" else 0.2)
        return 2 * size**3 / min(timing.fastest for timing in timings.values())

    rates = {"matrix": matrix_rate("ieee")}
    if device.type == "cuda" and dtype == torch.float32:
        rates["TF32"] = matrix_rate("tf32")
    source = torch.zeros(1 << 28, dtype=torch.uint8, device=device)
    target = source.clone()
    copy = race({"copy": lambda: target.copy_(source)}, device, 0.3)["copy"].fastest
    return rates | {"copy": 2 * len(source) / copy}
