"""The attentional decoder on a GPU. docs/decoder.md explains the design.

Its cell is an LSTM layer whose input, [x, o], is completed step by step. So a pass is an LSTM's,
with another entry point: csrc/cuda/decoder/decoder.cuh describes what it takes besides.
"""

from typing import Any

import torch
from torch import Tensor

from . import masked_attention
from .rnn import run_pass, zero


def forward(**layer: Any) -> None:
    _run(layer, False, h=torch.empty_like(layer["out"]), grad_u=None)


def backward(**layer: Any) -> None:
    h, grad_u = torch.empty_like(layer["grad_out"]), torch.empty_like(layer["grad_out"])
    grads = layer["grad_keys"], layer["grad_values"]
    if not _run(layer, True, h=h, grad_u=grad_u):
        zero(*layer["grad_weights"], layer["grad_combine"])
    elif any(grad is not None for grad in grads):
        # With every h known, the attention of all steps is that of many queries.
        masked_attention.backward(grad_u, None, None, *grads, False, **_attention(h, layer))


def _run(layer: dict[str, Any], backward: bool, **buffers: Tensor | None) -> bool:
    if layer["batch"] == 0 and layer["source_rows"]:
        raise IndexError("fastrnn: there are keys but no sentences")
    return run_pass("attention_decoder", layer | buffers, torch.backends.cuda.matmul, backward)


def _attention(h: Tensor, layer: dict[str, Any]) -> dict[str, Any]:
    hidden = layer["hidden_size"]
    return {
        "rows": layer["batch"],
        "query": h,
        "key": layer["keys"],
        "value": layer["values"],
        "strides": (hidden,) * 6,
        "query_offsets": layer["offsets"],
        "query_slots": 0,
        "query_total": layer["rows"],
        "key_offsets": layer["source_offsets"],
        "lengths": None,
        "mask": None,
        "key_slots": 0,
        "key_total": layer["source_rows"],
        "key_width": hidden,
        "value_width": hidden,
        "weight_slots": -1,
        "scale": 1.0,
    }
