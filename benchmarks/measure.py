"""Clocks, peak memory and the machine's own rates."""

import ctypes
import re
import statistics
import time
from collections.abc import Callable, Collection, Container, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from fastrnn._backend import cpu_extension
from fastrnn._comparison import fp32_precision, tensors_in

Job = Callable[[], object]
Setting = Callable[[], AbstractContextManager[object]]

FEWEST_ROUNDS, FEWEST_SLOW_ROUNDS = 7, 3
SLOW_SECONDS = 0.05
SAMPLE_SECONDS = 0.005
SPIN_SECONDS = 0.015
# A rival leaves the race when its best time is this many times the best rival's, by rounds run.
FAR_BEHIND = {1: 1.6, 2: 1.4, 3: 1.3}


@dataclass(frozen=True)
class Timing:
    seconds: float  # The lower quartile: a shared machine only ever adds time.
    spread: float  # The interquartile range over the median.
    fastest: float


def _clock(job: Job, calls: int, device: torch.device) -> float:
    """Wall time of a call, host overhead included, as a training loop would see it."""
    synchronise = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    synchronise()
    start = time.perf_counter()
    for _ in range(calls):
        job()
    synchronise()
    return (time.perf_counter() - start) / calls


def _keep_running(job: Job, seconds: float) -> None:
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        job()


def race(
    jobs: Mapping[str, Job],
    device: torch.device,
    seconds: float,
    apart: Container[str] = (),
    settings: Mapping[str, Setting] | None = None,
    rivals: Collection[str] = (),
) -> dict[str, Timing]:
    """Time the jobs in turns, so that a noisy moment costs them all alike.

    The jobs in `apart` have threads of their own. Idle threads spin for a while, so after a change
    of pool the next job first runs untimed. A job's entry in `settings` is entered outside the
    clock. Of the `rivals` only the fastest matters, so those far behind it get no more turns.
    """
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    last = next(reversed([*jobs]))

    def clock(name: str, calls: int = 1, spins: bool = False) -> float:
        nonlocal last
        with (settings or {}).get(name, nullcontext)():
            if spins and (name in apart) != (last in apart):
                _keep_running(jobs[name], SPIN_SECONDS)
            last = name
            return _clock(jobs[name], calls, device)

    # A first call may compile or plan. On CPU that is little beside a slow call, which then counts.
    guesses = {name: clock(name) for name in jobs}
    if device.type == "cpu" and min(guesses.values()) >= SLOW_SECONDS:
        fewest, rounds = FEWEST_SLOW_ROUNDS, 1
        samples = {name: [guess] for name, guess in guesses.items()}
    else:
        fewest, rounds = FEWEST_ROUNDS, 0
        guesses |= {name: clock(name) for name in jobs if guesses[name] < SLOW_SECONDS}
    running, deadline = list(jobs), time.perf_counter() + seconds
    while rounds < fewest or time.perf_counter() < deadline:
        if rivals and rounds in FAR_BEHIND:
            limit = FAR_BEHIND[rounds] * min(min(samples[name]) for name in rivals)
            # One short sample may have met a pause.
            settled = [name for name in rivals if rounds > 1 or samples[name][0] > SAMPLE_SECONDS]
            running = [n for n in running if n not in settled or min(samples[n]) <= limit]
        for name in running:
            calls = max(1, int(SAMPLE_SECONDS / guesses[name]))
            samples[name].append(clock(name, calls, spins=guesses[name] < SLOW_SECONDS))
            guesses[name] = min(samples[name])
        rounds += 1
    return {name: _summary(found) for name, found in samples.items()}


def _summary(samples: list[float]) -> Timing:
    if len(samples) == 1:
        return Timing(samples[0], 0.0, samples[0])
    low, middle, high = statistics.quantiles(samples, method="inclusive")
    return Timing(low, (high - low) / middle, min(samples))


def thread_gain(job: Job, seconds: float) -> float:
    """The best time of `job` on one CPU thread over that on all of torch's."""

    def on(threads: int) -> None:
        torch.set_num_threads(threads)
        job()

    jobs = {"one": partial(on, 1), "all": partial(on, torch.get_num_threads())}
    timings = race(jobs, torch.device("cpu"), seconds)
    return timings["one"].fastest / timings["all"].fastest


def replayed(job: Job) -> Job:
    """`job` as a CUDA graph, which leaves out the host's part of its time."""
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
    race({"mm": lambda: square @ square}, square.device, 0.2)


def machine_rates(device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """The best that torch reaches: FLOPs a second in a matmul, and bytes read and written."""
    size = 8192 if device.type == "cuda" else 1536
    square = torch.randn(size, size, device=device, dtype=dtype)
    # On CPU a 16-bit matmul can be far slower than a float32 one, and torch.mm than oneDNN.
    wide = square.float() if device.type == "cpu" else square
    matmuls: dict[str, Job] = {"mm": lambda: wide @ wide}
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        linear = torch.ops.mkldnn._linear_pointwise
        matmuls["oneDNN"] = lambda: linear(wide, wide, None, "none", [], "")
        packed = torch.ops.mkldnn._reorder_linear_weight(wide, size)
        matmuls["oneDNN, packed"] = lambda: linear(wide, packed, None, "none", [], "")
        if dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported():
            matmuls["oneDNN bfloat16"] = lambda: linear(square, square, None, "none", [], "")

    def matmul_rate(precision: str) -> float:
        with fp32_precision(torch.backends.cuda.matmul, precision):
            timings = race(matmuls, device, 1.0 if device.type == "cpu" else 0.2)
        return 2 * size**3 / min(timing.fastest for timing in timings.values())

    rates = {"matrix": matmul_rate("ieee")}
    if device.type == "cuda" and dtype == torch.float32:
        rates["TF32"] = matmul_rate("tf32")
    source = torch.zeros(1 << 28, dtype=torch.uint8, device=device)
    target = source.clone()
    copy = race({"copy": lambda: target.copy_(source)}, device, 0.3)["copy"].fastest
    return rates | {"copy": 2 * len(source) / copy}
