"""`sub_nested_seq` and `seq_slice`: two ways to name runs of tokens, and one op to copy them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrnn._op import Gradient, Op, Outputs
from fastrnn._saved_indices import mark_private
from fastrnn._validation import (
    Indices,
    check_offsets,
    check_offsets_shape,
    check_tensor,
    first_true,
    indices_on,
)
from fastrnn.ops._inputs import check_positions, check_size, known, levels
from fastrnn.ragged import Ragged
from fastrnn.reference import selection as reference


def sub_nested_seq(x: Ragged, indices: Indices) -> Ragged:
    """From each example, the rows that `indices` names, in that order.

    Args:
        x: nested (examples, rows, tokens), with values of any dtype and trailing shape.
        indices: `[examples, k]`, counted from the example's first row. An example's indices are
            read up to the first -1, and may repeat.

    Returns:
        A nested `Ragged` with the same examples, which knows its `max_length` at both levels.

    Raises:
        ValueError: if an index that is read names no row of its example.
    """
    values, offsets, groups = levels("x", x)
    if groups is None:
        raise ValueError("x must be nested (examples, rows, tokens), got a flat Ragged")
    return _select(values, offsets, groups, indices_on("indices", indices, values.device))


def seq_slice(x: Ragged, starts: Indices | None = None, ends: Indices | None = None) -> Ragged:
    """Up to `k` slices of each row, each of which becomes a row of the result.

    A row's columns are read until `starts` or `ends` holds -1. Slices may overlap. Each holds at
    least one token, so an empty row allows none: its first column must be -1.

    Args:
        x: flat or nested, with values of any dtype and trailing shape.
        starts: `[rows, k]`, counted from the row's start. Omitted, slices start with the row.
        ends: the same, and **inclusive**. Omitted, slices end with the row. Give at least one.

    Returns:
        A `Ragged` that knows its `max_length`. If `x` is nested, it has the same examples.

    Raises:
        ValueError: if a start or end that is read is outside its row, or they are reversed.
    """
    values, offsets, groups = levels("x", x)
    if starts is None and ends is None:
        raise ValueError("seq_slice needs starts, ends or both")
    first = None if starts is None else indices_on("starts", starts, values.device)
    last = None if ends is None else indices_on("ends", ends, values.device)
    return _select(values, offsets, groups, None, first, last)


def _select(
    values: Tensor,
    offsets: Tensor,
    groups: Tensor | None,
    indices: Tensor | None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
) -> Ragged:
    out, out_offsets, out_groups, _, bounds = _forward(
        values, offsets, groups, indices, starts, ends
    )
    longest, largest, _ = bounds.shape
    rows = Ragged(out, out_offsets, longest)
    return rows if groups is None else Ragged(rows, out_groups, largest)


def _check_shapes(values: Tensor, offsets: Tensor, groups: Tensor | None, *selectors: Any) -> None:
    indices, starts, ends = selectors
    device = values.device
    _check_tokens("values", values)
    check_offsets_shape("offsets", offsets, device)
    if groups is not None:
        check_offsets_shape("groups", groups, device)
    if indices is not None and groups is not None and starts is None and ends is None:
        check_tensor("indices", indices, (known(groups.shape[0] - 1), None), torch.int64, device)
    elif indices is None and (starts is not None or ends is not None):
        shape = (known(offsets.shape[0] - 1), None)
        check_tensor("starts", starts, shape, torch.int64, device)
        shape = shape if starts is None else (shape[0], starts.shape[1])
        check_tensor("ends", ends, shape, torch.int64, device)
    else:
        raise ValueError("selection needs groups and indices, or else starts or ends")


def _check_tokens(name: str, values: Tensor) -> None:
    if values.dim() == 0:
        raise ValueError(f"{name} must have shape [tokens, ...], got a scalar")


def _check_values(values: Tensor, offsets: Tensor, groups: Tensor | None, *selectors: Any) -> None:
    indices, starts, ends = selectors
    check_offsets("x.offsets" if groups is None else "x.values.offsets", offsets, values.shape[0])
    read = reference.slots_read(*selectors)
    if groups is not None:
        check_offsets("x.offsets", groups, offsets.shape[0] - 1)
        if indices is not None:
            check_positions("indices", indices, groups.diff(), "example {} has {} rows", read)
    for name, positions in (("starts", starts), ("ends", ends)):
        if positions is not None:
            check_positions(name, positions, offsets.diff(), "row {} has {} tokens", read)
    if starts is not None and ends is not None and (at := first_true((ends < starts) & read)):
        raise ValueError(
            f"ends{list(at)} is {int(ends[at])}, before its start, which is {int(starts[at])}"
        )


def _allocate(
    values: Tensor, offsets: Tensor, groups: Tensor | None, sizes: Sequence[Any]
) -> Outputs:
    (tokens, segments, longest, largest), (_, *features) = sizes, values.shape
    return (
        values.new_empty(tokens, *features),
        offsets.new_empty(segments + 1),
        offsets.new_empty(2 if groups is None else groups.shape[0]),
        offsets.new_empty(segments),
        offsets.new_empty(longest, largest, 0),
    )


def _fake(values: Tensor, offsets: Tensor, groups: Tensor | None, *selectors: Any) -> Outputs:
    context = torch.library.get_ctx()
    return _allocate(values, offsets, groups, [context.new_dynamic_size() for _ in range(4)])


def _check_backward_shapes(grad: Tensor, sources: Tensor, offsets: Tensor, tokens: int) -> None:
    _check_tokens("grad_out", grad)
    check_size("tokens", tokens)
    check_offsets_shape("out_offsets", offsets, grad.device)
    check_tensor("sources", sources, (known(offsets.shape[0] - 1),), torch.int64, grad.device)


def _check_backward_values(grad: Tensor, sources: Tensor, offsets: Tensor, tokens: int) -> None:
    check_offsets("out_offsets", offsets, grad.shape[0])
    if at := first_true((sources < 0) | (sources > tokens - offsets.diff())):
        raise ValueError(
            f"sources{list(at)} is {int(sources[at])}, which puts its segment outside the {tokens} "
            "tokens"
        )


def _allocate_backward(grad: Tensor, sources: Tensor, offsets: Tensor, tokens: int) -> Outputs:
    return (grad.new_empty(tokens, *grad.shape[1:]),)


_backward = Op(
    "selection_backward(Tensor grad_out, Tensor sources, Tensor out_offsets, SymInt tokens)"
    " -> Tensor",
    fake=_allocate_backward,
    reference=reference.selection_backward,
    check_shapes=_check_backward_shapes,
    check_values=_check_backward_values,
)

_forward = Op(
    "selection(Tensor values, Tensor offsets, Tensor? groups, Tensor? indices, Tensor? starts,"
    " Tensor? ends) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    fake=_fake,
    reference=reference.selection,
    check_shapes=_check_shapes,
    check_values=_check_values,
    only_copies=True,
    gradient=Gradient(
        inputs=1,
        outputs=1,
        save=lambda args, results: ((mark_private(results[3]), results[1]), args[0].shape[0]),
        backward=lambda saved, tokens, grads, needs: _backward(grads[0], *saved, tokens),
    ),
)
