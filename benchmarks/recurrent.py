"""A recurrent layer of any cell against torch's, on dense, packed and padded input."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import fastrnn
from benchmarks.cases import Case, Contender, Problem, sizes_within
from benchmarks.lengths import Lengths, uniform
from benchmarks.onednn import also_on_onednn
from benchmarks.other_libraries import flashrnn, onnx_runtime

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


@dataclass(frozen=True)
class Shape:
    inputs: int
    hidden: int
    layers: int
    directions: int
    batch: int
    cell: str = "LSTM"
    projection: int = 0
    relu: bool = False

    def __str__(self) -> str:
        widths = f"{self.inputs}>{self.hidden}" + f">{self.projection}" * bool(self.projection)
        return f"{'ReLU ' * self.relu}{widths} {self.layers}x{self.directions} B{self.batch}"

    def build(self, device: torch.device, dtype: torch.dtype) -> Any:
        options: dict[str, Any] = {"bidirectional": self.directions == 2}
        options |= {"proj_size": self.projection} if self.projection else {}
        options |= {"nonlinearity": "relu"} if self.relu else {}
        sizes = (self.inputs, self.hidden, self.layers)
        return getattr(nn, self.cell)(*sizes, **options, device=device, dtype=dtype)

    def build_cell(self, device: torch.device, dtype: torch.dtype) -> Any:
        kind = getattr(nn, f"{self.cell}Cell")
        return kind(self.inputs, self.hidden, device=device, dtype=dtype)

    def state(self, *leading: int, like: Tensor) -> Any:
        """A random h, or (h, c)."""
        h, c = (
            torch.randn(*leading, self.batch, width, device=like.device, dtype=like.dtype)
            for width in (self.projection or self.hidden, self.hidden)
        )
        return (h, c) if self.cell == "LSTM" else h

    def work(self, tokens: int) -> tuple[float, float]:
        units = self.projection or self.hidden
        widths = self.inputs + (self.layers - 1) * self.directions * units + self.layers * units
        weights = self.hidden * (GATES[self.cell] * widths + self.layers * self.projection)
        forward = 2.0 * tokens * self.directions * weights
        return forward, 3 * forward

    def problem(
        self,
        inputs: Any,
        ours: Contender,
        baselines: Mapping[str, Contender | str],
        tokens: int,
        steps: int,
    ) -> Problem:
        work, names = self.work(tokens), ("inputs", "hidden", "layers", "directions", "batch")
        return Problem(
            inputs,
            ours,
            baselines,
            "matrix",
            work,
            steps * self.layers,
            compiles=work[0] < 1e9,  # Compiling changes only the cost of the call.
            drifts=steps > 256,  # torch can sum the steps' gradients in the weights' dtype.
            sizes={name: getattr(self, name) for name in names},
            tf32=True,
        )


def converted(stock: nn.Module) -> Any:
    """Our module on the same parameters."""
    return fastrnn.convert(copy.copy(stock))


def _on_padded_input(shape: Shape, name: str, way: Contender, x: Tensor) -> dict[str, Any]:
    """A plain `nn.LSTM` is on oneDNN already."""
    if shape.cell == "LSTM" and not shape.projection:
        return {name: way}
    return also_on_onednn({name: way}, x.device, x.dtype)


def _dense(shape: Shape, steps: int, device: torch.device, dtype: torch.dtype) -> Problem:
    stock = shape.build(device, dtype)
    x = torch.randn(steps, shape.batch, shape.inputs, device=device, dtype=dtype)
    # A single step continues from a state; longer runs start from zeros.
    state = shape.state(shape.layers * shape.directions, like=x) if steps == 1 else None

    def contender(module: Any) -> Contender:
        return Contender(lambda x, state: module(x, state)[0], parameters=list(module.parameters()))

    baselines = _on_padded_input(shape, f"nn.{shape.cell}", contender(stock), x)
    baselines |= onnx_runtime(stock, x, state)
    if x.is_cuda and state is None:
        baselines |= flashrnn(stock, x)
    ours = contender(converted(stock))
    return shape.problem((x, state), ours, baselines, steps * shape.batch, steps)


def _ragged(shape: Shape, sample: Lengths, device: torch.device, dtype: torch.dtype) -> Problem:
    lengths, stock = sample.sample(shape.batch), shape.build(device, dtype)
    x = torch.randn(int(lengths.max()), shape.batch, shape.inputs, device=device, dtype=dtype)
    _, *packing = pack_padded_sequence(x, lengths, enforce_sorted=False)

    def packed(module: Any) -> Contender:
        return Contender(
            lambda data: module(PackedSequence(data, *packing))[0].data,
            lambda x: [pack_padded_sequence(x, lengths, enforce_sorted=False).data],
            lambda data: pad_packed_sequence(PackedSequence(data, *packing))[0],
            parameters=list(module.parameters()),
        )

    # Many programs do this, although a reverse direction then starts in the padding.
    padded = Contender(lambda x: stock(x)[0], parameters=list(stock.parameters()), exact=False)
    baselines = also_on_onednn({f"nn.{shape.cell} packed": packed(stock)}, device, dtype)
    baselines |= _on_padded_input(shape, f"nn.{shape.cell} padded", padded, x)
    baselines |= onnx_runtime(stock, x, lengths=lengths)
    return shape.problem((x,), packed(converted(stock)), baselines, int(lengths.sum()), len(x))


def dense(user: str, shape: Shape, steps: int, quick: bool = False) -> Case:
    group = f"Dense {shape.cell}"
    if shape.projection:
        group = "Projection, one step" if steps == 1 else "Projection, sequences"
    return Case(group, f"{user} {shape} T{steps}", partial(_dense, shape, steps), quick)


def ragged(user: str, shape: Shape, lengths: Lengths, quick: bool = False) -> Case:
    group = f"Ragged {shape.cell}"
    if shape.projection:
        group = "Projection, sequences"
    elif shape.cell == "LSTM":
        group = "Ragged BiLSTM" if shape.directions == 2 else "Ragged one-way LSTM"
    return Case(group, f"{user} {shape}", partial(_ragged, shape, lengths), quick)


def drawn_pair(draw: Random, cell: str) -> list[Case]:
    """A dense case and a ragged one."""
    cases = []
    for is_dense in (True, False):
        hidden, batch, steps = sizes_within(draw, 4e5, (8, 700), (1, 300), (2, 400))
        inputs = sizes_within(draw, 1e3, (3, 700))[0]
        shape = Shape(inputs, hidden, draw.choice([1, 1, 2]), draw.choice([1, 2]), batch, cell)
        lengths = uniform(draw.randint(1, steps // 2), steps)
        case = dense("drawn", shape, steps) if is_dense else ragged(lengths.name, shape, lengths)
        cases.append(case)
    return cases
