"""The LSTM on torch's own fused op, for the calls that `_backend.prefers_torch` sends there."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrnn._op import autocasts
from fastrnn._storage import any_freed, check_storages_in_backward
from fastrnn.ops.rnn.rows import Rows
from fastrnn.ops.rnn.torch_op import Stack, run_layers
from fastrnn.reference import rnn as reference
from fastrnn.reference.rnn import Layer


def on_torch(
    rows: Rows,
    hx: Sequence[Tensor | None],
    weights: Sequence[Sequence[Any]],
    directions: int,
    reverse: bool,
    dropout: float,
) -> tuple[Tensor, ...] | None:
    """(out, h_n, c_n) of all layers, or None if the call has no token or is not an nn.LSTM's.

    The indices in `rows` must be valid. torch's op checks little, so the rest is checked here.
    """
    x, (h0, c0), tracing = rows.x, hx, torch.jit.is_tracing()
    flat = [weight for group in weights for weight in group]
    if not tracing and not (_has_tokens(rows) and _is_nn_lstm(rows, hx, weights, flat, directions)):
        return None
    gates, units = weights[0][1].shape
    if h0 is None:
        h0 = x.new_zeros(len(weights), rows.batch, units)
        if c0 is None and len(weights[0]) % 2 == 0:
            c0 = h0
    if c0 is None:
        c0 = x.new_zeros(len(weights), rows.batch, gates // 4)
    stack = Stack(torch.lstm, flat, len(weights) // directions, directions, reverse, dropout)
    results = run_layers(stack, rows, (h0, c0))
    if results[0].requires_grad and not tracing:
        tensors = {f"weights[{i}]": weight for i, weight in enumerate(flat)}
        check_storages_in_backward(results, tensors | {"input": x, "h_0": hx[0], "c_0": hx[1]})
    return results


def _has_tokens(rows: Rows) -> bool:
    return rows.x.numel() > 0 and (rows.lengths is None or bool(rows.lengths.any()))


def _is_nn_lstm(
    rows: Rows,
    hx: Sequence[Tensor | None],
    weights: Sequence[Sequence[Any]],
    flat: list[Any],
    directions: int,
) -> bool:
    x, first = rows.x, weights[0][1].shape
    shape, dtype, device = x.shape, x.dtype, x.device
    if len(shape) != 2 + (rows.offsets is None and rows.batch_sizes is None) or len(first) != 2:
        return False
    shapes = _shapes(shape[-1], first[0], first[1], len(weights[0]), len(weights), directions)
    if shapes is None:
        return False
    tensors = [x, *flat]
    shapes = [shape, *shapes]
    for state, size in zip(hx, (first[1], first[0] // 4), strict=True):
        if state is not None:
            tensors.append(state)
            shapes.append((len(weights), rows.batch, size))
    for tensor, wanted in zip(tensors, shapes, strict=True):
        if tensor is None or tensor.shape != wanted or tensor.device != device:
            return False
        if tensor.dtype != dtype and (torch.float64 in (dtype, tensor.dtype) or not autocasts(x)):
            return False
    return not any_freed(tensors)


def _shapes(
    inputs: int, gates: int, units: int, kinds: int, count: int, directions: int
) -> list[Any] | None:
    """Of `count` groups of `kinds` weights, if nn.LSTM's weight_hh can be [gates, units]."""
    hidden, projected = gates // 4, kinds % 2
    if gates % 4 or not (0 < units < hidden if projected else 0 < units == hidden):
        return None
    others = [(gates, units), *[(gates,)] * (kinds // 4 * 2), *[(units, hidden)] * projected]
    upper = [(gates, directions * units), *others] * (count - directions)
    return [(gates, inputs), *others] * directions + upper


def layer_without_kernels(layer: Layer) -> tuple[Tensor, ...]:
    """As `reference.lstm_layer`, but on torch's op where that can do the job."""
    extras = (layer.resets, layer.state_mask, layer.peepholes)
    if not layer.return_cells and all(extra is None for extra in extras):
        weights = [layer.weights_of(direction) for direction in range(layer.directions)]
        reverse = layer.reverse and layer.directions == 1
        if layer.reverse or layer.directions == 1:  # The op can also run two directions forwards.
            states = (layer.h0, layer.c0)
            if found := on_torch(rows_of(layer), states, weights, layer.directions, reverse, 0.0):
                return found[0], layer.x.new_empty(0), *found[1:]
    return reference.lstm_layer(layer)


def rows_of(layer: Layer) -> Rows:
    return Rows(*[getattr(layer, field) for field in Rows._fields])
