"""From text to tensors: word ids, and the features that tell how two texts overlap."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastrnn._validation import move
from fastrnn.models.files import InputError
from fastrnn.models.gnr.indices import Integers
from fastrnn.models.gnr.text import sentence_offsets, word_spans
from fastrnn.models.vocab import UNK, VocabEntry
from fastrnn.ragged import Ragged

MAX_CHARACTERS = {"question": 2_000, "passage": 2_000_000}

_STEM_LETTERS = 5
_PLAIN_MARKS = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_SHAPES, _REPEATS, _MATCHES, _SENTENCE = 7, 4, 5, 2
QUESTION_FEATURES = _SHAPES + _REPEATS + _MATCHES
PASSAGE_FEATURES = QUESTION_FEATURES + _SENTENCE

Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Text:
    """A question or passage of N words in S sentences, with all that depends on it alone."""

    string: str
    spans: Integers  # [N, 2]: each word's first character, and the one after its last.
    sentences: Integers  # [S + 1]: offsets, in words.
    ids: Integers  # [N]
    keys: Integers  # [N, 4]: hashes of the word in lower case, as written, its stem and its bigram.
    weights: Floats  # [N]: what a match tells. Low for common and repeated words.
    features: Floats  # [N, _SHAPES + _REPEATS]

    def __len__(self) -> int:
        return len(self.ids)

    def characters(self, first: int, last: int) -> tuple[int, int]:
        """The slice of `string` that runs from one word through another."""
        return int(self.spans[first, 0]), int(self.spans[last, 1])


class Layout(NamedTuple):
    """A batch's offsets, on the host."""

    questions: Integers  # [B + 1], in words.
    passages: Integers  # [B + 1], in sentences.
    sentences: Integers  # [S + 1], in words.


class Batch(NamedTuple):
    """B questions with their passages."""

    questions: Ragged  # Ids: B rows of words.
    question_features: Tensor  # [question words, QUESTION_FEATURES]
    passages: Ragged  # Ids: B examples of sentences of words.
    passage_features: Tensor  # [passage words, PASSAGE_FEATURES]
    layout: Layout

    @classmethod
    def of(
        cls,
        questions: Ragged,
        question_features: Tensor,
        passages: Ragged,
        passage_features: Tensor,
    ) -> "Batch":
        """From parts that are on the host."""
        layout = Layout(*(rows.offsets.numpy() for rows in (questions, passages, passages.values)))
        return cls(questions, question_features, passages, passage_features, layout)

    def to(self, device: torch.device) -> "Batch":
        """On `device`, without synchronising."""

        def moved(part: Any) -> Any:
            if isinstance(part, Ragged):
                return Ragged(moved(part.values), part.offsets, part.known_max_length)
            return move(part, device) if isinstance(part, Tensor) else part

        return Batch(*map(moved, self))


def check_text(name: str, string: str) -> None:
    if not isinstance(string, str):
        raise TypeError(f"the {name} must be a string, got {type(string).__name__}")
    if len(string) > (limit := MAX_CHARACTERS[name]):
        raise InputError(f"the {name} has {len(string):,} characters; the limit is {limit:,}")


def encode_question(string: str, vocab: VocabEntry) -> Text:
    spans = _spans("question", string)
    return _encode(string, spans, np.array([0, len(spans)]), vocab)


def encode_passage(string: str, vocab: VocabEntry, language: str) -> Text:
    spans = _spans("passage", string)
    return _encode(string, spans, sentence_offsets(string, spans[:, 0], language), vocab)


def collate(pairs: Sequence[tuple[Text, Text]]) -> Batch:
    """The batch of these (question, passage) pairs."""
    questions, passages = (_Joined(texts) for texts in zip(*pairs, strict=True))
    sentence_counts = [len(passage.sentences) - 1 for _, passage in pairs]
    sentence_lengths = np.concatenate([np.diff(passage.sentences) for _, passage in pairs])
    matches = passages.matches(questions)
    overlap = _sentence_overlap(matches[:, -1], sentence_lengths, sentence_counts)
    sentences = Ragged.from_lengths(passages.ids, torch.from_numpy(sentence_lengths))
    return Batch.of(
        Ragged.from_lengths(questions.ids, questions.lengths),
        torch.from_numpy(np.hstack([questions.features, questions.matches(passages)])),
        Ragged.from_lengths(sentences, sentence_counts),
        torch.from_numpy(np.hstack([passages.features, matches, overlap])),
    )


class _Joined:
    """Texts end to end. A key also holds its text's number, so that it matches in no other pair."""

    def __init__(self, texts: Sequence[Text]) -> None:
        self.lengths = [len(text) for text in texts]
        self.ids = torch.from_numpy(np.concatenate([text.ids for text in texts]))
        self.weights = np.concatenate([text.weights for text in texts])
        self.features = np.concatenate([text.features for text in texts])
        self.keys = np.concatenate([text.keys + (i << 32) for i, text in enumerate(texts)]).T
        self.sorted_keys = np.sort(self.keys)

    def matches(self, other: "_Joined") -> Floats:
        """[words, _MATCHES]: whether each key is in the other text, then a weighted stem match."""
        found = [
            known.take(known.searchsorted(keys), mode="clip") == keys
            for keys, known in zip(self.keys, other.sorted_keys, strict=True)
        ]
        return np.stack([*found, found[2] * self.weights], 1, dtype=np.float32)


def _sentence_overlap(matches: Floats, lengths: Integers, counts: list[int]) -> Floats:
    """[words, _SENTENCE]: the matches in a word's sentence, alone and over the passage's most."""
    totals = np.add.reduceat(matches, lengths.cumsum() - lengths)
    best = np.maximum.reduceat(totals, np.cumsum(counts) - counts).repeat(counts)
    return np.stack([np.log1p(totals), totals / (best + 0.1)], 1).repeat(lengths, 0)


def _spans(name: str, string: str) -> Integers:
    check_text(name, string)
    if not (spans := word_spans(string)):
        raise InputError(f"the {name} is empty")
    return np.array(spans)


def _encode(string: str, spans: Integers, sentences: Integers, vocab: VocabEntry) -> Text:
    words = [string[start:end] for start, end in spans.tolist()]
    known = vocab.word2id.get
    ids = np.array([known(word) or _other_spelling(word, vocab) for word in words])
    described = np.array([_describe(word) for word in words])
    lower, shapes = described[:, 0], described[:, 3:]
    bigram = (np.append(0, lower[:-1]) * 1_000_003 + lower) % 2**32

    _, kind, counts = np.unique(lower, return_inverse=True, return_counts=True)
    counts, is_word = counts[kind], shapes[:, 0]
    # Vocabularies list the commonest words first.
    rarity = np.where(ids == UNK, 1, np.log(ids.clip(1)) / math.log(100_000))
    weights = is_word * rarity**2 / np.sqrt(counts)
    repeats = [is_word * (counts > 1), np.log(counts.clip(max=20)) / 2, rarity, ids == UNK]
    features = np.column_stack([shapes, *repeats]).astype(np.float32)
    keys = np.column_stack([described[:, :3], bigram])
    return Text(string, spans, sentences, ids, keys, 2 * weights.astype(np.float32), features)


def _other_spelling(word: str, vocab: VocabEntry) -> int:
    plain = normalize(word)
    return vocab.word2id.get(plain) or vocab.find(word) or vocab[plain]


def normalize(word: str) -> str:
    """The spelling under which a word is looked up when it is not known as written."""
    return unicodedata.normalize("NFC", word).lower().translate(_PLAIN_MARKS)


@lru_cache(maxsize=2**17)
def _describe(word: str) -> tuple[int, ...]:
    """Three hashes, then _SHAPES flags."""
    lower = normalize(word)
    forms = (lower, word, lower.removesuffix("s")[:_STEM_LETTERS] if word.isalpha() else lower)
    return (
        *(crc32(form.encode(errors="replace")) for form in forms),
        word[0].isalnum(),
        word[0].isupper(),
        word.isupper(),
        any(map(str.isdigit, word)),
        len(word) == 4 and word.isdecimal() and 1000 <= int(word) < 2100,
        lower.endswith("s"),
        lower.endswith(("ed", "ing")),
    )
