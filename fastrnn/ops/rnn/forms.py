"""The forms that a user's sequences and states take, and how they become those of a layer op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastrnn._saved_indices import private_indices
from fastrnn._storage import check_storage
from fastrnn._torch_internals import assert_on_device, is_tracing
from fastrnn._validation import as_indices, as_lengths, check_floating, check_lengths, check_tensor
from fastrnn.ops._inputs import check_same_indices, mask_on, step_bound
from fastrnn.ops.rnn.rows import Rows
from fastrnn.ragged import Ragged
from fastrnn.reference.cells import Cell

Sequences = Tensor | PackedSequence | Ragged
State = tuple[Tensor, Tensor]  # An LSTM's.


def tokens_of(sequences: Sequences) -> Tensor:
    if isinstance(sequences, Tensor):
        if sequences.is_nested:
            raise TypeError("a nested tensor is not accepted as it is; use Ragged.from_nested")
        return sequences
    if isinstance(sequences, PackedSequence):
        return sequences.data
    return sequences.innermost.values if isinstance(sequences, Ragged) else sequences


def in_form_of(input: Sequences, tokens: Any) -> Sequences:
    if isinstance(input, Tensor):
        return tokens.squeeze(1) if input.dim() == 2 else tokens
    if isinstance(input, PackedSequence):
        return PackedSequence(tokens, *input[1:])
    return input.with_values(tokens)


def reset_flags(resets: Sequences, input: Sequences, x: Tensor) -> Tensor:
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
    flags = mask_on("resets", tokens_of(resets), x.device)
    check_tensor("resets", flags, x.shape[:-1], torch.bool, flags.device)
    return flags


def _order(packed: PackedSequence) -> Tensor:
    if packed.sorted_indices is not None:
        return packed.sorted_indices
    return torch.arange(packed.batch_sizes[0].item(), device=packed.data.device)


def describe_rows(
    input: Sequences,
    lengths: Any,
    h0: Tensor | None,
    batch_first: bool,
    lengths_device: torch.device | None,
) -> Rows:
    x, offsets, batch_sizes = tokens_of(input), None, None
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
        elif h0 is not None and torch.compiler.is_compiling():
            batch = h0.shape[1]
            assert_on_device(batch_sizes[0] == batch, "fastrnn: hx must have the input's batch")
        elif is_tracing():
            batch = batch_sizes[0]  # type: ignore[assignment]
        else:
            batch = batch_sizes[0].item() if steps else 0  # type: ignore[assignment]
    return Rows(x, lengths, offsets, batch_sizes, batch, steps, batch_first)


def needs_gradient(tensors: Sequence[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def given_states(cell: Cell, hx: Any) -> Sequence[Tensor]:
    """The tensors in a user's `hx`: none, h_0, or h_0 and c_0."""
    if hx is None:
        return ()
    if not cell.has_cell_state:
        hx = (hx,)
    elif not isinstance(hx, (tuple, list)) or len(hx) != 2:
        raise TypeError("hx must be a pair of tensors, (h_0, c_0)")
    for i, state in enumerate(hx):
        if type(state) is not Tensor or not state.is_floating_point():
            check_floating(cell.states[i], state)
    return hx


def as_hx(states: Sequence[Tensor]) -> Any:
    """The reverse of `given_states`."""
    return tuple(states) if len(states) == 2 else states[0] if states else None


def first_states(
    cell: Cell, states: Sequence[Tensor], input: Sequences, rows: Rows, count: int, unbatched: bool
) -> Sequence[Tensor]:
    """The states of `count` layers and directions, with a batch axis in the order of `rows`."""
    for i, state in enumerate(states):
        shape = state.shape
        if unbatched or len(shape) != 3 or shape[0] != count or shape[1] != rows.batch:
            wanted = (count, None) if unbatched else (count, rows.batch, None)
            check_tensor(cell.states[i], state, wanted, state.dtype, state.device)
    if unbatched:
        return [state.unsqueeze(1) for state in states]
    if isinstance(input, PackedSequence):
        for name, state in zip(cell.states, states, strict=True):
            check_tensor(name, state, state.shape, state.dtype, rows.x.device)
            check_storage(name, state)
        return reordered(states, input, "sorted_indices")
    return states


def reordered(states: Sequence[Tensor], packed: PackedSequence, name: str) -> Sequence[Tensor]:
    if (order := getattr(packed, name)) is None:
        return states
    batch = states[0].shape[1]
    check_tensor(name, order, (batch,), order.dtype, order.device)
    order = as_indices(name, order)
    if needs_gradient(states):
        (order,) = private_indices([order])
    try:
        return [state.index_select(1, order) for state in states]
    except (IndexError, RuntimeError):
        check_lengths(order, batch - 1, name)
        raise
