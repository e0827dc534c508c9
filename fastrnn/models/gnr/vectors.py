"""Reading word vectors in the text format of GloVe, word2vec and fastText."""

import re
from collections import Counter
from collections.abc import Container, Iterator
from itertools import chain, islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastrnn.models.files import InputError, Line, PathLike, line_blocks, open_bytes
from fastrnn.models.flaws import Flaws
from fastrnn.models.vocab import MARKERS, VocabEntry

# Not str.split, since some files have words made of other kinds of space.
_FIELD = re.compile(r"[^ \t]+")
# The first lines give the width, and a file with no vector among them is not read further.
_FIRST_LINES = 1000
# word2vec's header and a word, and then bytes that spell no number.
_BINARY = re.compile(rb"\d+ \d+\n[^ \n]+ [\t-~]{0,31}[^\t-~]")

type Rows = dict[str, NDArray[np.float32]]


def read_vectors(
    path: PathLike, most: int, wanted: Container[str] = (), flaws: Flaws | None = None
) -> tuple[VocabEntry, Tensor]:
    """The first `most` words of a file and any later ones in `wanted`, with their vectors.

    The vectors are centred and scaled to unit variance, so that one learning rate suits any file.
    Those of the markers, `<unk>` among them, are zero. A repeated word keeps its first vector.
    A line that is not a word and a vector is skipped, and counted in `flaws`.
    """
    with open_bytes(path) as stream:
        head = stream.peek(4096)  # type: ignore[attr-defined]
        try:
            lines = chain.from_iterable(line_blocks(stream, path))
            rows = _rows(lines, path, most, wanted, flaws or Flaws())
        except InputError:
            if not _BINARY.match(head):
                raise
            raise InputError(
                f"{path} is in word2vec's binary format; convert it to text, as gensim's "
                "save_word2vec_format(binary=False) does"
            ) from None
    vectors = torch.from_numpy(np.stack(list(rows.values())))
    vectors -= vectors.mean(0)
    vectors /= vectors.std(correction=0).clamp(min=1e-12)
    vocab = VocabEntry({word: index for index, word in enumerate([*MARKERS, *rows])})
    return vocab, torch.cat([torch.zeros(len(MARKERS), vectors.shape[1]), vectors])


def _rows(
    lines: Iterator[Line], path: PathLike, most: int, wanted: Container[str], flaws: Flaws
) -> Rows:
    numbered = (
        (n, x) for n, x in enumerate(lines, 1) if isinstance(x, InputError) or x.strip(" \t")
    )
    first = list(islice(numbered, _FIRST_LINES))
    match [_FIELD.findall(line) for _, line in first if isinstance(line, str)]:
        case [[count, size], *_] if count.isdecimal() and size.isdecimal() and len(size) < 9:
            width, first = int(size), first[1:]  # word2vec's header.
        case sample:
            widths = Counter(len(fields) - 1 for fields in sample if _is_entry(fields))
            width = max(widths, key=lambda width: (widths[width], width), default=1)
    rows: Rows = {}
    cause = ""
    for seen, (number, line) in enumerate(chain(first, numbered)):
        if not rows and seen == _FIRST_LINES:
            break
        try:
            if isinstance(line, InputError):
                raise line
            word = next(_FIELD.finditer(line))[0]
            if len(rows) < most or word in wanted:
                vector = _numbers(_FIELD.findall(line)[1:], width, f"{path}, line {number}")
                if word not in MARKERS:
                    rows.setdefault(word, vector)
        except InputError as error:
            flaws.add("Lines of vectors skipped", error)
            cause = cause or f": {error}"
    if not rows:
        raise InputError(f"{path} holds no word vectors{cause}")
    return rows


def _is_entry(fields: list[str]) -> bool:
    """Whether a number follows the first word, unlike in a title or after a word with a space."""
    return len(fields) > 1 and re.match(r"[-+.]*\d", fields[1]) is not None


def _numbers(fields: list[str], width: int, place: str) -> NDArray[np.float32]:
    if len(fields) != width or not fields:
        raise InputError(f"{place}: expected a word and {width} numbers, got {len(fields)}")
    try:
        with np.errstate(over="ignore"):
            vector = np.array(fields, dtype=np.float32)
    except ValueError as error:
        raise InputError(f"{place}: {str(error)[:100]}") from None
    if not np.isfinite(vector).all():
        raise InputError(f"{place}: the vector holds a number that is not finite")
    return vector
