from functools import partial

import torch

from fastrnn import Ragged, masked_attention
from tests.support.cases import Case


def attend(query, key, value, lengths=None, padding_mask=None, **options):
    return masked_attention(
        query, key, value, lengths=lengths, padding_mask=padding_mask, **{"scale": 0.7, **options}
    )


weighted = partial(attend, return_weights=True)


def to_itself(query, key, *padding):
    return attend(query, key, key, *padding)


def time_major(query, key, value, *padding):
    return weighted(query.transpose(0, -2), key.transpose(0, 1), value.transpose(0, 1), *padding)


def queries(counts, rows, width):
    """One a row for None, `counts` a row for an int, and a Ragged for a list."""
    if isinstance(counts, list):
        return Ragged.from_lengths(torch.randn(sum(counts), width) * 2 / width**0.5, counts)
    return torch.randn(rows, *([] if counts is None else [counts]), width) * 2 / width**0.5


def padded(counts, lengths, width, value_width, slots=None, holes=False):
    def build():
        shape = len(lengths), max(lengths, default=0) if slots is None else slots
        return (
            queries(counts, len(lengths), width),
            torch.randn(*shape, width),
            torch.randn(*shape, value_width),
            torch.tensor(lengths, dtype=torch.int64),
            torch.rand(shape) < 0.3 if holes else None,
        )

    return build


def ragged(counts, lengths, width, value_width):
    def build():
        key, value = (
            Ragged.from_lengths(torch.randn(sum(lengths), size), lengths)
            for size in (width, value_width)
        )
        return queries(counts, len(lengths), width), key, value

    return build


def without_value(build):
    return lambda: tuple(arg for i, arg in enumerate(build()) if i != 2)


def transposed(build):
    def rebuild():
        query, key, value, *padding = build()
        tokens = query.transpose(0, -2), key.transpose(0, 1), value.transpose(0, 1)
        return *(x.contiguous() for x in tokens), *padding

    return rebuild


EDGES = [0, 1, 3, 4, 5, 16, 17, 31, 32, 33, 65]

CASES = [
    Case("one-query", attend, padded(None, [4, 0, 2], 3, 2), core=True),
    Case("many-queries", weighted, padded(5, [4, 2], 3, 2, holes=True), core=True),
    Case("one-query-ragged", weighted, ragged(None, [3, 0, 2], 2, 3), core=True),
    Case("all-ragged", attend, ragged([2, 5, 0], [3, 1, 2], 3, 2), core=True),
    Case("key-is-value", to_itself, without_value(padded(None, [3, 2], 3, 3)), core=True),
    Case("no-padding", attend, lambda: padded(4, [6, 6], 5, 9)()[:3]),
    Case("one-query-tile-edges", weighted, padded(None, EDGES, 17, 33)),
    Case("one-query-holes", weighted, padded(None, [70, 9, 0], 8, 5, slots=100, holes=True)),
    Case("one-query-wide", attend, padded(None, [5, 40], 300, 513)),
    Case("one-query-aligned", weighted, ragged(None, [5, 40], 16, 24)),
    Case("many-queries-aligned", time_major, transposed(padded(5, [3, 40], 40, 8))),
    Case("one-query-width-one", attend, padded(1, [5, 2], 1, 1)),
    Case("three-queries", weighted, padded(3, [37, 1, 0], 20, 47)),
    Case("many-queries-tile-edges", weighted, padded(65, [0, 1, 33, 65], 17, 33, slots=130)),
    Case("many-queries-holes", weighted, padded(7, [70, 9], 8, 5, holes=True)),
    Case("many-queries-wide", attend, padded(9, [5, 18], 130, 65)),
    Case("many-queries-width-one", attend, padded(9, [5, 2], 1, 1)),
    Case("many-queries-ragged-keys", weighted, ragged(6, [3, 0, 70], 9, 4)),
    Case("ragged-queries", weighted, padded([0, 70, 1, 64, 4], [3, 5, 2, 0, 5], 9, 4)),
    Case("all-ragged-weights", weighted, ragged([5, 0, 66, 2], [66, 4, 3, 0], 6, 10)),
    Case("many-queries-key-is-value", to_itself, without_value(padded(70, [9, 2], 18, 18))),
    Case("weights-alone", lambda *args: weighted(*args)[1], padded(4, [5, 2], 3, 2)),
    Case("negative-scale", partial(attend, scale=-2), padded(4, [5, 2], 3, 2)),
    Case("one-query-time-major", time_major, transposed(padded(None, [6, 2, 5], 9, 4))),
    Case("many-queries-time-major", time_major, transposed(padded(5, [6, 2, 5], 9, 4))),
    Case(
        "expanded-and-sliced",
        lambda query, key, value: attend(query.expand(3, 4), key[..., 1:5], value[..., ::2]),
        lambda: (torch.randn(4), torch.randn(3, 5, 7), torch.randn(3, 5, 6)),
    ),
    Case("no-rows", weighted, padded(2, [], 3, 2, slots=4)),
    Case("no-keys", weighted, padded(5, [0, 0], 3, 2)),
    Case("no-keys-one-query", weighted, ragged(None, [0, 0], 3, 2)),
    Case("no-queries", weighted, padded(0, [3, 1], 3, 2)),
    Case("decoder", weighted, padded(None, [*range(3, 35)], 256, 512), large=True),
    Case("passages", attend, ragged([300, 41, 0, 127], [11, 30, 5, 17], 200, 400), large=True),
    Case("batch-of-one", weighted, padded(700, [600], 40, 24, holes=True), large=True),
    Case("self-attention", to_itself, without_value(padded(250, [250, 90], 72, 72)), large=True),
    Case("thousands-wide", attend, padded(8, [20, 7], 2100, 3001), large=True),
    Case("million-keys", attend, ragged(None, [1_000_000, 3], 2, 3), large=True),
    Case("many-queries-long-row", attend, padded(70, [70_000], 2, 3), large=True),
]
