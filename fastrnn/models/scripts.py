"""Scripts that put no spaces between words, in which a character stands for a word."""

from functools import cache
from typing import Any

from fastrnn.models.extras import require

# Chinese, Japanese, and Thai with its neighbours. Stored readers split their words by this class.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}]"
# Scores take Tibetan by characters too, since a mark, not a space, ends its syllables.
BY_CHARACTER = rf"[{UNSPACED}\p{{Tibetan}}]"


@cache
def pattern(expression: str) -> Any:
    regex = require("regex")
    return regex.compile(expression, regex.VERSION1 | regex.VERBOSE)


def count(expression: str, text: str) -> int:
    return sum(1 for _ in pattern(expression).finditer(text))


def is_unspaced(text: str) -> bool:
    """Whether the characters of such scripts outnumber the words of all others."""
    characters = 0 if text.isascii() else count(BY_CHARACTER, text)
    return characters > 0 and characters > count(rf"[\p{{L}}--{BY_CHARACTER}]+", text)
