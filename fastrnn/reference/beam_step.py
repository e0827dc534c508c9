"""One step of beam search, in plain PyTorch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastrnn._op import Outputs, reference_gradients
from fastrnn.beams import STOPPING_RULES, TOKEN_SHIFT


class Step(NamedTuple):
    """The op's arguments, for B searches of width K that each keep N finished hypotheses."""

    logits: Tensor  # [rows, V]
    scores: Tensor  # [B, K]
    finished_scores: Tensor  # [B, N], best first
    offsets: Tensor  # [B + 1]. Slot k of search b has row offsets[b] + k, if that is one of b's.
    endings: Tensor  # [B, N]
    banned: Tensor | None  # [V] or [B, K, V]
    end: int
    length: int  # Of the hypotheses before this step.
    max_length: int
    length_penalty: float
    more_ends: Sequence[int] = ()
    limits: Tensor | None = None  # [B], in the place of `max_length`.
    stopping: int = 0  # An index into STOPPING_RULES.

    @property
    def ends(self) -> list[int]:
        return [self.end, *self.more_ends]

    @property
    def candidates(self) -> int:
        """How many extensions a step looks at. `generate` wants K that do not end among them."""
        return self.scores.shape[1] * (2 + len(self.more_ends) if self.stopping else 1)

    @property
    def hoped_length(self) -> int | None:
        """The length at which a live hypothesis is taken to end, or None for its limit."""
        rule = STOPPING_RULES[self.stopping]
        if self.length_penalty > 0 and rule in (None, "never"):
            return None
        return self.length + (2 if rule is None else 1)


def beam_step(step: Step) -> Outputs:
    """The new scores, finished_scores, tokens, parents and endings."""
    width = step.scores.shape[1]
    totals, tokens, parents = _best_extensions(step)
    ends = _among(tokens, step.ends) & (totals != -torch.inf)
    limits = step.limits
    if limits is None:
        limits = torch.full_like(step.offsets[1:], step.max_length)

    # Only the plain search with one limit for all leaves its last hypotheses live.
    over = (limits[:, None] == step.length + 1) & bool(step.stopping or step.limits is not None)
    unfinished = (step.endings[:, :1] < 0) & ~ends.any(1, keepdim=True)
    finishing = ends | (over if step.stopping else over & unfinished)
    best = (field[:, :width] for field in (totals.where(finishing, -torch.inf), tokens, parents))
    finished_scores, endings = _merge(step, *best)

    length = limits[:, None].to(totals.dtype) if step.hoped_length is None else step.hoped_length
    worst, live = finished_scores[:, -1:], ~ends & (totals != -torch.inf) & ~over
    can_win = live & (totals / length**step.length_penalty > worst)
    if step.stopping:  # A search goes on or stops as a whole.
        can_win = can_win.any(1, keepdim=True) & (STOPPING_RULES[step.stopping] is not True)
    live = live & (can_win | (worst == -torch.inf))
    order = (~live).argsort(dim=1, stable=True)[:, :width]
    scores, tokens, parents = (
        torch.where(live, field, spare).gather(1, order)
        for field, spare in ((totals, -torch.inf), (tokens, -1), (parents, -1))
    )
    return scores, finished_scores, tokens, parents, endings


def _merge(step: Step, totals: Tensor, tokens: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
    """The new finished_scores and endings. A total of -inf does not enter."""
    pool = torch.cat([step.finished_scores, totals / (step.length + 1) ** step.length_penalty], 1)
    best = _ranking(pool)[:, : step.endings.shape[1]]
    code = torch.where(tokens == step.end, 0, tokens + 1)
    fresh = code * 2**TOKEN_SHIFT + step.length * step.scores.shape[1] + parents
    return pool.gather(1, best), torch.cat([step.endings, fresh], 1).gather(1, best)


def _ranking(scores: Tensor) -> Tensor:
    """Each row's order, best first. It sorts by two keys, to put NaN between numbers and -inf."""
    order = scores.isnan().argsort(dim=1, descending=True, stable=True)
    numbers = torch.where(scores.isnan(), -torch.inf, scores).gather(1, order)
    return order.gather(1, numbers.argsort(dim=1, descending=True, stable=True))


def _among(tokens: Tensor, wanted: Sequence[int]) -> Tensor:
    return torch.stack([tokens == token for token in wanted]).any(0)


def _totals(step: Step) -> tuple[Tensor, Tensor]:
    """The logits of each slot and the scores of its extensions, `[B, K, V]`, -inf if it is idle."""
    rows = step.offsets[:-1, None] + torch.arange(step.scores.shape[1], device=step.logits.device)
    busy = (rows < step.offsets[1:, None]) & (step.scores != -torch.inf)
    logits = pad(step.logits, (0, 0, 0, 1))[torch.where(busy, rows, step.logits.shape[0])]
    logits = logits.to(step.scores.dtype)
    possible = busy[..., None] & (logits != -torch.inf)
    # A row of nothing but -inf has no softmax, and would give NaN gradients.
    finite = torch.where(possible.any(-1, keepdim=True), logits, 0)
    totals = step.scores[..., None] + finite.log_softmax(-1)
    return logits, torch.where(possible, totals, -torch.inf)


def _best_extensions(step: Step) -> tuple[Tensor, Tensor, Tensor]:
    """The totals, tokens and parents of each search's best extensions. -inf marks none."""
    logits, totals = _totals(step)
    words = totals.shape[2]
    broken = totals.isnan()
    barred = broken & _among(torch.arange(words, device=logits.device), step.ends)
    if step.banned is not None:
        barred = barred | step.banned
    totals = torch.where(barred, -torch.inf, totals)
    preference = torch.where(totals == -torch.inf, -torch.inf, torch.where(broken, 0, logits + 0.0))
    tokens = preference.argsort(dim=2, descending=True, stable=True)[..., : step.candidates]
    totals = totals.gather(2, tokens).flatten(1)
    order = _ranking(totals)[:, : step.candidates]
    return totals.gather(1, order), tokens.flatten(1).gather(1, order), order // tokens.shape[2]


def beam_step_backward(
    step: Step, tokens: Tensor, parents: Tensor, endings: Tensor, grads: Outputs
) -> list[Tensor]:
    """The gradients of the logits, scores and finished_scores, given what the step chose."""
    width, words = step.scores.shape[1], step.logits.shape[1]
    code, place = endings // 2**TOKEN_SHIFT, endings % 2**TOKEN_SHIFT
    fresh = place // width == step.length
    last = torch.where(fresh & (code > 0), code - 1, step.end)
    divisor = (step.length + 1) ** step.length_penalty

    def chosen_scores(*leaves: Tensor) -> Outputs:
        totals = _totals(Step._make((*leaves, *step[3:])))[1].flatten(1)
        live = totals.gather(1, (parents * words + tokens).clamp(min=0))
        ended = totals.gather(1, place % width * words + last) / divisor
        kept = leaves[2].gather(1, ((~fresh).cumsum(1) - 1).clamp(min=0))
        return torch.where(tokens >= 0, live, -torch.inf), torch.where(fresh, ended, kept)

    return reference_gradients(chosen_scores, step[:3], grads)
