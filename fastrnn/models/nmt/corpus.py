"""Parallel corpora: from pairs of files to batches of ids."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch

from fastrnn._validation import move
from fastrnn.models.files import InputError, Line, PathLike, scan_lines
from fastrnn.models.flaws import Flaws
from fastrnn.models.tokenizer import Tokenizer
from fastrnn.models.vocab import END, START, UNK, Vocab
from fastrnn.ragged import Ragged

TokenPair = tuple[Sequence[str], Sequence[str]]

# With more unreadable lines than this share, a file is in another encoding rather than flawed.
_MOST_UNREADABLE = 0.1


class Pair(NamedTuple):
    line: int
    source: str
    target: str


class _Row(NamedTuple):
    line: int
    source: Line
    target: Line


def read_pairs(source: PathLike, target: PathLike, flaws: Flaws | None = None) -> list[Pair]:
    """The lines of two aligned files, but for those that are blank in both.

    A pair with an unreadable side is left out, and counted in `flaws`.
    """
    flaws, pairs = flaws or Flaws(), []
    for row in _aligned(source, target):
        if isinstance(row.source, str) and isinstance(row.target, str):
            pairs.append(Pair(row.line, row.source, row.target))
        else:
            error = row.target if isinstance(row.source, str) else row.source
            flaws.add("Pairs left out as unreadable", error)
    if not pairs:
        raise InputError(f"{source} and {target} hold no pair that can be read: {error}")
    return pairs


def _stripped_lines(path: PathLike) -> list[Line]:
    lines = [line.strip() if isinstance(line, str) else line for line in scan_lines(path)]
    errors, filled = [x for x in lines if isinstance(x, InputError)], sum(map(bool, lines))
    if errors and (len(errors) == filled or len(errors) > max(1, _MOST_UNREADABLE * filled)):
        raise InputError(f"{errors[0]} ({len(errors):,} of {filled:,} lines are unreadable)")
    return lines


def _aligned(source: PathLike, target: PathLike) -> list[_Row]:
    sources, targets = _stripped_lines(source), _stripped_lines(target)
    rows = enumerate(zip_longest(sources, targets, fillvalue=""), 1)
    pairs = [_Row(line, *texts) for line, texts in rows if any(texts)]
    if not pairs:
        raise InputError(f"{source} and {target} hold no text")
    lopsided = [pair for pair in pairs if not (pair.source and pair.target)]
    if lopsided and sum(map(bool, sources)) == sum(map(bool, targets)):
        line = lopsided[0].line
        blank, other = (target, source) if lopsided[0].source else (source, target)
        raise InputError(
            f"{blank}, line {line}: blank, unlike that line of {other}, though the files hold "
            "equally many sentences. If blank lines have shifted them, remove those; if "
            "sentences lack a translation, remove their lines from both files"
        )
    if pairs[-1].line > min(len(sources), len(targets)):
        raise InputError(
            f"{source} has {len(sources)} lines but {target} has {len(targets)}; each line must "
            "translate the same line of the other"
        )
    return pairs


def tokenize_pairs(
    pairs: Iterable[Pair], tokenizer: Tokenizer, longest: int
) -> Iterator[TokenPair]:
    """The pairs that have from 1 to `longest` tokens on each side."""
    for pair in pairs:
        source, target = tokenizer.split_source(pair.source), tokenizer.split(pair.target)
        if 0 < len(source) <= longest and 0 < len(target) <= longest:
            yield source, target


class Side:
    """One language's sentences, as ids laid end to end."""

    def __init__(self, ids: Sequence[int], lengths: Sequence[int]) -> None:
        self.ids, self.lengths = np.asarray(ids), np.asarray(lengths)
        self.starts = self.lengths.cumsum() - self.lengths

    def take(self, rows: np.ndarray, device: Any) -> Ragged:
        lengths = self.lengths[rows]
        offsets = np.concatenate([[0], lengths.cumsum()])
        where = np.arange(offsets[-1]) + np.repeat(self.starts[rows] - offsets[:-1], lengths)
        ids = torch.from_numpy(self.ids[where]).long()
        return Ragged(move(ids, device), torch.from_numpy(offsets), int(lengths.max()))


def encode_pairs(pairs: Iterable[TokenPair], vocab: Vocab) -> tuple[Side, Side]:
    """The sources, and the targets with their markers. A word that spells a marker is unknown."""
    source_ids, target_ids = array("i"), array("i")
    source_lengths, target_lengths = array("q"), array("q")
    for source, target in pairs:
        source_ids.extend([max(vocab.src[token], UNK) for token in source])
        target_ids.extend([START, *(max(vocab.tgt[token], UNK) for token in target), END])
        source_lengths.append(len(source))
        target_lengths.append(len(target) + 2)
    return Side(source_ids, source_lengths), Side(target_ids, target_lengths)
