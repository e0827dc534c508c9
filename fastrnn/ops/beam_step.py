"""One step of beam search: log-softmax, the best extensions across the beam, and bookkeeping."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrnn._op import Gradient, Op
from fastrnn._saved_indices import mark_private
from fastrnn._storage import check_storage, check_storages
from fastrnn._validation import check_floating, check_offsets, check_range, check_tensor, first_true
from fastrnn.beams import STOPPING_RULES, Beams, check_search, check_stopping
from fastrnn.ragged import Ragged
from fastrnn.reference import beam_step as reference
from fastrnn.reference.beam_step import Step

# The kernels number tokens, and a GPU numbers its blocks, in 32 bits.
_LARGEST_COUNT = 2**31 - 1


def beam_step(logits: Tensor | Ragged, beams: Beams, *, banned: Tensor | None = None) -> Beams:
    """Extends each search's live hypotheses by one token, and keeps the K best extensions.

    Those that take the end token are finished. The others stay live if they could still enter the
    list of the best finished ones. With `early_stopping`, the rules are those of `generate`.

    Args:
        logits: `[B, K, V]`, or a `Ragged` of B rows over `[hypotheses, V]` that leaves out the
            spare slots. The logits of a spare slot are never read.
        beams: from `Beams.start` or the step before. It is left as it is.
        banned: bool, `[V]` or `[B, K, V]`: True for tokens not to choose at this step. They still
            count in the softmax.
    """
    if not isinstance(beams, Beams):
        raise TypeError(f"beams must be a Beams, got {type(beams).__name__}")
    if banned is not None and not isinstance(banned, Tensor):
        raise TypeError(f"banned must be a tensor of booleans, got {type(banned).__name__}")
    rows, offsets = _as_rows(logits, *beams.scores.shape)
    scores, finished_scores = beams.scores, beams.finished_scores
    if rows.dtype == torch.float64:
        check_storages({"beams.scores": scores, "beams.finished_scores": finished_scores})
        scores, finished_scores = scores.double(), finished_scores.double()
    end, *more_ends = beams.ends
    # At width 1, `generate` is greedy search, whatever it is told.
    greedy = beams.early_stopping is not None and scores.shape[1] == 1
    scores, finished_scores, tokens, parents, endings = _forward(
        rows, scores, finished_scores, offsets, beams.endings, banned,
        end, beams.length, beams.max_length, beams.length_penalty,
        more_ends, beams.limits, STOPPING_RULES.index(greedy or beams.early_stopping),
    )  # fmt: skip
    history = (*beams.history, (tokens, parents))
    return Beams(scores, tokens, parents, finished_scores, endings, history, *beams[6:])


def _as_rows(logits: Tensor | Ragged, batch: int, width: int) -> tuple[Tensor, Tensor]:
    if isinstance(logits, Ragged):
        check_floating("logits.values", logits.values)
        return logits.values, logits.offsets
    check_floating("logits", logits)
    if logits.dim() != 3 or logits.shape[:2] != (batch, width):
        raise ValueError(f"logits must have shape [{batch}, {width}, *], got {list(logits.shape)}")
    if not logits.is_contiguous():  # Then `flatten` may copy.
        check_storage("logits", logits)
    offsets = torch.arange(0, (batch + 1) * width, width, device=logits.device)
    return logits.flatten(0, 1), mark_private(offsets) if logits.requires_grad else offsets


def _check_shapes(*args: Any) -> None:
    step = Step(*args)
    logits, device = step.logits, step.logits.device
    if logits.dim() != 2:
        raise ValueError(f"logits.values must have shape [hypotheses, V], got {list(logits.shape)}")
    dtype = torch.float64 if logits.dtype == torch.float64 else torch.float32
    check_tensor("beams.scores", step.scores, (None, None), dtype, device)
    batch, width = step.scores.shape
    check_tensor("beams.finished_scores", step.finished_scores, (batch, None), dtype, device)
    check_tensor("beams.endings", step.endings, step.finished_scores.shape, torch.int64, device)
    check_tensor("logits.offsets", step.offsets, (batch + 1,), torch.int64, device)
    words = logits.shape[1]
    each = step.banned is not None and step.banned.dim() > 1
    check_tensor(
        "banned", step.banned, (batch, width, words) if each else (words,), torch.bool, device
    )
    check_tensor("beams.limits", step.limits, (batch,), torch.int64, device)
    check_search(width, step.max_length, step.length_penalty, step.endings.shape[1])
    if step.stopping or step.more_ends:
        check_range("stopping", step.stopping, 0, len(STOPPING_RULES) - 1)
        check_stopping(STOPPING_RULES[step.stopping], width, step.endings.shape[1], len(step.ends))
    for end in step.ends:
        if not 0 <= end < words:
            raise ValueError(f"the end token is {end}, but the logits have {words} tokens")
    if not 0 <= step.length < step.max_length:
        raise ValueError(
            f"the search has taken {step.length} steps, and max_length is {step.max_length}"
        )
    if words > _LARGEST_COUNT or batch * width > _LARGEST_COUNT:
        raise ValueError(f"the limit for tokens and for slots is {_LARGEST_COUNT}")


def _check_values(*args: Any) -> None:
    step = Step(*args)
    check_offsets("logits.offsets", step.offsets, step.logits.shape[0])
    if at := first_true(step.offsets.diff() > step.scores.shape[1]):
        raise ValueError(
            f"logits has {int(step.offsets.diff()[at])} hypotheses in row {at[0]}, but the beam "
            f"has {step.scores.shape[1]} slots"
        )


def _allocate(
    logits: Tensor, scores: Tensor, finished: Tensor, offsets: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    live, ended = scores.shape, finished.shape
    new_scores = scores.new_empty(*live), scores.new_empty(*ended)
    return (
        *new_scores,
        offsets.new_empty(*live),
        offsets.new_empty(*live),
        offsets.new_empty(*ended),
    )


def _gradients(
    kept: Sequence[Any], settings: Sequence[Any], grads: Sequence[Any], needs: Sequence[bool]
) -> Sequence[Tensor]:
    step = Step(*kept[:6], *settings)
    tokens, parents, endings = kept[6:]
    check_storages(step._asdict() | {f"gradient {i}": grad for i, grad in enumerate(grads)})
    return reference.beam_step_backward(step, tokens, parents, endings, tuple(grads))


_forward = Op(
    "beam_step(Tensor logits, Tensor scores, Tensor finished_scores, Tensor offsets,"
    " Tensor endings, Tensor? banned, SymInt end, SymInt length, SymInt max_length,"
    " float length_penalty, int[] more_ends=[], Tensor? limits=None, int stopping=0)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    fake=_allocate,
    reference=lambda *args: reference.beam_step(Step(*args)),
    check_shapes=_check_shapes,
    check_values=_check_values,
    gradient=Gradient(
        inputs=3,
        outputs=2,
        save=lambda args, results: ((*args[:6], *results[2:]), args[6:10]),
        backward=_gradients,
    ),
    needs_cuda_build=True,
)
