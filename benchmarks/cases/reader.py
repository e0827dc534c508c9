"""The whole reader against the same model in stock PyTorch.

Inference is the search for answers, and training is the loss with all its gradients, each at its
default beam. Dropout is off, so that results can be compared. Both sides start from word ids.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.cases import Case, Contender, Problem
from benchmarks.lengths import SENTENCES_PER_PASSAGE, SQUAD_QUESTION, SQUAD_SENTENCE
from benchmarks.onednn import also_on_onednn
from benchmarks.stock_reader import StockReader, padded
from fastrnn import Ragged
from fastrnn.models.gnr.batch import PASSAGE_FEATURES, QUESTION_FEATURES, Batch
from fastrnn.models.gnr.network import Network
from fastrnn.models.gnr.options import SETTINGS, TRAINING_SEARCH, Config, Search
from fastrnn.models.gnr.search import Paths, beam_loss

WORDS = 20_000
SHAPES = {
    "default": Config(),
    "authors'": Config(300, 200, 200, question_layers=3, passage_layers=3),
}
BASELINES = {
    "nn.LSTM padded": (False, False),
    "nn.LSTM padded, spans packed": (False, True),
    "nn.LSTM packed": (True, True),
}


def random_batch(size: int, sorted_by_length: bool) -> Batch:
    """Sorted, it is the middle one of a bucket of batches, which leaves almost no padding."""
    counts = SENTENCES_PER_PASSAGE.sample(size * (SETTINGS.bucket if sorted_by_length else 1))
    passages = sorted((SQUAD_SENTENCE.sample(count) for count in counts.tolist()), key=torch.sum)
    passages = passages[(len(passages) - size) // 2 :][:size]
    sentences, questions = (
        Ragged.from_lengths(torch.randint(WORDS, (int(lengths.sum()),)), lengths)
        for lengths in (torch.cat(passages), SQUAD_QUESTION.sample(size))
    )
    return Batch.of(
        questions,
        torch.rand(len(questions.values), QUESTION_FEATURES),
        Ragged.from_lengths(sentences, [len(passage) for passage in passages]),
        torch.rand(len(sentences.values), PASSAGE_FEATURES),
    )


def fused(network: Network, batch: Batch, width: int, gold: Tensor | None) -> tuple[Any, Any]:
    steps = network(batch, Search(width))
    if gold is not None:
        return beam_loss(steps, gold).to(network.pool.dtype), None
    ends = steps[-1].choice
    top = np.maximum.reduceat(ends.totals, ends.examples[:-1])
    return None, torch.from_numpy(top).to(network.pool)


def runners_up(paths: Paths) -> Tensor:
    """Each example's second path: gold that stays on the beam, so that every step trains."""
    own = paths.example == paths.example.unique()[:, None]
    return paths.positions[paths.score.where(own, -torch.inf).topk(2).indices[:, 1]]


def operations(network: Network, batch: Batch) -> float:
    """Of the encoders' LSTMs, which are most of the work."""
    stacks = (network.question_encoder, network.passage_encoder)
    sizes = [sum(weight.numel() for weight in stack.parameters()) for stack in stacks]
    return 2.0 * (sizes[0] * len(batch.question_features) + sizes[1] * len(batch.passage_features))


def build(
    config: Config, size: int, sorted_by_length: bool, device: torch.device, dtype: torch.dtype
) -> Problem:
    network = Network(WORDS, replace(config, dropout=0.0))
    network.vectors.requires_grad_(False)
    with torch.no_grad():
        network.scorers.weight *= 30  # As in a trained model, a few paths stand far ahead.
        batch = random_batch(size, sorted_by_length)
        gold = runners_up(network(batch, TRAINING_SEARCH)[-1].paths()).to(device)
    network.to(device, dtype)
    batch = Batch(*(part.to(dtype) if isinstance(part, Tensor) else part for part in batch))  # type: ignore[arg-type]

    def contender(model: nn.Module, search: Callable[..., Any], **options: Any) -> Contender:
        def call(inputs: Any) -> Any:
            if not torch.is_grad_enabled():
                return search(inputs, Search().beam_size, None)
            return search(inputs, TRAINING_SEARCH.beam_size, gold)[0]

        weights = [weight for weight in model.parameters() if weight.requires_grad]
        return Contender(call, parameters=weights, **options)

    stock = {name: StockReader(network, *packing) for name, packing in BASELINES.items()}
    forms = {name: contender(m, m, prepare=lambda b: [padded(b)]) for name, m in stock.items()}
    baselines = also_on_onednn(forms, device, dtype)
    work = operations(network, batch)
    ours = contender(network, partial(fused, network))
    traits: dict[str, Any] = {"compiles": False, "drifts": True, "tf32": True}
    return Problem((batch.to(device),), ours, baselines, "matrix", (work, 3 * work), **traits)


def case(shape: str, size: int, sorted_by_length: bool = False, quick: bool = False) -> Case:
    name = f"{shape} sizes, B{size}{', sorted by length' * sorted_by_length}"
    return Case("Reader", name, partial(build, SHAPES[shape], size, sorted_by_length), quick)


def fixed() -> Iterator[Case]:
    yield case("default", 32)
    yield case("default", 32, sorted_by_length=True)
    yield case("default", 8, quick=True)
    yield case("default", 1)
    yield case("authors'", 8)
