import torch

from fastrnn import vocab_cross_entropy
from tests.support.cases import Case


def loss(**options):
    return lambda *args: vocab_cross_entropy(*args, **options)


def summed_later(*args):
    """Every token gets the same upstream gradient."""
    return vocab_cross_entropy(*args, reduction="none", equal_weights=True).sum()


def inputs(tokens, size, words, bias=True, ignored=0.0, spread=2.0):
    def build():
        target = torch.randint(words, (tokens,))
        target[:1], target[-1:] = 0, words - 1
        target[torch.arange(1, tokens + 1) * ignored % 1 < ignored] = -100
        weight = torch.randn(words, size) * spread / max(size, 1) ** 0.5
        return torch.randn(tokens, size), weight, target, torch.randn(words) if bias else None

    return build


def with_forbidden_words():
    hidden, weight, target, bias = inputs(9, 8, 230)()
    bias[:200] = -torch.inf
    return hidden, weight, target % 30 + 200, bias


def with_nan_in_ignored_rows():
    hidden, weight, target, bias = inputs(21, 12, 40, ignored=0.4)()
    return hidden.masked_fill((target == -100)[:, None], torch.nan), weight, target, bias


SMOOTH = {"label_smoothing": 0.1}

CASES = [
    Case("mean", loss(**SMOOTH), inputs(5, 4, 7, ignored=0.25), core=True),
    Case("none", loss(reduction="none"), inputs(5, 4, 7, bias=False, ignored=0.25), core=True),
    Case("sum", loss(reduction="sum"), inputs(17, 33, 121, bias=False)),
    Case("none-smoothed", loss(reduction="none", **SMOOTH), inputs(15, 31, 119, ignored=0.3)),
    Case(
        "none-wrong-hint",
        loss(reduction="none", equal_weights=True),
        inputs(9, 7, 40, ignored=0.3),
        core=True,
    ),
    Case("none-summed", summed_later, inputs(16, 32, 120, ignored=0.3)),
    Case("only-smoothing", loss(label_smoothing=1.0), inputs(7, 9, 20)),
    Case("ignores-a-word", loss(ignore_index=0), inputs(12, 5, 3)),
    Case("wide", loss(), inputs(3, 530, 9)),
    Case("large-logits", loss(reduction="none"), inputs(6, 16, 130, spread=30.0)),
    Case("forbidden-words", loss(), with_forbidden_words),
    Case("nan-in-ignored-rows", loss(reduction="sum", **SMOOTH), with_nan_in_ignored_rows),
    Case(
        "batched",
        lambda h, w, y, b: loss(reduction="none")(h.view(2, 3, 8), w, y.view(2, 3), b),
        inputs(6, 8, 11),
    ),
    Case(
        "strided",
        lambda h, w, y, b: loss()(h.T, w[:, ::2], y[::2], b[::2]),
        lambda: (torch.randn(6, 4), torch.randn(9, 12), torch.randint(9, (8,)), torch.randn(18)),
    ),
    Case("one-of-each", loss(), inputs(1, 1, 1)),
    Case("no-tokens", loss(reduction="sum"), inputs(0, 4, 5)),
    Case("no-features", loss(), inputs(3, 0, 5)),
    Case("all-ignored", loss(), inputs(4, 3, 5, ignored=1.0)),
    Case("all-ignored-none", loss(reduction="none"), inputs(4, 3, 5, ignored=1.0)),
    Case("chunks", loss(**SMOOTH), inputs(700, 260, 1100, ignored=0.1), large=True),
    Case("few-words", loss(reduction="none"), inputs(3000, 40, 29, ignored=0.1), large=True),
    Case("many-words", loss(reduction="sum", **SMOOTH), inputs(70, 16, 9001), large=True),
]
