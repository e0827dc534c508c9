"""From a translator's text to its tokens, and back."""

import io
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, Self

from fastrnn.models.extras import require
from fastrnn.models.files import InputError
from fastrnn.models.options import TEXT_RULES

_MOST_LINES_LEARNT = 2_000_000
# SentencePiece learns nothing from a line of over 4,192 bytes, so it gets lines in parts.
_PART_CHARACTERS = 1_000
# White space that is layout. No-break, thin and ideographic spaces are spelling, and are kept.
_LAYOUT = re.compile(r"[ \t-\r\x1c-\x1f\x85\u2028\u2029]+")
# SentencePiece writes a space as this mark. Where text has the mark, a character of _LAYOUT, which
# cannot be there, stands in for it.
_SPACE_MARK, _STAND_IN = "\u2581", "\x1f"
_LIKE_A_MARKER = re.compile(r"</?[a-z]+>")


class Tokenizer:
    """Splits at white space, or into the pieces of a serialised SentencePiece model.

    `join(split(text))` is `text` with single spaces, except for subwords of `text_rules` 1.
    """

    def __init__(self, subwords: bytes = b"", text_rules: int = TEXT_RULES) -> None:
        self.subwords, self.text_rules = subwords, text_rules
        self._exact = bool(subwords) and text_rules > 1
        self._pieces: Any = None
        if subwords:
            self._pieces = require("sentencepiece").SentencePieceProcessor(model_proto=subwords)

    @classmethod
    def learn(cls, lines: Sequence[str], size: int, text_rules: int = TEXT_RULES) -> Self:
        """At most `size` subwords, by byte-pair encoding. The same lines give the same ones."""
        model, exact = io.BytesIO(), text_rules > 1
        sample = (_prepared(x, exact) for x in lines[:: math.ceil(len(lines) / _MOST_LINES_LEARNT)])
        try:
            require("sentencepiece").SentencePieceTrainer.train(
                sentence_iterator=(part for x in sample for part in _parts(x)) if exact else sample,
                model_writer=model,
                model_type="bpe",
                vocab_size=size,
                hard_vocab_limit=False,
                character_coverage=1.0,
                minloglevel=2,
                **({"normalization_rule_name": "identity"} if exact else {}),
            )
        except RuntimeError as error:
            # Its own advice names options that mean something else here, or nothing.
            cause = re.sub("Increase vocab_size.*", "Ask for more.", str(error).rpartition("] ")[2])
            raise InputError(
                f"SentencePiece cannot learn {size} subwords: {cause.strip() or error}"
            ) from None
        return cls(model.getvalue(), text_rules)

    def split(self, text: str) -> list[str]:
        if not self.subwords:
            return text.split()
        pieces = self._pieces.encode(_prepared(text, self._exact), out_type=str)
        if self._exact and "<" in text:  # A run of unseen characters is one piece, such as <s>.
            return [x for p in pieces for x in (p if _LIKE_A_MARKER.fullmatch(p) else [p])]
        return pieces

    def split_source(self, text: str) -> list[str]:
        """As `split`, but a word has the same subwords whether or not its accents are composed."""
        return self.split(unicodedata.normalize("NFC", text) if self._exact else text)

    def join(self, tokens: Sequence[str]) -> str:
        text = self._pieces.decode(list(tokens)) if self.subwords else " ".join(tokens)
        if not self._exact:
            return " ".join(text.split())
        return _single_spaced(text.replace(_SPACE_MARK, " ").replace(_STAND_IN, _SPACE_MARK))


def _single_spaced(text: str) -> str:
    return _LAYOUT.sub(" ", text).strip()


def _prepared(text: str, exact: bool) -> str:
    return _single_spaced(text).replace(_SPACE_MARK, _STAND_IN) if exact else " ".join(text.split())


def _parts(line: str) -> list[str]:
    return [line[at : at + _PART_CHARACTERS] for at in range(0, len(line), _PART_CHARACTERS)]
