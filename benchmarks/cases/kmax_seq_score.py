"""kmax_seq_score against `torch.topk` on padded rows."""

from collections.abc import Iterator
from functools import partial
from random import Random

import torch
from torch import Tensor
from torch.nn.functional import pad

from benchmarks.cases import Case, Contender, Problem, sizes_within
from benchmarks.lengths import SQUAD_SENTENCE, Lengths, uniform
from fastrnn import Ragged, kmax_seq_score

GROUP = "kmax"


def untied_scores(lengths: Tensor, k: int) -> Ragged:
    """Random scores whose k best in a row differ even in 16 bits: `topk` breaks ties at will."""
    scores = Ragged.from_lengths(torch.randn(int(lengths.sum())), lengths)
    best = kmax_seq_score(scores, k)[1]
    rung = torch.arange(k, 0, -1).expand_as(best)[best >= 0]
    token = (scores.offsets[:-1, None] + best)[best >= 0]
    scores.values[token] = (8 + rung % 128 / 16) * 2 ** (rung // 128)
    return scores


def padded(scores: Ragged, k: int) -> Tensor:
    return pad(scores.to_padded(-torch.inf), (0, max(0, k - scores.max_length)), value=-torch.inf)


def topk(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, indices = scores.topk(k)
    return values, indices.masked_fill(values.isneginf(), -1)


def pad_then_topk(scores: Ragged, k: int) -> tuple[Tensor, Tensor]:
    real = torch.arange(max(k, scores.max_length), device=scores.device) < scores.lengths[:, None]
    blank = scores.values.new_full(real.shape, -torch.inf)
    return topk(blank.masked_scatter_(real, scores.values), k)


def build(rows: int, lengths: Lengths, k: int, device: torch.device, dtype: torch.dtype) -> Problem:
    scores = untied_scores(lengths.sample(rows), k).to(device, dtype)
    moved = len(scores.values) * dtype.itemsize + rows * k * (dtype.itemsize + 8)
    baselines = {
        "topk, given padded rows": Contender(partial(topk, k=k), lambda x: (padded(x, k),)),
        "pad, then topk": Contender(partial(pad_then_topk, k=k)),
    }
    ours = Contender(partial(kmax_seq_score, k=k))
    return Problem((scores,), ours, baselines, "copy", (moved, 2 * moved))


def case(name: str, rows: int, lengths: Lengths, k: int, quick: bool = False) -> Case:
    return Case(GROUP, f"{rows} x {name}, k {k}", partial(build, rows, lengths, k), quick)


def on_text(lengths: Lengths) -> Iterator[Case]:
    yield case(lengths.name, 256, lengths, 8)


def fixed() -> Iterator[Case]:
    # The reader at batch 32: start words at beam 4, and end words at beam 32.
    yield case(SQUAD_SENTENCE.name, 112, SQUAD_SENTENCE, 4)
    yield case(SQUAD_SENTENCE.name, 1024, SQUAD_SENTENCE, 32, quick=True)
    yield case("50,000 scores", 160, uniform(50_000, 50_000), 5)
    yield case("1,000,000 scores", 1, uniform(10**6, 10**6), 1024, quick=True)


def drawn(draw: Random) -> Iterator[Case]:
    rows, length = sizes_within(draw, 1e7, (1, 5000), (4, 200_000))
    lengths = uniform(length // 4, length)
    yield case(lengths.name, rows, lengths, sizes_within(draw, length, (1, 300))[0])
