"""The LSTM against `nn.LSTM`, on packed and on padded input."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from random import Random
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import fastrnn
from benchmarks.cases import Case, Contender, Problem, sizes_within
from benchmarks.lengths import SQUAD_QUESTION, SQUAD_SENTENCE, TED, Lengths, uniform
from benchmarks.other_libraries import flashrnn, onnx_runtime


@dataclass(frozen=True)
class Shape:
    inputs: int
    hidden: int
    layers: int
    directions: int
    batch: int

    def __str__(self) -> str:
        return f"{self.inputs}>{self.hidden} {self.layers}x{self.directions} B{self.batch}"

    def build(self, device: torch.device, dtype: torch.dtype) -> nn.LSTM:
        sizes = (self.inputs, self.hidden, self.layers)
        return nn.LSTM(*sizes, bidirectional=self.directions == 2, device=device, dtype=dtype)

    def work(self, tokens: int) -> tuple[float, float]:
        widths = self.inputs + (self.layers - 1) * self.directions * self.hidden
        forward = (
            8.0 * tokens * self.directions * self.hidden * (widths + self.layers * self.hidden)
        )
        return forward, 3 * forward

    def problem(
        self,
        inputs: Any,
        ours: Contender,
        peers: Mapping[str, Contender | str],
        tokens: int,
        steps: int,
    ) -> Problem:
        work = self.work(tokens)
        return Problem(
            inputs,
            ours,
            peers,
            "matrix",
            work,
            steps * self.layers,
            compiles=work[0] < 1e9,  # Compiling changes only the cost of the call.
            drifts=steps > 256,  # nn.LSTM can sum the steps' gradients in the weights' dtype.
            sizes=asdict(self),
            tf32=True,
        )


def _dense(shape: Shape, steps: int, device: torch.device, dtype: torch.dtype) -> Problem:
    stock = shape.build(device, dtype)
    ours = fastrnn.convert(copy.copy(stock))
    x = torch.randn(steps, shape.batch, shape.inputs, device=device, dtype=dtype)
    # A single step continues from a state; longer runs start from zeros.
    size = (2, shape.layers * shape.directions, shape.batch, shape.hidden)
    state = tuple(torch.randn(size, device=device, dtype=dtype)) if steps == 1 else None

    def contender(module: Any) -> Contender:
        return Contender(lambda x, state: module(x, state)[0], parameters=list(module.parameters()))

    peers = {"nn.LSTM": contender(stock)} | onnx_runtime(stock, x, state)
    if x.is_cuda and state is None:
        peers |= flashrnn(stock, x)
    return shape.problem((x, state), contender(ours), peers, steps * shape.batch, steps)


def _ragged(shape: Shape, lengths: Tensor, device: torch.device, dtype: torch.dtype) -> Problem:
    stock = shape.build(device, dtype)
    ours = fastrnn.convert(copy.copy(stock))
    x = torch.randn(int(lengths.max()), shape.batch, shape.inputs, device=device, dtype=dtype)
    _, *packing = pack_padded_sequence(x, lengths, enforce_sorted=False)

    def packed(module: Any) -> Contender:
        return Contender(
            lambda data: module(PackedSequence(data, *packing))[0].data,
            lambda x: [pack_padded_sequence(x, lengths, enforce_sorted=False).data],
            lambda data: pad_packed_sequence(PackedSequence(data, *packing))[0],
            parameters=list(module.parameters()),
        )

    peers = {
        "nn.LSTM packed": packed(stock),
        # Many programs do this, although a reverse direction then starts in the padding.
        "nn.LSTM padded": Contender(
            lambda x: stock(x)[0], parameters=list(stock.parameters()), exact=False
        ),
    } | onnx_runtime(stock, x, lengths=lengths)
    return shape.problem((x,), packed(ours), peers, int(lengths.sum()), len(x))


def dense(user: str, shape: Shape, steps: int, quick: bool = False) -> Case:
    name = f"{user} {shape} T{steps}"
    return Case("Dense LSTM", name, lambda *where: _dense(shape, steps, *where), quick)


def ragged(user: str, shape: Shape, lengths: Lengths, quick: bool = False) -> Case:
    return Case(
        "Ragged BiLSTM" if shape.directions == 2 else "Ragged one-way LSTM",
        f"{user} {shape}",
        lambda *where: _ragged(shape, lengths.sample(shape.batch), *where),
        quick,
    )


def on_text(lengths: Lengths) -> Iterator[Case]:
    short = lengths.population.median() < 50
    yield ragged(lengths.name, Shape(256, 256, 1, 2, 32), lengths, quick=True)
    yield ragged(lengths.name, Shape(100, 128, 2, 2, 64 if short else 16), lengths)


def fixed() -> Iterator[Case]:
    """The two bundled models' encoders, then the shapes of public programs.

    Runs that would take many seconds have fewer layers or steps than in those programs.
    """
    yield ragged("TED", Shape(256, 256, 1, 2, 32), TED)
    yield ragged("SQuAD questions", Shape(300, 200, 3, 2, 32), SQUAD_QUESTION)
    yield ragged("SQuAD sentences", Shape(400, 200, 3, 2, 96), SQUAD_SENTENCE)
    yield ragged("Flair tagger", Shape(4196, 256, 1, 2, 32), uniform(5, 60))
    yield ragged("Stanza parser", Shape(2400, 400, 1, 2, 150), uniform(5, 60))
    yield ragged("Stanza lemmatiser", Shape(50, 100, 1, 2, 50), uniform(3, 20), quick=True)
    yield ragged("StyleTTS2", Shape(640, 256, 1, 2, 16), uniform(50, 512))
    yield ragged("Characters", Shape(50, 64, 1, 2, 512), uniform(1, 8))

    yield ragged("Stanza characters", Shape(100, 1024, 1, 1, 100), uniform(25, 50))
    yield ragged("pytorch-forecasting", Shape(16, 16, 1, 1, 64), uniform(1, 100))
    for steps in (250, 1000):
        yield ragged(f"Up to {steps} steps", Shape(32, 64, 1, 1, 16), uniform(steps // 2, steps))
    yield dense("Flair characters", Shape(100, 1024, 1, 1, 100), 50)
    yield dense("Flair characters", Shape(100, 2048, 1, 1, 100), 15)
    yield dense("pyannote", Shape(60, 128, 2, 2, 32), 589)
    yield dense("Kokoro", Shape(640, 256, 1, 2, 1), 256)
    yield dense("Silero VAD", Shape(128, 128, 1, 1, 1), 1, quick=True)
    yield dense("Open-Unmix", Shape(512, 256, 3, 2, 16), 259)
    yield dense("Hybrid Demucs", Shape(192, 192, 2, 2, 16), 200)
    yield dense("Hybrid Demucs", Shape(384, 384, 2, 2, 16), 200)
    yield dense("EnCodec", Shape(512, 512, 2, 1, 1), 750)
    yield dense("EasyOCR", Shape(256, 256, 1, 2, 1), 100, quick=True)
    yield dense("NeMo transducer", Shape(640, 640, 2, 1, 32), 1)
    yield dense("neuralhydrology", Shape(32, 128, 1, 1, 256), 365)
    yield dense("darts", Shape(1, 25, 1, 1, 32), 24, quick=True)
    yield dense("CleanRL", Shape(512, 128, 1, 1, 2), 128)
    yield dense("AWD-LSTM", Shape(400, 1152, 1, 1, 64), 72)
    yield dense("AWD-LSTM", Shape(1152, 400, 1, 1, 64), 72)
    yield dense("Bonito", Shape(1024, 1024, 1, 1, 96), 50)

    for steps in (4, 16, 64, 256, 1024):
        case = ragged(f"{steps} steps", Shape(128, 128, 1, 2, 16), uniform(steps // 2, steps))
        yield replace(case, group="BiLSTM by length")
    for hidden in (16, 32, 64, 128, 256, 512):
        case = ragged(f"{hidden} units", Shape(hidden, hidden, 1, 2, 16), uniform(32, 64))
        yield replace(case, group="BiLSTM by hidden size")


def drawn(draw: Random) -> Iterator[Case]:
    for is_dense in (True, False):
        hidden, batch, steps = sizes_within(draw, 4e5, (8, 700), (1, 300), (2, 400))
        inputs = sizes_within(draw, 1e3, (3, 700))[0]
        shape = Shape(inputs, hidden, draw.choice([1, 1, 2]), draw.choice([1, 2]), batch)
        lengths = uniform(draw.randint(1, steps // 2), steps)
        yield dense("drawn", shape, steps) if is_dense else ragged(lengths.name, shape, lengths)
