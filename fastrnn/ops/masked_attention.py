"""Dot-product attention over the real keys of each row.

The ops take `value=None` when it is the key, so that one gradient is written instead of two.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrnn._op import Gradient, Op, autocast
from fastrnn._validation import (
    Indices,
    as_indices,
    as_lengths,
    check_lengths,
    check_offsets,
    check_offsets_shape,
    check_tensor,
)
from fastrnn.ops._buffers import empty_dense
from fastrnn.ops._inputs import check_same_rows, check_size, mask_on, refuse_padding, unpack
from fastrnn.ragged import Ragged
from fastrnn.reference import masked_attention as reference


def masked_attention(
    query: Tensor | Ragged,
    key: Tensor | Ragged,
    value: Tensor | Ragged,
    *,
    lengths: Indices | None = None,
    padding_mask: Tensor | None = None,
    scale: float = 1.0,
    return_weights: bool = False,
) -> Any:
    """`softmax(scale * query @ key.T) @ value` for each row of a batch, leaving out padding.

    Padding is never read, and gets zero weight and zero gradient. A row without a real key gives
    zeros. Under autocast the inputs are cast as for a matmul.

    Args:
        query: `[B, D]`, `[B, Q, D]`, or a `Ragged` of B rows over `[tokens, D]`.
        key: `[B, S, D]`, or a `Ragged` of B rows over `[tokens, D]`.
        value: `[B, S, Dv]`, or a `Ragged` with the rows of `key`. It may be `key` itself.
        lengths: `[B]`, how many keys of each row are real.
        padding_mask: `[B, S]` bool, True at padding. It adds to the padding that `lengths` gives.
        scale: multiplies the scores. It is not 1 / sqrt(D) unless you say so.
        return_weights: also return the weights, which carry gradient too.

    Returns:
        The context, in the form of `query` with Dv for D; or (context, weights). The weights have
        the form of `query` with S for D, where S is `key.max_length` for a `Ragged` key. With one
        query a row and a `Ragged` key, they are a `Ragged` with the rows of `key`.
    """
    if isinstance(scale, bool) or not isinstance(scale, (float, int, torch.SymFloat, torch.SymInt)):
        raise TypeError(f"scale must be a number, got {type(scale).__name__}")
    q, query_offsets = unpack("query", query)
    k, key_offsets = unpack("key", key)
    v, value_offsets = unpack("value", value)
    if value_offsets is not key_offsets:
        check_same_rows(key_offsets, value_offsets)
    if lengths is not None:
        # A key of another rank is refused below.
        lengths = (
            as_lengths(lengths, k.shape[1], k.device)
            if k.dim() == 3
            else as_indices("lengths", lengths)
        )
    if padding_mask is not None:
        padding_mask = mask_on("padding_mask", padding_mask, k.device)
    tensors = autocast(q, k, None if v is k else v)
    args = (*tensors, query_offsets, key_offsets, lengths, padding_mask, scale)
    if not return_weights:
        return _like(query, _forward(*args)[0])
    if isinstance(key, Ragged) and _one_query(q, query_offsets):
        context, weights = _forward_with_weights(*args, None)
        return context, key.with_values(weights)
    max_length = key.max_length if isinstance(key, Ragged) else None
    context, weights = _forward_with_weights(*args, max_length)
    return _like(query, context), _like(query, weights)


def _like(form: Tensor | Ragged, values: Tensor) -> Tensor | Ragged:
    return form.with_values(values) if isinstance(form, Ragged) else values


def _one_query(query: Tensor, query_offsets: Tensor | None) -> bool:
    return query_offsets is None and query.dim() == 2


def _check_shapes(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    query_offsets: Tensor | None,
    key_offsets: Tensor | None,
    lengths: Tensor | None,
    padding_mask: Tensor | None,
    scale: float,
    max_length: int | None = None,
) -> None:
    dtype, device, shape = query.dtype, query.device, query.shape
    if query_offsets is not None:
        check_tensor("query.values", query, (None, None), dtype, device)
        check_offsets_shape("query.offsets", query_offsets, device)
        rows = query_offsets.shape[0] - 1
    elif len(shape) in (2, 3):
        rows = shape[0]
    else:
        raise ValueError(f"query must have shape [B, D] or [B, Q, D], got {list(shape)}")
    if key_offsets is not None:
        refuse_padding("key", lengths, padding_mask)
        check_tensor("key.values", key, (None, shape[-1]), dtype, device)
        check_tensor("value.values", value, (key.shape[0], None), dtype, device)
        check_tensor("key.offsets", key_offsets, (rows + 1,), torch.int64, device)
    else:
        check_tensor("key", key, (rows, None, shape[-1]), dtype, device)
        slots = key.shape[1]
        check_tensor("value", value, (rows, slots, None), dtype, device)
        check_tensor("lengths", lengths, (rows,), torch.int64, device)
        check_tensor("padding_mask", padding_mask, (rows, slots), torch.bool, device)


def _check_shapes_with_weights(*args: Any) -> None:
    _check_shapes(*args)
    check_size("max_length", _weights_shape(args[0], args[1], args[3], args[8])[-1])


def _check_values(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    query_offsets: Tensor | None,
    key_offsets: Tensor | None,
    lengths: Tensor | None,
    padding_mask: Tensor | None,
    scale: float,
    max_length: int | None = None,
) -> None:
    if query_offsets is not None:
        check_offsets("query.offsets", query_offsets, len(query))
    if key_offsets is not None:
        bound = None if _one_query(query, query_offsets) else max_length
        check_offsets("key.offsets", key_offsets, len(key), bound)
    if lengths is not None:
        check_lengths(lengths, key.shape[1])


def _context_shape(query: Tensor, key: Tensor, value: Tensor | None) -> tuple[int, ...]:
    *leading, _ = query.shape
    return *leading, (key if value is None else value).shape[-1]


def _weights_shape(
    query: Tensor, key: Tensor, query_offsets: Tensor | None, max_length: int | None
) -> tuple[int, ...]:
    if key.dim() == 3:
        return *query.shape[:-1], key.shape[1]
    if _one_query(query, query_offsets):
        return (key.shape[0],)
    if max_length is None:
        raise ValueError("the weights of many queries over Ragged keys need max_length")
    return *query.shape[:-1], max_length


def _allocate(
    query: Tensor, key: Tensor, value: Tensor | None, query_offsets: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    """The context, and the weights if `rest` ends with their op's extra argument."""
    context = query.new_empty(*_context_shape(query, key, value))
    if len(rest) == 4:
        return (context,)
    return context, query.new_empty(*_weights_shape(query, key, query_offsets, rest[4]))


def _check_backward_shapes(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    grad_context: Tensor,
    grad_weights: Tensor | None,
    needs: Sequence[bool],
    *rest: Any,
) -> None:
    _check_shapes(query, key, value, *rest)
    if len(needs) != 3:
        raise ValueError(f"needs must have an entry for query, key and value, got {len(needs)}")
    dtype, device = query.dtype, query.device
    check_tensor("grad_context", grad_context, _context_shape(query, key, value), dtype, device)
    if grad_weights is not None:
        shape = _weights_shape(
            query, key, rest[0], grad_weights.shape[-1] if grad_weights.dim() else 0
        )
        check_tensor("grad_weights", grad_weights, shape, dtype, device)


def _check_backward_values(*args: Any) -> None:
    max_length = None if args[4] is None else args[4].shape[-1]
    _check_values(*args[:3], *args[6:], max_length)  # type: ignore[call-arg]


def _allocate_gradients(*args: Any) -> tuple[Tensor, ...]:
    """A gradient that nobody needs is empty."""
    query, key, value, _, _, needs = args[:6]
    return (
        empty_dense(query) if needs[0] else query.new_empty(0),
        empty_dense(key) if needs[1] else query.new_empty(0),
        empty_dense(value) if needs[2] and value is not None else query.new_empty(0),
    )


def _gradients(
    kept: Sequence[Any], scale: float, grads: Sequence[Any], needs: Sequence[bool]
) -> Sequence[Tensor]:
    query, key, value, *rows = kept
    grad_context, grad_weights = grads[0], grads[1] if len(grads) == 2 else None
    if grad_context is None:
        grad_context = query.new_zeros(_context_shape(query, key, value))
    return _backward(query, key, value, grad_context, grad_weights, list(needs), *rows, scale)


_TOKENS = "Tensor query, Tensor key, Tensor? value"
_ROWS = "Tensor? query_offsets, Tensor? key_offsets, Tensor? lengths, Tensor? padding_mask"


def _forward_op(schema: str, outputs: int) -> Op:
    return Op(
        schema,
        fake=_allocate,
        reference=lambda *args: reference.masked_attention(*args)[:outputs],
        check_shapes=_check_shapes if outputs == 1 else _check_shapes_with_weights,
        check_values=_check_values,
        gradient=Gradient(
            inputs=3, outputs=outputs, save=lambda args, _: (args[:7], args[7]), backward=_gradients
        ),
    )


_forward = _forward_op(f"masked_attention({_TOKENS}, {_ROWS}, float scale) -> Tensor", 1)
_forward_with_weights = _forward_op(
    f"masked_attention_with_weights({_TOKENS}, {_ROWS}, float scale, SymInt? max_length)"
    " -> (Tensor, Tensor)",
    2,
)
_backward = Op(
    f"masked_attention_backward({_TOKENS}, Tensor grad_context, Tensor? grad_weights, bool[] needs,"
    f" {_ROWS}, float scale) -> (Tensor, Tensor, Tensor)",
    fake=_allocate_gradients,
    reference=reference.masked_attention_backward,
    check_shapes=_check_backward_shapes,
    check_values=_check_backward_values,
)
