"""One layer as ONNX's `LSTM`, `GRU` or `RNN` node."""

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from fastrnn.ops.rnn.checks import check_shapes
from fastrnn.ops.rnn.onnx_node import export_layer, refuse
from fastrnn.ops.rnn.rows import rows_of
from fastrnn.reference.cells import LSTM, Cell
from fastrnn.reference.rnn import Layer

# ONNX orders the peepholes i, o, f.
_PEEPHOLES = (0, 2, 1)


def onnx_layer(cell: Cell, layer: Layer) -> tuple[Tensor, ...]:
    """(out, cells, h_n, c_n), with an empty tensor for each absent one."""
    refuse(
        {
            "resets": layer.resets is not None,
            "return_cells": layer.return_cells,
            "recurrent_dropout (export in eval mode)": layer.state_mask is not None,
            "None for weight_ih": layer.preprojected,
            "Ragged input (pass it padded, with lengths)": layer.offsets is not None,
            "PackedSequence input (pass it padded, with lengths)": layer.batch_sizes is not None,
        }
    )
    if not torch.jit.is_tracing():  # There sizes are tensors, and comparing one gives a warning.
        check_shapes(cell, layer)
    out, h_n, *c_n = _projected(layer) if layer.projected else _plain(cell, layer)
    return out, out.new_empty(0), h_n, c_n[0] if c_n else out.new_empty(0)


def _plain(cell: Cell, layer: Layer) -> tuple[Tensor, ...]:
    weights = [layer.weights_of(direction) for direction in range(layer.directions)]
    more = []
    if layer.peepholes is not None:
        more.append(torch.cat([layer.peepholes[:, gate] for gate in _PEEPHOLES], 1))
    states = (layer.h0, layer.c0)[: len(cell.states)]
    return export_layer(cell.node, rows_of(layer), states, weights, layer.reverse, more)


def _projected(layer: Layer) -> tuple[Tensor, ...]:
    """ONNX's LSTM has no projection h = W_hr m. So it runs on m, with W_hh W_hr as its weight.

    No m need project to a given h_0. So h_0 is held in P more units, which feed the first step
    through W_hh and, having no weights of their own, are zero from then on.
    """
    groups = [layer.weights_of(direction) for direction in range(layer.directions)]
    projections = [group[-1] for group in groups]
    size, hidden = projections[0].shape
    spare = 0 if layer.h0 is None else size

    def with_spare_units(weight: Tensor) -> Tensor:
        by_gate = weight.reshape(LSTM.gates, hidden, -1)
        return pad(by_gate, (0, 0, 0, spare)).reshape(-1, *weight.shape[1:])

    weights = []
    for w_ih, w_hh, *biases, w_hr in groups:
        recurrent = torch.cat([w_hh @ w_hr, w_hh[:, :spare]], 1)
        weights += [with_spare_units(weight) for weight in (w_ih, recurrent, *biases)]
    plain = layer._replace(
        weights=weights,
        h0=None if layer.h0 is None else pad(layer.h0, (hidden, 0)),
        c0=None if layer.c0 is None else pad(layer.c0, (0, spare)),
        peepholes=None if layer.peepholes is None else pad(layer.peepholes, (0, spare)),
    )
    ms, m_n, c_n = _plain(LSTM, plain)
    pairs = zip(ms.chunk(layer.directions, -1), projections, strict=True)
    out = torch.cat([linear(m[..., :hidden], w_hr) for m, w_hr in pairs], -1)
    h_n = m_n[..., :hidden] @ torch.stack(projections).transpose(1, 2)
    if spare:
        h_n = h_n + m_n[..., hidden:]  # An empty sequence's h_0.
    return out, h_n, c_n[..., :hidden].contiguous()
