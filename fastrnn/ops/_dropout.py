"""Dropout that is cheap on CPU, where torch's draws one number for each entry, on one thread."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastrnn import _backend


def _draws_in_bulk(device: torch.device) -> bool:
    return device.type == "cpu" and not torch.compiler.is_compiling()


def draw_keep(shape: Sequence[int], rate: float, device: torch.device) -> Tensor:
    """Which entries dropout spares. On CPU a draw serves four, so `rate` counts in 65,536ths."""
    if not _draws_in_bulk(device):
        return torch.rand(shape, dtype=torch.float32, device=device) >= rate
    size = math.prod(shape)
    draws = torch.randint(-(2**63), 2**63 - 1, (-(-size // 4),), device=device)
    highest_dropped = max(round(rate * 2**16), 1) - 2**15 - 1
    return draws.view(torch.int16)[:size].view(shape) > highest_dropped


def keep_scale(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0


def dropout(x: Tensor, rate: float, training: bool) -> Tensor:
    """As `torch.nn.functional.dropout`, with other draws on CPU."""
    if not (training and rate and _draws_in_bulk(x.device)) or _backend.on_gpu(x):
        return nn.functional.dropout(x, rate, training)
    keep = draw_keep(x.shape, rate, x.device).view(torch.uint8)  # Booleans convert slowly.
    return x * keep.to(x.dtype).mul_(keep_scale(rate))


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training)
