"""A stack of recurrent layers of any cell on torch's own fused op: cuDNN, MIOpen, oneDNN or MPS.

That op takes padded sequences of one length, or packed ones that are not empty, and runs a single
direction forwards only. Other rows are gathered into one of those forms and scattered back.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrnn._op import autocast, autocasts
from fastrnn._validation import move
from fastrnn.ops.rnn.rows import Rows
from fastrnn.reference._precision import without_autocast


class Stack(NamedTuple):
    function: Callable[..., tuple[Tensor, ...]]  # torch.lstm, gru, rnn_tanh or rnn_relu.
    weights: list[Tensor]  # As `_flat_weights`.
    layers: int
    directions: int
    reverse: bool  # Whether the only direction runs backwards.
    dropout: float


def run_layers(stack: Stack, rows: Rows, states: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The output and then the last states, each of which is `[layers * directions, B, units]`.

    The arguments must be valid, and hold a token.
    """
    x, reverse = rows.x, stack.reverse
    lengths = _lengths(rows, reverse)
    if lengths is None:
        time = int(rows.batch_first)
        out, *last = _call(stack, x.flip(time) if reverse else x, rows.batch_sizes, states, time)
        return (out.flip(time) if reverse else out).contiguous(), *last

    sizes, order, tokens = map(torch.from_numpy, _packing(rows, lengths, reverse))
    order, tokens = move(order, x.device), move(tokens, x.device)
    x = x.flatten(0, -2)
    first = [state.index_select(1, order) for state in states]
    packed, *last = _call(stack, x.index_select(0, tokens), sizes, first, 0)
    out = packed.new_zeros(len(x), packed.shape[1]).index_copy_(0, tokens, packed)
    # An empty sequence keeps its first state.
    last = [a.to(b.dtype).index_copy(1, order, b) for a, b in zip(states, last, strict=True)]
    return out.unflatten(0, rows.x.shape[:-1]), *last


def _call(
    stack: Stack, x: Tensor, sizes: Tensor | None, states: Sequence[Tensor], time_axis: int
) -> tuple[Tensor, ...]:
    function, weights, layers, directions, _, dropout = stack
    if autocasts(x) and not _cudnn_casts(x):
        x, *cast = autocast(x, *states, *weights)
        with without_autocast(x):
            stack = stack._replace(weights=cast[len(states) :])
            return _call(stack, x, sizes, cast[: len(states)], time_axis)
    # cuDNN keeps what its backward pass needs only when it is told that this is training.
    training = (
        dropout > 0
        or torch.jit.is_tracing()  # A trace serves any grad mode.
        or (torch.is_grad_enabled() and any(t.requires_grad for t in (*weights, x, *states)))
    )
    biased = len(weights) >= 4 * layers * directions
    settings = (weights, biased, layers, dropout, training, directions == 2)
    hx: Any = [state.contiguous() for state in states]
    hx = hx if len(hx) > 1 else hx[0]
    if sizes is None:
        return function(x, hx, *settings, time_axis == 1)
    return function(x, sizes, hx, *settings)


def _cudnn_casts(x: Tensor) -> bool:
    """Whether torch casts for autocast itself, which keeps the weights in one storage."""
    return torch.get_autocast_dtype("cuda") == torch.float16 and torch.cudnn_is_acceptable(x)


def _lengths(rows: Rows, reverse: bool) -> np.ndarray | None:
    """Each sequence's length, or None if torch takes the rows as they lie."""
    if rows.offsets is not None:
        return np.diff(rows.offsets.numpy(force=True))
    if rows.lengths is not None:
        lengths = rows.lengths.numpy(force=True)
        return lengths if lengths.min() != rows.steps else None
    if rows.batch_sizes is None or torch.jit.is_tracing():
        return None
    sizes = rows.batch_sizes.numpy(force=True)
    if not reverse and sizes[0] == rows.batch and sizes[-1] > 0:
        return None
    return _count_above(sizes, rows.batch)


def _count_above(values: np.ndarray, limit: int) -> np.ndarray:
    """For each number below `limit`, how many of `values` are greater."""
    return len(values) - np.bincount(values, minlength=limit).cumsum()[:limit]


def _packing(rows: Rows, lengths: np.ndarray, reverse: bool) -> tuple[np.ndarray, ...]:
    """The batch sizes, the sequences that have a token by rank, and each packed token's row."""
    sizes = _count_above(lengths, lengths.max())
    order = np.argsort(-lengths, kind="stable")[: sizes[0]]
    starts = sizes.cumsum() - sizes
    step = np.arange(len(sizes)).repeat(sizes)
    sequence = order[np.arange(len(step)) - starts[step]]
    time = lengths[sequence] - 1 - step if reverse else step
    if rows.offsets is not None:
        tokens = (lengths.cumsum() - lengths)[sequence] + time
    elif rows.batch_sizes is not None:
        tokens = starts[time] + sequence
    elif rows.batch_first:
        tokens = sequence * rows.x.shape[1] + time
    else:
        tokens = time * rows.batch + sequence
    return sizes, order, tokens
