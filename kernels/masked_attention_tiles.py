# mypy: allow-untyped-defs, allow-incomplete-defs
"""What the passes of masked attention are made of: finding a tile, and the matmuls over one.

Features go by CHUNK at a time, and sums over several tiles wait in float32 memory that only their
program touches. So any width works, and no matmul is repeated for it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .common import dot, given, scalar_mask


class Tokens(NamedTuple):
    """The queries, keys or values of one row."""

    first: Any
    stride: Any
    width: Any


class Row(NamedTuple):
    """One row of the batch. A `begin` counts the queries or key slots of all earlier rows."""

    query: Tokens
    key: Tokens
    value: Tokens
    query_begin: Any
    query_count: Any
    begin: Any
    slots: Any
    length: Any  # The slots before the padding that `lengths` gives.
    mask: Any
    weight_slots: Any  # The weights that a query has, or -1 if they lie as the keys do.
    scale: Any


def tile_count(ragged: bool, rows: int, total: int, tile: int) -> int:
    """Programs enough for `own_tile`, and at least one a row, to check its bounds."""
    if ragged or rows == 0:
        return total // tile + rows
    return rows * max(-(-(total // rows) // tile), 1)


@triton.jit
def own_tile(program, offsets, rows, slots, total, TILE: tl.constexpr):
    """A program's row, and the positions in it of its tile."""
    tiles = tl.maximum(tl.cdiv(slots.to(tl.int64), TILE), 1)
    row, tile = program // tiles, program % tiles
    if given(offsets):
        # Row r starts at program offsets[r] // TILE + r.
        row, stop = program * 0, program * 0 + rows
        while row + 1 < stop:
            middle = (row + stop) // 2
            reached = tl.load(offsets + middle) // TILE + middle <= program
            row, stop = tl.where(reached, middle, row), tl.where(reached, stop, middle)
        tile = tl.minimum(tl.maximum(program - row - tl.load(offsets + row) // TILE, 0), total)
    return row, tile * TILE + tl.arange(0, TILE)


@triton.jit
def tokens_of(x, offsets, row, begin, row_stride, token_stride, width, UNIT: tl.constexpr):
    start = tl.where(given(offsets), begin * token_stride, row * row_stride)
    return Tokens(x + start * UNIT, token_stride.to(tl.int64) * UNIT, width * UNIT)


@triton.jit
def pointers(tokens, position):
    return tokens.first + position * tokens.stride


@triton.jit
def real_keys(row, position):
    real = position < row.length
    return real & (tl.load(row.mask + row.begin + position, real & given(row.mask), other=0) == 0)


@triton.jit
def weights_at(row, weights, index, position):
    starts = tl.where(row.weight_slots < 0, row.begin, index * row.weight_slots)
    return weights + starts[:, None] + position[None, :]


@triton.jit
def _chunk(tokens, real, feature, width):
    return tl.load(tokens[:, None] + feature, real[:, None] & (feature < width), other=0.0)


@triton.jit
def _inner(left, left_real, right, right_real, width, CHUNK: tl.constexpr, PRECISION: tl.constexpr):
    """The dot product of every pair, from two vectors of pointers to tokens."""
    total = tl.zeros([left.shape[0], right.shape[0]], tl.float32)
    for start in range(0, width, CHUNK):
        feature = start + tl.arange(0, CHUNK)[None, :]
        a, b = _chunk(left, left_real, feature, width), _chunk(right, right_real, feature, width)
        if left.shape[0] == 1:
            total += tl.sum(a.to(tl.float32) * b.to(tl.float32), 1)[None, :]
        else:
            total = dot(a, tl.trans(b), total, PRECISION)
    return total


@triton.jit
def tile_scores(row, own, present, position, real, CHUNK: tl.constexpr, PRECISION: tl.constexpr):
    queries, keys = pointers(row.query, own), pointers(row.key, position)
    products = _inner(queries, present, keys, real, row.key.width, CHUNK, PRECISION)
    return tl.where(present[:, None] & real[None, :], products * row.scale, -float("inf"))


@triton.jit
def weight_gradients(
    row, grad_context, grad_weights, index, present, position, real,
    CHUNK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    upstream, values = grad_context + index * row.value.width, pointers(row.value, position)
    grad = _inner(upstream, present, values, real, row.value.width, CHUNK, PRECISION)
    inside = present[:, None] & real[None, :] & given(grad_weights)
    direct = tl.load(weights_at(row, grad_weights, index, position), inside, other=0.0)
    return grad + direct.to(tl.float32)


@triton.jit
def mix(
    factors, tokens, real, width, out, sums, index, present, nonzero, first, last, decay, gain,
    CHUNK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One step of out[index] = gain * (a sum of factors @ tokens), or zero outside `nonzero`.

    The earlier steps are in `sums`, and count `decay` times.
    """
    first, last = scalar_mask(first), scalar_mask(last)
    for start in range(0, width, CHUNK):
        feature = start + tl.arange(0, CHUNK)[None, :]
        at, inside = index[:, None] * width + feature, present[:, None] & (feature < width)
        x = _chunk(tokens, real, feature, width)
        total = tl.load(sums + at, inside & ~first, other=0.0) * decay
        if factors.shape[0] == 1:
            total += tl.sum(tl.trans(factors) * x.to(tl.float32), 0)[None, :]
        elif factors.shape[1] == 1:
            total += factors * x.to(tl.float32)
        else:
            total = dot(factors.to(x.dtype), x, total, PRECISION)
        # Masks rather than a branch, on which Triton 3.6 crashes for sm_90.
        tl.store(out + at, tl.where(nonzero[:, None], total * gain, 0.0), inside & last)
        tl.store(sums + at, total, inside & ~last)
    tl.debug_barrier()  # The next step may read these sums in other threads.
