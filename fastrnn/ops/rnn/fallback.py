"""Layers on torch's own fused op, for the calls that `_backend.prefers_torch` sends there."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrnn._op import autocasts
from fastrnn._storage import any_freed, check_storages_in_backward
from fastrnn.ops.rnn.rows import Rows, rows_of
from fastrnn.ops.rnn.torch_op import Stack, run_layers
from fastrnn.reference import rnn as reference
from fastrnn.reference.cells import Cell
from fastrnn.reference.rnn import Layer, as_step_results, has_projection, step_as_padded


def on_torch(
    cell: Cell,
    rows: Rows,
    hx: Sequence[Tensor | None],
    weights: Sequence[Sequence[Any]],
    directions: int,
    reverse: bool,
    dropout: float,
) -> tuple[Tensor, ...] | None:
    """The output and last states of all layers, or None if there is no token or torch cannot.

    The indices in `rows` must be valid. torch's op checks little, so the rest is checked here.
    """
    x, tracing = rows.x, torch.jit.is_tracing()
    flat = [weight for group in weights for weight in group]
    if not tracing and not (_has_tokens(rows) and _fits(cell, rows, hx, weights, flat, directions)):
        return None
    gates, units = weights[0][1].shape
    states = [
        x.new_zeros(len(weights), rows.batch, size) if state is None else state
        for state, size, _ in zip(hx, (units, gates // cell.gates), cell.states, strict=False)
    ]
    function = getattr(torch, cell.name)
    stack = Stack(function, flat, len(weights) // directions, directions, reverse, dropout)
    results = run_layers(stack, rows, states)
    if results[0].requires_grad and not tracing:
        tensors = {f"weights[{i}]": weight for i, weight in enumerate(flat)}
        tensors.update(zip(cell.states, hx, strict=False), input=x)
        check_storages_in_backward(results, tensors)
    return results


def _has_tokens(rows: Rows) -> bool:
    return rows.x.numel() > 0 and (rows.lengths is None or bool(rows.lengths.any()))


def _fits(
    cell: Cell,
    rows: Rows,
    hx: Sequence[Tensor | None],
    weights: Sequence[Sequence[Any]],
    flat: list[Any],
    directions: int,
) -> bool:
    """Whether torch's module could have these weights, and would take this input and state."""
    x, first = rows.x, weights[0][1].shape
    shape, dtype, device = x.shape, x.dtype, x.device
    if len(shape) != 2 + (rows.offsets is None and rows.batch_sizes is None) or len(first) != 2:
        return False
    shapes = _shapes(cell, shape[-1], weights, directions)
    if shapes is None:
        return False
    tensors = [x, *flat]
    shapes = [shape, *shapes]
    for state, size in zip(hx, (first[1], first[0] // cell.gates), strict=True):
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
    cell: Cell, inputs: int, weights: Sequence[Sequence[Any]], directions: int
) -> list[Any] | None:
    """What torch wants each weight's shape to be, if it allows that of the first weight_hh."""
    gates, units = weights[0][1].shape
    hidden, projected = gates // cell.gates, has_projection(weights[0])
    allowed = cell.has_cell_state and 0 < units < hidden if projected else 0 < units == hidden
    if gates % cell.gates or not allowed:
        return None
    biases = [(gates,)] * (len(weights[0]) - 2 - projected)
    others = [(gates, units), *biases, *[(units, hidden)] * projected]
    upper = [(gates, directions * units), *others] * (len(weights) - directions)
    return [(gates, inputs), *others] * directions + upper


def layer_without_kernels(cell: Cell, layer: Layer) -> tuple[Tensor, ...]:
    """As `reference.run_layer`, but on torch's op where that can do the job."""
    if layer.is_step:
        return as_step_results(layer_without_kernels(cell, step_as_padded(layer)))
    extras, directions = (layer.resets, layer.state_mask, layer.peepholes), layer.directions
    plain = not layer.return_cells and all(extra is None for extra in extras)
    if plain and (layer.reverse or directions == 1):  # Ours can also run two directions forwards.
        weights = [layer.weights_of(direction) for direction in range(directions)]
        states, reverse = (layer.h0, layer.c0), layer.reverse and directions == 1
        if found := on_torch(cell, rows_of(layer), states, weights, directions, reverse, 0.0):
            out, h_n, *c_n = found
            return out, out.new_empty(0), h_n, c_n[0] if c_n else out.new_empty(0)
    return reference.run_layer(cell, layer)
