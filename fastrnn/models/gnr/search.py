"""The steps of the beam search: which positions of which rows they keep, and their loss."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastrnn.ops.cross_entropy_over_beam import Beam, cross_entropy_over_beam
from fastrnn.ops.kmax_seq_score import kmax_seq_score
from fastrnn.ragged import Ragged


class Paths(NamedTuple):
    """The P paths that a step kept, in the order of the next step's rows."""

    example: Tensor  # [P]
    positions: Tensor  # [P, steps so far]: a sentence, a start in it, and an end from the start.
    score: Tensor  # [P], summed over the steps. It carries no gradient.


class Step(NamedTuple):
    scores: Ragged  # A row for each path of the step before.
    candidates: Tensor  # [rows, k]: the positions kept, best first, then -1.
    totals: Tensor  # [rows, k]: the scores of their paths.
    parents: Paths

    def paths(self, count: int | None = None) -> Paths:
        """The paths that were kept. Unless their `count` is given, this waits for a GPU."""
        kept = self.candidates >= 0
        row, column = (kept.nonzero() if count is None else kept.nonzero_static(size=count)).T
        positions = torch.cat([self.parents.positions[row], self.candidates[row, column, None]], 1)
        return Paths(self.parents.example[row], positions, self.totals[row, column])


def no_steps(examples: int, device: torch.device) -> Paths:
    example = torch.arange(examples, device=device)
    return Paths(example, example.new_empty(examples, 0), torch.zeros(examples, device=device))


def advance(parents: Paths, scores: Ragged, width: int, prune: bool) -> Step:
    """Extend each path by its row's best `width` positions.

    With `prune`, each example then keeps only its best `width` paths. That needs nested `scores`.
    """
    rows = scores.innermost
    k = min(width, rows.max_length)
    best, candidates = kmax_seq_score(rows.with_values(rows.values.detach()), k)
    totals = (best + parents.score[:, None]).masked_fill(candidates < 0, -torch.inf)
    if prune:
        offsets = scores.offsets * k
        _, winners = kmax_seq_score(Ragged(totals.flatten(), offsets), width)
        # A spare slot names its example's best path again. Ties go to the lowest position, so the
        # winners of a row stay at its front, as the selection ops need.
        slots = winners.where(winners >= 0, winners[:, :1]) + offsets[:-1, None]
        lost = torch.ones_like(candidates, dtype=torch.bool)
        lost.view(-1).index_fill_(0, slots.flatten(), False)
        candidates = candidates.masked_fill(lost, -1)
    return Step(scores, candidates, totals, parents)


def beam_loss(steps: list[Step], gold: Tensor) -> Tensor:
    """Each example's loss, where `gold` is `[examples, steps]`."""
    beams = [
        Beam(step.scores, step.candidates, right)
        for step, right in zip(steps, gold.T.contiguous(), strict=True)
    ]
    return cross_entropy_over_beam(beams, "none")
