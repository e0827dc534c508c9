"""What is timed. Each module here has up to three functions that yield `Case`s.

`on_text(lengths)` gives the cases that suit any distribution of sentence or passage lengths,
`fixed()` gives the other built-in ones, and `drawn(draw)` gives some of random, awkward sizes.
"""

import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from importlib import import_module
from random import Random
from typing import Any

import torch

from benchmarks.lengths import MULTI30K, SQUAD_PASSAGE, Lengths
from benchmarks.measure import Setting


@dataclass(frozen=True)
class Contender:
    """One way to compute a problem. Only `call` is timed.

    `prepare` turns the problem's inputs into the arguments of `call`, in the layout that suits it
    best. `finish` turns its result into what all contenders must agree on. Both are differentiable.
    `parameters` are those of a module inside `call`. A baseline that is not `exact` takes a popular
    shortcut that changes the result; it is timed but not compared. One that is `outside_torch` has
    no gradients, and threads of its own. Both passes run inside `setting()`.
    """

    call: Callable[..., Any]
    prepare: Callable[..., Sequence[Any]] = lambda *inputs: inputs
    finish: Callable[[Any], Any] = lambda result: result
    parameters: Sequence[torch.Tensor] = ()
    exact: bool = True
    outside_torch: bool = False
    compiles: bool = True
    setting: Setting = nullcontext


@dataclass(frozen=True)
class Problem:
    """`inputs` may nest tensors and `Ragged`s; the floating-point ones get gradients in training.

    `work` is what the job needs, on real tokens alone, for (inference, training): floating-point
    operations if `bound` is "matrix", bytes read and written if it is "copy". With one entry there
    is no training. `steps` counts a recurrence's dependent steps; on a GPU, such a problem is also
    timed under graph replay. `compiles` is False where `torch.compile` would show nothing, or
    would take minutes to unroll a Python loop. Where 16-bit rounding makes the baselines `drift`
    from any one answer, results are compared in strict float32. `sizes` says which targets apply. A
    baseline that cannot run here is a string, which says why. `tf32` marks work that is mostly a
    recurrent layer's, which on a GPU uses TF32 by default. `threads` overrides the run's count.
    """

    inputs: Sequence[Any]
    ours: Contender
    baselines: Mapping[str, Contender | str]
    bound: str
    work: tuple[float, ...]
    steps: int = 0
    compiles: bool = True
    drifts: bool = False
    sizes: dict[str, int] = field(default_factory=dict)
    tf32: bool = False
    threads: int | None = None

    @property
    def racing(self) -> dict[str, Contender]:
        return {name: way for name, way in self.baselines.items() if not isinstance(way, str)}


@dataclass(frozen=True)
class Case:
    """`build(device, dtype)` runs under a fixed seed. `group` names the mean that it counts in."""

    group: str
    name: str
    build: Callable[[torch.device, torch.dtype], Problem]
    quick: bool = False
    module: str = ""


@dataclass(frozen=True)
class Selection:
    """The cases on a corpus's lengths, or `draws` rounds of random ones, or the built-in ones."""

    corpus: Lengths | None = None
    draws: int = 0
    seed: int = 0

    def cases(self) -> list[Case]:
        """The LSTM's come first, then the GRU's."""
        cases: list[Case] = []
        modules = pkgutil.iter_modules(__path__)
        for found in sorted(modules, key=lambda m: ("lstm" not in m.name, "gru" not in m.name)):
            module = import_module(f"{__name__}.{found.name}")
            calls: list[tuple[Any, ...]]
            if self.corpus:
                calls = [("on_text", self.corpus)]
            elif self.draws:
                calls = [("drawn", Random(f"{found.name} {self.seed}"))] * self.draws
            else:
                calls = [("on_text", MULTI30K), ("on_text", SQUAD_PASSAGE), ("fixed",)]
            for name, *args in calls:
                if hasattr(module, name):
                    cases += [replace(c, module=found.name) for c in getattr(module, name)(*args)]
        return cases


def sizes_within(draw: Random, most_work: float, *ranges: tuple[int, int]) -> list[int]:
    """A log-uniform size from each range, drawn again until their product is small enough."""
    while True:
        sizes = [round(low * (high / low) ** draw.random()) for low, high in ranges]
        if math.prod(sizes) <= most_work:
            return sizes
