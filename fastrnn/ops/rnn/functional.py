"""The functional LSTM: any input form and any depth, as calls of the one-layer op."""

from collections.abc import Sequence, Sized
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_tracing
from torch.compiler import is_compiling
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from fastrnn import _backend
from fastrnn._op import autocast, autocasts, wants_reference
from fastrnn._saved_indices import mark_private, private_indices
from fastrnn._storage import check_storage, check_storages
from fastrnn._validation import (
    Indices,
    as_indices,
    as_lengths,
    check_floating,
    check_lengths,
    check_number,
    check_tensor,
    host_can_read,
)
from fastrnn.ops._inputs import check_same_indices, mask_on, step_bound
from fastrnn.ops.rnn.fallback import on_torch
from fastrnn.ops.rnn.layer import check_values, layer_in_graph, lstm_layer
from fastrnn.ops.rnn.onnx_layer import onnx_layer
from fastrnn.ops.rnn.projection import Run, projected_layer
from fastrnn.ops.rnn.rows import Rows
from fastrnn.ragged import Ragged
from fastrnn.reference.rnn import Layer

Sequences = Tensor | PackedSequence | Ragged
State = tuple[Tensor, Tensor]

_HOST = torch.device("cpu")


def lstm(
    input: Sequences,
    weights: Sequence[Sequence[Tensor | None]],
    hx: State | None = None,
    *,
    lengths: Indices | None = None,
    resets: Sequences | None = None,
    batch_first: bool = False,
    bidirectional: bool = False,
    reverse: bool = False,
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    training: bool = True,
    peepholes: Sequence[Tensor] | None = None,
    return_cells: bool = False,
) -> tuple[Any, ...]:
    """Run an LSTM, as `fastrnn.LSTM` does, with the given weights.

    Args:
        input: `[T, B, I]` (`[B, T, I]` if `batch_first`), unbatched `[T, I]`, a `PackedSequence`,
            or a `Ragged`, whose innermost rows are the sequences.
        weights: as `nn.LSTM.all_weights`. For each layer and then each direction, `weight_ih` and
            `weight_hh`, optionally `bias_ih` and `bias_hh`, and optionally `weight_hr`.
            `[None, weight_hh]` takes input that is already projected: each direction's 4H gate
            inputs, biases included, side by side.
        hx: `(h_0, c_0)`, each `[layers * directions, B, H]`. The default is zeros.
        lengths: `[B]` integers from 0 to T, in any order, for padded input. Padding is never read
            and gives zeros. An empty sequence passes its state through.
        resets: booleans shaped like the input without its last axis. True zeroes the state before
            that step. A reverse direction is cut at the same place. A `Ragged` or `PackedSequence`
            must have the input's rows.
        reverse: run the only direction from each sequence's end to its start.
        dropout: in training, the probability of zeroing an output of any layer but the last.
        recurrent_dropout: in training, the probability of zeroing a unit of h on its way into the
            recurrent product. A sequence keeps one mask for all its steps.
        peepholes: `[3, H]` for each entry of `weights`: how the input, forget and output gates see
            the cell state.
        return_cells: also return the last layer's cell state at every step.

    Returns:
        `output, (h_n, c_n)`, and then `cells` if asked. `output` and `cells` have the input's form.
    """
    directions = 2 if bidirectional else 1
    _check_options(weights, directions, reverse, dropout, recurrent_dropout, peepholes)
    x = _tokens(input)
    check_floating("input", x)
    unbatched = isinstance(input, Tensor) and x.dim() == 2
    resets = None if resets is None else _flags(resets, input, x)
    if not training:
        dropout = recurrent_dropout = 0.0
    compiling = is_compiling()
    tracing = not compiling and _is_tracing()
    to_torch = (
        not compiling
        and (tracing or _backend.prefers_torch(x, len(weights[0]) % 2 == 1))
        and not (resets is not None or recurrent_dropout or peepholes or return_cells)
        and _torch_can_run(input, x, weights, lengths, reverse)
    )
    # torch's op is planned on the host.
    lengths_device = _HOST if to_torch else None
    if unbatched:
        rows = _describe(x.unsqueeze(1), lengths, hx, False, lengths_device)
        resets = None if resets is None else resets.unsqueeze(1)
    else:
        rows = _describe(input, lengths, hx, batch_first, lengths_device)
    first_state = _first_state(hx, input, rows, len(weights), unbatched)

    found = None
    if to_torch:
        if not tracing and (lengths is not None or x is not input):
            _check_rows(rows)
        found = on_torch(rows, first_state, weights, directions, reverse, dropout)
        if found is None and lengths is not None:
            rows = rows._replace(lengths=as_lengths(lengths, rows.steps or 0, x.device))
    if found is not None:
        x, cells, state = found[0], None, (found[1], found[2])
    else:
        run = lstm_layer
        if compiling or tracing:
            run = onnx_layer if _backend.exporting_to_onnx() else layer_in_graph
        options = (directions, bidirectional or reverse, dropout, recurrent_dropout, return_cells)
        # A trace must not depend on the grad mode. Its backward pass fills the cache itself.
        tokens = _token_bound(rows, lengths) if torch.is_grad_enabled() and not tracing else 0
        x, cells, state = _layer_by_layer(
            run, rows, first_state, weights, peepholes, resets, tracing, tokens, *options
        )

    if unbatched:
        state = (state[0].squeeze(1), state[1].squeeze(1))
    elif isinstance(input, PackedSequence):
        state = _reorder(state, input, "unsorted_indices")
    output = _like(input, x)
    return (output, state, _like(input, cells)) if return_cells else (output, state)


def _torch_can_run(
    input: Sequences, x: Tensor, weights: Sequence[Sequence[Any]], lengths: Any, reverse: bool
) -> bool:
    """Whether torch's op should take these rows, in a call whose options nn.LSTM has."""
    tracing, projected = _is_tracing(), len(weights[0]) % 2 == 1
    if wants_reference() or weights[0][0] is None:
        return False
    if lengths is None and not reverse and not isinstance(input, Ragged):
        return not (tracing and projected and _backend.exporting_to_onnx())  # It has no ONNX form.
    # The rows must be gathered, by indices that a trace would keep and a fake tensor lacks.
    if tracing or x.is_meta or type(x) not in (Tensor, torch.nn.Parameter):
        return False
    # Our kernels read such rows in place, so a projection alone is no reason to leave them.
    return not projected or _backend.prefers_torch(x, projected=False)


def _check_rows(rows: Rows) -> None:
    check_storages({"lengths": rows.lengths, "input.offsets": rows.offsets})
    check_tensor("lengths", rows.lengths, (rows.batch,), torch.int64, _HOST)
    check_tensor("batch_sizes", rows.batch_sizes, (rows.steps,), torch.int64, _HOST)
    check_values(rows)


def _check_options(
    weights: Sequence[Sequence[Tensor | None]],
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
                "weights must be equal lists of 2 to 5 tensors, as nn.LSTM.all_weights"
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
        raise ValueError("reverse=True is for one direction; a bidirectional LSTM runs both ways")
    if type(dropout) is not float or not 0 <= dropout <= 1:  # The usual case needs no call.
        check_number("dropout", dropout, 0, 1)
    if type(recurrent_dropout) is not float or not 0 <= recurrent_dropout <= 1:
        check_number("recurrent_dropout", recurrent_dropout, 0, 1)


def _tokens(sequences: Sequences) -> Tensor:
    if isinstance(sequences, Tensor):
        if sequences.is_nested:
            raise TypeError("a nested tensor is not accepted as it is; use Ragged.from_nested")
        return sequences
    if isinstance(sequences, PackedSequence):
        return sequences.data
    return sequences.innermost.values if isinstance(sequences, Ragged) else sequences


def _like(input: Sequences, tokens: Any) -> Sequences:
    if isinstance(input, Tensor):
        return tokens.squeeze(1) if input.dim() == 2 else tokens
    if isinstance(input, PackedSequence):
        return PackedSequence(tokens, *input[1:])
    return input.with_values(tokens)


def _flags(resets: Sequences, input: Sequences, x: Tensor) -> Tensor:
    if isinstance(resets, Ragged) and isinstance(input, Ragged):
        offsets = input.innermost.offsets, resets.innermost.offsets
        check_same_indices("offsets", *offsets, ("input", "resets"))
    elif isinstance(resets, PackedSequence) and isinstance(input, PackedSequence):
        check_same_indices(
            "batch_sizes", input.batch_sizes, resets.batch_sizes, ("input", "resets")
        )
        if input.sorted_indices is not resets.sorted_indices:
            check_same_indices("sorted_indices", _order(input), _order(resets), ("input", "resets"))
    elif isinstance(resets, (Ragged, PackedSequence)):
        raise TypeError(
            f"resets is a {type(resets).__name__}, but input is a {type(input).__name__}; give "
            "them one form"
        )
    flags = mask_on("resets", _tokens(resets), x.device)
    check_tensor("resets", flags, x.shape[:-1], torch.bool, flags.device)
    return flags


def _order(packed: PackedSequence) -> Tensor:
    if packed.sorted_indices is not None:
        return packed.sorted_indices
    return torch.arange(packed.batch_sizes[0].item(), device=packed.data.device)


def _describe(
    input: Sequences,
    lengths: Any,
    hx: State | None,
    batch_first: bool,
    lengths_device: torch.device | None,
) -> Rows:
    x, offsets, batch_sizes = _tokens(input), None, None
    steps: int | None
    if isinstance(input, Tensor):
        if x.dim() != 3:
            raise ValueError(f"input must have 2 or 3 axes, got shape {list(x.shape)}")
        first, second, _ = x.shape
        batch, steps = (first, second) if batch_first else (second, first)
        if lengths is not None:
            lengths = as_lengths(lengths, steps, lengths_device or x.device)
    elif lengths is not None:
        raise ValueError(f"lengths is for padded input; a {type(input).__name__} has its own")
    elif isinstance(input, Ragged):
        input = input.innermost
        batch, steps, offsets = input.offsets.shape[0] - 1, step_bound(input), input.offsets
    else:
        batch_sizes, steps = input.batch_sizes, input.batch_sizes.shape[0]
        check_storage("batch_sizes", batch_sizes)
        if input.sorted_indices is not None:
            batch = input.sorted_indices.shape[0]
        elif hx is not None and torch.compiler.is_compiling():
            batch = hx[0].shape[1]
            torch._assert_async(batch_sizes[0] == batch, "fastrnn: hx must have the input's batch")
        elif _is_tracing():
            batch = batch_sizes[0]  # type: ignore[assignment]
        else:
            batch = batch_sizes[0].item() if steps else 0  # type: ignore[assignment]
    return Rows(x, lengths, offsets, batch_sizes, batch, steps, batch_first)


def _tracked(tensors: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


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


def _reorder(state: State, packed: PackedSequence, name: str) -> State:
    if (order := getattr(packed, name)) is None:
        return state
    batch = state[0].shape[1]
    check_tensor(name, order, (batch,), order.dtype, order.device)
    check_storages({"h_0": state[0], "c_0": state[1]})
    order = as_indices(name, order)
    if _tracked(state):
        (order,) = private_indices([order])
    try:
        return state[0].index_select(1, order), state[1].index_select(1, order)
    except (IndexError, RuntimeError):
        check_lengths(order, batch - 1, name)
        raise


def _first_state(
    hx: State | None, input: Sequences, rows: Rows, count: int, unbatched: bool
) -> Sequence[Any]:
    """h_0 and c_0 of all layers, with a batch axis in the order of `rows`, or two Nones."""
    if hx is None:
        return None, None
    if not isinstance(hx, (tuple, list)) or len(hx) != 2:
        raise TypeError("hx must be a pair of tensors, (h_0, c_0)")
    for name, state in (("h_0", hx[0]), ("c_0", hx[1])):
        if type(state) is not Tensor or not state.is_floating_point():
            check_floating(name, state)
        shape = state.shape
        if unbatched or len(shape) != 3 or shape[0] != count or shape[1] != rows.batch:
            wanted = (count, None) if unbatched else (count, rows.batch, None)
            check_tensor(name, state, wanted, state.dtype, state.device)
    if unbatched:
        return hx[0].unsqueeze(1), hx[1].unsqueeze(1)
    if isinstance(input, PackedSequence):
        for name, state in (("h_0", hx[0]), ("c_0", hx[1])):
            check_tensor(name, state, state.shape, state.dtype, rows.x.device)
        return _reorder(hx, input, "sorted_indices")
    return hx[0], hx[1]


def _layer_by_layer(
    run: Run,
    rows: Rows,
    hx: Sequence[Any],
    weights: Sequence[Sequence[Any]],
    peepholes: Sequence[Tensor] | None,
    resets: Any,
    tracing: bool,
    tokens: int,
    directions: int,
    reverse: bool,
    dropout: float,
    recurrent_dropout: float,
    return_cells: bool,
) -> tuple[Any, Any, State]:
    """(out, cells, (h_n, c_n))."""
    count, h0s, c0s = len(weights), hx[:1], hx[1:]
    if count > directions:
        if _tracked(weights[-1]) and not tracing:
            rows, resets = _shared_by_layers(rows, resets)
        h0s, c0s = [[None] * count if state is None else state.split(directions) for state in hx]
    x, cells, hns, cns = rows.x, None, [], []
    for depth, first in enumerate(range(0, count, directions)):
        if depth and dropout:
            x = functional.dropout(x, dropout)
        own = slice(first, first + directions)
        x, cells, hn, cn = _run_layer(
            run,
            rows,
            (x, h0s[depth], c0s[depth], torch.stack(list(peepholes[own])) if peepholes else None),
            weights[own],
            resets,
            recurrent_dropout,
            reverse,
            return_cells and own.stop == count,
            tokens,
        )
        hns.append(hn)
        cns.append(cn)
    return x, cells, (hn, cn) if count == directions else (torch.cat(hns), torch.cat(cns))


def _run_layer(
    run: Run,
    rows: Rows,
    inputs: tuple[Any, ...],
    groups: Sequence[Sequence[Any]],
    resets: Any,
    recurrent_dropout: float,
    reverse: bool,
    return_cells: bool,
    tokens: int,
) -> tuple[Any, ...]:
    """(out, cells, h_n, c_n) of one layer, whose `inputs` are x, h_0, c_0 and the peepholes."""
    directions, projected = len(groups), len(groups[0]) % 2  # An odd one out is weight_hr.
    weights: list[Any] = []
    for w_ih, w_hh, *others in groups:
        # The layer op takes an empty weight_ih in the place of None.
        if w_ih is None:
            w_ih = w_hh.new_empty(w_hh.shape[0], 0)
        elif w_ih.numel() == 0:
            raise ValueError("weight_ih is empty; for input that is already projected, pass None")
        weights += (w_ih, w_hh)
        weights += others[:-1] if projected else others
    tensors = (*inputs, *weights)
    if autocasts(inputs[0]):
        tensors = autocast(*tensors)
        weights = list(tensors[4:])
    x, h0, c0, peepholes = tensors[:4]
    state_mask = None
    if recurrent_dropout:
        units = sum(groups[0][-1].shape) if projected else weights[1].shape[-1]
        state_mask = functional.dropout(
            x.new_ones(directions, rows.batch, units), recurrent_dropout
        )
    layer = Layer(
        x, h0, c0, peepholes, weights, rows.lengths, rows.offsets, rows.batch_sizes, resets,
        state_mask, rows.batch, rows.steps, rows.batch_first, directions, reverse, return_cells,
        tokens if _tracked(tensors) else 0,
    )  # fmt: skip
    if projected:
        return projected_layer(layer, autocast(*[group[-1] for group in groups]), run)
    return run(layer)[:4]
