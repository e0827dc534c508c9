"""One loss over all the paths of a beam search."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrnn._backend import KERNEL_DTYPES
from fastrnn._op import Gradient, Op, Outputs, autocasts, reference_gradients
from fastrnn._storage import any_freed
from fastrnn._torch_internals import register_namedtuple
from fastrnn._validation import (
    check_offsets,
    check_offsets_shape,
    check_tensor,
    first_true,
    indices_on,
)
from fastrnn.ops._inputs import (
    as_scores,
    check_positions,
    check_reduction,
    known,
    levels,
)
from fastrnn.ragged import Ragged
from fastrnn.reference import cross_entropy_over_beam as reference


class Beam(NamedTuple):
    """One step of a search.

    Step 0 has one row for each example. Each later step has one row for each valid candidate of the
    step before it, in row-major order: the rows that `sub_nested_seq` and `seq_slice` make.

    Attributes:
        scores: values `[tokens]` or `[tokens, 1]` in rows, flat or nested in examples.
        candidates: `[rows, k]`, the positions kept in each row. A -1 anywhere is skipped.
        gold: `[examples]`, the right position in the row that gold has reached.
    """

    scores: Ragged
    candidates: Tensor
    gold: Tensor


register_namedtuple(Beam, serialized_type_name="fastrnn.Beam")


def cross_entropy_over_beam(beams: Sequence[Beam], reduction: str = "mean") -> Tensor:
    """The negative log-probability of the gold path, normalised over the paths on the beam.

    A path's score is the sum of its scores over the steps. If an example's gold is not among the
    candidates at some step, its search ends there (early update): the paths are that step's
    candidates and the gold prefix, and later gold is neither used nor checked. Scores that no path
    passes through are never read.

    A repeated candidate is a path of its own, and gold follows the first. With no valid candidate,
    gold is the only path and the loss is zero. Infinities, NaN and the mean of an empty batch give
    what they do in `F.cross_entropy`.

    Args:
        beams: a `Beam` for each step. Their widths `k` may differ.
        reduction: "none" for a loss per example, or their "sum" or "mean".

    Returns:
        The loss in the scores' dtype (float32 under autocast), computed in float32 at least.
    """
    if isinstance(beams, Beam) or not isinstance(beams, (list, tuple)):
        raise TypeError(f"beams must be a list with a Beam a step, got {type(beams).__name__}")
    if not beams:
        raise ValueError("beams must hold at least one step")
    scores, offsets, groups, candidates, gold = [], [], [], [], []
    for step, beam in enumerate(beams):
        if not isinstance(beam, Beam):
            raise TypeError(f"beams[{step}] must be a Beam, got {type(beam).__name__}")
        try:
            values, rows, examples = levels("scores", beam.scores)
            device = values.device
            scores.append(as_scores("scores", values))
            check = partial(_check_candidates, beam.scores)
            candidates.append(indices_on("candidates", beam.candidates, device, check))
            gold.append(indices_on("gold", beam.gold, device))
        except (TypeError, ValueError) as error:
            raise _at_step(step, error) from None
        offsets.append(rows)
        groups.append(examples)
    if autocasts(values) and not any_freed(scores):  # The op names a freed one.
        scores = [step.float() if step.dtype in KERNEL_DTYPES else step for step in scores]
    check_reduction(reduction)
    return _forward(scores, offsets, groups, candidates, gold, reduction)[0]


def _check_candidates(scores: Ragged, candidates: Tensor) -> None:
    """Candidates that leave the host are checked on the way, against what it knows of the rows."""
    if candidates.dim() == 2:
        rows = scores.innermost
        bound = len(rows.values) if rows.known_max_length is None else rows.known_max_length
        bounds = candidates.new_full(candidates.shape[:1], bound)
        check_positions("candidates", candidates, bounds, "row {} has at most {} tokens")


def _at_step(step: int, error: Exception) -> Exception:
    """The error about a field, naming its step. Names are built only here, to keep calls cheap."""
    return type(error)(f"beams[{step}].{error}")


def _check_shapes(*args: Any) -> None:
    *lists, reduction = args
    check_reduction(reduction)
    if not lists[0] or any(len(steps) != len(lists[0]) for steps in lists):
        raise ValueError("each list must have an entry for every step, of which there must be one")
    dtype, device, examples = lists[0][0].dtype, lists[0][0].device, None
    for step, (scores, offsets, groups, candidates, gold) in enumerate(zip(*lists, strict=True)):
        try:
            check_tensor("scores", scores, (None,), dtype, device)
            check_offsets_shape("scores.offsets", offsets, device)
            rows = known(offsets.shape[0] - 1)
            examples = examples if step else rows
            check_tensor("candidates", candidates, (rows, None), torch.int64, device)
            check_tensor("gold", gold, (examples,), torch.int64, device)
            if groups is not None:
                entries = None if examples is None else examples + 1
                check_tensor("scores.offsets", groups, (entries,), torch.int64, device)
        except (TypeError, ValueError) as error:
            raise _at_step(step, error) from None


def _check_values(*args: Any) -> None:
    rows = reference.Frontier.start(args[4][0])
    for step, fields in enumerate(zip(*args[:5], strict=True)):
        try:
            _check_step(rows, *fields)
        except ValueError as error:
            raise _at_step(step, error) from None
        rows = rows.advance(*fields[3:])


def _check_step(
    rows: reference.Frontier,
    scores: Tensor,
    offsets: Tensor,
    groups: Tensor | None,
    candidates: Tensor,
    gold: Tensor,
) -> None:
    check_offsets(f"scores{'' if groups is None else '.values'}.offsets", offsets, len(scores))
    rule = "step 0 has one row an example, and a later step one for each valid candidate before it"
    if groups is not None:
        check_offsets("scores.offsets", groups, len(candidates))
        needed = rows.example.bincount(minlength=len(gold))
        if at := first_true(groups.diff() != needed):
            raise ValueError(
                f"scores has {int(groups.diff()[at])} rows for example {at[0]}, not "
                f"{int(needed[at])}: {rule}"
            )
    if len(candidates) != len(rows.example):
        raise ValueError(f"scores has {len(candidates)} rows, not {len(rows.example)}: {rule}")
    lengths = offsets.diff()
    check_positions("candidates", candidates, lengths, "row {} has {} tokens")
    if at := first_true((gold[rows.live] < 0) | (gold[rows.live] >= lengths[rows.gold_row])):
        example, row = int(rows.live[at]), int(rows.gold_row[at])
        raise ValueError(
            f"gold[{example}] is {int(gold[example])}, but gold is in row {row}, which has "
            f"{int(lengths[row])} tokens"
        )


def _loss_shape(args: Sequence[Any]) -> Sequence[int]:
    return args[4][0].shape if args[5] == "none" else ()


def _allocate(*args: Any) -> Outputs:
    return (args[0][0].new_empty(_loss_shape(args)),)


def _check_backward_shapes(*args: Any) -> None:
    _check_shapes(*args[:6])
    check_tensor("grad_loss", args[6], _loss_shape(args), args[0][0].dtype, args[0][0].device)


def _allocate_backward(scores: list[Tensor], *rest: Any) -> Outputs:
    return (scores[0].new_empty(sum([step.shape[0] for step in scores])),)


def _reference_backward(scores: list[Tensor], *rest: Any) -> Outputs:
    def loss(*leaves: Tensor) -> Outputs:
        return reference.cross_entropy_over_beam(leaves, *rest[:5])

    return (torch.cat(reference_gradients(loss, scores, rest[5:])),)


_ARGUMENTS = (
    "Tensor[] scores, Tensor[] offsets, Tensor?[] groups, Tensor[] candidates, Tensor[] gold,"
    " str reduction"
)

# It returns the gradients of all the steps end to end.
_backward = Op(
    f"cross_entropy_over_beam_backward({_ARGUMENTS}, Tensor grad_loss) -> Tensor",
    fake=_allocate_backward,
    reference=_reference_backward,
    check_shapes=_check_backward_shapes,
    check_values=_check_values,
)


def _save(args: Sequence[Any], results: Outputs) -> tuple[Sequence[Tensor | None], str]:
    return [*args[0], *args[1], *args[2], *args[3], *args[4]], args[5]


def _gradients(
    saved: Sequence[Any], reduction: str, grads: Sequence[Tensor], needs: Sequence[bool]
) -> Sequence[Tensor]:
    steps = len(needs)
    lists = [list(saved[first : first + steps]) for first in range(0, 5 * steps, steps)]
    (grad,) = _backward(*lists, reduction, grads[0])
    return grad.split_with_sizes([step.shape[0] for step in lists[0]])


_forward = Op(
    f"cross_entropy_over_beam({_ARGUMENTS}) -> Tensor",
    fake=_allocate,
    reference=reference.cross_entropy_over_beam,
    check_shapes=_check_shapes,
    check_values=_check_values,
    gradient=Gradient(inputs=1, outputs=1, save=_save, backward=_gradients),
)
