"""Runs one case: races the contenders, and checks our answers against the fastest one's."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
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
    baseline: str  # The fastest.
    ratio: float  # Its time over ours.
    timings: dict[str, Timing]
    peak_bytes: list[int]  # Results aside: ours, and the fastest eager torch baseline's.
    bound: str
    utilisation: float  # Of the machine's matmul or copy rate, best time against best time.
    microseconds_a_step: float | None
    compiled_ratio: float | None  # With both sides under torch.compile.
    thread_gain: float | None  # Our time on one thread over that on all.
    sizes: dict[str, int]


def fresh_leaves(tree: Any) -> Any:
    """`tree` cut from its history, with its floating-point tensors needing gradients."""

    def cut(node: Any) -> Any:
        if isinstance(node, Ragged):
            return node.with_values(cut(node.innermost.values))
        if isinstance(node, Tensor) and node.is_floating_point():
            return node.detach().requires_grad_()
        return node

    return pytree.tree_map(cut, tree, is_leaf=lambda node: isinstance(node, Ragged))


def differences(ours: Sequence[Tensor], theirs: Sequence[Tensor], limit: float) -> list[float]:
    """Relative errors. Both sides round, so sums that cancel get a tenth of `limit` as slack."""
    scales = [y.detach().nan_to_num(0, 0, 0).abs().max() for y in theirs if y.numel()]
    slack = limit * min(1.0, float(max(scales, default=0))) / 10
    return [relative_error(*pair, slack) for pair in zip(ours, theirs, strict=True)]


def check_agreement(
    problem: Problem, dtype: torch.dtype, names: Iterable[str] | None = None
) -> None:
    """With these baselines, or with all. Under `torch.no_grad()`, of the results alone."""

    def answers(way: Contender) -> dict[str, Tensor]:
        def call(inputs: Any, *_: Any) -> Any:
            return way.finish(way.call(*way.prepare(*inputs)))

        with way.setting():
            if len(problem.work) == 1 or way.outside_torch:
                return {f"result {i}": y for i, y in enumerate(tensors_in(call(problem.inputs)))}
            leaves = (fresh_leaves(problem.inputs), list(way.parameters))
            return results_and_gradients(call, leaves, dtype)

    # cuDNN's float32 default is TF32, which has float16's mantissa.
    tf32 = tensors_in(problem.inputs)[0].is_cuda and dtype == torch.float32
    limit = 2 * TOLERANCE[torch.float16 if tf32 else dtype]
    ours = answers(problem.ours)
    for name in problem.racing if names is None else names:
        theirs = answers(problem.racing[name]) if problem.racing[name].exact else {}
        errors = differences([ours[what] for what in theirs], [*theirs.values()], limit)
        for what, error in zip(theirs, errors, strict=True):
            if error > limit:
                raise AssertionError(f"{what} differs from {name}'s by {error:.1e}")


def job_for(way: Contender, problem: Problem, mode: str) -> Job:
    args = fresh_leaves(way.prepare(*problem.inputs))
    if mode == "inference":
        return lambda: way.call(*args)
    leaves = [tensor for tensor in tensors_in(args) if tensor.requires_grad] + [*way.parameters]
    upstream: list[Tensor] = []

    def train() -> object:
        outputs = [result for result in _flatten(way.call(*args)) if result.requires_grad]
        if not upstream:
            upstream.extend(map(torch.rand_like, outputs))
        return outputs, torch.autograd.grad(outputs, leaves, upstream, allow_unused=True)

    return train


def _flatten(result: Any) -> list[Tensor]:
    """`tensors_in` for a call's result, cheap enough to sit inside the timed region."""
    if isinstance(result, Tensor):
        return [result]
    parts = (result.values, result.offsets) if isinstance(result, Ragged) else result or ()
    return [tensor for part in parts for tensor in _flatten(part)]


def _race_compiled(
    problem: Problem, baseline: str, settings: Settings, mode: str
) -> dict[str, Timing]:
    """Ours and this baseline under `torch.compile`, or nothing if it cannot compile the latter."""
    torch.compiler.reset()
    ways = {OURS + COMPILED: problem.ours, baseline + COMPILED: problem.racing[baseline]}
    jobs = {}
    for name, way in ways.items():
        compiled = replace(way, call=torch.compile(way.call, dynamic=False))
        jobs[name] = job_for(compiled, problem, mode)
        try:
            with way.setting():
                jobs[name]()
        except import_module("torch._dynamo.exc").TorchDynamoException:
            if way is problem.ours:
                raise
            print(f"   torch.compile fails on the baseline {baseline}")
            return {}
    contexts = {name: way.setting for name, way in ways.items()}
    return race(jobs, settings.device, settings.seconds / 2, settings=contexts)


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
    timed = {name: replayed(job) for name, job in jobs.items()} if graphs else jobs
    contexts = {name: way.setting for name, way in ways.items()}
    timings = race(timed, settings.device, settings.seconds, apart, contexts, rivals=stock)

    def fastest(names: Iterable[str]) -> str:
        return min(names, key=lambda name: timings[name].seconds)

    def peak_bytes(name: str) -> int:
        with ways[name].setting():
            return peak_memory(jobs[name], settings.device)

    compiled_ratio = None
    if not graphs:
        _verify(
            case, problem, settings, [fastest(n for n in stock if ways[n].exact), *apart & {*jobs}]
        )
    if settings.compiled and problem.compiles and not graphs:
        chosen = fastest(name for name in stock if ways[name].compiles)
        if compiled := _race_compiled(problem, chosen, settings, mode):
            timings |= compiled
            compiled_ratio = compiled[chosen + COMPILED].seconds / compiled[OURS + COMPILED].seconds
    ours, baseline = timings[OURS].seconds, fastest(n for n in timings if not n.startswith(OURS))
    scales = settings.scaling and ours > THREADED_SECONDS
    bound = "TF32" if problem.tf32 and "TF32" in settings.rates else problem.bound
    return Row(
        group=case.group,
        case=case.name,
        mode=f"{mode}, replayed" if graphs else mode,
        baseline=baseline,
        ratio=timings[baseline].seconds / ours,
        timings=timings,
        peak_bytes=[peak_bytes(OURS), peak_bytes(fastest(stock))],
        bound=bound,
        utilisation=work / timings[OURS].fastest / settings.rates[bound],
        microseconds_a_step=1e6 * ours / problem.steps if problem.steps else None,
        compiled_ratio=compiled_ratio,
        thread_gain=thread_gain(jobs[OURS], settings.seconds / 2) if scales else None,
        sizes=problem.sizes,
    )


def _verify(case: Case, problem: Problem, settings: Settings, names: list[str]) -> None:
    if not problem.drifts:
        return check_agreement(problem, settings.dtype, names)
    if settings.dtype != torch.float32:
        torch.manual_seed(0)
        with torch.enable_grad():
            problem = case.build(settings.device, torch.float32)
    with fp32_precision(torch.backends.cudnn.rnn, "ieee"):
        check_agreement(problem, torch.float32, names)


def run_named_case(
    selection: Selection, group: str, name: str, settings: Settings
) -> Iterator[Row | str]:
    """`run_case` for another process, to which a case's functions cannot be sent."""
    case = next(case for case in selection.cases() if (case.group, case.name) == (group, name))
    return run_case(case, settings)


def run_case(case: Case, settings: Settings) -> Iterator[Row | str]:
    """A note on each baseline that is left out, the eager rows, then those under graph replay."""
    torch.manual_seed(0)
    problem = case.build(settings.device, settings.dtype)
    for name, baseline in problem.baselines.items():
        if isinstance(baseline, str):
            yield f"{name} is left out: {baseline}"
    threads = torch.get_num_threads()
    torch.set_num_threads(problem.threads or threads)
    replays = problem.steps and settings.device.type == "cuda"
    try:
        for graphs in (False, True) if replays else (False,):
            for mode, work in zip(MODES, problem.work, strict=False):
                with torch.set_grad_enabled(mode == "training"):
                    row = _measure(case, problem, settings, mode, work, graphs)
                yield row
    finally:
        torch.set_num_threads(threads)
