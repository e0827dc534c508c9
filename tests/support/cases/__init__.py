"""The one table of cases. Each module here lists an op's cases in `CASES`."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import torch


@dataclass(frozen=True)
class Case:
    """`function(*build())`, where `build` makes float32 CPU tensors under a fixed seed.

    A `large` case would take too long in the emulators. A `core` case is also traced, compiled,
    differentiated twice and run under the sanitizer, so it must be tiny and free of NaN.
    """

    name: str
    function: Callable
    build: Callable[[], tuple]
    large: bool = False
    core: bool = False

    def args(self):
        torch.manual_seed(0)
        return self.build()


def all_cases():
    """Every case by its test id, such as "lstm-packed"."""
    return {
        f"{module.name}-{case.name}": case
        for module in pkgutil.iter_modules(__path__)
        for case in import_module(f"{__name__}.{module.name}").CASES
    }


def first_of_each_op(wanted):
    """By op, the first case that is `wanted`."""
    cases = reversed(all_cases().items())
    return {name.split("-")[0]: case for name, case in cases if wanted(case)}
