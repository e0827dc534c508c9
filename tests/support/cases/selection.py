import torch

from fastrnn import Ragged, seq_slice, sub_nested_seq
from tests.support.cases import Case


def ragged(lengths, trailing=(), groups=None):
    rows = Ragged.from_lengths(torch.randn(sum(lengths), *trailing), lengths)
    return rows if groups is None else Ragged.from_lengths(rows, groups)


def random_positions(counts, k, stop=0.1):
    """`[len(counts), k]` positions below each count, with -1 in a share `stop` of the slots."""
    positions = (torch.rand(len(counts), k) * counts[:, None]).long()
    return positions.masked_fill((torch.rand(len(counts), k) < stop) | (counts[:, None] == 0), -1)


def random_spans(lengths, k, stop=0.1):
    first, second = random_positions(lengths, k, stop), random_positions(lengths, k, 0)
    return first.minimum(second), first.maximum(second)


def rows_case(name, lengths, groups, trailing, k, stop=0.1, **flags):
    def build():
        x = ragged(lengths, trailing, groups)
        return x, random_positions(x.lengths, k, stop)

    return Case(f"rows-{name}", sub_nested_seq, build, **flags)


def slices_case(name, lengths, groups, trailing, k, omit=None, stop=0.1, **flags):
    def build():
        x = ragged(lengths, trailing, groups)
        starts, ends = random_spans(x.innermost.lengths, k, stop)
        return x, None if omit == "starts" else starts, None if omit == "ends" else ends

    return Case(f"slices-{name}", seq_slice, build, **flags)


def strided(x, starts, ends):
    return seq_slice(x.with_values(x.values[:, 1::2]), starts[:, ::2], ends[:, ::2])


CASES = [
    rows_case("small", [2, 3, 0, 1, 2], [2, 0, 3], (2,), 3, core=True),
    rows_case("wide", [5, 11, 1, 0, 7], [3, 2], (401,), 5),
    rows_case("scalars", [3, 1, 0, 9] * 10, [2] * 20, (), 33, stop=0.02),
    rows_case("many-columns", [2, 0, 1], [3], (3,), 600, stop=0),
    rows_case("no-columns", [2, 1], [1, 1], (3,), 0),
    rows_case("no-examples", [], [], (3,), 2),
    rows_case("only-empty-rows", [0, 0], [2], (3,), 2, stop=0),
    rows_case("zero-width", [2, 1], [2], (0,), 2, stop=0),
    rows_case("large", [26, 40, 3, 77] * 32, [4] * 32, (400,), 8, large=True),
    slices_case("small", [3, 0, 4], None, (2,), 2, stop=0, core=True),
    slices_case("suffixes", [3, 1, 0, 4], [1, 0, 3], (2,), 3, "ends", core=True),
    slices_case("prefixes", [6, 0, 17], [2, 1], (2, 3), 4, "starts"),
    slices_case("across-blocks", [40, 9], None, (257,), 3, stop=0),
    slices_case("scalars", [5000, 70], None, (), 4, stop=0),
    slices_case("many-columns", [9, 2], [2], (), 129, stop=0),
    slices_case("nothing-selected", [3, 2], [1, 1], (4,), 2, stop=1),
    slices_case("no-rows", [], None, (4,), 2),
    slices_case("large", [26, 40, 3, 77] * 8, [4] * 8, (400,), 16, "ends", large=True),
    slices_case("many-rows", [3, 0, 7] * 5000, [3] * 5000, (), 4, large=True),
    Case(
        "slices-strided",
        strided,
        lambda: (ragged([4, 6], (7,)), *random_spans(torch.tensor([4, 6]), 5, 0)),
    ),
]
