"""The LSTM on torch's own fused op, for the calls that `_backend.prefers_torch` sends there."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrnn._op import autocasts
from fastrnn._storage import any_freed, check_storages_in_backward
from fastrnn.ops._rows import Rows
from fastrnn.ops._torch_rnn import run_layers
from fastrnn.reference import lstm as reference
from fastrnn.reference.lstm import Layer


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
    x, tracing = rows.x, torch.jit.is_tracing()
    if not tracing and not (_has_tokens(rows) and _is_nn_lstm(rows, hx, weights, directions)):
        return None
    gates, units = weights[0][1].shape
    states = [
        x.new_zeros(len(weights), rows.batch, size) if given is None else given
        for given, size in zip(hx, (units, gates // 4), strict=True)
    ]
    results = run_layers(torch.lstm, rows, states, weights, directions, reverse, dropout)
    if results[0].requires_grad and not tracing:
        tensors = {f"weights[{i}][{j}]": w for i, g in enumerate(weights) for j, w in enumerate(g)}
        check_storages_in_backward(results, tensors | {"input": x, "h_0": hx[0], "c_0": hx[1]})
    return results


def _has_tokens(rows: Rows) -> bool:
    return rows.x.numel() > 0 and (rows.lengths is None or bool(rows.lengths.any()))


def _is_nn_lstm(
    rows: Rows, hx: Sequence[Tensor | None], weights: Sequence[Sequence[Any]], directions: int
) -> bool:
    x, count = rows.x, len(weights[0])
    padded = rows.offsets is None and rows.batch_sizes is None
    if x.dim() != 2 + padded or weights[0][1].dim() != 2:
        return False
    gates, units = weights[0][1].shape
    hidden = gates // 4 if count % 2 else units
    if gates != 4 * hidden or not (0 < units < hidden or (count % 2 == 0 and units > 0)):
        return False
    others = [(gates, units), *[(gates,)] * (count // 4 * 2), *[(units, hidden)] * (count % 2)]
    tensors: list[Any] = []
    shapes = []
    for i, group in enumerate(weights):
        tensors += group
        shapes += [(gates, x.shape[-1] if i < directions else directions * units), *others]
    for state, size in zip(hx, (units, hidden), strict=True):
        if state is not None:
            tensors.append(state)
            shapes.append((len(weights), rows.batch, size))
    dtype, device = x.dtype, x.device
    for tensor, shape in zip(tensors, shapes, strict=True):
        if tensor is None or tensor.shape != shape or tensor.device != device:
            return False
        if tensor.dtype != dtype and (torch.float64 in (dtype, tensor.dtype) or not autocasts(x)):
            return False
    return not any_freed([x, *tensors])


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
