"""The steps of the beam search: which positions of which rows they keep, and their loss.

The device scores, and the host chooses. A choice sets the sizes of the next step, so the host would
have to synchronise anyway, and a few thousand scores are ranked in less time than launches take.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastrnn._saved_indices import mark_private
from fastrnn._validation import indices_on
from fastrnn.models.gnr.indices import Integers, lengths_of, longest, upload
from fastrnn.ops.cross_entropy_over_beam import Beam, cross_entropy_over_beam
from fastrnn.ops.kmax_seq_score import kmax_seq_score
from fastrnn.ops.selection import sub_nested_seq
from fastrnn.ragged import Ragged

Scores = NDArray[np.floating[Any]]


class Paths(NamedTuple):
    """The P paths that a step kept, on the host, in the order of the next step's rows."""

    example: Tensor  # [P]
    positions: Tensor  # [P, steps so far]: a sentence, a start in it, and an end from the start.
    score: Tensor  # [P], summed over the steps. It carries no gradient.


class Choice(NamedTuple):
    """The P entries that a step kept of its rows. It has a row for each path of the step before."""

    offsets: Integers  # [rows + 1]
    entries: Integers  # [P], rising, counted over all the rows.
    rows: Integers  # [P]
    totals: Scores  # [P]: the scores of their paths.
    examples: Integers  # [B + 1]: offsets, in paths.
    before: "Choice | None"

    @classmethod
    def start(cls, examples: int) -> "Choice":
        """An empty path for each example."""
        each = np.arange(examples + 1)
        return cls(each, each[:-1], each[:-1], np.zeros(examples, np.float32), each, None)

    def advance(self, scores: Scores, offsets: Integers, width: int, prune: bool) -> "Choice":
        """Keep the best `width` extensions of each path or, with `prune`, of each example."""
        with np.errstate(invalid="ignore", over="ignore"):
            totals = scores + self.totals.repeat(lengths_of(offsets))
        by_example = offsets[self.examples]
        bounds = by_example if prune else offsets
        rivals = Ragged(torch.from_numpy(totals), torch.from_numpy(bounds))
        best = kmax_seq_score(rivals, min(width, longest(bounds)))[1].numpy()
        entries = (best + bounds[:-1, None])[best >= 0]
        entries.sort()
        rows = offsets[1:].searchsorted(entries, "right")
        examples = entries.searchsorted(by_example)
        return Choice(offsets, entries, rows, totals[entries], examples, self)

    def example(self) -> Integers:
        """Of each path."""
        return np.arange(len(self.examples) - 1).repeat(lengths_of(self.examples))

    def positions(self) -> Integers:
        """Of each entry in its row."""
        return self.entries - self.offsets[self.rows]

    def history(self) -> list[Integers]:
        """Each path's position at each step."""
        if self.before is None:
            return []
        return [*(earlier[self.rows] for earlier in self.before.history()), self.positions()]

    def candidates(self) -> Integers:
        """[rows, k]: the positions kept in each row, then -1."""
        firsts = self.entries.searchsorted(self.offsets)
        found = np.full((len(firsts) - 1, longest(firsts)), -1)
        found[self.rows, np.arange(len(self.rows)) - firsts[self.rows]] = self.positions()
        return found


class Step(NamedTuple):
    scores: Tensor  # On the device, with their gradient.
    choice: Choice
    # If the scores are those of every row that the step before could keep, the offsets of those.
    offered: Integers | None = None

    def paths(self) -> Paths:
        choice = self.choice
        parts = (choice.example(), np.stack(choice.history(), 1), choice.totals)
        return Paths(*map(torch.from_numpy, parts))


def fetch(scores: Tensor) -> Scores:
    """On the host. On a GPU this synchronises."""
    return scores.detach().cpu().numpy()


def beam_loss(steps: list[Step], gold: Tensor) -> Tensor:
    """Each example's loss, where `gold` is `[examples, steps]`."""
    device = steps[0].scores.device
    by_step = mark_private(gold.T.clone(memory_format=torch.contiguous_format))
    arrays = []
    for _, choice, offered in steps:
        arrays += [choice.offsets if offered is None else offered, choice.candidates()]
    sent, beams = iter(upload(arrays, device)), list[Beam]()
    for step, right in zip(steps, indices_on("gold", by_step, device), strict=True):
        rows = Ragged(step.scores, next(sent))
        if step.offered is not None:
            rows = sub_nested_seq(
                Ragged(rows, beams[-1].scores.offsets), beams[-1].candidates
            ).values
        beams.append(Beam(rows, next(sent).view(len(step.choice.offsets) - 1, -1), right))
    return cross_entropy_over_beam(beams, "none")
