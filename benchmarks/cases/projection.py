"""An LSTM with `proj_size` against `nn.LSTM`, for one step and for whole sequences."""

from collections.abc import Iterator
from random import Random

from benchmarks.cases import Case, sizes_within
from benchmarks.lengths import uniform
from benchmarks.recurrent import Shape, dense, ragged


def fixed() -> Iterator[Case]:
    """The sizes of a transducer's prediction network and encoder, and of a speaker encoder."""
    yield dense("Predictor", Shape(320, 1024, 1, 1, 1, projection=320), 1, quick=True)
    yield dense("Predictor", Shape(320, 1024, 1, 1, 32, projection=320), 1)
    yield dense("Small", Shape(40, 128, 1, 1, 1, projection=64), 1)
    yield dense("Encoder", Shape(512, 1024, 1, 1, 8, projection=512), 50)
    yield dense("Speakers", Shape(40, 768, 1, 1, 1, projection=256), 160)
    yield ragged("Predictor", Shape(320, 1024, 1, 1, 16, projection=320), uniform(5, 40))


def drawn(draw: Random) -> Iterator[Case]:
    hidden, batch, steps = sizes_within(draw, 2e5, (16, 1000), (1, 100), (2, 200))
    inputs, projection = sizes_within(draw, 1e6, (3, 700), (hidden // 8, hidden - 1))
    shape = Shape(inputs, hidden, 1, 1, batch, projection=projection)
    yield from (dense("drawn", shape, 1), dense("drawn", shape, steps))
