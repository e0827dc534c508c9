"""Offsets and indices, which the reader computes on the host and sends to its device together."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastrnn._saved_indices import mark_private
from fastrnn._validation import move

Integers = NDArray[np.int64]

_PADDING = np.zeros(1, np.int64)


def lengths_of(offsets: Integers) -> Integers:
    return offsets[1:] - offsets[:-1]


def longest(offsets: Integers) -> int:
    return int(lengths_of(offsets).max())


def runs(firsts: Integers, lengths: Integers) -> tuple[Integers, Integers]:
    """The ranges of these lengths from these numbers, end to end, and their offsets."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=offsets[1:])
    return np.arange(offsets[-1]) + (firsts - offsets[:-1]).repeat(lengths), offsets


def upload(arrays: Sequence[Integers], device: torch.device) -> Sequence[Tensor]:
    """Each array as a flat tensor on `device`, by one copy that does not synchronise."""
    # Each starts at a multiple of 16 bytes, since Triton compiles again for another alignment.
    parts = [part for array in arrays for part in (array.ravel(), _PADDING[: array.size % 2])]
    joined = mark_private(move(torch.from_numpy(np.concatenate(parts)), device))
    return joined.split_with_sizes([len(part) for part in parts])[::2]
