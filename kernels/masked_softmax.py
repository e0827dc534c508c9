# mypy: allow-untyped-defs, allow-incomplete-defs
"""Softmax over the real entries of each row, and its gradient.

A program owns ROWS rows and sweeps them twice, COLUMNS at a time: once for their sums, and once,
from cache, to write. Rows lie `width` apart, or where `offsets` says. The tile suits the mean
row, so a row that is far longer gets the whole program to itself afterwards.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import given, launch, or_null, require_in_bounds

_SIZES = ["rows", "width", "total", "rows_per_length", "rows_per_mask", "mask_rows"]


@triton.jit
def locate(offsets, lengths, row, rows, width, total, rows_per_length):
    """Each row's first entry, its slots, how many of those come before its padding, and whether
    all that was in bounds. A row that is not, or is past the last, has no slots."""
    present = row < rows
    ragged = present & given(offsets)
    begin = tl.load(offsets + row, ragged, other=row * width)
    end = tl.load(offsets + row + 1, ragged, other=row * width + width)
    valid = (begin >= 0) & (begin <= end) & (end <= total)
    valid &= ((row > 0) | (begin == 0)) & ((row < rows - 1) | (end == total))
    length = tl.load(lengths + row // rows_per_length, present & given(lengths), other=end - begin)
    valid &= (length >= 0) & (length <= end - begin)
    kept = valid & present
    slots, length = tl.where(kept, end - begin, 0), tl.where(kept, length, 0)
    return tl.where(kept, begin, 0), slots, length, valid | ~present


@triton.jit
def exponentials(scores, peak):
    """exp(scores - peak) for each row, and zero where a score is -inf, whatever the peak."""
    absent = scores == -float("inf")
    return tl.where(absent, 0.0, tl.exp(scores - tl.where(absent, 0.0, peak[:, None])))


@triton.jit
def raise_peak(peak, scores):
    """Each row's maximum with `scores` seen, and the factor that moves earlier sums to it."""
    higher = tl.maximum(peak, tl.max(scores, 1))
    same = higher == peak
    return higher, tl.exp(tl.where(same, 0.0, peak) - tl.where(same, 0.0, higher))


@triton.jit
def normalized(scores, peak, mass):
    inverse = 1.0 / tl.where(mass == 0, 1.0, mass)
    return tl.where(scores == -float("inf"), 0.0, exponentials(scores, peak) * inverse[:, None])


@triton.jit
def _real_scores(scores, mask, masked, column, length):
    real = column < length[:, None]
    real &= tl.load(mask + column, real & masked, other=0) == 0
    return tl.load(scores + column, real, other=-float("inf")).to(tl.float32)


@triton.jit
def _forward(scores, weights, mask, flags, begin, slots, length, COLUMNS: tl.constexpr):
    row_scores, row_mask = scores + begin[:, None], mask + flags[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    peak = tl.full(begin.shape, -float("inf"), tl.float32)
    mass = tl.zeros(begin.shape, tl.float32)
    for start in range(0, tl.max(length), COLUMNS):
        x = _real_scores(row_scores, row_mask, given(mask), start + columns, length)
        peak, decay = raise_peak(peak, x)
        mass = mass * decay + tl.sum(exponentials(x, peak), 1)
    for start in range(0, tl.max(slots), COLUMNS):
        column = start + columns
        x = _real_scores(row_scores, row_mask, given(mask), column, length)
        y = normalized(x, peak, mass)
        tl.store(weights + begin[:, None] + column, y, column < slots[:, None])


@triton.jit
def _real_terms(weights, grad, at, real):
    y = tl.load(weights + at, real, other=0.0).to(tl.float32)
    return y, tl.where(y == 0, 0.0, tl.load(grad + at, real, other=0.0).to(tl.float32))


@triton.jit
def _backward(weights, grad, grad_scores, begin, slots, length, COLUMNS: tl.constexpr):
    columns = tl.arange(0, COLUMNS)[None, :]
    mean = tl.zeros(begin.shape, tl.float32)
    mass = tl.zeros(begin.shape, tl.float32)
    for start in range(0, tl.max(length), COLUMNS):
        column = start + columns
        y, dy = _real_terms(weights, grad, begin[:, None] + column, column < length[:, None])
        mean += tl.sum(y * dy, 1)
        mass += tl.sum(y, 1)
    # Rounded to 16 bits the weights miss 1, by enough to spoil the gradient of a dominant one.
    # Triton 3.6 fails to compile a second use of either sum.
    mean /= tl.maximum(mass, 1e-30)
    for start in range(0, tl.max(slots), COLUMNS):
        column = start + columns
        at = begin[:, None] + column
        y, dy = _real_terms(weights, grad, at, column < length[:, None])
        dx = tl.where(y == 0, 0.0, y * (dy - mean[:, None]))
        tl.store(grad_scores + at, dx, column < slots[:, None])


@triton.jit
def _sweep(buffers, flags, begin, slots, length, BACKWARD: tl.constexpr, COLUMNS: tl.constexpr):
    if BACKWARD:
        _backward(buffers[0], buffers[1], buffers[2], begin, slots, length, COLUMNS)
    else:
        _forward(buffers[0], buffers[1], buffers[2], flags, begin, slots, length, COLUMNS)


@triton.jit
def _only(chosen, x):
    return tl.sum(tl.where(chosen, x, 0), 0, keep_dims=True)


@triton.jit(do_not_specialize=_SIZES)
def _softmax(
    buffers, offsets, lengths, rows, width, total, rows_per_length, rows_per_mask, mask_rows,
    BACKWARD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    member = tl.arange(0, ROWS)
    row = tl.program_id(0).to(tl.int64) * ROWS + member
    begin, slots, length, valid = locate(offsets, lengths, row, rows, width, total, rows_per_length)
    require_in_bounds(valid)
    flags = row // rows_per_mask % mask_rows * width
    long = (slots > ROWS * COLUMNS) & (ROWS > 1)
    short_slots, short_length = tl.where(long, 0, slots), tl.where(long, 0, length)
    _sweep(buffers, flags, begin, short_slots, short_length, BACKWARD, COLUMNS)
    if ROWS > 1:
        place = tl.where(long, tl.cumsum(long.to(tl.int32), 0), 0)
        for turn in range(tl.max(place)):
            own = place == turn + 1
            _sweep(
                buffers, _only(own, flags), _only(own, begin), _only(own, slots),
                _only(own, length), BACKWARD, ROWS * COLUMNS,
            )  # fmt: skip


def _launch(
    buffers: tuple[Tensor, ...],
    backward: bool,
    rows_per_mask: int = 1,
    mask_rows: int = 1,
    *,
    offsets: Tensor | None,
    lengths: Tensor | None,
    rows: int,
    width: int,
    total: int,
    rows_per_length: int,
) -> None:
    if total <= 64 * rows:
        tile_rows, columns = 16, 32
    elif total <= 1024 * rows:
        tile_rows, columns = 4, 256
    else:
        tile_rows, columns = 1, 2048
    bounds = [or_null(tensor, torch.int64, buffers[0].device) for tensor in (offsets, lengths)]
    grid = (-(-rows // tile_rows),)
    sizes = rows, width, total, rows_per_length, rows_per_mask, mask_rows
    launch(_softmax, grid, buffers, *bounds, *sizes, backward, tile_rows, columns)


def forward(
    scores: Tensor,
    weights: Tensor,
    mask: Tensor | None,
    rows_per_mask: int,
    mask_rows: int,
    **layout: Any,
) -> None:
    mask = or_null(mask, torch.bool, scores.device)
    _launch((scores, weights, mask), False, rows_per_mask, mask_rows, **layout)


def backward(weights: Tensor, grad: Tensor, grad_scores: Tensor, **layout: Any) -> None:
    _launch((weights, grad, grad_scores), True, **layout)
