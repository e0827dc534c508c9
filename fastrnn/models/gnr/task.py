"""Training the reader on questions with answers, and running it over a file's questions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrnn.models.files import InputError, PathLike
from fastrnn.models.gnr.batch import Text, check_text, collate, normalize
from fastrnn.models.gnr.metrics import squad_scores
from fastrnn.models.gnr.model import GNR
from fastrnn.models.gnr.options import Config, Search
from fastrnn.models.gnr.squad import Question, Reference
from fastrnn.models.gnr.text import has_words, split_words
from fastrnn.models.gnr.vectors import read_vectors
from fastrnn.models.trainer import digest
from fastrnn.models.vocab import UNK, VocabEntry

MOST_WORDS = 400_000

_ARTICLES, _STOPS = {"a", "an", "the"}, {".", ",", ";", ":"}


class Example(NamedTuple):
    question: Text
    passage: Text
    gold: tuple[int, int, int]


def build_model(
    questions: Sequence[Question], config: Config, vectors: PathLike | None, language: str
) -> GNR:
    """An untrained reader, with the words of the vectors' file or else those of the questions."""
    texts = [*dict.fromkeys(q.passage for q in questions), *(q.text for q in questions)]
    words = Counter(word for text in texts for word in split_words(text))
    plain: Counter[str] = Counter()
    for word, count in words.items():
        plain[normalize(word)] += count
    if vectors is None:
        return GNR(VocabEntry.from_counts(plain, MOST_WORDS, 2), config, language=language)
    vocab, table = read_vectors(vectors, MOST_WORDS, words | plain)
    return GNR(vocab, config, vectors=table, language=language)


def answerable(questions: Sequence[Question]) -> list[Question]:
    """Those whose question and passage both have a word. One past a limit is refused."""
    for question in questions:
        try:
            check_text("question", question.text)
            check_text("passage", question.passage)
        except InputError as error:
            raise InputError(f"{question.place}: {error}") from None
    return [q for q in questions if has_words(q.text) and has_words(q.passage)]


def require_references(questions: Sequence[Question]) -> None:
    for question in questions:
        if not question.references:
            raise InputError(f"{question.place} has no answers to score against")


def predict(model: GNR, questions: Sequence[Question], search: Search) -> Iterator[tuple[str, str]]:
    """The id and the best answer of each `answerable` question."""
    pairs = model.encode((question.text, question.passage) for question in questions)
    for question, (best,) in zip(questions, model.answer_encoded(pairs, search, 1), strict=True):
        yield question.id, best.text


class Reading:
    """The trainer's task. `left_out` counts the training questions of no use, by their reason."""

    def __init__(
        self, model: GNR, train: Sequence[Question], dev: Sequence[Question], search: Search
    ) -> None:
        require_references(dev)
        self.model, self.dev, self.search = model, dev, search
        self.answerable_dev, usable = answerable(dev), answerable(train)
        self.examples: list[Example] = []
        self.left_out = Counter({"an empty question or passage": len(train) - len(usable)})
        pairs = model.encode((question.text, question.passage) for question in usable)
        for question, (asked, passage) in zip(usable, pairs, strict=True):
            gold = _label(passage, question.references, model.config.max_answer_words)
            if isinstance(gold, str):
                self.left_out[gold] += 1
            else:
                self.examples.append(Example(asked, passage, gold))
        self.lengths = np.array([len(example.passage) for example in self.examples], np.int64)
        self.data = digest(*([q[:-1] for q in questions] for questions in (train, dev)))

    def unknown_share(self) -> float:
        """Of the words in the examples' passages, those that the vocabulary lacks."""
        unknown = sum(int((example.passage.ids == UNK).sum()) for example in self.examples)
        return unknown / max(int(self.lengths.sum()), 1)

    def identity(self) -> dict[str, Any]:
        vectors = self.model.network.vectors.weight
        return {
            **asdict(self.model.config),
            **asdict(self.search),
            "language": self.model.language,
            "vectors": None if vectors.requires_grad else digest(vectors.cpu().numpy()),
            "data": self.data,
        }

    def loss(self, batch: np.ndarray) -> Tensor:
        examples = [self.examples[index] for index in batch]
        inputs = collate([(example.question, example.passage) for example in examples])
        gold = torch.tensor([example.gold for example in examples])
        return self.model(inputs, gold, **asdict(self.search)).sum()

    def validate(self) -> tuple[float, dict[str, float]]:
        scores = squad_scores(self.dev, dict(predict(self.model, self.answerable_dev, self.search)))
        return scores["f1"], {"exact match": scores["exact_match"], "F1": scores["f1"]}


def _label(passage: Text, references: list[Reference], longest: int) -> tuple[int, int, int] | str:
    """The path that most references agree on, or why none of them gives one."""
    found = [_path(passage, reference, longest) for reference in references] or ["no answer"]
    paths = Counter(path for path in found if not isinstance(path, str))
    return paths.most_common(1)[0][0] if paths else found[0]


def _path(passage: Text, reference: Reference, longest: int) -> tuple[int, int, int] | str:
    """The words that a reference touches, less a leading article and closing punctuation."""
    first = int(passage.spans[:, 1].searchsorted(reference.start, "right"))
    last = int(passage.spans[:, 0].searchsorted(reference.start + len(reference.text))) - 1
    if last < first or not reference.text:
        return "no answer"
    first += first < last and passage.string[slice(*passage.spans[first])] in _ARTICLES
    last -= first < last and passage.string[slice(*passage.spans[last])] in _STOPS
    sentence = int(passage.sentences.searchsorted(first, "right")) - 1
    if last >= passage.sentences[sentence + 1]:
        return "an answer that crosses a sentence"
    if last - first >= longest:
        return f"an answer of over {longest} words"
    return sentence, first - int(passage.sentences[sentence]), last - first
