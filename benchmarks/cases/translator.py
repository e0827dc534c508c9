"""The whole translator against the course's way of writing it, with random weights and no dropout.

Random weights never end a sentence, so both searches keep a full beam for the same number of steps.
`python -m benchmarks.translate` times a trained model, whose searches stop by their own rules.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks.cases import Case, Contender, Problem
from benchmarks.course_nmt import CourseNMT, Sentences
from benchmarks.lengths import TED, Lengths
from benchmarks.onednn import also_on_onednn
from fastrnn import Ragged
from fastrnn.models import NMT, Vocab, VocabEntry
from fastrnn.models.vocab import MARKERS

SIZE, BATCH, WIDTH = 256, 32, 5
MULTI30K_WORDS, COURSE_WORDS = (7859, 5921), (50_004, 50_002)
LONGEST = 100  # The course's logits for longer lines could exhaust memory.


def _models(words: tuple[int, int], device: Any, dtype: Any) -> tuple[NMT, CourseNMT]:
    source, target = (
        VocabEntry({word: i for i, word in enumerate([*MARKERS, *map(str, range(4, count))])})
        for count in words
    )
    model = NMT(SIZE, SIZE, Vocab(source, target), dropout_rate=0.0)
    for parameter in model.parameters():
        torch.nn.init.uniform_(parameter, -0.1, 0.1)
    return model.to(device, dtype), CourseNMT(model)


def _sentences(lengths: Lengths, count: int, words: int) -> list[list[str]]:
    """Longest first."""
    sizes = sorted(lengths.sample(count).clamp(max=LONGEST).tolist(), reverse=True)
    return [list(map(str, torch.randint(4, words, (size,)).tolist())) for size in sizes]


def _flops(source: Sentences, steps: int, words: int) -> float:
    """Operations in the weights' matmuls, for the sources and this many decoded tokens."""
    return 2.0 * SIZE * (20 * SIZE * sum(map(len, source)) + (13 * SIZE + words) * steps)


def training(method: str, lengths: Lengths, words: tuple[int, int], quick: bool = False) -> Case:
    """`method` is "forward", which starts from words, or "loss", which starts from ids."""

    def build(device: torch.device, dtype: torch.dtype) -> Problem:
        model, course = _models(words, device, dtype)
        source = _sentences(lengths, BATCH, words[0])
        target = [["<s>", *sentence, "</s>"] for sentence in _sentences(lengths, BATCH, words[1])]
        sizes = [[len(sentence) for sentence in side] for side in (source, target)]
        padded = course.padded(source, model.vocab.src), course.padded(target, model.vocab.tgt)
        rows = [Ragged.from_padded(ids.T, size) for ids, size in zip(padded, sizes, strict=True)]
        calls = {
            "forward": (
                lambda: -model(source, target).sum(),
                lambda: -course(source, target).sum(),
            ),
            "loss": (
                lambda: model.loss(rows[0], rows[1]),
                lambda: -course.likelihoods(*padded, sizes[0]).sum(),
            ),
        }
        ours, theirs = (
            Contender(call, lambda _: (), parameters=list(owner.parameters()))
            for call, owner in zip(calls[method], (model, course), strict=True)
        )
        work = _flops(source, sum(sizes[1]) - BATCH, words[1])
        steps = max(sizes[1]) - 1 if method == "loss" else 0
        baselines = also_on_onednn({"course": theirs}, device, dtype)
        return Problem(
            padded[:1], ours, baselines, "matrix", (work, 3 * work), steps, compiles=False
        )

    return Case("Translator", f"{method}, {lengths.name}, V {words[1]}, B{BATCH}", build, quick)


def search(count: int, lengths: Lengths, words: tuple[int, int], quick: bool = False) -> Case:
    steps = min(int(lengths.population.median()), LONGEST) + 3

    def build(device: torch.device, dtype: torch.dtype) -> Problem:
        model, course = _models(words, device, dtype)
        # The words' scores are spread beyond rounding, and no marker is ever among the best.
        model.target_vocab_projection.weight.data.mul_(10)[:3] = 0
        course.load_state_dict(model.state_dict())
        source = _sentences(lengths, count, words[0])

        def best_scores(found: Any) -> Tensor:
            return torch.tensor([hypotheses[0].score for hypotheses in found])

        ours, theirs = (
            Contender(call, lambda _: (), best_scores)
            for call in (
                lambda: model.translate(source, WIDTH, steps, length_penalty=0.0),
                lambda: [course.beam_search(sentence, WIDTH, steps) for sentence in source],
            )
        )
        work = _flops(source, count * (1 + WIDTH * (steps - 1)), words[1])
        ids = course.padded(source, model.vocab.src)
        baselines = also_on_onednn({"course": theirs}, device, dtype)
        return Problem((ids,), ours, baselines, "matrix", (work,), compiles=False)

    name = f"{count} x {lengths.name}, V {words[1]}, width {WIDTH}, {steps} steps"
    return Case("Translator's search", name, build, quick)


def on_text(lengths: Lengths) -> Iterator[Case]:
    """Sentences, but not passages."""
    if lengths.population.median() < 50:
        yield training("forward", lengths, MULTI30K_WORDS)
        yield training("loss", lengths, MULTI30K_WORDS, quick=True)
        yield search(64, lengths, MULTI30K_WORDS)
        yield search(1, lengths, MULTI30K_WORDS, quick=True)


def fixed() -> Iterator[Case]:
    yield training("loss", TED, COURSE_WORDS)
    yield search(8, TED, COURSE_WORDS)
