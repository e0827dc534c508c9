"""masked_softmax against filling the padding and calling torch.softmax.

The baselines get their mask ready-made, and need not cope with empty rows or NaN in padding.
"""

from collections.abc import Iterator
from random import Random

import torch
from torch import Tensor

from benchmarks.cases import Case, Contender, Problem, sizes_within
from benchmarks.lengths import SQUAD_QUESTION, Lengths, uniform
from fastrnn import masked_softmax

GROUP = "Softmax"


def padding_of(lengths: Tensor) -> Tensor:
    return torch.arange(int(lengths.max()), device=lengths.device) >= lengths[:, None]


def additive(padding: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(padding, dtype=dtype).masked_fill(padding, -torch.inf)


def case(distribution: Lengths, batch: int, queries: int, quick: bool = False) -> Case:
    def build(device: torch.device, dtype: torch.dtype) -> Problem:
        lengths = distribution.sample(batch).to(device)
        padding = padding_of(lengths)[:, None]
        bias = additive(padding, dtype)
        scores = torch.randn(batch, queries, padding.shape[-1], device=device, dtype=dtype)
        real, written = int(lengths.sum()) * queries * dtype.itemsize, scores.nbytes
        return Problem(
            inputs=(scores,),
            ours=Contender(lambda x: masked_softmax(x, lengths=lengths)),
            baselines={
                "masked_fill": Contender(lambda x: x.masked_fill(padding, -torch.inf).softmax(-1)),
                "additive": Contender(lambda x: (x + bias).softmax(-1)),
            },
            bound="copy",
            work=(real + written, 3 * real + 2 * written),
        )

    return Case(GROUP, f"{distribution.name}, {batch} x {queries} rows", build, quick)


def on_text(lengths: Lengths) -> Iterator[Case]:
    yield case(lengths, 160, 1)


def fixed() -> Iterator[Case]:
    yield case(SQUAD_QUESTION, 32, 300, quick=True)
    yield case(uniform(128, 512), 16, 1024)
    yield case(uniform(30_000, 50_000), 32, 1)


def drawn(draw: Random) -> Iterator[Case]:
    batch, queries, width = sizes_within(draw, 2e7, (1, 300), (1, 300), (4, 20_000))
    yield case(uniform(width // 4, width), batch, queries)
