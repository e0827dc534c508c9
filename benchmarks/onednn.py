"""torch's float32 matmuls on oneDNN, which on AMD's processors is over twice as fast as MKL.

`torch.backends.mkldnn.matmul.fp32_precision = "bf16"` sends every matmul there, in both passes and
inside `nn.GRU` and the cells too. It only permits oneDNN to round, which it does where the
processor has AMX. Elsewhere the arithmetic stays float32, and the switch is free speed.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache

import torch

from benchmarks.cases import Contender
from fastrnn._comparison import TOLERANCE, fp32_precision, relative_error

SUFFIX = " on oneDNN"


def _switched_on() -> AbstractContextManager[None]:
    return fp32_precision(torch.backends.mkldnn.matmul, "bf16")  # type: ignore[attr-defined]


@cache
def _reason_against() -> str | None:
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return "torch ignores the switch on this processor"
    a, b = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0))
    with _switched_on():
        error = relative_error(a @ b, a.double() @ b.double())
    return "it rounds to bfloat16 here" if error > TOLERANCE[torch.float32] else None


def also_on_onednn(
    baselines: Mapping[str, Contender | str], device: torch.device, dtype: torch.dtype
) -> dict[str, Contender | str]:
    """Each baseline as it is and, in float32 on CPU, under the switch. Small matmuls lose by it."""
    if device.type != "cpu" or dtype != torch.float32:
        return dict(baselines)
    if reason := _reason_against():
        return {**baselines, "The switch to oneDNN": reason}
    switched = {
        name + SUFFIX: replace(way, setting=_switched_on)
        for name, way in baselines.items()
        if isinstance(way, Contender)
    }
    return {**baselines, **switched}
