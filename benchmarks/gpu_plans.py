"""The LSTM's planner against every plan that it could choose: `python -m benchmarks.gpu_plans`.

Each plan's recurrence is timed alone, from the profiler's record of a replayed CUDA graph. The
constants in csrc/cuda/rnn/plan.h are fitted to these times.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import product
from statistics import geometric_mean
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile

import fastrnn
from benchmarks.measure import replayed
from fastrnn._comparison import fp32_precision
from fastrnn._worker import Worker, WorkerError

STEPS = 64
SHAPES = [
    *product(["tf32"], [32, 64, 128, 200, 256, 400, 512, 768, 1024, 2048], [8, 64, 128, 512]),
    *product(["ieee"], [64, 256, 512], [8, 256]),
]
LAYOUTS = {"block": [0], "cluster": [4, 8], "group": [4, 8, 16], "step": [1, 2, 3, 4]}

Times = dict[str, list[float]]  # By plan: microseconds a step, forward and backward.


@contextmanager
def forcing(variant: str, layout: int) -> Iterator[None]:
    with (
        patch.dict(os.environ, FASTRNN_LSTM_VARIANT=variant),
        patch.object(import_module("fastrnn.kernels.rnn"), "LAYOUT", layout),
    ):
        yield


def time_plans(precision: str, hidden: int, batch: int) -> Times:
    layer = fastrnn.LSTM(8, hidden, device="cuda").requires_grad_(False)
    x = torch.randn(STEPS, batch, 8, device="cuda", requires_grad=True)
    upstream = torch.randn(STEPS, batch, hidden, device="cuda")
    can_run = import_module("fastrnn.kernels.rnn").can_run
    graphs = {}
    plans = [(variant, layout) for variant, layouts in LAYOUTS.items() for layout in layouts]
    for variant, layout in [("auto", 0), *plans]:
        with fp32_precision(torch.backends.cudnn.rnn, precision), forcing(variant, layout):
            if can_run(variant, hidden, x.dtype, x.device):
                job = replayed(lambda: torch.autograd.grad(layer(x)[0], x, upstream))
                graphs[f"{variant}{layout or ''}"] = job
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as record:
        for replay in graphs.values():
            replay()
            replay()
        torch.cuda.synchronize()
    passes: list[list[float]] = []  # When each one's recurrent kernels began and ended.
    for event in sorted(record.events(), key=lambda event: event.time_range.start):
        if "rnn_prepare" in event.name:
            passes.append([])
        elif "rnn_team" in event.name or "rnn_step" in event.name:
            passes[-1] += event.time_range.start, event.time_range.end
    times = [(max(moments) - min(moments)) / STEPS for moments in passes]
    return {name: times[4 * i + 2 : 4 * i + 4] for i, name in enumerate(graphs)}


def main() -> int:
    print(f"Microseconds a step over {STEPS} steps, forward / backward", flush=True)
    regrets: list[float] = []
    failures = 0
    with Worker(60) as worker:
        for precision, hidden, batch in SHAPES:
            title = f"{precision} H {hidden} B {batch}:"
            try:
                times = worker.call(time_plans, precision, hidden, batch)
            except WorkerError as error:
                print(title, "FAILED:", error, flush=True)
                failures += 1
                continue
            cells = (f"{name} {first:.2f}/{second:.2f}" for name, (first, second) in times.items())
            print(title, *cells, sep="  ", flush=True)
            regrets += (times["auto"][i] / min(t[i] for t in times.values()) for i in (0, 1))
    if regrets:
        mean, worst = geometric_mean(regrets), max(regrets)
        print(f"The planner's time over the best plan's: mean {mean:.2f}, worst {worst:.2f}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
