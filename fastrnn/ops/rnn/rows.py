"""Where the sequences of a recurrent layer lie in its input."""

from typing import NamedTuple

from torch import Tensor

from fastrnn.reference.rnn import Layer


class Rows(NamedTuple):
    """The fields mean what they do in `reference.rnn.Layer`."""

    x: Tensor
    lengths: Tensor | None
    offsets: Tensor | None
    batch_sizes: Tensor | None
    batch: int
    steps: int | None
    batch_first: bool


def rows_of(layer: Layer) -> Rows:
    return Rows(*[getattr(layer, field) for field in Rows._fields])
