"""The LSTM with `resets`, against the per-step loop of reinforcement-learning code."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fastrnn
from benchmarks.cases import Case, Contender, Problem
from benchmarks.cases.lstm import Shape

STEPS = 128


def _loop(step: Any, x: Tensor, h: Tensor, c: Tensor, resets: Tensor) -> Tensor:
    outputs = []
    for row, keep in zip(x, (~resets).to(x.dtype)[..., None], strict=True):
        h, c = step(row, h * keep, c * keep)
        outputs.append(h)
    return torch.cat(outputs)


def _problem(shape: Shape, device: torch.device, dtype: torch.dtype) -> Problem:
    stock = shape.build(device, dtype)
    ours, weights = fastrnn.convert(copy.copy(stock)), list(stock.parameters())
    x = torch.randn(STEPS, shape.batch, shape.inputs, device=device, dtype=dtype)
    h, c = torch.randn(2, 1, shape.batch, shape.hidden, device=device, dtype=dtype)
    resets = torch.rand(STEPS, shape.batch, device=device) < 0.02

    def fused(x: Tensor, h: Tensor, c: Tensor, resets: Tensor) -> Tensor:
        return ours(x, (h, c), resets=resets)[0]

    def module_step(row: Tensor, h: Tensor, c: Tensor) -> Any:
        return stock(row[None], (h, c))[1]

    def cell_step(row: Tensor, h: Tensor, c: Tensor) -> Any:
        return [state[None] for state in torch.lstm_cell(row, [h[0], c[0]], *weights)]

    peers = {
        f"{name} loop": Contender(partial(_loop, step), parameters=weights)
        for name, step in (("nn.LSTM", module_step), ("LSTMCell", cell_step))
    }
    work = shape.work(STEPS * shape.batch)
    way = Contender(fused, parameters=weights)
    return Problem((x, h, c, resets), way, peers, "matrix", work, compiles=False, tf32=True)


def fixed() -> Iterator[Case]:
    for user, shape in (("CleanRL", Shape(512, 128, 1, 1, 2)), ("SB3", Shape(512, 256, 1, 1, 2))):
        yield Case("LSTM with resets", f"{user} {shape} T{STEPS}", partial(_problem, shape))
