# mypy: allow-untyped-defs, allow-incomplete-defs
"""`sub_nested_seq` and `seq_slice`: lay the selected segments out, copy them, add their gradients.

An *owner* is a row of the selectors: an example for `indices`, a row of tokens for `starts` and
`ends`. The host synchronises once, for the output's sizes. Whether the selectors and offsets were
valid comes back with those, so bad ones raise an ordinary error and leave the device usable.

Backward, a program owns a block of the input's gradient. A stable sort of the (block, segment)
overlaps tells it which segments to add, in the order of the output.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import cdiv, given, launch, or_null, require_in_bounds

# The entries of the summary that the host reads. The first four are the op's `sizes`.
_TOKENS, _SEGMENTS, _LONGEST, _LARGEST, _INVALID = (tl.constexpr(i) for i in range(5))
_SUMMARY = 6  # Even, so that what follows it is aligned to 16 bytes.
_BLOCK = 1024
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.int8}


@triton.jit(do_not_specialize=["owners", "rows", "k"])
def _walk(
    bounds, offsets, indices, starts, ends, owners, rows, k, tally, summary, sources, out_offsets,
    WRITE: tl.constexpr, OWNERS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Counts each owner's segments and tokens into `tally` or, given its prefix sums, WRITEs them.

    `tally` is a zero, every owner's segments, and then every owner's tokens.
    """
    owner = tl.program_id(0).to(tl.int64) * OWNERS + tl.arange(0, OWNERS)
    present = owner < owners
    first = tl.load(bounds + owner, present, other=0)[:, None]
    size = tl.load(bounds + owner + 1, present, other=0)[:, None] - first
    stop = tl.where(present, k.to(tl.int64), 0)
    tokens = tl.zeros([OWNERS], tl.int64)
    longest = tl.zeros([OWNERS], tl.int64)
    invalid = tl.zeros([OWNERS], tl.int32)
    if WRITE:
        segments_before = tl.load(tally + owner, present, other=0)[:, None]
        tokens = tl.load(tally + owners + owner, present, other=0) - tl.load(tally + owners)
    for first_column in range(0, k.to(tl.int64), COLUMNS):
        column = first_column + tl.arange(0, COLUMNS).to(tl.int64)[None, :]
        slot, read = owner[:, None] * k + column, column < stop[:, None]
        index = tl.load(indices + slot, read & given(indices), other=0)
        start = tl.load(starts + slot, read & given(starts), other=0)
        end = tl.load(ends + slot, read & given(ends), other=0)
        stops = (index == -1) | (start == -1) | (end == -1)
        stop = tl.minimum(stop, tl.min(tl.where(stops, column, k), 1))
        read = column < stop[:, None]
        if given(indices):
            row = first + index
            valid = (index >= 0) & (index < size) & (row >= 0) & (row < rows)
            source = tl.load(offsets + row, read & valid, other=0)
            length = tl.load(offsets + row + 1, read & valid, other=0) - source
        else:
            last = tl.where(given(ends), end, size - 1)
            valid = (start >= 0) & (start <= last) & (last < size)
            source = first + start
            length = tl.where(read & valid, last - start + 1, 0)
        if WRITE:
            tl.store(sources + segments_before + column, source, read)
            after = tokens[:, None] + tl.cumsum(length, 1)
            tl.store(out_offsets + segments_before + column + 1, after, read)
        tokens += tl.sum(length, 1)
        longest = tl.maximum(longest, tl.max(length, 1))
        invalid |= tl.max((read & ~valid).to(tl.int32), 1)
    if WRITE:
        tl.store(out_offsets, 0, tl.program_id(0) == 0)
    else:
        tl.store(tally + 1 + owner, stop, present)
        tl.store(tally + 1 + owners + owner, tokens, present)
        tl.atomic_max(summary + _LONGEST, tl.max(longest))
        tl.atomic_max(summary + _INVALID, tl.max(invalid).to(tl.int64))


@triton.jit
def _rising(offsets, at, count, total):
    """Whether entries `at` belong to offsets[count + 1] that rise from 0 to `total`."""
    offset = tl.load(offsets + at, at <= count, other=total)
    following = tl.load(offsets + at + 1, at < count, other=total)
    return (offset <= following) & ((at != 0) | (offset == 0)) & ((at != count) | (offset == total))


@triton.jit(do_not_specialize=["owners", "tokens", "rows", "examples", "whole_rows"])
def _summarise(
    offsets, groups, tally, out_groups, summary, owners, tokens, rows, examples, whole_rows,
    BLOCK: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    valid = _rising(offsets, at, rows, tokens)
    if given(groups):
        valid &= _rising(groups, at, examples, rows)
    tl.atomic_max(summary + _INVALID, tl.max((~valid).to(tl.int64)))
    before = _segments_before(tally, groups, tl.minimum(at, examples), owners, whole_rows)
    after = _segments_before(tally, groups, tl.minimum(at + 1, examples), owners, whole_rows)
    tl.store(out_groups + at, before, at <= examples)
    tl.atomic_max(summary + _LARGEST, tl.max(after - before))
    if tl.program_id(0) == 0:
        segments = tl.load(tally + owners)
        tl.store(summary + _SEGMENTS, segments)
        tl.store(summary + _TOKENS, tl.load(tally + owners + owners) - segments)


@triton.jit
def _segments_before(tally, groups, example, owners, whole_rows):
    row = tl.load(groups + example, given(groups), other=example * owners)
    owner = tl.where(whole_rows != 0, example, row)
    return tl.load(tally + tl.minimum(tl.maximum(owner, 0), owners))


@triton.jit
def _search(array, first, count, target, scale, DIVISOR: tl.constexpr, SLOPE: tl.constexpr):
    """The first of `count` places i from `first`, or the place after them, whose rising key
    `array[i] * scale // DIVISOR + SLOPE * i` is above `target`."""
    place = (first + target * 0).to(tl.int64)
    left = count.to(tl.int64)
    while left > 0:
        half = (left + 1) // 2
        probe = place + half - 1
        key = tl.load(array + probe).to(tl.int64) * scale // DIVISOR + SLOPE * probe
        place += tl.where(key <= target, half, 0)
        left -= half
    return place


@triton.jit(do_not_specialize=["segments", "width", "size"])
def _copy(values, out, sources, out_offsets, segments, width, size, BLOCK: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * BLOCK
    word = first + tl.arange(0, BLOCK)
    # Most blocks lie inside one segment, and then the search for each word has nothing to do.
    low = _search(out_offsets + 1, 0, segments - 1, first, width, 1, 0)
    high = _search(out_offsets + 1, 0, segments - 1, first + BLOCK - 1, width, 1, 0)
    segment = _search(out_offsets + 1, low, high - low, word, width, 1, 0)
    shift = (tl.load(sources + segment) - tl.load(out_offsets + segment)) * width
    tl.store(out + word, tl.load(values + word + shift, word < size), word < size)


@triton.jit
def _span(sources, out_offsets, segment, width, mask):
    """A segment's first element in the input, its first in the output, and their number."""
    begin = tl.load(out_offsets + segment, mask, other=0)
    length = tl.load(out_offsets + segment + 1, mask, other=0) - begin
    return tl.load(sources + segment, mask, other=0) * width, begin * width, length * width


@triton.jit(do_not_specialize=["slots", "segments", "tokens", "out_tokens", "width"])
def _list_overlaps(
    sources, out_offsets, blocks, owners, slots, segments, tokens, out_tokens, width,
    BLOCK: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """Segment s has the slots from 2s + (its first output element) // BLOCK: enough for any
    alignment, and known without a count. Each gets a block that it overlaps, or -1."""
    slot = tl.program_id(0).to(tl.int64) * SLOTS + tl.arange(0, SLOTS)
    source, _, length = _span(sources, out_offsets, slot, 1, slot < segments)
    inside = (source >= 0) & (source <= tokens - length)
    require_in_bounds(_rising(out_offsets, slot, segments, out_tokens) & inside)

    segment = _search(out_offsets, 0, segments, slot, width, BLOCK, 2) - 1
    source, begin, count = _span(sources, out_offsets, segment, width, segment >= 0)
    block = source // BLOCK + slot - (2 * segment + begin // BLOCK)
    overlaps = (count > 0) & (block * BLOCK < source + count)
    tl.store(blocks + slot, tl.where(overlaps, block, -1), slot < slots)
    tl.store(owners + slot, segment, slot < slots)


@triton.jit(do_not_specialize=["slots", "width", "size", "out_size"])
def _add_overlaps(
    grad_out, grad, sources, out_offsets, blocks, order, owners, slots, width, size, out_size,
    BLOCK: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0).to(tl.int64)
    element = block * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    first = _search(blocks, 0, slots, block - 1, 1, 1, 0)
    for overlap in range(first, _search(blocks, 0, slots, block, 1, 1, 0)):
        segment = tl.load(owners + tl.load(order + overlap))
        source, begin, count = _span(sources, out_offsets, segment, width, segment >= 0)
        at = begin + element - source
        inside = (element >= source) & (element < source + count) & (at >= 0) & (at < out_size)
        total += tl.load(grad_out + at, inside, other=0.0).to(tl.float32)
    tl.store(grad + element, total, element < size)


def _launch_walk(
    buffers: tuple[Tensor, ...],
    write: bool,
    *,
    offsets: Tensor,
    groups: Tensor,
    indices: Tensor | None,
    starts: Tensor | None,
    ends: Tensor | None,
    whole_rows: bool,
    rows: int,
    k: int,
    **unused: Any,
) -> None:
    bounds = groups if whole_rows else offsets
    owners = bounds.shape[0] - 1
    selectors = [or_null(s, torch.int64, offsets.device) for s in (indices, starts, ends)]
    tile = (16, 32) if k <= 128 else (1, 512)
    grid = (max(1, cdiv(owners, tile[0])),)
    launch(_walk, grid, bounds, offsets, *selectors, owners, rows, k, *buffers, write, *tile)


def measure(sizes: Tensor, tally: Tensor, out_groups: Tensor, **selectors: Any) -> None:
    """Fills `sizes`, which is on the host, `out_groups`, and `tally` for `forward`."""
    offsets, rows, examples = selectors["offsets"], selectors["rows"], selectors["examples"]
    owners = examples if selectors["whole_rows"] else rows
    summary, counts = offsets.new_zeros(_SUMMARY + len(tally)).tensor_split([_SUMMARY])
    _launch_walk((counts, summary, counts, counts), False, **selectors)
    torch.cumsum(counts, 0, out=tally)
    groups = or_null(selectors["groups"], torch.int64, offsets.device)
    launch(
        _summarise, (max(rows, examples) // _BLOCK + 1,), offsets, groups, tally, out_groups,
        summary, owners, selectors["tokens"], rows, examples, int(selectors["whole_rows"]), _BLOCK,
    )  # fmt: skip
    found = summary.cpu()
    if found[_INVALID.value]:
        raise IndexError("fastrnn: an offset or index is out of range")
    sizes.copy_(found[: len(sizes)])


def forward(
    tally: Tensor,
    values: Tensor,
    out: Tensor,
    out_offsets: Tensor,
    sources: Tensor,
    segments: int,
    width: int,
    element_bytes: int,
    **selectors: Any,
) -> None:
    _launch_walk((tally, tally, sources, out_offsets), True, **selectors)
    if out.numel():
        copy(values, out, sources, out_offsets, segments, width * element_bytes)


def copy(
    values: Tensor,
    out: Tensor,
    sources: Tensor,
    out_offsets: Tensor,
    segments: int,
    token_bytes: int,
) -> None:
    """Copy in the widest words that divide a token and the input's address."""
    skipped = values.storage_offset() * values.itemsize
    word = next(n for n in _WORDS if (token_bytes | skipped | values.data_ptr()) % n == 0)
    values, out = (
        t.detach().as_strided([t.numel()], [1]).view(_WORDS[word]) for t in (values, out)
    )
    size = out.numel()
    launch(
        _copy, (cdiv(size, _BLOCK),), values, out, sources, out_offsets,
        segments, token_bytes // word, size, _BLOCK,
    )  # fmt: skip


def backward(
    grad_out: Tensor,
    grad: Tensor,
    sources: Tensor,
    out_offsets: Tensor,
    segments: int,
    tokens: int,
    out_tokens: int,
    width: int,
) -> None:
    size, out_size = grad.numel(), grad_out.numel()
    # Each overlap costs a whole block's loads, so short segments get small blocks.
    block, warps = (1024, 4) if out_size >= 256 * segments else (64, 1)
    slots = 2 * segments + out_size // block + 1
    blocks, owners = sources.new_empty(slots, dtype=torch.int32), sources.new_empty(slots)
    launch(
        _list_overlaps, (cdiv(slots, 256),), sources, out_offsets, blocks, owners,
        slots, segments, tokens, out_tokens, width, block, 256,
    )  # fmt: skip
    launch(
        _add_overlaps, (cdiv(size, block),), grad_out, grad, sources, out_offsets,
        *blocks.sort(stable=True), owners, slots, width, size, out_size, block, num_warps=warps,
    )  # fmt: skip
