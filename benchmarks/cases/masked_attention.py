"""masked_attention against batched matmuls around a softmax, and torch's fused attention.

The baselines get their mask ready-made, and need not cope with empty rows or NaN in padding.
"""

from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention

from benchmarks.cases import Case, Contender, Problem, sizes_within
from benchmarks.cases.masked_softmax import additive, padding_of
from benchmarks.lengths import SQUAD_PASSAGE, SQUAD_QUESTION, TED, Lengths, uniform
from benchmarks.onednn import also_on_onednn
from fastrnn import Ragged, masked_attention


def baselines(lengths: Tensor, scale: float, dtype: torch.dtype, one: bool) -> dict[str, Contender]:
    """Each takes a query of `[B, Q, D]`, a key, and a value unless that is the key."""
    padding = padding_of(lengths)[:, None]
    bias = additive(padding, dtype)
    head_bias = bias[:, None]

    def baddbmm(query: Tensor, key: Tensor, value: Tensor | None = None) -> Tensor:
        weights = torch.baddbmm(bias, query, key.mT, alpha=scale).softmax(-1)
        return weights.bmm(key if value is None else value)

    def bmm(query: Tensor, key: Tensor, value: Tensor | None = None) -> Tensor:
        # With one query, this order gives the key's gradient the key's own layout.
        scores = key.bmm(query.mT).mT if one else query.bmm(key.mT)
        scores = scores if scale == 1 else scores * scale
        weights = scores.masked_fill(padding, -torch.inf).softmax(-1)
        return weights.bmm(key if value is None else value)

    def sdpa(query: Tensor, key: Tensor, value: Tensor | None = None) -> Tensor:
        value = key if value is None else value
        return scaled_dot_product_attention(query, key, value, head_bias, scale=scale)

    return {
        "bmm": Contender(bmm),
        "baddbmm": Contender(baddbmm),
        "SDPA": Contender(sdpa, lambda *xs: [x[:, None] for x in xs], lambda y: y[:, 0]),
    }


def varlen(inputs: list[Tensor], counts: Tensor, lengths: Tensor, scale: float) -> Contender | str:
    """FlashAttention on real tokens alone. It takes one width, in multiples of 8 up to 256."""
    widths = [x.shape[-1] for x in inputs]
    width = -(-max(widths) // 8) * 8
    if inputs[0].dtype == torch.float32 or width > 256:
        return "it takes only 16-bit inputs up to 256 wide"
    rows = (counts.to(lengths.device), lengths, lengths)
    query_starts, key_starts = (pad(sizes.cumsum(0), (1, 0)).int() for sizes in rows[:2])
    queries, keys = (x.shape[1] for x in inputs[:2])

    def prepare(*padded: Tensor) -> list[Tensor]:
        tokens = [Ragged.from_padded(x, n).values for x, n in zip(padded, rows, strict=False)]
        return [pad(x, (0, width - x.shape[-1]))[:, None] for x in tokens]

    def attend(query: Tensor, key: Tensor, value: Tensor | None = None) -> Any:
        value = key if value is None else value
        return varlen_attn(query, key, value, query_starts, key_starts, queries, keys, scale=scale)

    def finish(context: Tensor) -> Tensor:
        return Ragged.from_lengths(context[:, 0, : widths[-1]], counts).to_padded()

    return Contender(attend, prepare, finish)


def without_padding(way: Contender | str, counts: Tensor) -> Contender | str:
    if isinstance(way, str):
        return way
    return replace(way, finish=lambda context: Ragged.from_padded(way.finish(context), counts))


def case(
    name: str,
    keys: Lengths,
    batch: int,
    queries: int | Lengths,
    width: int,
    value_width: int | None,
    quick: bool = False,
) -> Case:
    """A `value_width` of None attends to the keys themselves. Queries of `Lengths` are ragged."""
    one = queries == 1

    def build(device: torch.device, dtype: torch.dtype) -> Problem:
        lengths = keys.sample(batch).to(device)
        counts = (
            torch.full((batch,), queries) if isinstance(queries, int) else queries.sample(batch)
        )
        slots, scale = int(lengths.max()), 1.0 if one else width**-0.5
        shapes = [(int(counts.max()), width), (slots, width)]
        shapes += [] if value_width is None else [(slots, value_width)]
        inputs = [torch.randn(batch, *shape, device=device, dtype=dtype) for shape in shapes]
        inputs[0] *= width**-0.5 / scale

        def attend(query: Tensor, key: Tensor, value: Tensor | None = None) -> Tensor:
            value = key if value is None else value
            return masked_attention(query, key, value, lengths=lengths, scale=scale)

        ours = Contender(attend)
        others = also_on_onednn(baselines(lengths, scale, dtype, one), device, dtype)
        if device.type == "cuda":
            others["varlen_attn"] = varlen(inputs, counts, lengths, scale)
        if isinstance(queries, Lengths):
            ours = Contender(
                attend, lambda query, *rest: (Ragged.from_padded(query, counts), *rest)
            )
            others = {baseline: without_padding(way, counts) for baseline, way in others.items()}
        if one:
            features = sum(x.shape[-1] for x in inputs[1:]) * dtype.itemsize
            read, written = int(lengths.sum()) * features, batch * slots * features
            return Problem(inputs, ours, others, "copy", (read, 2 * read + written))
        operations = 2 * int((lengths.cpu() * counts).sum()) * (width + (value_width or width))
        return Problem(inputs, ours, others, "matrix", (operations, 3 * operations))

    group = "One-query attention" if one else "Many-query attention"
    widths = f"{width}" if value_width is None else f"{width}/{value_width}"
    return Case(group, f"{name}, {keys.name}, batch {batch}, width {widths}", build, quick)


def on_text(lengths: Lengths) -> Iterator[Case]:
    yield case("decoder", lengths, 32, 1, 256, 512, quick=True)


def fixed() -> Iterator[Case]:
    yield case("decoder", TED, 160, 1, 256, 512)
    yield case("pooling", SQUAD_QUESTION, 32, 1, 400, None)
    yield case("pooling", SQUAD_PASSAGE, 32, 1, 400, None)
    yield case("passages", SQUAD_QUESTION, 32, SQUAD_PASSAGE, 200, 300, quick=True)
    yield case("5 beams", TED, 32, 5, 256, 512)
    yield case("20 targets", TED, 64, 20, 256, 512)
    yield case("256 queries", uniform(64, 256), 16, 256, 64, 64)
    yield case("1000 queries", uniform(1000, 1000), 1, 1000, 128, 128)


def drawn(draw: Random) -> Iterator[Case]:
    for queries in ((1, 1), (2, 600)):
        batch, keys, count, width = sizes_within(draw, 3e8, (1, 200), (4, 900), queries, (9, 600))
        value_width = draw.choice([None, draw.randint(9, 2 * width)])
        yield case(f"{count} queries", uniform(keys // 4, keys), batch, count, width, value_width)
