"""Training the reader on questions with answers, and running it over a file's questions."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrnn.models.files import InputError, PathLike
from fastrnn.models.flaws import Flaws
from fastrnn.models.gnr.batch import Text, check_text, collate, normalize
from fastrnn.models.gnr.labels import Gold, label
from fastrnn.models.gnr.metrics import squad_scores
from fastrnn.models.gnr.model import GNR, Answer
from fastrnn.models.gnr.options import UNSPACED_ANSWER_WORDS, Config, Search
from fastrnn.models.gnr.squad import Question
from fastrnn.models.gnr.text import has_words, split_words
from fastrnn.models.gnr.vectors import read_vectors
from fastrnn.models.options import TEXT_RULES, rules_entry
from fastrnn.models.scripts import is_unspaced
from fastrnn.models.trainer import digest
from fastrnn.models.vocab import UNK, VocabEntry

MOST_WORDS = 400_000
EMPTY = "the question or its passage is empty"


class Example(NamedTuple):
    question: Text
    passage: Text
    gold: Gold


def build_model(
    questions: Sequence[Question],
    config: Config,
    vectors: PathLike | None,
    language: str,
    flaws: Flaws | None = None,
    text_rules: int = TEXT_RULES,
) -> GNR:
    """An untrained reader, with the words of the vectors' file or else those of the questions."""
    texts = [*dict.fromkeys(q.passage for q in questions), *(q.text for q in questions)]
    words = Counter(word for text in texts for word in split_words(text))
    plain: Counter[str] = Counter()
    for word, count in words.items():
        plain[normalize(word)] += count
    if vectors is None:
        return GNR(VocabEntry.from_counts(plain, MOST_WORDS, 2), config, language=language)
    wanted = {*words, *plain}
    if text_rules > 1:
        wanted |= {unicodedata.normalize("NFD", word) for word in wanted}
    vocab, table = read_vectors(vectors, MOST_WORDS, wanted, flaws)
    return GNR(vocab, config, vectors=table, language=language)


def suit_script(config: Config, questions: Sequence[Question]) -> Config:
    """With room for longer answers, if a passage is in a script without spaces."""
    unspaced = any(map(is_unspaced, {question.passage for question in questions}))
    return replace(config, max_answer_words=UNSPACED_ANSWER_WORDS) if unspaced else config


def why_unanswerable(question: Question) -> str | None:
    """`EMPTY`, or the limit that the question or its passage is past."""
    try:
        check_text("question", question.text)
        check_text("passage", question.passage)
    except InputError as error:
        return str(error)
    return None if has_words(question.text) and has_words(question.passage) else EMPTY


def answerable(questions: Sequence[Question]) -> list[Question]:
    return [question for question in questions if why_unanswerable(question) is None]


def scorable(questions: Sequence[Question], flaws: Flaws) -> list[Question]:
    """Those that have an answer to score against, unlike SQuAD 2.0's unanswerable ones."""
    kept = []
    for question in questions:
        if any(reference.text.strip() for reference in question.references):
            kept.append(question)
        else:
            flaws.add("Questions not scored, for having no answer", question.place)
    if not kept:
        raise InputError(f"{questions[0].place} has no answers to score against, nor has any other")
    return kept


def predict(
    model: GNR, questions: Sequence[Question], search: Search
) -> Iterator[tuple[str, Answer]]:
    """The id and the best answer of each `answerable` question."""
    pairs = model.encode((question.text, question.passage) for question in questions)
    for question, (best,) in zip(questions, model.answer_encoded(pairs, search, 1), strict=True):
        yield question.id, best


class Reading:
    """The trainer's task. `left_out` counts the training questions of no use, by their reason."""

    gains_from_bfloat16 = False  # Its matmuls are small, and casting costs more than they gain.

    def __init__(
        self,
        model: GNR,
        train: Sequence[Question],
        dev: Sequence[Question],
        search: Search,
        flaws: Flaws | None = None,
        text_rules: int = TEXT_RULES,
    ) -> None:
        flaws = flaws or Flaws()
        self.model, self.search, self.text_rules = model, search, text_rules
        self.dev = scorable(dev, flaws)
        self.answerable_dev, usable = answerable(self.dev), []
        for question in self.dev:
            if cause := why_unanswerable(question):
                flaws.add("Validation questions that score 0", f"{question.place}: {cause}")
        if not self.answerable_dev:
            raise InputError(f"no validation question can be answered: {question.place}: {cause}")
        self.examples: list[Example] = []
        self.left_out: Counter[str] = Counter()
        for question in train:
            if (cause := why_unanswerable(question)) is None:
                usable.append(question)
            else:
                state = "an empty" if cause == EMPTY else "too long a"
                self.left_out[f"{state} question or passage"] += 1
        pairs = model.encode((question.text, question.passage) for question in usable)
        for question, (asked, passage) in zip(usable, pairs, strict=True):
            gold = label(question, passage, model.config.max_answer_words, flaws)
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
            **rules_entry(self.text_rules),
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
        found = dict(predict(self.model, self.answerable_dev, self.search))
        scores = squad_scores(self.dev, {name: best.text for name, best in found.items()})
        if not all(math.isfinite(best.probability) for best in found.values()):
            scores = dict.fromkeys(scores, math.nan)  # Such a model answers by accident.
        return scores["f1"], {"exact match": scores["exact_match"], "F1": scores["f1"]}
