"""The state of a batch of beam searches, and the hypotheses that it holds."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrnn._checks import check_count, check_number
from fastrnn._limits import LARGEST_PENALTY, LONGEST_HYPOTHESIS, WIDEST_BEAM
from fastrnn._storage import check_storage


class Hypothesis(NamedTuple):
    """A result of beam search.

    tokens: without the start and end tokens.
    score: the summed log-probability over `length ** length_penalty`, the end token counted.
    finished: False if it was cut at `max_length` before it ended.
    """

    tokens: list[Any]
    score: float
    finished: bool


class Beams(NamedTuple):
    """B searches of width K between two calls of `beam_step`. Make the first with `Beams.start`.

    scores: `[B, K]`, each live hypothesis's summed log-probability, best first; -inf in the spare
        slots that follow them.
    tokens: `[B, K]`, its last token; -1 in spare slots, and before the first step.
    parents: `[B, K]`, the slot that it extends; -1 likewise.
    finished_scores: `[B, n_best]`, those of the best finished hypotheses, with the length penalty.
    endings: `[B, n_best]`, where each one ended: step * K + slot, or -1.
    history: `tokens` and `parents` after each step so far.
    """

    scores: Tensor
    tokens: Tensor
    parents: Tensor
    finished_scores: Tensor
    endings: Tensor
    history: tuple[tuple[Tensor, Tensor], ...]
    end: int
    max_length: int
    length_penalty: float

    @staticmethod
    def start(
        batch: int,
        beam_size: int,
        *,
        end: int,
        max_length: int,
        length_penalty: float = 1.0,
        n_best: int | None = None,
        device: Any = None,
    ) -> "Beams":
        """Each search holds the empty hypothesis, in slot 0.

        Args:
            end: the token that finishes a hypothesis.
            max_length: the most steps, and so the most tokens, the end token counted.
            n_best: how many finished hypotheses to look for, `beam_size` by default. Fewer end a
                search sooner, and are the same as the first of more.
        """
        n_best = beam_size if n_best is None else n_best
        check_search(beam_size, max_length, length_penalty, n_best)
        check_count("batch", batch, 0, 2**31 - 1)
        check_count("end", end, 0, 2**31 - 1)
        scores = torch.full((batch, beam_size), -torch.inf, dtype=torch.float32, device=device)
        scores[:, 0] = 0
        finished = scores.new_full((batch, n_best), -torch.inf)
        spare = torch.full_like(scores, -1, dtype=torch.int64)
        endings = spare.new_full((batch, n_best), -1)
        return Beams(
            scores, spare, spare, finished, endings, (), end, max_length, float(length_penalty)
        )

    @property
    def length(self) -> int:
        """The number of steps taken."""
        return len(self.history)

    @property
    def live(self) -> Tensor:
        """`[B, K]`, True where a slot holds a hypothesis."""
        check_storage("scores", self.scores)
        return self.scores != -torch.inf

    def done(self) -> bool:
        """Whether every search is over. On a GPU this waits for the device."""
        return self.length == self.max_length or not self.live.any()

    def hypotheses(self) -> list[list[Hypothesis]]:
        """Each search's finished hypotheses, best first. If it has none, its live ones."""
        width, n_best = self.scores.shape[1], self.endings.shape[1]
        pairs = [part for step in self.history for part in step]
        for tensor in (self.scores, self.finished_scores, self.endings, *pairs):
            check_storage("a tensor of these Beams", tensor)
        trails = torch.stack(pairs, 1).cpu().numpy() if pairs else [()] * len(self.scores)
        cut_scores = self.scores[:, :n_best] / max(self.length, 1) ** self.length_penalty
        results = []
        for trail, endings, scores, cut in zip(
            trails, self.endings.tolist(), self.finished_scores.tolist(), cut_scores.tolist(),
            strict=True,
        ):  # fmt: skip
            found = [
                Hypothesis(_trace(trail, *divmod(ending, width)), score, True)
                for ending, score in zip(endings, scores, strict=True)
                if ending >= 0
            ]
            results.append(
                found
                or [
                    Hypothesis(_trace(trail, self.length, slot), score, False)
                    for slot, score in enumerate(cut)
                    if score != -torch.inf
                ]
            )
        return results


def check_search(beam_size: int, max_length: int, length_penalty: float, n_best: int) -> None:
    check_count("beam_size", beam_size, 1, WIDEST_BEAM)
    check_count("max_length", max_length, 1, LONGEST_HYPOTHESIS)
    check_count("n_best", n_best, 1, WIDEST_BEAM)
    check_number("length_penalty", length_penalty, -LARGEST_PENALTY, LARGEST_PENALTY)


def _trace(trail: Any, length: int, slot: int) -> list[int]:
    """The tokens of `slot` after `length` steps. `trail` alternates tokens and parents."""
    tokens = []
    for row in range(2 * length - 2, -1, -2):
        tokens.append(trail.item(row, slot))
        slot = trail.item(row + 1, slot)
    return tokens[::-1]
