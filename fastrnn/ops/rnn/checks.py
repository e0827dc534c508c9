"""What the arguments of a layer op must be. `reference.rnn.Layer` describes them."""

import torch

from fastrnn._validation import (
    check_floating,
    check_lengths,
    check_offsets,
    check_tensor,
    first_true,
)
from fastrnn.ops._inputs import check_size
from fastrnn.ops.rnn.rows import Rows
from fastrnn.reference.cells import Cell
from fastrnn.reference.rnn import Layer


def check_shapes(cell: Cell, layer: Layer) -> None:
    dtype, device, directions = layer.x.dtype, layer.x.device, layer.directions
    if not dtype.is_floating_point:
        check_floating("input", layer.x)
    hidden, units = _check_weights(cell, layer)
    if not cell.has_cell_state and (
        layer.c0 is not None or layer.peepholes is not None or layer.return_cells
    ):
        raise ValueError(f"only an LSTM takes c_0, peepholes and return_cells, not {cell.name}")
    sequences: tuple[int, ...] = (directions, layer.batch)
    if layer.is_step:
        _check_step(layer)
        sequences = (layer.batch,)
    check_tensor("h_0", layer.h0, (*sequences, units), dtype, device)
    check_tensor("c_0", layer.c0, (*sequences, hidden), dtype, device)
    check_tensor("peepholes", layer.peepholes, (directions, 3, hidden), dtype, device)
    check_tensor("state_mask", layer.state_mask, (*sequences, units), dtype, device)
    gates, width = layer.weights[0].shape
    check_rows(layer, width or directions * gates)


def _check_weights(cell: Cell, layer: Layer) -> tuple[int, int]:
    """Returns H and P."""
    weights, directions = layer.weights, layer.directions
    dtype, device = layer.x.dtype, layer.x.device
    count = len(weights) // max(directions, 1)
    if directions not in (1, 2) or len(weights) != count * directions or not 2 <= count <= 5:
        raise ValueError(f"got {len(weights)} weights for {directions} directions")
    if weights[0].dtype != dtype or weights[0].device != device:
        raise (TypeError if weights[0].dtype != dtype else ValueError)(
            f"input is {dtype} on {device}, but the weights are {weights[0].dtype} on "
            f"{weights[0].device}"
        )
    shape = weights[0].shape
    if len(shape) != 2 or shape[0] % cell.gates or shape[0] == 0:
        rows = f"{cell.gates} * hidden" if cell.gates > 1 else "hidden"
        raise ValueError(f"weight_ih must have shape [{rows}, input], got {list(shape)}")
    gates, width = shape
    if width == 0 and count > 2:
        raise ValueError("a layer without weight_ih takes weight_hh alone: no bias, no weight_hr")
    hidden = units = gates // cell.gates
    if layer.projected:
        if not cell.has_cell_state:
            raise ValueError(f"only an LSTM has weight_hr; {cell.name} takes 2 or 4 weights")
        check_tensor("weight_hr", weights[count - 1], (None, hidden), dtype, device)
        if (units := weights[count - 1].shape[0]) == 0:
            raise ValueError(f"weight_hr must have a row, got shape [0, {hidden}]")
    wanted: list[tuple[str, tuple[int, ...]]] = [
        ("weight_ih", shape),
        ("weight_hh", (gates, units)),
    ]
    if layer.biased:
        wanted += ("bias_ih", (gates,)), ("bias_hh", (gates,))
    wanted.append(("weight_hr", (units, hidden)))
    for i, weight in enumerate(weights):
        name, size = wanted[i % count]
        if weight.shape != size or weight.dtype != dtype or weight.device != device:
            check_tensor(name, weight, size, dtype, device)
    return hidden, units


def _check_step(layer: Layer) -> None:
    extras = (layer.lengths, layer.resets, layer.state_mask, layer.peepholes)
    plain = layer.steps == 1 and layer.directions == 1 and all(extra is None for extra in extras)
    if not plain or layer.projected or layer.return_cells:
        raise ValueError(
            "input of 2 axes with neither offsets nor batch_sizes is one step in one direction, "
            "with no lengths, resets, state_mask, peepholes, weight_hr or return_cells"
        )


def check_rows(layer: Layer, width: int) -> None:
    x, batch = layer.x, layer.batch
    dtype, device = x.dtype, x.device
    rows: tuple[int | None, ...] = (None,)
    given = (layer.lengths is not None) + (layer.offsets is not None)
    if given + (layer.batch_sizes is not None) > 1:
        raise ValueError("only one of lengths, offsets and batch_sizes may be given")
    check_size("batch", batch)
    check_size("cached_tokens", layer.cached_tokens)
    if layer.offsets is not None:
        check_tensor("offsets", layer.offsets, (batch + 1,), torch.int64, device)
    elif layer.steps is None:
        raise ValueError("only ragged input may leave out steps")
    elif layer.batch_sizes is not None:
        host = torch.device("cpu")
        check_tensor("batch_sizes", layer.batch_sizes, (layer.steps,), torch.int64, host)
    elif layer.is_step:
        rows = (batch,)
    else:
        rows = (batch, layer.steps) if layer.batch_first else (layer.steps, batch)
        if layer.lengths is not None:
            check_tensor("lengths", layer.lengths, (batch,), torch.int64, device)
    if x.shape != (wanted := (*rows, width)):
        check_tensor("input", x, wanted, dtype, device)
    if layer.resets is not None:
        check_tensor("resets", layer.resets, x.shape[:-1], torch.bool, device)


def check_values(layer: Layer | Rows) -> None:
    if layer.lengths is not None:
        check_lengths(layer.lengths, layer.steps or 0)
    elif layer.offsets is not None:
        check_offsets("offsets", layer.offsets, len(layer.x), layer.steps)
    elif (sizes := layer.batch_sizes) is not None:
        before = torch.cat([sizes.new_tensor([layer.batch]), sizes[:-1]])
        if at := first_true((sizes < 0) | (sizes > before)):
            raise ValueError(f"batch_sizes{list(at)} is {sizes[at]}, outside 0 to {before[at]}")
        if sizes.sum() != len(layer.x):
            raise ValueError(f"batch_sizes sum to {sizes.sum()}, but data has {len(layer.x)} rows")


def check_values_and_cache(layer: Layer) -> None:
    check_values(layer)
    tokens = layer.x.shape[:-1].numel() if layer.lengths is None else layer.lengths.sum()
    if layer.cached_tokens and first_true(torch.as_tensor(tokens > layer.cached_tokens)[None]):
        raise ValueError(f"cached_tokens is {layer.cached_tokens}, but there are {tokens} tokens")
