"""Layers of any cell, over any input form and to any depth, as calls of the one-layer op."""

from collections.abc import Callable, Sequence, Sized
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from fastrnn import _backend
from fastrnn._op import autocast, autocasts, wants_reference
from fastrnn._saved_indices import mark_private, private_indices
from fastrnn._storage import check_storage, check_storages
from fastrnn._torch_internals import is_tracing
from fastrnn._validation import (
    Indices,
    as_indices,
    as_lengths,
    check_floating,
    check_number,
    check_tensor,
    host_can_read,
)
from fastrnn.ops.rnn.checks import check_values
from fastrnn.ops.rnn.fallback import on_torch
from fastrnn.ops.rnn.forms import (
    Sequences,
    as_hx,
    describe_rows,
    first_states,
    given_states,
    in_form_of,
    needs_gradient,
    reordered,
    reset_flags,
    tokens_of,
)
from fastrnn.ops.rnn.inference import infer
from fastrnn.ops.rnn.layer import layer_in_graph, run_layer
from fastrnn.ops.rnn.onnx_layer import onnx_layer
from fastrnn.ops.rnn.rows import Rows
from fastrnn.ragged import Ragged
from fastrnn.reference.cells import Cell
from fastrnn.reference.rnn import Layer, has_projection

Weights = Sequence[Sequence[Tensor | None]]

_HOST = torch.device("cpu")


def run_stack(
    cell: Cell,
    input: Sequences,
    weights: Weights,
    hx: Any,
    lengths: Indices | None,
    resets: Sequences | None,
    batch_first: bool,
    bidirectional: bool,
    reverse: bool,
    dropout: float,
    recurrent_dropout: float,
    training: bool,
    peepholes: Sequence[Tensor] | None = None,
    return_cells: bool = False,
) -> tuple[Any, ...]:
    """`fastrnn.lstm` for any cell."""
    directions = 2 if bidirectional else 1
    _check_options(weights, directions, reverse, dropout, recurrent_dropout, peepholes)
    if not training:
        dropout = recurrent_dropout = 0.0
    plain = not (dropout or recurrent_dropout or peepholes or return_cells or is_dynamo_compiling())
    # Most calls that need gradients show it here. The native code finds the rest.
    if plain := plain and not (torch.is_grad_enabled() and weights[0][1].requires_grad):  # type: ignore[union-attr]
        flat = weights[0] if len(weights) == 1 else [w for group in weights for w in group]
        stack = (flat, len(weights) // directions, directions, bidirectional or reverse)
        if type(input) is Tensor:
            inferred = infer(cell, input, hx, *stack, batch_first, False, lengths, resets)
            if type(inferred) is tuple:
                return inferred
    x = tokens_of(input)
    check_floating("input", x)
    unbatched = isinstance(input, Tensor) and x.dim() == 2
    flags = None if resets is None else reset_flags(resets, input, x)
    compiling = is_compiling()
    tracing = not compiling and is_tracing()
    to_torch = (
        not compiling
        and (tracing or _backend.prefers_torch(x, cell.cpu_only(has_projection(weights[0]))))
        and not (flags is not None or recurrent_dropout or peepholes or return_cells)
        and _torch_can_run(input, x, weights, lengths, reverse)
    )
    # torch's op is planned on the host.
    lengths_device = _HOST if to_torch else None
    states = given_states(cell, hx)
    h0 = states[0] if states else None
    if unbatched:
        rows = describe_rows(x.unsqueeze(1), lengths, h0, False, lengths_device)
        flags = None if flags is None else flags.unsqueeze(1)
    else:
        rows = describe_rows(input, lengths, h0, batch_first, lengths_device)
    if states:
        states = first_states(cell, states, input, rows, len(weights), unbatched)
    first = (*states, None, None)[:2]

    found = None
    if to_torch:
        if not tracing and (lengths is not None or x is not input):
            _check_rows(rows)
        found = on_torch(cell, rows, first, weights, directions, reverse, dropout)
        if found is None and lengths is not None:
            rows = rows._replace(lengths=as_lengths(lengths, rows.steps or 0, x.device))
    elif plain:
        inferred = infer(
            cell, rows.x, as_hx(states), *stack, rows.batch_first, False, rows.lengths, flags,
            rows.offsets, rows.batch_sizes, rows.steps,
        )  # fmt: skip
        if type(inferred) is tuple:
            found = inferred[0], *given_states(cell, inferred[1])
    if found is not None:
        x, cells, states = found[0], None, found[1:]
    else:
        run = run_layer
        if compiling or tracing:
            run = onnx_layer if _backend.exporting_to_onnx() else layer_in_graph
        options = (directions, bidirectional or reverse, dropout, recurrent_dropout, return_cells)
        # A trace must not depend on the grad mode. Its backward pass fills the cache itself.
        tokens = _token_bound(rows, lengths) if torch.is_grad_enabled() and not tracing else 0
        x, cells, states = _layer_by_layer(
            run, cell, rows, first, weights, peepholes, flags, tracing, tokens, *options
        )

    if unbatched:
        states = [state.squeeze(1) for state in states]
    elif isinstance(input, PackedSequence):
        states = reordered(states, input, "unsorted_indices")
    output, last = in_form_of(input, x), as_hx(states)
    return (output, last, in_form_of(input, cells)) if return_cells else (output, last)


def _torch_can_run(
    input: Sequences, x: Tensor, weights: Weights, lengths: Any, reverse: bool
) -> bool:
    """Whether torch's op should take these rows, in a call whose options torch's module has."""
    tracing = is_tracing()
    if wants_reference() or weights[0][0] is None:
        return False
    if lengths is None and not reverse and not isinstance(input, Ragged):
        # torch cannot export its own projection.
        return not (tracing and has_projection(weights[0]) and _backend.exporting_to_onnx())
    # The rows must be gathered, by indices that a trace would keep and a fake tensor lacks.
    return not tracing and not x.is_meta and type(x) in (Tensor, torch.nn.Parameter)


def _check_rows(rows: Rows) -> None:
    check_storages({"lengths": rows.lengths, "input.offsets": rows.offsets})
    check_tensor("lengths", rows.lengths, (rows.batch,), torch.int64, _HOST)
    check_tensor("batch_sizes", rows.batch_sizes, (rows.steps,), torch.int64, _HOST)
    check_values(rows)


def _check_options(
    weights: Weights,
    directions: int,
    reverse: bool,
    dropout: float,
    recurrent_dropout: float,
    peepholes: Sequence[Tensor] | None,
) -> None:
    if not weights or len(weights) % directions:
        raise ValueError(
            f"weights must have {directions} entries for each layer, got {len(weights)} in all"
        )
    for group in weights:
        if (type(group) is not list and isinstance(group, Tensor)) or not 2 <= len(group) == len(
            weights[0]
        ) <= 5:
            raise ValueError(
                "weights must be equal lists of 2 to 5 tensors, as a module's all_weights"
            )
        for weight in group[1:]:
            if weight is None:
                raise TypeError("in weights only weight_ih may be None; leave absent biases out")
    if peepholes is not None:
        _check_peepholes(peepholes, len(weights))
    check_settings(directions == 2, reverse, dropout, recurrent_dropout)


def _check_peepholes(peepholes: Sequence[Tensor], count: int) -> None:
    if not isinstance(peepholes, Sized) or isinstance(peepholes, Tensor):
        raise TypeError(f"peepholes must be a list of tensors, got {type(peepholes).__name__}")
    if peepholes and len(peepholes) != count:
        raise ValueError(f"peepholes must have {count} entries, got {len(peepholes)}")
    if any(entry.shape != peepholes[0].shape for entry in peepholes):
        shapes = [list(entry.shape) for entry in peepholes]
        raise ValueError(f"peepholes must each have shape [3, hidden_size], got {shapes}")
    for i, entry in enumerate(peepholes):
        check_storage(f"peepholes[{i}]", entry)


def check_settings(
    bidirectional: bool, reverse: bool, dropout: float, recurrent_dropout: float
) -> None:
    if bidirectional and reverse:
        raise ValueError("reverse=True is for one direction; a bidirectional layer runs both ways")
    if type(dropout) is not float or not 0 <= dropout <= 1:  # The usual case needs no call.
        check_number("dropout", dropout, 0, 1)
    if type(recurrent_dropout) is not float or not 0 <= recurrent_dropout <= 1:
        check_number("recurrent_dropout", recurrent_dropout, 0, 1)


def _shared_by_layers(rows: Rows, resets: Any) -> tuple[Rows, Any]:
    """With private copies of the indices, which each layer would otherwise make for itself."""
    check_storages({"lengths": rows.lengths, "input.offsets": rows.offsets, "resets": resets})
    lengths, offsets, batch_sizes, resets = [
        None if copy is None else mark_private(copy)
        for copy in private_indices((rows.lengths, rows.offsets, rows.batch_sizes, resets))
    ]
    return Rows(rows.x, lengths, offsets, batch_sizes, *rows[4:]), resets


def _token_bound(rows: Rows, given: Indices | None) -> int:
    """The number of real tokens if the host knows it, else the number of rows.

    `given` is what the caller passed, which may be on the host though `rows.lengths` is on a GPU.
    """
    count, lengths = prod(rows.x.shape[:-1]), rows.lengths
    if lengths is None or is_compiling():
        return count
    if given is not None and not lengths.is_cpu:
        lengths = as_indices("lengths", given)
    if not host_can_read(lengths):
        return count
    check_storage("lengths", lengths)
    return min(max(int(lengths.sum()), 0), count)


def _layer_by_layer(
    run: Callable[[Cell, Layer], tuple[Tensor, ...]],
    cell: Cell,
    rows: Rows,
    hx: Sequence[Any],
    weights: Weights,
    peepholes: Sequence[Tensor] | None,
    resets: Tensor | None,
    tracing: bool,
    tokens: int,
    directions: int,
    reverse: bool,
    dropout: float,
    recurrent_dropout: float,
    return_cells: bool,
) -> tuple[Tensor, Tensor, Sequence[Tensor]]:
    """(out, cells, the last states). `hx` is h_0 and c_0, either of which may be None."""
    count, h0s, c0s = len(weights), hx[:1], hx[1:]
    if count > directions:
        if needs_gradient(weights[-1]) and not tracing:
            rows, resets = _shared_by_layers(rows, resets)
        h0s, c0s = [[None] * count if state is None else state.split(directions) for state in hx]
    x, last_states = rows.x, []
    for depth, first in enumerate(range(0, count, directions)):
        if depth and dropout:
            x = functional.dropout(x, dropout)
        own = slice(first, first + directions)
        own_peepholes = torch.stack(list(peepholes[own])) if peepholes else None
        tensors: Any = (x, h0s[depth], c0s[depth], own_peepholes, *_flat_weights(weights[own]))
        if autocasts(x):
            tensors = autocast(*tensors)
        x, h0, c0, own_peepholes, *flat = tensors
        state_mask = None
        if recurrent_dropout:
            ones = x.new_ones(directions, rows.batch, flat[1].shape[-1])
            state_mask = functional.dropout(ones, recurrent_dropout)
        layer = Layer(
            x, h0, c0, own_peepholes, flat, rows.lengths, rows.offsets, rows.batch_sizes, resets,
            state_mask, rows.batch, rows.steps, rows.batch_first, directions, reverse,
            return_cells and own.stop == count, tokens if needs_gradient(tensors) else 0,
        )  # fmt: skip
        x, cells, *states = run(cell, layer)[: 2 + len(cell.states)]
        last_states.append(states)
    if count > directions:
        states = [torch.cat(layers) for layers in zip(*last_states, strict=True)]
    return x, cells, states


def _flat_weights(groups: Sequence[Sequence[Any]]) -> list[Tensor]:
    """One layer's weights as its op takes them, with an empty weight_ih in the place of None."""
    weights: list[Tensor] = []
    for w_ih, w_hh, *others in groups:
        if w_ih is None:
            w_ih = w_hh.new_empty(w_hh.shape[0], 0)
        elif w_ih.numel() == 0:
            raise ValueError("weight_ih is empty; for input that is already projected, pass None")
        weights += (w_ih, w_hh, *others)
    return weights
