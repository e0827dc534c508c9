"""Words and their ids, in the format of the CS224n course's vocab.json."""

import gzip
import json
import unicodedata
from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch

from fastrnn.models.files import InputError, PathLike, blaming, read_json
from fastrnn.models.options import rules_entry, rules_in
from fastrnn.models.output import write_file
from fastrnn.models.tokenizer import Tokenizer

MARKERS = ("<pad>", "<s>", "</s>", "<unk>")
PAD, START, END, UNK = range(4)


class VocabEntry:
    """One language's words. Ids 0 to 3 are `MARKERS`, and an unknown word is `<unk>`."""

    unk_id = UNK

    def __init__(self, word2id: Mapping[str, int] | None = None) -> None:
        self.word2id = dict(word2id or zip(MARKERS, range(4), strict=True))
        self.id2word = {index: word for word, index in self.word2id.items()}
        if [self.word2id.get(marker) for marker in MARKERS] != [PAD, START, END, UNK]:
            raise InputError(f"a vocabulary's ids 0 to 3 must be {', '.join(MARKERS)}")
        for index in range(len(self)):
            if index not in self.id2word:
                raise InputError(f"a vocabulary of {len(self)} words has no word with id {index}")
        # The ids of the words that are not in NFC, by their spelling in it. The lowest id wins.
        self.composed = {
            unicodedata.normalize("NFC", word): index
            for index, word in sorted(self.id2word.items(), reverse=True)
            if not unicodedata.is_normalized("NFC", word)
        }

    @classmethod
    def from_counts(cls, counts: Mapping[str, int], size: int, freq_cutoff: int) -> Self:
        """The `size` commonest words among those seen at least `freq_cutoff` times."""
        words = [w for w, count in counts.items() if count >= freq_cutoff and w not in MARKERS]
        words.sort(key=lambda word: -counts[word])
        return cls({word: index for index, word in enumerate([*MARKERS, *words[:size]])})

    @classmethod
    def from_corpus(cls, corpus: Iterable[Sequence[str]], size: int, freq_cutoff: int = 2) -> Self:
        return cls.from_counts(Counter(w for words in corpus for w in words), size, freq_cutoff)

    def find(self, word: str) -> int | None:
        """The id of `word` as written, or else of one that differs only in how it is composed."""
        if (index := self.word2id.get(word)) is not None:
            return index
        if not isinstance(word, str):
            raise TypeError(f"a token must be a string, got {type(word).__name__}")
        word = unicodedata.normalize("NFC", word)
        return self.word2id.get(word, self.composed.get(word))

    def __getitem__(self, word: str) -> int:
        return UNK if (index := self.find(word)) is None else index

    def __contains__(self, word: object) -> bool:
        return isinstance(word, str) and self.find(word) is not None

    def __len__(self) -> int:
        return len(self.word2id)

    def __repr__(self) -> str:
        return f"VocabEntry({len(self)} words)"

    def words2indices(self, sents: Sequence[Any]) -> list[Any]:
        """The ids of a list of words, or of a list of such lists."""
        return [self[item] if isinstance(item, str) else self.words2indices(item) for item in sents]

    def indices2words(self, word_ids: Iterable[int]) -> list[str]:
        return [self.id2word[index] for index in word_ids]

    def to_input_tensor(self, sents: Sequence[Sequence[str]], device: Any = None) -> torch.Tensor:
        """Padded ids, `[steps, sentences]`."""
        rows = [torch.tensor(ids, dtype=torch.int64) for ids in self.words2indices(sents)]
        return torch.nn.utils.rnn.pad_sequence(rows, padding_value=PAD).to(device)


@dataclass
class Vocab:
    """A translator's source and target vocabularies, and how text becomes their tokens."""

    src: VocabEntry
    tgt: VocabEntry
    tokenizer: Tokenizer = field(default_factory=Tokenizer)

    @classmethod
    def build(
        cls,
        src_sents: Iterable[Sequence[str]],
        tgt_sents: Iterable[Sequence[str]],
        vocab_size: int = 50_000,
        freq_cutoff: int = 2,
    ) -> Self:
        return cls(
            VocabEntry.from_corpus(src_sents, vocab_size, freq_cutoff),
            VocabEntry.from_corpus(tgt_sents, vocab_size, freq_cutoff),
        )

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a vocab.json, plain or gzipped."""
        content = read_json(path)
        with blaming(f"{path} is not a vocabulary"):
            return cls.from_json(content)

    def save(self, path: PathLike) -> None:
        """Write a vocab.json. A file that holds anything but a vocabulary is not replaced."""
        content = json.dumps(self.to_json(), indent=2).encode()
        if Path(path).suffix == ".gz":
            content = gzip.compress(content)
        write_file(Path(path), content, lambda old: Vocab.load(old).to_json() == read_json(old))

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        src, tgt = VocabEntry(content["src_word2id"]), VocabEntry(content["tgt_word2id"])
        subwords = b64decode(content.get("sentencepiece", ""))
        return cls(src, tgt, Tokenizer(subwords, rules_in(content)))

    def to_json(self) -> dict[str, Any]:
        content: dict[str, Any] = {"src_word2id": self.src.word2id, "tgt_word2id": self.tgt.word2id}
        if self.tokenizer.subwords:
            content["sentencepiece"] = b64encode(self.tokenizer.subwords).decode()
            content |= rules_entry(self.tokenizer.text_rules)
        return content
