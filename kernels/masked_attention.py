# mypy: allow-untyped-defs, allow-incomplete-defs
"""context = softmax(scale * query @ key^T) @ value over the real keys of a row, and its gradient.

A program owns a tile of QUERIES queries (in `_key_gradients`, of KEYS keys) and walks over the
tiles of the other side. With one query a row the matmuls are elementwise, and the backward pass is
a single launch.
"""

from math import gcd
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .common import given, launch, matmul_precision, or_null, require_in_bounds
from .masked_attention_tiles import (
    Row,
    mix,
    own_tile,
    pointers,
    real_keys,
    tile_count,
    tile_scores,
    tokens_of,
    weight_gradients,
    weights_at,
)
from .masked_softmax import exponentials, locate, normalized, raise_peak

_FORWARD, _QUERY_GRADIENTS, _KEY_GRADIENTS = (tl.constexpr(i) for i in range(3))

_SIZES = ["rows", "query_slots", "query_total", "key_slots", "key_total", "weight_slots"]
# Widths and strides are counted in UNITs: 16 bytes where they all allow it, for vector loads, and
# otherwise one element. Nothing else about a size makes Triton compile again.
_INTEGERS = [
    *_SIZES,
    *(f"{name}_{axis}" for name in ("query", "key", "value") for axis in ("row", "token")),
    "key_width",
    "value_width",
]

# QUERIES, KEYS, CHUNK and warps. These stay in registers if the loops over tiles do not hoist their
# pointers, hence `disable_licm`.
_ONE_QUERY_TILE = 1, 32, 256, 8
_TILE = 64, 32, 32, 8


@triton.jit
def _forward(row, own, buffers, KEYS: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr):
    context, sums, weights = buffers
    index, present = row.query_begin + own, own < row.query_count
    slots = tl.where(row.weight_slots < 0, row.slots, row.weight_slots)
    peak = tl.full(own.shape, -float("inf"), tl.float32)
    mass = tl.zeros(own.shape, tl.float32)
    last = _last_tile(row.length, KEYS)
    # Weights need their row's sum, so they are written on the way back from the last tile.
    for step in tl.range(0, tl.where(given(weights), 2 * last, last) + 1, disable_licm=True):
        position = tl.minimum(step, 2 * last - step) * KEYS + tl.arange(0, KEYS)
        real = real_keys(row, position)
        scores = tile_scores(row, own, present, position, real, CHUNK, PRECISION)
        if step <= last:
            peak, decay = raise_peak(peak, scores)
            terms = exponentials(scores, peak)
            mass = mass * decay + tl.sum(terms, 1)
            gain = 1.0 / tl.where(mass == 0, 1.0, mass)
            mix(
                terms, pointers(row.value, position), real, row.value.width, context, sums, index,
                present, present, last * 0 == step, last == step, decay[:, None], gain[:, None],
                CHUNK, PRECISION,
            )  # fmt: skip
        if given(weights) & (last <= step):
            at = weights_at(row, weights, index, position)
            tl.store(
                at, normalized(scores, peak, mass), present[:, None] & (position < slots)[None, :]
            )
    if given(weights):
        for start in range((last + 1) * KEYS, slots, KEYS):
            padding = start + tl.arange(0, KEYS).to(tl.int64)
            inside = present[:, None] & (padding < slots)[None, :]
            zeros = tl.zeros(inside.shape, tl.float32)
            tl.store(weights_at(row, weights, index, padding), zeros, inside)


@triton.jit
def _query_gradients(
    row, own, buffers, KEYS: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr
):
    """Also writes each query's `statistics` or, for one query a row, the other two gradients."""
    grad_context, grad_weights, grad_key, grad_value, statistics, grad_query, sums = buffers
    index, present = row.query_begin + own, own < row.query_count
    peak = tl.full(own.shape, -float("inf"), tl.float32)
    mass = tl.zeros(own.shape, tl.float32)
    mean = tl.zeros(own.shape, tl.float32)
    last = _last_tile(row.length, KEYS)
    # Out to the last tile for each query's sums, and back for the gradients.
    steps = tl.where(given(grad_query) | (own.shape[0] == 1), 2 * last, last) + 1
    for step in tl.range(0, steps, disable_licm=True):
        position = tl.minimum(step, 2 * last - step) * KEYS + tl.arange(0, KEYS)
        real = real_keys(row, position)
        scores = tile_scores(row, own, present, position, real, CHUNK, PRECISION)
        grad = weight_gradients(
            row, grad_context, grad_weights, index, present, position, real, CHUNK, PRECISION
        )
        if step <= last:
            peak, decay = raise_peak(peak, scores)
            terms = exponentials(scores, peak)
            mass = mass * decay + tl.sum(terms, 1)
            mean = mean * decay + tl.sum(tl.where(terms == 0, 0.0, terms * grad), 1)
            mean /= tl.where((last == step) & (mass != 0), mass, 1.0)
        if last <= step:
            weights = normalized(scores, peak, mass)
            grad_scores = _score_gradients(weights, grad, mean, row.scale)
            if given(grad_query):
                mix(
                    grad_scores, pointers(row.key, position), real, row.key.width, grad_query, sums,
                    index, present, present, last == step, 2 * last == step, 1.0, 1.0,
                    CHUNK, PRECISION,
                )  # fmt: skip
            if own.shape[0] == 1:
                _spread(
                    row, grad_scores, weights, own, present, position, real, grad_context,
                    grad_key, grad_value, sums, sums, last >= 0, last >= 0, CHUNK, PRECISION,
                )  # fmt: skip
    if own.shape[0] == 1:
        done, end = row.begin + (last + 1) * KEYS, row.begin + row.slots
        if given(grad_key):
            _zero(grad_key, done * row.key.width, end * row.key.width)
        if given(grad_value):
            _zero(grad_value, done * row.value.width, end * row.value.width)
    else:
        tl.store(statistics + 3 * index, peak, present)
        tl.store(statistics + 3 * index + 1, mass, present)
        tl.store(statistics + 3 * index + 2, mean, present)


@triton.jit
def _key_gradients(
    row, position, buffers, QUERIES: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr
):
    grad_context, grad_weights, grad_key, grad_value, statistics, key_sums, value_sums = buffers
    real = real_keys(row, position)
    # A tile of padding takes one step without queries, which writes its zeros.
    query_count = tl.where(tl.max(real.to(tl.int32)) == 1, row.query_count, 0)
    last = _last_tile(query_count, QUERIES)
    for step in tl.range(0, last + 1, disable_licm=True):
        own = step * QUERIES + tl.arange(0, QUERIES).to(tl.int64)
        index, present = row.query_begin + own, own < query_count
        peak = tl.load(statistics + 3 * index, present, other=0.0)
        mass = tl.load(statistics + 3 * index + 1, present, other=0.0)
        mean = tl.load(statistics + 3 * index + 2, present, other=0.0)
        scores = tile_scores(row, own, present, position, real, CHUNK, PRECISION)
        weights = normalized(scores, peak, mass)
        grad = weight_gradients(
            row, grad_context, grad_weights, index, present, position, real, CHUNK, PRECISION
        )
        _spread(
            row, _score_gradients(weights, grad, mean, row.scale), weights, own, present, position,
            real, grad_context, grad_key, grad_value, key_sums, value_sums,
            last * 0 == step, last == step, CHUNK, PRECISION,
        )  # fmt: skip


@triton.jit
def _spread(
    row, grad_scores, weights, own, present, position, real, grad_context,
    grad_key, grad_value, key_sums, value_sums, first, last,
    CHUNK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Adds a tile of queries' terms to the gradients of a tile of keys and values."""
    index, inside = row.begin + position, position < row.slots
    if given(grad_key):
        mix(
            tl.trans(grad_scores), pointers(row.query, own), present, row.key.width, grad_key,
            key_sums, index, inside, real, first, last, 1.0, 1.0, CHUNK, PRECISION,
        )  # fmt: skip
    if given(grad_value):
        upstream = grad_context + (row.query_begin + own) * row.value.width
        mix(
            tl.trans(weights), upstream, present, row.value.width, grad_value, value_sums, index,
            inside, real, first, last, 1.0, 1.0, CHUNK, PRECISION,
        )  # fmt: skip


@triton.jit
def _last_tile(count, TILE: tl.constexpr):
    return tl.maximum(tl.cdiv(count, TILE), 1) - 1


@triton.jit
def _zero(out, begin, end):
    for start in range(begin, end, 1024):
        at = start + tl.arange(0, 1024)
        tl.store(out + at, tl.zeros([1024], tl.float32), at < end)


@triton.jit
def _score_gradients(weights, grad, mean, scale):
    return tl.where(weights == 0, 0.0, weights * (grad - mean[:, None]) * scale)


@triton.jit(do_not_specialize=_INTEGERS)
def _attend(
    buffers, PASS: tl.constexpr,
    query, key, value, query_offsets, key_offsets, lengths, mask,
    query_row, query_token, key_row, key_token, value_row, value_token, key_width, value_width,
    rows, query_slots, query_total, key_slots, key_total, weight_slots, scale,
    UNIT: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    CHUNK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Finds and checks this program's row, and runs a PASS over its tile."""
    program = tl.program_id(0).to(tl.int64)
    if PASS == _KEY_GRADIENTS:
        at, own = own_tile(program, key_offsets, rows, key_slots, key_total, KEYS)
    else:
        at, own = own_tile(program, query_offsets, rows, query_slots, query_total, QUERIES)
    null = (program * 0).to(lengths.dtype)
    query_begin, query_count, _, queries_valid = locate(
        query_offsets, null, at, rows, query_slots, query_total, 1
    )
    begin, slots, length, keys_valid = locate(
        key_offsets, lengths, at, rows, key_slots, key_total, 1
    )
    fits = (weight_slots < 0) | (slots <= weight_slots)
    length = tl.where(fits, length, 0)
    row = Row(
        tokens_of(query, query_offsets, at, query_begin, query_row, query_token, key_width, UNIT),
        tokens_of(key, key_offsets, at, begin, key_row, key_token, key_width, UNIT),
        tokens_of(value, key_offsets, at, begin, value_row, value_token, value_width, UNIT),
        query_begin, query_count, begin, slots, length, mask, weight_slots, scale,
    )  # fmt: skip
    if PASS == _KEY_GRADIENTS:
        # The pass before has checked every row. An assertion is a call, and on sm_90 any call makes
        # ptxas wait after each tensor-core instruction of its kernel.
        if tl.min(own) < slots:
            _key_gradients(row, own, buffers, QUERIES, CHUNK, PRECISION)
    else:
        # Bad offsets could hide a row from the search, so each is also checked by number.
        numbered_valid = locate(query_offsets, null, program, rows, query_slots, query_total, 1)[3]
        require_in_bounds(queries_valid & numbered_valid & keys_valid & fits)
        if tl.min(own) < query_count:
            if PASS == _FORWARD:
                _forward(row, own, buffers, KEYS, CHUNK, PRECISION)
            else:
                _query_gradients(row, own, buffers, KEYS, CHUNK, PRECISION)


class _Plan:
    """The arguments that all three passes share, and their tiles."""

    def __init__(
        self,
        *,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        query_offsets: Tensor | None,
        key_offsets: Tensor | None,
        lengths: Tensor | None,
        mask: Tensor | None,
        strides: tuple[int, ...],
        key_width: int,
        value_width: int,
        scale: float,
        **sizes: int,
    ) -> None:
        self.dtype, self.device = query.dtype, query.device
        precision = matmul_precision(self.dtype)
        self.one_query = sizes["query_slots"] == 1
        if self.one_query:
            precision = "ieee"
        queries, keys, chunk, self.warps = _ONE_QUERY_TILE if self.one_query else _TILE
        rows = sizes["rows"]
        self.query_tiles = tile_count(
            query_offsets is not None, rows, sizes["query_total"], queries
        )
        self.key_tiles = tile_count(key_offsets is not None, rows, sizes["key_total"], keys)
        # Whether a row may have several tiles of that side.
        self.long_queries = (sizes["query_slots"] or sizes["query_total"]) > queries
        self.long_keys = (sizes["key_slots"] or sizes["key_total"]) > keys
        spans, unit = (*strides, key_width, value_width), 16 // self.dtype.itemsize
        unit = 1 if gcd(*spans) % unit else unit
        self.args = (
            query,
            key,
            value,
            *(or_null(x, torch.int64, self.device) for x in (query_offsets, key_offsets, lengths)),
            or_null(mask, torch.bool, self.device),
            *(span // unit for span in spans),
            *(sizes[name] for name in _SIZES),
            float(scale),
            unit,
            queries,
            keys,
            chunk,
            precision,
        )

    def sums(self, out: Tensor | None, needed: bool) -> Tensor:
        """Float32 memory for the running sums of `out`."""
        if out is None or not needed:
            return or_null(None, torch.float32, self.device)
        return out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)

    def launch(self, which: Any, *tensors: Tensor | None) -> None:
        grid = (self.key_tiles if which is _KEY_GRADIENTS else self.query_tiles,)
        buffers = tuple([or_null(tensor, self.dtype, self.device) for tensor in tensors])
        launch(_attend, grid, buffers, which.value, *self.args, num_warps=self.warps, num_stages=2)


def forward(context: Tensor, weights: Tensor | None, **problem: Any) -> None:
    plan = _Plan(**problem)
    plan.launch(_FORWARD, context, plan.sums(context, plan.long_keys), weights)


def backward(
    grad_context: Tensor,
    grad_weights: Tensor | None,
    grad_query: Tensor | None,
    grad_key: Tensor | None,
    grad_value: Tensor | None,
    key_is_value: bool,
    **problem: Any,
) -> None:
    plan = _Plan(**problem)
    if key_is_value and grad_key is not None:
        grad_value = torch.empty_like(grad_key)
    statistics = or_null(None, torch.float32, plan.device)
    if not plan.one_query:
        statistics = statistics.new_empty(problem["query_total"], 3)
    shared = (grad_context, grad_weights, grad_key, grad_value, statistics)
    plan.launch(_QUERY_GRADIENTS, *shared, grad_query, plan.sums(grad_query, plan.long_keys))
    if not plan.one_query and (grad_key is not None or grad_value is not None):
        sums = [plan.sums(grad, plan.long_queries) for grad in (grad_key, grad_value)]
        plan.launch(_KEY_GRADIENTS, *shared, *sums)
    if key_is_value and grad_key is not None and grad_value is not None:
        grad_key += grad_value
