"""The k best scores of each row."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrnn._op import Gradient, Op, Outputs
from fastrnn._validation import (
    check_count,
    check_offsets,
    check_offsets_shape,
    check_range,
    check_tensor,
    first_true,
)
from fastrnn.ops._inputs import as_scores, check_positions, check_ragged, check_size, known
from fastrnn.ragged import Ragged
from fastrnn.reference import kmax_seq_score as reference

# As in csrc/common/kmax.h. A CUDA block sorts 2k entries in shared memory, with 32-bit positions.
LARGEST_K = 2048
LONGEST_ROW = 2**31 - 1


def kmax_seq_score(scores: Ragged, k: int) -> tuple[Tensor, Tensor]:
    """The `k` best scores of each innermost row, and their positions in it.

    The best comes first, and equal scores keep their order (-0.0 equals 0.0). NaN ranks above every
    number, as in `torch.topk`. A row shorter than `k` ends in spare slots, which come after any
    real -inf.

    Args:
        scores: flat or nested, with values `[tokens]` or `[tokens, 1]`.
        k: from 0 to 2,048.

    Returns:
        values: `[rows, k]`, -inf in spare slots. The others carry gradient.
        indices: int64 `[rows, k]`, counted from the start of the row; -1 in spare slots.
    """
    check_ragged("scores", scores)
    if type(k) is not int and not isinstance(k, torch.SymInt):
        check_count("k", k, 0, LARGEST_K)
        k = int(k)
    rows = scores.innermost
    values, indices = _forward(as_scores("scores", rows.values), rows.offsets, k)
    return values, indices


def _check_shapes(scores: Tensor, offsets: Tensor, k: int) -> None:
    if scores.dim() != 1:
        raise ValueError(f"scores must have shape [tokens], got {list(scores.shape)}")
    check_offsets_shape("offsets", offsets, scores.device)
    check_range("k", k, 0, LARGEST_K)


def _check_values(scores: Tensor, offsets: Tensor, k: int) -> None:
    check_offsets("scores.offsets", offsets, scores.shape[0])
    if at := first_true(offsets.diff() > LONGEST_ROW):
        raise ValueError(
            f"row {at[0]} has {int(offsets.diff()[at])} scores; the limit is {LONGEST_ROW}"
        )


def _allocate(scores: Tensor, offsets: Tensor, k: int) -> tuple[Tensor, Tensor]:
    rows = offsets.numel() - 1
    return scores.new_empty(rows, k), offsets.new_empty(rows, k)


def _check_backward_shapes(grad: Tensor, indices: Tensor, offsets: Tensor, tokens: int) -> None:
    device = grad.device
    check_size("tokens", tokens)
    check_offsets_shape("offsets", offsets, device)
    check_tensor("indices", indices, (known(offsets.numel() - 1), None), torch.int64, device)
    if grad.shape != indices.shape:
        raise ValueError(f"grad_values must have the shape of indices, got {list(grad.shape)}")


def _check_backward_values(grad: Tensor, indices: Tensor, offsets: Tensor, tokens: int) -> None:
    check_offsets("offsets", offsets, tokens)
    check_positions("indices", indices, offsets.diff(), "row {} has {} tokens")


# The indices of a row must differ, as the forward pass's do.
_backward = Op(
    "kmax_seq_score_backward(Tensor grad_values, Tensor indices, Tensor offsets, SymInt tokens)"
    " -> Tensor",
    fake=lambda grad, indices, offsets, tokens: (grad.new_empty(tokens),),
    reference=reference.kmax_seq_score_backward,
    check_shapes=_check_backward_shapes,
    check_values=_check_backward_values,
    needs_cuda_build=True,
)


def _save(args: Sequence[Any], results: Outputs) -> tuple[Sequence[Tensor], int]:
    return (results[1], args[1]), args[0].numel()


_forward = Op(
    "kmax_seq_score(Tensor scores, Tensor offsets, SymInt k) -> (Tensor, Tensor)",
    fake=_allocate,
    reference=reference.kmax_seq_score,
    check_shapes=_check_shapes,
    check_values=_check_values,
    gradient=Gradient(
        inputs=1,
        outputs=1,
        save=_save,
        backward=lambda saved, tokens, grads, needs: _backward(grads[0], *saved, tokens),
    ),
    needs_cuda_build=True,
)
