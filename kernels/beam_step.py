"""Launches csrc/cuda/search/beam_step.cu."""

from typing import Any

import torch
from torch import Tensor

from fastrnn._backend import KERNEL_DTYPES

from .cuda import launch


def forward(logits: Tensor, **params: Any) -> None:
    offered = min(
        params["width"] + (len(params["ends"]) if params["stopping"] else 0), params["words"]
    )
    offers = logits.new_empty(params["rows"], offered, dtype=torch.int64)
    params |= {"logits": logits, "dtype": KERNEL_DTYPES[logits.dtype], "offered": offered}
    launch("beam_step_forward", logits.device, offers=offers, **params)
