"""vocab_cross_entropy against a linear layer with torch's loss, and against `linear_cross_entropy`.

The baselines get real tokens only, as we do.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.cases import Case, Contender, Problem, sizes_within
from benchmarks.onednn import also_on_onednn
from fastrnn import vocab_cross_entropy

GROUP = "Vocabulary loss"


def plain(hidden: Tensor, weight: Tensor, target: Tensor, reduction: str) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), target, reduction=reduction)


def on_mkldnn_input(hidden: Tensor, weight: Tensor, target: Tensor, reduction: str) -> Tensor:
    """This layout reaches oneDNN on any x86 processor, in both passes."""
    logits = F.linear(hidden.to_mkldnn(), weight).to_dense()
    return F.cross_entropy(logits, target, reduction=reduction)


def chunked(hidden: Tensor, weight: Tensor, target: Tensor, reduction: str) -> Tensor:
    # Its default chunks are up to five times slower.
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=512, chunking_method=None)
    return F.linear_cross_entropy(hidden, weight, target, reduction=reduction, options=options)


def case(tokens: int, size: int, words: int, use: str = "sum", quick: bool = False) -> Case:
    """`use` is a reduction, or "none, summed". After "none", tokens get unequal gradients."""

    def build(device: torch.device, dtype: torch.dtype) -> Problem:
        hidden = torch.randn(tokens, size, device=device, dtype=dtype)
        weight = torch.randn(words, size, device=device, dtype=dtype) / size**0.5
        target = torch.randint(words, (tokens,), device=device)

        def way(loss: Callable[..., Any], **hints: bool) -> Contender:
            if use == "none, summed":
                return Contender(lambda x, w: loss(x, w, target, reduction="none", **hints).sum())
            return Contender(lambda x, w: loss(x, w, target, reduction=use))

        baselines: dict[str, Contender | str] = {"linear": way(plain)}
        if use == "sum":
            exists = hasattr(torch.nn, "LinearCrossEntropyOptions")
            baselines["linear_cross_entropy"] = way(chunked) if exists else "this torch lacks it"
        baselines = also_on_onednn(baselines, device, dtype)
        if hidden.is_cpu and dtype == torch.float32 and torch.backends.mkldnn.is_available():
            baselines["linear, to_mkldnn"] = replace(way(on_mkldnn_input), compiles=False)
        flops = 2 * tokens * size * words
        ours = way(vocab_cross_entropy, equal_weights=True)
        return Problem((hidden, weight), ours, baselines, bound="matrix", work=(flops, 3 * flops))

    return Case(GROUP, f"{tokens} tokens, H {size}, V {words}, {use}", build, quick)


def fixed() -> Iterator[Case]:
    yield case(450, 256, 5921, quick=True)
    yield case(450, 256, 5921, "none, summed")
    yield case(450, 256, 5921, "none")
    yield case(600, 256, 50_002)
    yield case(16, 256, 50_002)
    yield case(2048, 64, 8000)
    yield case(512, 1024, 8000)
    yield case(8192, 128, 100)


def drawn(draw: Random) -> Iterator[Case]:
    tokens, size, words = sizes_within(draw, 2e9, (1, 3000), (16, 1000), (30, 60_000))
    yield case(tokens, size, words)
