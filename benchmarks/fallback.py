"""Races `fastrnn.LSTM` against `nn.LSTM` in float64, where both run on torch's fused op.

python -m benchmarks.fallback [DEVICE]
"""

import copy
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fastrnn
from benchmarks.lengths import uniform
from benchmarks.measure import race

# Input size, hidden size, layers, batch and steps.
SHAPES = [
    (8, 8, 1, 1, 1),
    (128, 128, 1, 1, 1),
    (128, 128, 1, 1, 10),
    (16, 25, 1, 32, 24),
    (64, 128, 2, 16, 50),
]


def _output(module: Any, x: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return module(x)[0]
    if isinstance(module, fastrnn.LSTM):
        return module(x, lengths=lengths)[0]
    packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
    return pad_packed_sequence(module(packed)[0], total_length=len(x))[0]


def _step(module: Any, x: Tensor, lengths: Tensor | None, training: bool) -> None:
    with torch.set_grad_enabled(training):
        out = _output(module, x, lengths)
    if training:
        torch.autograd.grad(out.sum(), list(module.parameters()))


def main() -> None:
    device = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
    for inputs, hidden, layers, batch, steps in SHAPES:
        stock = nn.LSTM(inputs, hidden, layers, device=device, dtype=torch.float64)
        modules = {"stock": stock, "ours": fastrnn.convert(copy.copy(stock))}
        x = torch.randn(steps, batch, inputs, device=device, dtype=torch.float64)
        for lengths in (None, uniform(1, steps).sample(batch)) if batch > 1 else (None,):
            torch.testing.assert_close(*[_output(m, x, lengths) for m in modules.values()])
            ratios = []
            for training in (False, True):
                jobs = {
                    name: partial(_step, m, x, lengths, training) for name, m in modules.items()
                }
                before, after = (t.seconds for t in race(dict(jobs), device, 0.5).values())
                ratios.append(f"{before / after:.2f}x of {before * 1e3:.2f} ms")
            name = f"{inputs}>{hidden} x{layers} B{batch} T{steps}"
            form = "dense" if lengths is None else "lengths"
            print(f"{name}, {form}: inference {ratios[0]}, training {ratios[1]}")


if __name__ == "__main__":
    main()
