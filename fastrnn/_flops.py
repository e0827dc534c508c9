"""Formulas for `torch.utils.flop_counter`: two FLOPs for each multiply-add of a matmul.

Padding counts only where the lengths cannot be read, as on fake tensors. A backward pass counts one
matmul for each operand's gradient, as it does for torch's ops, and nothing that it recomputes.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fastrnn._imports import when_imported
from fastrnn.reference.cells import CELLS
from fastrnn.reference.frozen_rnn import FrozenStack


def _readable(tensor: Tensor | None) -> bool:
    return type(tensor) is Tensor and not tensor.is_meta


def _tokens(op: Any) -> int:
    return sum(op.lengths.tolist()) if _readable(op.lengths) else prod(op.x.shape[:-1])


def _layer(op: Any) -> int:
    tokens = _tokens(op)
    weights = op.weights[: len(op.weights) // op.directions]
    # Each matrix makes one matmul for each token. An empty weight_ih makes none.
    matmuls = [2 * tokens * op.directions * w.numel() * (w.dim() == 2) for w in weights]
    if not hasattr(op, "needs"):
        return sum(matmuls)
    x, _, _, _, *needs = op.needs
    operands = [x, *[True] * (len(weights) - 1)]
    return sum(n * (a + b) for n, a, b in zip(matmuls, operands, needs, strict=False))


def _frozen(op: Any) -> int:
    stack = FrozenStack(*vars(op).values())
    weights = sum(prod(shape) for layer in range(op.layers) for shape, _ in stack.shapes(layer))
    return 2 * _tokens(op) * op.directions * weights


def _pairs(query: Tensor, query_offsets: Any, key: Tensor, key_offsets: Any, real: Any) -> int:
    """How many scores attention takes. `real` counts each padded row's keys, if that is known."""
    batch = len(key) if key_offsets is None else key_offsets.shape[0] - 1
    totals = prod(query.shape[:-1]), prod(key.shape[:-1])
    if batch == 0:
        return 0
    queries, keys = (
        offsets.diff().tolist() if _readable(offsets) else None
        for offsets in (query_offsets, key_offsets)
    )
    keys = real or keys
    if queries and keys:
        return sum(q * k for q, k in zip(queries, keys, strict=True))
    return totals[0] * (sum(keys) if keys else totals[1]) // batch


def _attention(op: Any) -> int:
    real = None
    if _readable(op.padding_mask) or _readable(op.lengths):
        kept = torch.ones(op.key.shape[:2], dtype=torch.bool, device=op.key.device)
        if op.padding_mask is not None:
            kept &= ~op.padding_mask
        if op.lengths is not None:
            kept &= kept.new_ones(kept.shape[1]).cumsum(0) <= op.lengths[:, None]
        real = kept.sum(1).tolist()
    pairs = _pairs(op.query, op.query_offsets, op.key, op.key_offsets, real)
    value = op.key if op.value is None else op.value
    return 2 * pairs * (op.key.shape[-1] + value.shape[-1]) * (2 if hasattr(op, "needs") else 1)


def _decoder(op: Any) -> int:
    weights = op.weight_ih.numel() + op.weight_hh.numel() + op.weight_combine.numel()
    pairs = _pairs(op.x, op.target_offsets, op.keys, op.source_offsets, None)
    forward = 2 * op.x.shape[0] * weights + 4 * pairs * op.keys.shape[1]
    return forward * (2 if hasattr(op, "needs") else 1)


def _vocabulary(op: Any, backward: bool) -> int:
    matmuls = sum(op.gradients[:2]) if backward else 1
    return 2 * op.hidden.shape[0] * op.weight.numel() * matmuls


_FORMULAS: dict[str, Callable[[Any], int]] = {
    **{
        f"{cell.name}_layer{planning}{direction}": _layer
        for cell in CELLS.values()
        for planning in ("", "_host_planned")
        for direction in ("", "_backward")
    },
    "frozen_rnn": _frozen,
    "masked_attention": _attention,
    "masked_attention_with_weights": _attention,
    "masked_attention_backward": _attention,
    "attention_decoder": _decoder,
    "attention_decoder_backward": _decoder,
    "attention_decoder_host_planned": _decoder,
    "attention_decoder_host_planned_backward": _decoder,
    "vocab_cross_entropy": partial(_vocabulary, backward=False),
    "vocab_cross_entropy_backward": partial(_vocabulary, backward=True),
}


def count_flops(overload: Any) -> None:
    """Gives the counter this op's formula, if it has one."""
    if (formula := _FORMULAS.get(overload.overloadpacket.__name__)) is None:
        return

    def count(*args: Any, out_val: Any = None) -> int:
        names = (argument.name for argument in overload._schema.arguments)
        # The dispatcher leaves out trailing defaults, which no formula reads.
        return formula(SimpleNamespace(**dict(zip(names, args, strict=False))))

    @when_imported("torch.utils.flop_counter")
    def _(counter: Any) -> None:
        counter.register_flop_formula(overload.overloadpacket, get_raw=True)(count)
