import torch

from fastrnn import Ragged, masked_softmax
from tests.support.cases import Case


def padded(scores, lengths=None, padding_mask=None):
    return masked_softmax(scores, lengths=lengths, padding_mask=padding_mask)


def with_lengths(shape, lengths):
    return lambda: (3 * torch.randn(shape), torch.tensor(lengths, dtype=torch.int64))


def with_mask(shape, mask_shape, lengths=None):
    return lambda: (3 * torch.randn(shape), lengths, torch.rand(mask_shape) < 0.4)


def ragged(lengths, *features):
    return Ragged.from_lengths(3 * torch.randn(sum(lengths), *features), lengths)


EDGES = [0, 1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 40, 2, 6]

CASES = [
    Case("lengths", padded, with_lengths((3, 2, 5), [5, 0, 2]), core=True),
    Case("mask", padded, with_mask((3, 5), (3, 5)), core=True),
    Case("ragged", masked_softmax, lambda: (ragged([2, 0, 4]),), core=True),
    Case("no-padding", padded, lambda: (torch.randn(2, 3, 19),)),
    Case("one-axis", padded, with_mask((21,), (21,))),
    Case("tile-edges", padded, with_lengths((len(EDGES), 40), EDGES)),
    Case("medium-rows", padded, with_lengths((5, 300), [255, 256, 257, 300, 1])),
    Case("long-rows", padded, with_mask((2, 4100), (2, 4100), [4100, 2049])),
    Case("length-per-row", padded, with_lengths((2, 3, 9), [[9, 0, 4], [1, 8, 2]])),
    Case("length-per-head", padded, with_lengths((2, 2, 3, 9), [[9, 0], [1, 8]])),
    Case("mask-and-lengths", padded, with_mask((3, 2, 2, 18), (3, 1, 1, 18), [18, 7, 0])),
    Case("mask-shared-by-batch", padded, with_mask((2, 3, 4, 6), (1, 1, 4, 6))),
    Case("mask-shared-by-heads", padded, with_mask((2, 3, 4, 6), (2, 1, 4, 6))),
    Case("mask-of-whole-rows", padded, with_mask((2, 4, 6), (2, 4, 1))),
    Case(
        "strided",
        lambda scores, lengths, mask: padded(scores.mT, lengths[::2], mask.T[:, None]),
        lambda: (torch.randn(3, 7, 2), torch.tensor([7, 9, 3, 9, 5]), torch.rand(7, 3) < 0.3),
    ),
    Case("no-rows", padded, with_lengths((0, 4), [])),
    Case("no-columns", padded, with_lengths((2, 0), [0, 0])),
    Case("no-queries", padded, with_lengths((2, 0, 4), [1, 4])),
    Case("ragged-edges", masked_softmax, lambda: (ragged(EDGES),)),
    Case("ragged-column", masked_softmax, lambda: (ragged([3, 1, 70], 1),)),
    Case(
        "long-among-short", masked_softmax, lambda: (ragged([513, 2, 512, 1100, *EDGES * 4, 600]),)
    ),
    Case("long-among-medium", masked_softmax, lambda: (ragged([70, 2100, 0, 1025, 1024, 9]),)),
    Case("ragged-empty", masked_softmax, lambda: (ragged([0, 0]),)),
    Case("nested", masked_softmax, lambda: (Ragged.from_lengths(ragged([2, 5, 1]), [2, 0, 1]),)),
    Case("threads", padded, with_lengths((32, 9, 100), [*range(0, 96, 3)]), large=True),
    Case("threads-in-one-example", padded, with_lengths((1, 300, 70), [61]), large=True),
    Case("million", masked_softmax, lambda: (ragged([3, 1_000_000, 0, 5]),), large=True),
]
