"""Where the sequences of a recurrent layer lie in its input."""

from typing import NamedTuple

from torch import Tensor


class Rows(NamedTuple):
    """The fields mean what they do in `reference.rnn.Layer`."""

    x: Tensor
    lengths: Tensor | None
    offsets: Tensor | None
    batch_sizes: Tensor | None
    batch: int
    steps: int | None
    batch_first: bool
