"""The GRU and the Elman RNN against torch's and ONNX Runtime's.

Programs offer the RNN as an option in the GRU's place, so both run on the same shapes.
"""

from collections.abc import Iterator
from functools import partial
from random import Random

from benchmarks.cases import Case
from benchmarks.lengths import Lengths, uniform
from benchmarks.recurrent import Shape, dense, drawn_pair, ragged

CELLS = ("GRU", "RNN")


def on_text(lengths: Lengths) -> Iterator[Case]:
    short = bool(lengths.population.median() < 50)
    for cell in CELLS:
        yield ragged(lengths.name, Shape(256, 256, 1, 2, 32, cell), lengths, quick=short)


def fixed() -> Iterator[Case]:
    """The shapes of public programs. The longest runs have fewer layers than in those programs."""
    for cell in CELLS:
        shape = partial(Shape, cell=cell)
        yield dense("DeepFilterNet streaming", shape(256, 256, 2, 1, 1), 1, quick=cell == "GRU")
        yield dense("DeepFilterNet", shape(256, 256, 1, 1, 32), 300)
        yield dense("RVC", shape(384, 256, 1, 2, 1), 500)
        yield dense("RecBole", shape(64, 128, 1, 1, 2048), 50)
        yield dense("qlib", shape(6, 64, 2, 1, 800), 60)
        yield dense("rsl_rl", shape(48, 256, 1, 1, 1000), 24)
        yield ragged("RecBole", shape(64, 128, 1, 1, 2048), uniform(1, 50))
        yield ragged("DeepFilterNet", shape(256, 256, 1, 1, 32), uniform(150, 300))
    # Small, since a unit that rounding moves across zero gets another gradient on each side.
    yield dense("darts", Shape(1, 25, 1, 1, 32, "RNN", relu=True), 24, quick=True)


def drawn(draw: Random) -> Iterator[Case]:
    for cell in CELLS:
        yield from drawn_pair(draw, cell)
