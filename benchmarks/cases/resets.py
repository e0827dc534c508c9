"""A layer with `resets`, against the per-step loop of reinforcement-learning code."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.cases import Case, Contender, Problem
from benchmarks.onednn import also_on_onednn
from benchmarks.recurrent import Shape, converted


def _loop(step: Any, x: Tensor, states: list[Tensor], resets: Tensor) -> Tensor:
    outputs = []
    for row, keep in zip(x, (~resets).to(x.dtype)[..., None], strict=True):
        states = step(row, [state * keep for state in states])
        outputs.append(states[0])
    return torch.stack(outputs)


def _problem(shape: Shape, steps: int, device: torch.device, dtype: torch.dtype) -> Problem:
    stock, is_lstm = shape.build(device, dtype), shape.cell == "LSTM"
    ours, weights = converted(stock), list(stock.parameters())
    x = torch.randn(steps, shape.batch, shape.inputs, device=device, dtype=dtype)
    state = shape.state(1, like=x)
    resets = torch.rand(steps, shape.batch, device=device) < 0.02

    def module_step(row: Tensor, states: list[Tensor]) -> Any:
        return stock(row[None], tuple(states))[1] if is_lstm else [stock(row[None], *states)[1]]

    def cell_step(row: Tensor, states: list[Tensor]) -> Any:
        if is_lstm:
            return torch.lstm_cell(row, states, *weights)
        return [torch.gru_cell(row, states[0], *weights)]

    def for_module(x: Tensor, state: Any, resets: Tensor) -> tuple[Any, ...]:
        return x, list(state) if is_lstm else [state], resets

    def for_cell(*inputs: Any) -> tuple[Any, ...]:
        x, states, resets = for_module(*inputs)
        return x, [state[0] for state in states], resets

    baselines = {
        f"nn.{shape.cell} loop": Contender(
            partial(_loop, module_step), for_module, lambda out: out[:, 0], weights
        ),
        f"{shape.cell}Cell loop": Contender(
            partial(_loop, cell_step), for_cell, parameters=weights
        ),
    }
    return Problem(
        (x, state, resets),
        Contender(lambda x, state, resets: ours(x, state, resets=resets)[0], parameters=weights),
        also_on_onednn(baselines, device, dtype),
        "matrix",
        shape.work(steps * shape.batch),
        compiles=False,
        tf32=True,
    )


def fixed() -> Iterator[Case]:
    for user, shape, steps in (
        ("CleanRL", Shape(512, 128, 1, 1, 2), 128),
        ("SB3", Shape(512, 256, 1, 1, 2), 128),
        ("rsl_rl", Shape(48, 256, 1, 1, 1000, "GRU"), 24),
    ):
        name = f"{user} {shape} T{steps}"
        yield Case(f"{shape.cell} with resets", name, partial(_problem, shape, steps))
