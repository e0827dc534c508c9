"""Launches csrc/cuda/search/kmax_seq_score.cu."""

from typing import Any

import torch
from torch import Tensor

from fastrnn._backend import KERNEL_DTYPES

from .cuda import launch


def forward(scores: Tensor, **params: Any) -> None:
    params |= {"scores": scores, "dtype": KERNEL_DTYPES[scores.dtype]}
    keys = launch("kmax_seq_score_workspace", scores.device, summaries=None, **params)
    summaries = scores.new_empty(keys, dtype=torch.int64) if keys else None
    launch("kmax_seq_score_forward", scores.device, summaries=summaries, **params)


def backward(scores: Tensor, **params: Any) -> None:
    dtype = KERNEL_DTYPES[scores.dtype]
    launch("kmax_seq_score_backward", scores.device, scores=scores.zero_(), dtype=dtype, **params)
