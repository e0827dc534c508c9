"""Loops over each of the three cells, and a tiny `LSTM`'s step, against torch's cells."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor

from benchmarks.cases import Case, Contender, Problem, sizes_within
from benchmarks.onednn import also_on_onednn
from benchmarks.recurrent import GATES, Shape, converted

STEPS = 16


def _loop(shape: Shape, device: torch.device, dtype: torch.dtype) -> Problem:
    stock = shape.build_cell(device, dtype)
    x = torch.randn(STEPS, shape.batch, shape.inputs, device=device, dtype=dtype)

    def contender(cell: Any) -> Contender:
        def call(x: Tensor, state: Any) -> Tensor:
            outputs = []
            for row in x.unbind():
                state = cell(row, state)
                outputs.append(state[0] if shape.cell == "LSTM" else state)
            return torch.stack(outputs)

        return Contender(call, parameters=list(cell.parameters()))

    baselines = also_on_onednn({f"nn.{shape.cell}Cell": contender(stock)}, device, dtype)
    inputs, ours = (x, shape.state(like=x)), contender(converted(stock))
    problem = shape.problem(inputs, ours, baselines, STEPS * shape.batch, STEPS)
    return replace(problem, compiles=False, tf32=False)


def _tiny_step(shape: Shape, device: torch.device, dtype: torch.dtype) -> Problem:
    ours, stock = converted(shape.build(device, dtype)), shape.build_cell(device, dtype)
    for target, source in zip(stock.parameters(), ours.parameters(), strict=True):
        target.data.copy_(source)
    x = torch.randn(1, shape.batch, shape.inputs, device=device, dtype=dtype)
    layer = Contender(lambda x, state: ours(x, state)[1], parameters=list(ours.parameters()))
    cell = Contender(
        stock,
        lambda x, state: (x[0], tuple(part[0] for part in state)),
        lambda state: [part[None] for part in state],
        parameters=list(stock.parameters()),
    )
    problem = shape.problem((x, shape.state(1, like=x)), layer, {"nn.LSTMCell": cell}, 1, 1)
    return replace(problem, threads=1)


def loop(cell: str, inputs: int, hidden: int, batch: int, quick: bool = False) -> Case:
    build = partial(_loop, Shape(inputs, hidden, 1, 1, batch, cell))
    return Case(f"{cell}Cell loop", f"{inputs}>{hidden} B{batch} T{STEPS}", build, quick)


def fixed() -> Iterator[Case]:
    for cell in GATES:
        yield loop(cell, 128, 128, 1, quick=True)  # Silero VAD's.
        yield loop(cell, 256, 512, 4)
        yield loop(cell, 32, 64, 16)
        yield loop(cell, 256, 256, 64)
    yield loop("LSTM", 768, 1024, 32)  # Tacotron 2's first.
    for size in (8, 32):
        build = partial(_tiny_step, Shape(size, size, 1, 1, 1))
        yield Case("Tiny LSTM step", f"{size}>{size} B1, one thread", build, quick=size == 8)


def drawn(draw: Random) -> Iterator[Case]:
    for cell in GATES:
        inputs, hidden, batch = sizes_within(draw, 1e7, (3, 700), (8, 700), (1, 64))
        yield loop(cell, inputs, hidden, batch)
