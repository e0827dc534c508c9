# mypy: allow-untyped-defs, allow-incomplete-defs
"""The beam's cross-entropy and its gradient: a launch for each step, a program for each example.

The *slots* of all steps' candidates lie end to end, and so do all steps' rows. `ranks` counts the
valid slots up to and including each, so the row that a slot leads to is `examples + rank - 1`.

`_grow` passes path scores down the steps. Backward repeats that, `_weigh` passes probabilities up
again, and `_collect` gives each token the sum of its slots in their order.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import cdiv, given, launch, or_null, require_in_bounds, scalar_mask

# `trail[step, example]`: the example's rows, gold's row (-1 once it has fallen off), and gold's
# column at this step (k if it falls off here).
_FIRST, _END, _GOLD_ROW, _GOLD_COLUMN, _TRAIL = (tl.constexpr(i) for i in range(5))
# `outcomes[:, example]`: the loss, the best path's score, and the sum of e^(score - best).
_LOSS, _BEST, _MASS = (tl.constexpr(i) for i in range(3))

_SIZES = ["step", "steps", "examples", "all_rows", "tokens", "rows", "k", "row_base", "slot_base"]
# Often slices of one tensor, and never read in vectors.
_INPUTS = ["scores", "offsets", "golds"]


@triton.jit
def _read_rows(offsets, prefixes, row, present, tokens, step):
    """Each row's first token, its length, and the score of the path that leads to it."""
    begin = tl.load(offsets + row, present, other=0)
    end = tl.load(offsets + row + 1, present, other=0)
    valid = (begin >= 0) & (begin <= end) & (end <= tokens)
    require_in_bounds(valid)
    prefix = tl.load(prefixes + row, present & scalar_mask(step > 0), other=0.0)
    return begin, tl.where(valid, end - begin, 0), prefix


@triton.jit
def _extend(scores, begin, length, prefix, position, present):
    """Whether each position is a token of its row, and the score of the path through it or -inf."""
    real = present & (position >= 0) & (position < length)
    require_in_bounds(real | ~present)
    score = tl.load(scores + begin + position, real, other=0.0).to(tl.float32)
    return real, tl.where(real, prefix + score, -float("inf"))


@triton.jit
def _read_gold(scores, offsets, prefixes, gold, gold_row, tokens, step):
    """Whether gold is a token of its row, which token, and its path's score."""
    live = gold_row >= 0
    begin, length, prefix = _read_rows(offsets, prefixes, gold_row, live, tokens, step)
    real, path = _extend(scores, begin, length, prefix, gold, live)
    return real, begin + gold, path


@triton.jit
def _raise_best(best, mass, higher):
    """The new best score, what to subtract from scores, and `mass` in those terms."""
    higher = tl.maximum(best, higher)
    shift = tl.where(higher == -float("inf"), 0.0, higher)
    return higher, shift, mass * tl.exp(best - shift)


@triton.jit
def _valid_before(ranks, slot):
    return tl.load(ranks + slot - 1, slot > 0, other=0)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=_INPUTS)
def _grow(
    scores, offsets, groups, golds, candidates, ranks, prefixes, trail, outcomes,
    step, steps, examples, all_rows, tokens, rows, k, row_base, slot_base,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    example = tl.program_id(0).to(tl.int64)
    here = trail + (step.to(tl.int64) * examples + example) * _TRAIL
    first = tl.load(here + _FIRST, step > 0, other=example)
    end = tl.load(here + _END, step > 0, other=example + 1)
    gold_row = tl.load(here + _GOLD_ROW, step > 0, other=example)
    valid = (end <= rows) & ((example < examples - 1) | (end == rows))
    valid &= tl.load(groups + example, given(groups), other=first) == first
    valid &= tl.load(groups + example + 1, given(groups), other=end) == end
    require_in_bounds(valid & (tl.load(offsets) == 0) & (tl.load(offsets + rows) == tokens))
    first, end = tl.where(valid, first, 0), tl.where(valid, end, 0)
    gold_row = tl.where(valid, gold_row, -1)

    gold = tl.load(golds + example)
    gold_column = k.to(tl.int64)
    best = tl.full([], -float("inf"), tl.float32)
    mass = tl.full([], 0.0, tl.float32)
    for first_row in range(first, end, ROWS):
        row = first_row + tl.arange(0, ROWS).to(tl.int64)[:, None]
        begin, length, prefix = _read_rows(
            offsets, prefixes + row_base, row, row < end, tokens, step
        )
        for first_column in range(0, k.to(tl.int64), COLUMNS):
            column = first_column + tl.arange(0, COLUMNS).to(tl.int64)[None, :]
            slot = slot_base + row * k + column
            position = tl.load(candidates + slot, (row < end) & (column < k), other=-1)
            real, path = _extend(scores, begin, length, prefix, position, position != -1)
            child = examples + tl.load(ranks + slot, real, other=0) - 1
            tl.store(prefixes + child, path, real & (child < all_rows))
            is_gold = real & (row == gold_row) & (position == gold)
            gold_column = tl.minimum(gold_column, tl.min(tl.where(is_gold, column, k)))
            best, shift, mass = _raise_best(best, mass, tl.max(path))
            mass += tl.sum(tl.exp(path - shift))

    _, _, gold_path = _read_gold(scores, offsets, prefixes + row_base, gold, gold_row, tokens, step)
    fell_off = gold_column == k
    if fell_off:
        best, gold_shift, mass = _raise_best(best, mass, gold_path)
        mass += tl.exp(gold_path - gold_shift)
    if (gold_row >= 0) & (fell_off | (step == steps - 1)):
        outcome = outcomes + example
        tl.store(outcome + _LOSS * examples.to(tl.int64), (best - gold_path) + tl.log(mass))
        tl.store(outcome + _BEST * examples.to(tl.int64), best)
        tl.store(outcome + _MASS * examples.to(tl.int64), mass)

    tl.debug_barrier()  # Every warp has read this step's trail.
    tl.store(here + _FIRST, first)
    tl.store(here + _END, end)
    tl.store(here + _GOLD_ROW, gold_row)
    tl.store(here + _GOLD_COLUMN, gold_column)
    there = here + examples.to(tl.int64) * _TRAIL
    earlier = _valid_before(ranks, slot_base)
    gold_slot = slot_base + tl.where(fell_off, 0, gold_row * k + gold_column)
    tl.store(there + _FIRST, _valid_before(ranks, slot_base + first * k) - earlier)
    tl.store(there + _END, _valid_before(ranks, slot_base + end * k) - earlier)
    tl.store(there + _GOLD_ROW, tl.where(fell_off, -1, _valid_before(ranks, gold_slot) - earlier))


@triton.jit
def _claim(weights, claims, slot, token, weight, real, all_slots):
    """Keeps a slot's weight, and widens the range of slots that name its token. A zero in `claims`
    means none, so the first slot is counted from the end."""
    tl.store(weights + slot, weight, real)
    tl.atomic_max(claims + 2 * token, all_slots - slot, real, sem="relaxed")
    tl.atomic_max(claims + 2 * token + 1, slot + 1, real, sem="relaxed")


@triton.jit(
    do_not_specialize=[*_SIZES, "token_base", "all_slots", "grad_stride", "divisor"],
    do_not_specialize_on_alignment=_INPUTS,
)
def _weigh(
    scores, offsets, golds, candidates, ranks, prefixes, trail, outcomes,
    grad_loss, masses, weights, claims, token_base, all_slots, grad_stride, divisor,
    step, steps, examples, all_rows, tokens, rows, k, row_base, slot_base,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    example = tl.program_id(0).to(tl.int64)
    here = trail + (step.to(tl.int64) * examples + example) * _TRAIL
    gold_row, gold_column = tl.load(here + _GOLD_ROW), tl.load(here + _GOLD_COLUMN)
    if gold_row >= 0:
        fell_off = gold_column == k
        leaves = fell_off | (step == steps - 1)
        scale = tl.load(grad_loss + example * grad_stride).to(tl.float32) / divisor
        best = tl.load(outcomes + _BEST * examples.to(tl.int64) + example)
        factor = scale / tl.load(outcomes + _MASS * examples.to(tl.int64) + example)

        # A fallen gold has a slot of its own, after all the others.
        gold_real, gold_token, gold_path = _read_gold(
            scores, offsets, prefixes + row_base, tl.load(golds + example), gold_row, tokens, step
        )
        fallen = tl.where(fell_off, tl.exp(gold_path - best) * factor - scale, 0.0)
        _claim(
            weights, claims, all_slots - examples + example, token_base + gold_token, fallen,
            gold_real & fell_off, all_slots,
        )  # fmt: skip

        end = tl.load(here + _END)
        for first_row in range(tl.load(here + _FIRST), end, ROWS):
            row = first_row + tl.arange(0, ROWS).to(tl.int64)[:, None]
            begin, length, prefix = _read_rows(
                offsets, prefixes + row_base, row, row < end, tokens, step
            )
            mass = tl.where(row == gold_row, fallen, 0.0)
            for first_column in range(0, k.to(tl.int64), COLUMNS):
                column = first_column + tl.arange(0, COLUMNS).to(tl.int64)[None, :]
                slot = slot_base + row * k + column
                position = tl.load(candidates + slot, (row < end) & (column < k), other=-1)
                real, path = _extend(scores, begin, length, prefix, position, position != -1)
                if leaves:
                    is_gold = (row == gold_row) & (column == gold_column)
                    weight = tl.exp(path - best) * factor - tl.where(is_gold, scale, 0.0)
                    weight = tl.where(real, weight, 0.0)
                else:
                    child = examples + tl.load(ranks + slot, real, other=0) - 1
                    weight = tl.load(masses + child, real & (child < all_rows), other=0.0)
                token = token_base + begin + position
                _claim(weights, claims, slot, token, weight, real, all_slots)
                mass += tl.sum(weight, 1)[:, None]
            tl.store(masses + row_base + row, mass, row < end)


@triton.jit(do_not_specialize=["tokens", "slots", "all_slots"])
def _collect(candidates, weights, claims, grad, tokens, slots, all_slots, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    first = all_slots - tl.load(claims + 2 * token, token < tokens, other=0)
    last = tl.load(claims + 2 * token + 1, token < tokens, other=0) - 1
    total = tl.load(weights + first, first <= last, other=0.0)
    # Only a repeated candidate has more than one slot, and its slots share a row.
    repeated = (first < last) & (last < slots)
    position = tl.load(candidates + first, repeated, other=0)
    for distance in range(1, tl.max(tl.where(repeated, last - first, 0)) + 1):
        slot = first + distance
        same = tl.load(candidates + slot, repeated & (slot <= last), other=-1) == position
        total += tl.load(weights + slot, same & repeated & (slot <= last), other=0.0)
    tl.store(grad + token, total, token < tokens)


class _Search:
    """The searches of a batch, grown to their ends."""

    def __init__(
        self,
        scores: Sequence[Tensor],
        offsets: Sequence[Tensor],
        groups: Sequence[Tensor | None],
        candidates: Sequence[Tensor],
        gold: Sequence[Tensor],
        tokens: Sequence[int],
        rows: Sequence[int],
        widths: Sequence[int],
        examples: int,
    ) -> None:
        if examples == 0 and (any(rows) or any(tokens)):
            raise IndexError("fastrnn: a batch of no examples has rows or tokens")
        device, steps, all_rows = scores[0].device, len(scores), sum(rows)
        self.candidates = torch.cat([step.flatten() for step in candidates])
        self.prefixes = torch.empty(all_rows, dtype=torch.float32, device=device)
        self.outcomes = self.prefixes.new_empty(3, examples)
        trail = self.candidates.new_empty(steps + 1, examples, _TRAIL.value)
        ranks = (self.candidates != -1).cumsum(0)
        self.buffers = (self.candidates, ranks, self.prefixes, trail, self.outcomes)
        self.sizes: list[tuple[int, ...]] = []
        row_base = slot_base = 0
        for step, k in enumerate(widths):
            tile = (16, 32) if k <= 128 else (1, 512)
            own = (tokens[step], rows[step], k, row_base, slot_base)
            self.sizes.append((step, steps, examples, all_rows, *own, *tile))
            launch(
                _grow, (examples,), scores[step], offsets[step],
                or_null(groups[step], torch.int64, device), gold[step],
                *self.buffers, *self.sizes[step],
            )  # fmt: skip
            row_base += rows[step]
            slot_base += rows[step] * k


def forward(loss: Tensor, reduced: bool, divisor: int, **steps: Any) -> None:
    losses = _Search(**steps).outcomes[_LOSS.value]
    if reduced:
        torch.div(losses.sum(), divisor, out=loss)
    else:
        loss.copy_(losses)


def backward(grad_loss: Tensor, grad: Tensor, reduced: bool, divisor: int, **steps: Any) -> None:
    search, examples, tokens = _Search(**steps), steps["examples"], grad.shape[0]
    slots = search.candidates.shape[0]
    masses, weights = torch.empty_like(search.prefixes), grad.new_empty(slots + examples)
    claims = search.candidates.new_zeros(tokens, 2)
    token_base = tokens
    for step in reversed(range(len(search.sizes))):
        token_base -= steps["tokens"][step]
        launch(
            _weigh, (examples,), steps["scores"][step], steps["offsets"][step], steps["gold"][step],
            *search.buffers, grad_loss, masses, weights, claims,
            token_base, slots + examples, int(not reduced), divisor, *search.sizes[step],
        )  # fmt: skip
    launch(
        _collect, (cdiv(tokens, 512),), search.candidates, weights, claims, grad,
        tokens, slots, slots + examples, 512,
    )  # fmt: skip
