"""The Globally Normalized Reader, from strings to answers."""

import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import lru_cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fastrnn.models.checkpoint import Saveable
from fastrnn.models.files import InputError
from fastrnn.models.gnr.batch import Batch, Text, collate, encode_passage, encode_question
from fastrnn.models.gnr.network import Network
from fastrnn.models.gnr.options import Config, Search
from fastrnn.models.gnr.search import Paths, Step, beam_loss
from fastrnn.models.vocab import VocabEntry

# Questions are answered in batches of about this many words, those of candidate spans included.
_BATCH_WORDS = 2**15
# Of passages with more characters than this, only the latest is kept for further questions.
_LONG_PASSAGE = 2**16


class Answer(NamedTuple):
    """`text` is `passage[start:end]`. `probability` is its share among the paths on the beam."""

    text: str
    start: int
    end: int
    probability: float


class Explanation(NamedTuple):
    """What each step of a search kept, best first."""

    sentences: list[Answer]
    starts: list[Answer]  # Single words.
    answers: list[Answer]


class GNR(Saveable):
    """Finds an answer in a passage by a beam search: a sentence, a start word and an end word.

    Args:
        vocab: the words, commonest first. One that is not known as written is tried in lower case.
        config: sizes and dropout.
        vectors: `[len(vocab), width]`, which stay frozen. Without them embeddings are learned.
        language: the code of the language whose rules split sentences.
    """

    kind = "gnr"

    def __init__(
        self,
        vocab: VocabEntry,
        config: Config | None = None,
        *,
        vectors: Tensor | None = None,
        language: str = "en",
    ) -> None:
        super().__init__()
        # For a code that it does not know, the sentence splitter silently takes English rules.
        if not re.fullmatch("[a-z]{2,3}", language):
            raise InputError(f"language must be a code such as en, de or zh, got {language!r}")
        self.vocab, self.config, self.language = vocab, config or Config(), language
        if vectors is not None:
            if vectors.dim() != 2 or len(vectors) != len(vocab):
                raise ValueError(
                    f"vectors must have shape [{len(vocab)}, *], got {list(vectors.shape)}"
                )
            self.config = replace(self.config, embed_size=vectors.shape[1])
        self.network = Network(len(vocab), self.config)
        if vectors is not None:
            self.network.vectors.weight.requires_grad_(False).copy_(vectors.detach())

    @property
    def device(self) -> torch.device:
        return self.network.pool.device

    def describe(self) -> dict[str, Any]:
        return {
            "config": asdict(self.config),
            "language": self.language,
            "frozen_vectors": not self.network.vectors.weight.requires_grad,
            "words": self.vocab.indices2words(range(len(self.vocab))),
        }

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> Self:
        vocab = VocabEntry({word: index for index, word in enumerate(description["words"])})
        model = cls(vocab, Config(**description["config"]), language=str(description["language"]))
        model.network.vectors.requires_grad_(not description["frozen_vectors"])
        return model

    def forward(
        self, batch: Batch, gold: Tensor, beam_size: int = 32, *, prune: bool = True
    ) -> Tensor:
        """Each example's loss over the beam.

        `gold` is `[examples, 3]`: a sentence, a start in it, and an end counted from the start.
        """
        steps = self.network(batch.to(self.device), Search(beam_size, prune))
        return beam_loss(steps, gold).to(self.network.pool.dtype)

    def answer(
        self, question: str, passage: str, beam_size: int = 32, *, prune: bool = True
    ) -> list[Answer]:
        """The answers on the beam, best first.

        Raises:
            InputError: if the question or the passage is empty or past its limit.
        """
        return self.answer_all([(question, passage)], beam_size, prune=prune)[0]

    def answer_all(
        self,
        pairs: Iterable[tuple[str, str]],
        beam_size: int = 32,
        *,
        prune: bool = True,
        n_best: int | None = None,
    ) -> list[list[Answer]]:
        """`answer` for each (question, passage), in batches. `n_best` cuts each list short."""
        if n_best is not None and n_best < 1:
            raise ValueError(f"n_best must be at least 1, got {n_best}")
        return list(self.answer_encoded(self.encode(pairs), Search(beam_size, prune), n_best))

    def explain(
        self, question: str, passage: str, beam_size: int = 32, *, prune: bool = True
    ) -> Explanation:
        pairs = list(self.encode([(question, passage)]))
        steps = self._search(pairs, Search(beam_size, prune))
        return Explanation(*(_ranked(step.paths(), pairs, None)[0] for step in steps))

    def encode(self, pairs: Iterable[tuple[str, str]]) -> Iterator[tuple[Text, Text]]:
        """Each (question, passage) as words and features. A recent passage is split only once."""

        def split(string: str) -> Text:
            return encode_passage(string, self.vocab, self.language)

        short, long = lru_cache(maxsize=16)(split), lru_cache(maxsize=1)(split)
        for asked, read in pairs:
            passage_of = long if len(read) > _LONG_PASSAGE else short
            yield encode_question(asked, self.vocab), passage_of(read)

    def answer_encoded(
        self, pairs: Iterable[tuple[Text, Text]], search: Search, n_best: int | None
    ) -> Iterator[list[Answer]]:
        for batch in self._batches(pairs, search):
            yield from _ranked(self._search(batch, search)[-1].paths(), batch, n_best)

    def _batches(
        self, pairs: Iterable[tuple[Text, Text]], search: Search
    ) -> Iterator[list[tuple[Text, Text]]]:
        starts = search.beam_size if search.prune else search.beam_size**2
        batch, words = [], 0
        for question, passage in pairs:
            batch.append((question, passage))
            words += len(question) + len(passage)
            words += min(starts, len(passage)) * self.config.max_answer_words
            if words >= _BATCH_WORDS:
                yield batch
                batch, words = [], 0
        if batch:
            yield batch

    @torch.inference_mode()
    def _search(self, pairs: list[tuple[Text, Text]], search: Search) -> list[Step]:
        with ExitStack() as stack:
            if self.network.training:
                stack.callback(self.network.eval().train)
            return self.network(collate(pairs).to(self.device), search)


def _ranked(paths: Paths, pairs: list[tuple[Text, Text]], most: int | None) -> list[list[Answer]]:
    """Each example's best paths, as pieces of its passage."""
    example, positions, score = paths
    counts = example.bincount(minlength=len(pairs)).tolist()
    results = []
    for (_, passage), places, scores in zip(
        pairs, positions.split(counts), score.double().split(counts), strict=True
    ):
        best = scores.argsort(descending=True, stable=True)[:most]
        found = zip(places[best].tolist(), scores.softmax(0)[best].tolist(), strict=True)
        results.append([_piece(passage, *path) for path in found])
    return results


def _piece(passage: Text, path: list[int], probability: float) -> Answer:
    sentence, *steps = path
    first, after = passage.sentences[sentence : sentence + 2]
    words = (first + steps[0], first + sum(steps)) if steps else (first, after - 1)
    start, end = passage.characters(*words)
    return Answer(passage.string[start:end], start, end, probability)
