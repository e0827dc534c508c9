"""Words and sentences, as character offsets into the text that they came from."""

import re

import numpy as np
from numpy.typing import NDArray

from fastrnn.models.extras import require
from fastrnn.models.scripts import UNSPACED, pattern

# sentencex takes quadratic time in the brackets and quotes of a text, so it gets this many
# characters at a time.
_WINDOW = 4096
_ODD_SPACE = re.compile(r"[^\S \n]")

_WORD = rf"""
      (?:[A-Za-z]\.){{2,}}                  # U.S.
    | (?<=\w\ ?)['\u2019]s\b                # A possessive.
    | \d+(?:[.,]\d+)+                       # 1,000.5
    | [\w--{UNSPACED}]+
    | \p{{Regional_Indicator}}{{1,2}}       # A flag. Over many, \X takes quadratic time.
    | (?=[^\s\p{{Cf}}\p{{Cc}}])\X           # A symbol, or a letter of a script without spaces.
"""


def word_spans(text: str) -> list[tuple[int, int]]:
    """Each word's first character and the one after its last. Punctuation marks are words."""
    return [match.span() for match in pattern(_WORD).finditer(text)]


def has_words(text: str) -> bool:
    return pattern(_WORD).search(text) is not None


def split_words(text: str) -> list[str]:
    return [text[start:end] for start, end in word_spans(text)]


def sentence_offsets(text: str, word_starts: NDArray[np.int64], language: str) -> NDArray[np.int64]:
    """The number of each sentence's first word, then the number of words. None is empty."""
    boundaries = require("sentencex").get_sentence_boundaries
    # sentencex misreads CRLF, and fails on lone surrogates and on some spaces outside ASCII. What
    # replaces them keeps every offset.
    text = _ODD_SPACE.sub(" ", text.replace("\r\n\r\n", " \n\n ")).encode(errors="replace").decode()
    starts, at = [0], 0
    while at < len(text):
        found = [at + s["start_index"] for s in boundaries(language, text[at : at + _WINDOW])[1:]]
        starts += found
        # The window's last sentence may be cut short, so the next window begins with it.
        again = found and found[-1] > at + _WINDOW // 2 and at + _WINDOW < len(text)
        at = found[-1] if again else at + _WINDOW
    return np.unique(np.searchsorted(word_starts, [*starts, len(text)]))
