"""The settings and plans of a recurrent layer on a GPU: see csrc/cuda/rnn/layer.cu."""

import os
from typing import Any, NamedTuple

import torch

from fastrnn._backend import KERNEL_DTYPES

from . import cuda

# In the order of `Variant` in csrc/cuda/rnn/tiles.h.
VARIANTS = ("auto", "step", "block", "cluster", "group")

# The most memory that inference gives to its inputs, gathered and projected. Longer ones run in
# spans of time.
INFERENCE_BYTES = 256 << 20

# With FASTRNN_LSTM_VARIANT, `Problem::forced_layout` in csrc/cuda/rnn/plan.h. Benchmarks set it.
LAYOUT = 0

# float32 follows the switch that `nn.LSTM` does.
_SWITCH: Any = torch.backends.cudnn.rnn


class Plan(NamedTuple):
    """How a pass runs: `teams` sets of `blocks` blocks at a launch, each for `tiles` tiles."""

    variant: str
    warps: int
    blocks: int
    teams: int
    shared_bytes: int
    tiles: int


def plan(
    hidden_size: int,
    batch: int,
    steps: int,
    directions: int = 1,
    *,
    dtype: torch.dtype,
    device: torch.device,
    backward: bool = False,
    variant: str | None = None,
) -> Plan:
    """The kernel that a layer of this shape gets at the current precision.

    `variant` stands in for FASTRNN_LSTM_VARIANT. One that cannot run raises ValueError.
    """
    variant = variant or os.environ.get("FASTRNN_LSTM_VARIANT") or "auto"
    report = torch.zeros(len(Plan._fields), dtype=torch.int64, device="cpu")
    shape = {"hidden_size": hidden_size, "batch": max(batch, 1), "directions": directions}
    settings = {"dtype": KERNEL_DTYPES[dtype], "tf32": _SWITCH.fp32_precision == "tf32"}
    settings.update(steps=steps, backward=backward, variant=_code(variant), layout=LAYOUT)
    with torch.cuda.device(device if device.type == "cuda" else -1):
        cuda.launch("rnn_plan", device, **shape, **settings, report=report)
    chosen, *sizes = report.tolist()
    return Plan(VARIANTS[chosen], *sizes)


def can_run(variant: str, hidden_size: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the device has this variant, with room for both passes at the current precision."""
    try:
        for backward in (False, True):
            plan(hidden_size, 1, 1, dtype=dtype, device=device, backward=backward, variant=variant)
    except ValueError:
        return False
    return True


def settings(decoder: int, variant: str | None) -> tuple[int, ...]:
    """`GpuSettings` in csrc/torch/backend.h, which each pass reads."""
    tf32 = (torch.backends.cuda.matmul if decoder else _SWITCH).fp32_precision == "tf32"
    return tf32, _code(variant) if variant else 0, LAYOUT, INFERENCE_BYTES


def _code(variant: str) -> int:
    if variant not in VARIANTS:
        raise ValueError(f"FASTRNN_LSTM_VARIANT must be one of {VARIANTS}, got {variant!r}")
    return VARIANTS.index(variant)
