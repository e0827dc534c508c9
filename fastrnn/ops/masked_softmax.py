"""Softmax over the real entries of each row."""

from typing import Any

import torch
from torch import Tensor

from fastrnn._op import Gradient, Op
from fastrnn._validation import (
    Indices,
    as_lengths,
    check_floating,
    check_lengths,
    check_offsets,
    check_offsets_shape,
    check_tensor,
)
from fastrnn.ops._buffers import empty_dense
from fastrnn.ops._inputs import mask_on, refuse_padding
from fastrnn.ragged import Ragged
from fastrnn.reference import masked_softmax as reference


def masked_softmax[Scores: (Tensor, Ragged)](
    scores: Scores, *, lengths: Indices | None = None, padding_mask: Tensor | None = None
) -> Scores:
    """Softmax over the last axis, leaving out padding.

    Padding, and any score of -inf, gets zero weight and zero gradient. What padding holds, in the
    scores or in the upstream gradient, is ignored. A row with nothing else in it gives zeros.

    Args:
        scores: `[B, ..., S]`, or a `Ragged` of `[tokens]` or `[tokens, 1]`, whose innermost rows
            are normalised.
        lengths: how many entries are real: `[B]`, or shaped like more leading axes of `scores`, up
            to one for each row.
        padding_mask: bool, True at padding. It has as many axes as `scores`, and broadcasts
            to them. It adds to the padding that `lengths` gives.

    Returns:
        The weights, in the form and dtype of `scores`.
    """
    if isinstance(scores, Ragged):
        refuse_padding("scores", lengths, padding_mask)
        rows = scores.innermost
        values = rows.values
        if values.dim() == 2 and values.shape[1] == 1:
            return scores.with_values(_forward(values[:, 0], rows.offsets, None, None)[0][:, None])
        return scores.with_values(_forward(values, rows.offsets, None, None)[0])
    _check_scores(scores)
    if lengths is not None:
        lengths = as_lengths(lengths, scores.shape[-1], scores.device)
    if padding_mask is not None:
        padding_mask = mask_on("padding_mask", padding_mask, scores.device)
        if padding_mask.dim() != scores.dim():
            raise ValueError(
                f"padding_mask must have as many axes as the scores' {list(scores.shape)}, got "
                f"{list(padding_mask.shape)}. Add the axes that it broadcasts over: for [B, Q, S] "
                "scores, pass a [B, S] mask as mask[:, None] and a [Q, S] mask as mask[None]"
            )
    return _forward(scores, None, lengths, padding_mask)[0]


def _check_scores(scores: Tensor) -> None:
    check_floating("scores", scores)
    if scores.dim() == 0:
        raise ValueError("scores must have shape [..., S], got a scalar")


def _check_shapes(
    scores: Tensor, offsets: Tensor | None, lengths: Tensor | None, padding_mask: Tensor | None
) -> None:
    _check_scores(scores)
    shape, device = scores.shape, scores.device
    if offsets is not None:
        refuse_padding("scores", lengths, padding_mask)
        check_tensor("scores.values", scores, (None,), scores.dtype, device)
        check_offsets_shape("scores.offsets", offsets, device)
    if lengths is not None:
        axes = min(max(lengths.dim(), 1), len(shape) - 1)
        check_tensor("lengths", lengths, shape[:axes], torch.int64, device)
    if padding_mask is not None:
        sizes = padding_mask.shape
        check_tensor("padding_mask", padding_mask, sizes, torch.bool, device)
        pairs = zip(sizes[::-1], shape[::-1], strict=False)
        if len(sizes) > len(shape) or any(size != full and size != 1 for size, full in pairs):
            raise ValueError(
                f"padding_mask must broadcast to the scores' {list(shape)}, got {list(sizes)}"
            )


def _check_values(scores: Tensor, offsets: Tensor | None, lengths: Tensor | None, *_: Any) -> None:
    if offsets is not None:
        check_offsets("scores.offsets", offsets, len(scores))
    if lengths is not None:
        check_lengths(torch.atleast_1d(lengths), scores.shape[-1])


def _allocate(like: Tensor, *_: Any) -> tuple[Tensor]:
    return (empty_dense(like),)


def _check_backward_shapes(
    weights: Tensor, grad: Tensor, offsets: Tensor | None, lengths: Tensor | None
) -> None:
    _check_shapes(weights, offsets, lengths, None)
    check_tensor("grad", grad, weights.shape, weights.dtype, weights.device)


_backward = Op(
    "masked_softmax_backward(Tensor weights, Tensor grad, Tensor? offsets, Tensor? lengths)"
    " -> Tensor",
    fake=_allocate,
    reference=reference.masked_softmax_backward,
    check_shapes=_check_backward_shapes,
    check_values=lambda weights, grad, *rows: _check_values(weights, *rows),
)

_forward = Op(
    "masked_softmax(Tensor scores, Tensor? offsets, Tensor? lengths, Tensor? padding_mask)"
    " -> Tensor",
    fake=_allocate,
    reference=reference.masked_softmax,
    check_shapes=_check_shapes,
    check_values=_check_values,
    gradient=Gradient(
        inputs=1,
        outputs=1,
        save=lambda args, results: ((results[0], args[1], args[2]), None),
        backward=lambda kept, _, grads, needs: _backward(kept[0], grads[0], kept[1], kept[2]),
    ),
)
