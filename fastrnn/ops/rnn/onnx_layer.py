"""One LSTM layer as ONNX's `LSTM` node."""

import torch
from torch import Tensor

from fastrnn.ops.rnn.fallback import rows_of
from fastrnn.ops.rnn.layer import check_shapes
from fastrnn.ops.rnn.onnx_node import Node, export_layer, refuse
from fastrnn.reference.rnn import Layer

# ONNX orders the gates i, o, f, g, and the peepholes i, o, f.
_NODE = Node("LSTM", (0, 3, 1, 2))
_PEEPHOLES = (0, 2, 1)


def onnx_layer(layer: Layer) -> tuple[Tensor, ...]:
    """(out, an empty tensor, h_n, c_n)."""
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
        check_shapes(layer)
    weights = [layer.weights_of(direction) for direction in range(layer.directions)]
    more = []
    if layer.peepholes is not None:
        more.append(torch.cat([layer.peepholes[:, gate] for gate in _PEEPHOLES], 1))
    states = (layer.h0, layer.c0)
    out, h_n, c_n = export_layer(_NODE, rows_of(layer), states, weights, layer.reverse, more)
    return out, out.new_empty(0), h_n, c_n
