"""One recurrent layer on a GPU: see csrc/cuda/rnn/layer.cu and docs/gpu.md."""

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

# Rows and sequences are numbered in 32 bits, with room for rounding up.
_MOST_ROWS = 2**31 - 2**24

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
    report = torch.zeros(len(Plan._fields), dtype=torch.int64, device="cpu")
    shape = {"hidden_size": hidden_size, "batch": max(batch, 1), "directions": directions}
    settings = {"dtype": KERNEL_DTYPES[dtype], "tf32": _SWITCH.fp32_precision == "tf32"}
    settings.update(steps=steps, backward=backward, variant=_forced(variant), layout=LAYOUT)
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


def forward(**layer: Any) -> None:
    if layer["cached_tokens"] > layer["rows"]:
        layer["cache"].zero_()  # No token reaches its end.
    run_pass("rnn", layer, _SWITCH, False, INFERENCE_BYTES)


def backward(**layer: Any) -> None:
    if not run_pass("rnn", layer, _SWITCH, True):
        zero(layer["grad_peepholes"], *layer["grad_weights"])


def run_pass(
    op: str, layer: dict[str, Any], switch: Any, backward: bool, inference_bytes: int = 2**62
) -> bool:
    """Adds the settings and scratch memory to `layer`. Returns False if it has no sequences."""
    x, cache, rows, batch = layer["x"], layer["cache"], layer["rows"], layer["batch"]
    if (most := max(rows, batch * layer["directions"])) > _MOST_ROWS:
        raise ValueError(f"on a GPU an LSTM takes at most {_MOST_ROWS} tokens and rows, got {most}")
    if batch == 0:
        if rows:
            raise IndexError("fastrnn: the input has tokens but no sequences")
        return False
    if backward and cache.data_ptr() % 16:
        layer["cache"] = cache.clone()
    layer.update(
        dtype=KERNEL_DTYPES[x.dtype],
        tf32=switch.fp32_precision == "tf32",
        variant=_forced(),
        layout=LAYOUT,
        backward=backward,
        inference_bytes=inference_bytes,
        scratch=None,
    )
    run = getattr(cuda.extension(), op)
    # Without scratch memory, the call returns how much it needs.
    needed = run(cuda.on_stream(layer, x.device, blas=True))
    layer["scratch"] = x.new_empty(needed, dtype=torch.uint8)
    run(layer)
    return True


def zero(*grads: torch.Tensor | None) -> None:
    for grad in grads:
        if grad is not None:
            grad.zero_()


def _forced(variant: str | None = None) -> int:
    variant = variant or os.environ.get("FASTRNN_LSTM_VARIANT") or "auto"
    if variant not in VARIANTS:
        raise ValueError(f"FASTRNN_LSTM_VARIANT must be one of {VARIANTS}, got {variant!r}")
    return VARIANTS.index(variant)
