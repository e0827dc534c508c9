"""Results as the ops allocate them, for their fakes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def empty_dense(like: Tensor) -> Tensor:
    return torch.empty_like(like, memory_format=torch.contiguous_format)


def empty_gradients(leaves: Sequence[Any], needs: Sequence[bool], dtype: torch.dtype) -> list[Any]:
    """Room for the gradients that `needs` marks, and None for the others."""
    return [
        torch.empty_like(leaf, dtype=dtype, memory_format=torch.contiguous_format)
        if needed
        else None
        for leaf, needed in zip(leaves, needs, strict=True)
    ]
