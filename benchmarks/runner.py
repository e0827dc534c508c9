"""Runs one case: checks that the contenders agree, then races them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import torch
from torch.utils import _pytree as pytree

from benchmarks.cases import Case, Contender, Problem, Selection
from benchmarks.measure import Job, Timing, peak_memory, race, replayed, thread_gain
from fastrnn import Ragged
from fastrnn._comparison import (
    TOLERANCE,
    fp32_precision,
    relative_error,
    results_and_gradients,
    tensors_in,
)

MODES = ("inference", "training")
OURS, COMPILED = "fastrnn", ", compiled"
THREADED_SECONDS = 1e-3  # Shorter calls need not gain from threads.


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    rates: dict[str, float]
    seconds: float
    compiled: bool = False
    scaling: bool = False


@dataclass(frozen=True)
class Row:
    group: str
    case: str
    mode: str
    peer: str  # The fastest.
    ratio: float  # Its time over ours.
    timings: dict[str, Timing]
    peak_bytes: list[int]  # Results aside: ours, and the fastest eager torch peer's.
    bound: str
    share: float  # Of the machine's matrix or copy rate, best time against best time.
    microseconds_a_step: float | None
    compiled_ratio: float | None  # With both sides under torch.compile.
    thread_gain: float | None  # Our time on one thread over that on all.
    sizes: dict[str, int]


def fresh_leaves(tree: Any) -> Any:
    """`tree` cut from its history, with its floating-point tensors needing gradients."""

    def cut(node: Any) -> Any:
        if isinstance(node, Ragged):
            return node.with_values(cut(node.innermost.values))
        if isinstance(node, torch.Tensor) and node.is_floating_point():
            return node.detach().requires_grad_()
        return node

    return pytree.tree_map(cut, tree, is_leaf=lambda node: isinstance(node, Ragged))


def check_agreement(problem: Problem, dtype: torch.dtype) -> None:
    def answers(way: Contender) -> dict[str, torch.Tensor]:
        def call(inputs: Any, *_: Any) -> Any:
            return way.finish(way.call(*way.prepare(*inputs)))

        if len(problem.work) == 1 or way.outside_torch:
            return {f"result {i}": y for i, y in enumerate(tensors_in(call(problem.inputs)))}
        leaves = (fresh_leaves(problem.inputs), list(way.parameters))
        return results_and_gradients(call, leaves, dtype)

    # Both sides round, and cuDNN's float32 default is TF32, which has float16's mantissa.
    tf32 = tensors_in(problem.inputs)[0].is_cuda and dtype == torch.float32
    limit = 2 * TOLERANCE[torch.float16 if tf32 else dtype]
    ours = answers(problem.ours)
    for name, peer in problem.racing.items():
        for what, theirs in (answers(peer) if peer.exact else {}).items():
            if (error := relative_error(ours[what], theirs)) > limit:
                raise AssertionError(f"{what} differs from {name}'s by {error:.1e}")


def job_for(way: Contender, problem: Problem, mode: str) -> Job:
    args = fresh_leaves(way.prepare(*problem.inputs))
    if mode == "inference":
        return lambda: way.call(*args)
    leaves = [tensor for tensor in tensors_in(args) if tensor.requires_grad] + [*way.parameters]
    results = tensors_in(way.call(*args))
    wanted = [i for i, result in enumerate(results) if result.requires_grad]
    upstream = [torch.randn_like(results[i]) for i in wanted]

    def train() -> object:
        results = _flatten(way.call(*args))
        outputs = [results[i] for i in wanted]
        return outputs, torch.autograd.grad(outputs, leaves, upstream, allow_unused=True)

    return train


def _flatten(result: Any) -> list[torch.Tensor]:
    """`tensors_in` for a call's result, cheap enough to sit inside the timed region."""
    if isinstance(result, torch.Tensor):
        return [result]
    parts = (result.values, result.offsets) if isinstance(result, Ragged) else result or ()
    return [tensor for part in parts for tensor in _flatten(part)]


def _compiled(way: Contender) -> Contender:
    return replace(way, call=torch.compile(way.call, dynamic=False))


def _measure(
    case: Case, problem: Problem, settings: Settings, mode: str, work: float, graphs: bool
) -> Row:
    ways = {OURS: problem.ours} | problem.racing
    apart = {name for name, way in ways.items() if way.outside_torch}
    jobs = {
        name: job_for(way, problem, mode)
        for name, way in ways.items()
        if mode == "inference" or name not in apart
    }
    stock = [name for name in problem.racing if name not in apart]

    def fastest(names: list[str]) -> str:
        return min(names, key=lambda name: timings[name].seconds)

    compiles = settings.compiled and problem.compiles and not graphs
    if compiles:
        timings = race({name: jobs[name] for name in stock}, settings.device, 0)
        chosen = fastest(stock)
        torch.compiler.reset()
        jobs[OURS + COMPILED] = job_for(_compiled(ways[OURS]), problem, mode)
        try:
            job = job_for(_compiled(ways[chosen]), problem, mode)
            job()
            jobs[chosen + COMPILED] = job
        except import_module("torch._dynamo.exc").TorchDynamoException:
            print(f"   torch.compile fails on the peer {chosen}")
            compiles = False
    timed = {name: replayed(job) for name, job in jobs.items()} if graphs else jobs
    timings = race(timed, settings.device, settings.seconds, apart)
    seconds = {name: timing.seconds for name, timing in timings.items()}
    ours, peer = seconds[OURS], fastest([name for name in jobs if not name.startswith(OURS)])
    scales = settings.scaling and ours > THREADED_SECONDS
    bound = "TF32" if problem.tf32 and "TF32" in settings.rates else problem.bound
    return Row(
        group=case.group,
        case=case.name,
        mode=f"{mode}, replayed" if graphs else mode,
        peer=peer,
        ratio=seconds[peer] / ours,
        timings=timings,
        peak_bytes=[peak_memory(jobs[name], settings.device) for name in (OURS, fastest(stock))],
        bound=bound,
        share=work / timings[OURS].fastest / settings.rates[bound],
        microseconds_a_step=1e6 * ours / problem.steps if problem.steps else None,
        compiled_ratio=seconds[chosen + COMPILED] / seconds[OURS + COMPILED] if compiles else None,
        thread_gain=thread_gain(jobs[OURS], settings.seconds / 2) if scales else None,
        sizes=problem.sizes,
    )


def run_named_case(
    selection: Selection, group: str, name: str, settings: Settings
) -> Iterator[Row | str]:
    """`run_case` for another process, to which a case's functions cannot be sent."""
    case = next(case for case in selection.cases() if (case.group, case.name) == (group, name))
    return run_case(case, settings)


def run_case(case: Case, settings: Settings) -> Iterator[Row | str]:
    """A note on each peer that is left out, then the eager rows, then those under graph replay."""
    torch.manual_seed(0)
    problem = case.build(settings.device, settings.dtype)
    for name, peer in problem.peers.items():
        if isinstance(peer, str):
            yield f"{name} is left out: {peer}"
    if problem.drifts:
        wide = (
            problem
            if settings.dtype == torch.float32
            else case.build(settings.device, torch.float32)
        )
        with fp32_precision(torch.backends.cudnn.rnn, "ieee"):
            check_agreement(wide, torch.float32)
    else:
        check_agreement(problem, settings.dtype)
    for graphs in (False, True) if problem.steps and settings.device.type == "cuda" else (False,):
        for mode, work in zip(MODES, problem.work, strict=False):
            with torch.set_grad_enabled(mode == "training"):
                row = _measure(case, problem, settings, mode, work, graphs)
            yield row
