# mypy: allow-untyped-defs, allow-incomplete-defs
"""The cross-entropy of logits = hidden @ weight^T + bias, and its gradients, a chunk at a time.

A chunk's logits lie as [word][token] in float32, so that any vocabulary gives aligned rows. A
program owns _TOKENS tokens and one part of the words. The first kernel sums up each part; the
second joins the parts, writes the losses, and turns the logits into their gradients.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import cdiv, given, launch, matmul_precision, or_null, require_in_bounds
from .cuda import Matmul

_TOKENS, _WORDS, _PARTS = tl.constexpr(32), tl.constexpr(64), tl.constexpr(64)
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)  # Finite, since a whole part may be -inf.
MOST_LOGITS, _MOST_TOKENS = 1 << 24, 8192


def chunk_tokens(tokens: int, words: int, size: int) -> int:
    """Every chunk rewrites the weight's gradient, so a wide weight gets longer chunks."""
    most = max(min(MOST_LOGITS // words, _MOST_TOKENS), size // 2)
    tiles = cdiv(tokens, _TOKENS.value)
    chunks = cdiv(tiles, max(most // _TOKENS.value, 1))
    return cdiv(tiles, chunks) * _TOKENS.value


def forward(
    *,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    upstream: Tensor | None,
    tokens: int,
    words: int,
    size: int,
    ignore_index: int,
    label_smoothing: float,
    mean: bool,
    losses: Tensor,
    total: Tensor | None,
    grad_hidden: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    device, dtype = hidden.device, hidden.dtype
    ignored = target == ignore_index
    count = tokens - ignored.sum() if mean else None
    padded = hidden.new_zeros(tokens + -tokens % _TOKENS.value, size)
    real = padded[:tokens]
    torch.where(ignored.unsqueeze(1), real, hidden, out=real)  # An ignored row may hold NaN.
    differentiates = any(grad is not None for grad in (grad_hidden, grad_weight, grad_bias))
    if grad_bias is not None:
        grad_bias.zero_()
    if grad_weight is not None and tokens == 0:
        grad_weight.zero_()

    # The logits' gradients would underflow in float16. TF32 has its digits and float32's range.
    grad_dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
    matmul = Matmul(device, tf32=dtype == torch.float16 or matmul_precision(dtype) == "tf32")
    wide_weight = weight if grad_hidden is None else weight.to(grad_dtype)

    chunk = chunk_tokens(max(tokens, 1), words, size)
    parts = min(cdiv(words, _WORDS.value), _PARTS.value)
    logits = grads = losses.new_empty(words, chunk)
    if differentiates and grad_dtype != logits.dtype:
        grads = torch.empty_like(logits, dtype=grad_dtype)
    sums = losses.new_empty(4, parts, chunk)
    for first in range(0, tokens, chunk):
        rows = padded[first : first + chunk]
        if (width := rows.shape[0]) < chunk:  # Only the last chunk.
            logits, grads = (x.as_strided((words, width), (width, 1)) for x in (logits, grads))
        matmul(weight, rows.T, logits)
        grid = (width // _TOKENS.value, parts)
        shared = (logits, or_null(bias, dtype, device), target, ignored, sums, first, tokens, words)
        launch(_sum_parts_kernel, grid, *shared)
        launch(
            _finish_kernel,
            grid if differentiates else (grid[0], 1),
            *shared,
            parts,
            label_smoothing,
            or_null(upstream, torch.float32, device),
            or_null(count, torch.int64, device),
            losses,
            or_null(grads if differentiates else None, grad_dtype, device),
        )
        if not differentiates:
            continue
        if grad_bias is not None:
            grad_bias += grads.sum(1, dtype=torch.float32)
        if grad_weight is not None:
            matmul(grads, rows.to(grad_dtype), grad_weight, add=first > 0)
        if grad_hidden is not None:
            matmul(grads.T[: tokens - first], wide_weight, grad_hidden[first:])
    if total is not None:
        torch.sum(losses, 0, out=total)
        if count is not None:
            total /= count


@triton.jit
def _own_tokens(target, ignored, first, tokens):
    """This program's columns of the chunk, their rows, which of them count, and their targets."""
    column = tl.program_id(0) * _TOKENS + tl.arange(0, _TOKENS)
    row = first.to(tl.int64) + column
    live = tl.load(ignored + row, row < tokens, other=1) == 0
    return column, row, live, tl.load(target + row, live, other=0)


@triton.jit
def _tile(logits, bias, start, column, words):
    """The logits of _WORDS words, with -inf past the last; those words; the logits' offsets."""
    word = (start + tl.arange(0, _WORDS))[:, None]
    at = word.to(tl.int64) * (tl.num_programs(0) * _TOKENS) + column[None, :]
    x = tl.load(logits + at, word < words, other=-float("inf"))
    return x + tl.load(bias + word, (word < words) & given(bias), other=0).to(tl.float32), word, at


@triton.jit(
    do_not_specialize=["first", "tokens", "words"],
    do_not_specialize_on_alignment=["bias", "target"],
)
def _sum_parts_kernel(logits, bias, target, ignored, sums, first, tokens, words):
    """sums[:, part] = the peak, the sum of e^(logit - peak), the sum of logits, the target's."""
    column, _, _, gold = _own_tokens(target, ignored, first, tokens)
    require_in_bounds((gold >= 0) & (gold < words))
    part, parts = tl.program_id(1), tl.num_programs(1)
    peak = tl.full((_TOKENS,), _LOWEST, tl.float32)
    mass = tl.zeros((_WORDS, _TOKENS), tl.float32)
    logit_sum, gold_logit = tl.zeros_like(mass), tl.zeros_like(mass)
    for start in range(part * _WORDS, words, parts * _WORDS):
        x, word, _at = _tile(logits, bias, start, column, words)
        higher = tl.maximum(peak, tl.max(x, 0))
        mass = mass * tl.exp(peak - higher)[None, :] + tl.exp(x - higher[None, :])
        peak = higher
        logit_sum += tl.where(word < words, x, 0)
        gold_logit = tl.where(word == gold[None, :], x, gold_logit)
    width = tl.num_programs(0) * _TOKENS
    sums += part * width + column
    tl.store(sums, peak)
    tl.store(sums + parts * width, tl.sum(mass, 0))
    tl.store(sums + 2 * parts * width, tl.sum(logit_sum, 0))
    tl.store(sums + 3 * parts * width, tl.sum(gold_logit, 0))


@triton.jit(
    do_not_specialize=["first", "tokens", "words", "parts"],
    do_not_specialize_on_alignment=["bias", "target", "upstream"],
)
def _finish_kernel(
    logits,
    bias,
    target,
    ignored,
    sums,
    first,
    tokens,
    words,
    parts,
    smoothing,
    upstream,
    count,
    losses,
    grads,
):
    """Writes the losses and, if given, `grads`, which may be `logits`."""
    column, row, live, gold = _own_tokens(target, ignored, first, tokens)
    width = tl.num_programs(0) * _TOKENS
    part = tl.arange(0, _PARTS)[:, None]
    sums += part * width + column[None, :]
    peaks = tl.load(sums, part < parts, other=_LOWEST)
    peak = tl.max(peaks, 0)
    masses = tl.load(sums + parts * width, part < parts, other=0)
    mass = tl.sum(masses * tl.exp(peaks - peak[None, :]), 0)
    if tl.program_id(1) == 0:
        gap = peak - tl.sum(tl.load(sums + 3 * parts * width, part < parts, other=0), 0)
        if smoothing > 0:
            logit_sum = tl.sum(tl.load(sums + 2 * parts * width, part < parts, other=0), 0)
            gap = (1 - smoothing) * gap + smoothing * (peak - logit_sum / words)
        tl.store(losses + row, tl.where(live, gap + tl.log(mass), 0), row < tokens)
    if given(grads):
        scale = tl.load(upstream + row, live & given(upstream), other=1)
        scale /= tl.maximum(tl.load(count, given(count), other=1), 1).to(tl.float32)
        factor, floor = (scale / mass)[None, :], (scale * smoothing / words)[None, :]
        hit = (scale * (1 - smoothing))[None, :]
        for start in range(tl.program_id(1) * _WORDS, words, parts * _WORDS):
            x, word, at = _tile(logits, bias, start, column, words)
            grad = tl.exp(x - peak[None, :]) * factor - floor
            grad = tl.where(live[None, :], tl.where(word == gold[None, :], grad - hit, grad), 0)
            tl.store(grads + at, grad.to(grads.dtype.element_ty), word < words)
