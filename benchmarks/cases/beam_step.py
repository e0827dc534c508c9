"""beam_step against `log_softmax` and `topk`, which leave the bookkeeping undone."""

from collections.abc import Iterator
from random import Random

import torch
from torch import Tensor

from benchmarks.cases import Case, Contender, Problem, sizes_within
from fastrnn import Beams, beam_step


def stock(logits: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    totals = logits.log_softmax(2, dtype=torch.float32) + scores[..., None]
    best, places = totals.flatten(1).topk(scores.shape[1])
    return best, places % logits.shape[2], places // logits.shape[2]


def case(batch: int, width: int, words: int, quick: bool = False) -> Case:
    def build(device: torch.device, dtype: torch.dtype) -> Problem:
        logits = 3 * torch.randn(batch, width, words, device=device, dtype=dtype)
        logits[..., 0] = -20  # Nothing ends, so that both sides keep the same hypotheses.
        scores = -torch.rand(batch, width, device=device).sort()[0]
        beams = Beams.start(batch, width, end=0, max_length=70, device=device)
        beams = beams._replace(scores=scores)
        # Only the scores are compared, since `topk` breaks ties at will.
        ours = Contender(lambda x: beam_step(x, beams), finish=lambda found: found[0])
        baseline = Contender(lambda x: stock(x, scores), finish=lambda found: found[0])
        return Problem((logits,), ours, {"log_softmax, topk": baseline}, "copy", (logits.nbytes,))

    return Case("Beam step", f"B{batch}, width {width}, V {words}", build, quick)


def fixed() -> Iterator[Case]:
    yield case(1, 5, 5921)
    yield case(64, 5, 5921, quick=True)
    yield case(16, 5, 50_002)
    yield case(1, 4, 150_000)
    yield case(256, 1, 32_000)
    yield case(8, 100, 1000)
    yield case(128, 10, 30)


def drawn(draw: Random) -> Iterator[Case]:
    batch, width, words = sizes_within(draw, 1e7, (1, 200), (1, 20), (40, 100_000))
    yield case(batch, width, words)
