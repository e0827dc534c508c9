"""The state of a batch of beam searches, and the hypotheses that it holds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrnn._limits import LARGEST_PENALTY, LONGEST_HYPOTHESIS, MOST_ENDS, WIDEST_BEAM
from fastrnn._storage import check_storage
from fastrnn._validation import check_count, check_number, move

# The values of `early_stopping`, in the order of `Stopping` in csrc/common/beam_step.h.
STOPPING_RULES = (None, True, False, "never")

# An ending's bits from here up hold 1 + its last token, or 0 for the first end token.
TOKEN_SHIFT = 32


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
    endings: `[B, n_best]`, where each one ended, or -1: step * K + slot, and its last token.
    history: `tokens` and `parents` after each step so far.
    end: the end token, or a tuple of several.
    max_length: the largest limit on the length.
    limits: `[B]`, each search's own, if they were given.
    """

    scores: Tensor
    tokens: Tensor
    parents: Tensor
    finished_scores: Tensor
    endings: Tensor
    history: tuple[tuple[Tensor, Tensor], ...]
    end: int | tuple[int, ...]
    max_length: int
    length_penalty: float
    limits: Tensor | None = None
    early_stopping: bool | str | None = None

    @staticmethod
    def start(
        batch: int,
        beam_size: int,
        *,
        end: int | Sequence[int],
        max_length: int | Sequence[int],
        length_penalty: float = 1.0,
        n_best: int | None = None,
        early_stopping: bool | str | None = None,
        device: Any = None,
    ) -> "Beams":
        """Each search holds the empty hypothesis, in slot 0.

        Args:
            end: the token that finishes a hypothesis, or a list of them.
            max_length: the most steps, and so the most tokens, the end token counted. A list has a
                limit for each search.
            n_best: how many finished hypotheses to look for, `beam_size` by default. Fewer end a
                search sooner, and are the same as the first of more.
            early_stopping: True, False or "never" runs the search of transformers' `generate`
                with that setting, instead of the one that stops only when nothing could change.
        """
        n_best = beam_size if n_best is None else n_best
        check_count("batch", batch, 0, 2**31 - 1)
        ends, limits = tuple(dict.fromkeys(_integers("end", end, 0, 2**31 - 1))), None
        lengths = _integers("max_length", max_length, 1, LONGEST_HYPOTHESIS)
        if isinstance(max_length, Sequence):
            if len(lengths) != batch:
                raise ValueError(f"max_length has {len(lengths)} entries, but batch is {batch}")
            limits = torch.tensor(lengths, dtype=torch.int64, device="cpu")
        longest = max(lengths) if lengths else 1
        check_search(beam_size, longest, length_penalty, n_best)
        check_stopping(early_stopping, beam_size, n_best, len(ends))
        scores = torch.full((batch, beam_size), -torch.inf, dtype=torch.float32, device=device)
        scores[:, 0] = 0
        finished = scores.new_full((batch, n_best), -torch.inf)
        spare = torch.full_like(scores, -1, dtype=torch.int64)
        endings = spare.new_full((batch, n_best), -1)
        limits = None if limits is None else move(limits, scores.device)
        settings = (ends[0] if len(ends) == 1 else ends, longest, float(length_penalty))
        return Beams(scores, spare, spare, finished, endings, (), *settings, limits, early_stopping)

    @property
    def ends(self) -> tuple[int, ...]:
        return self.end if isinstance(self.end, tuple) else (self.end,)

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
                _ended(trail, ending, score, width, self.ends)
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


def check_stopping(early_stopping: object, beam_size: int, n_best: int, ends: int) -> None:
    if not 1 <= ends <= MOST_ENDS:
        raise ValueError(f"end must hold from 1 to {MOST_ENDS} tokens, got {ends}")
    if early_stopping is None:
        return
    if not isinstance(early_stopping, bool) and early_stopping != "never":
        raise ValueError(
            f'early_stopping must be None, True, False or "never", got {early_stopping!r}'
        )
    if n_best != beam_size:
        raise ValueError(
            f"with early_stopping, n_best must be beam_size, {beam_size}, got {n_best}; take the "
            "first of the results"
        )
    if (1 + ends) * beam_size > WIDEST_BEAM:
        raise ValueError(
            f"with early_stopping and {ends} end tokens, beam_size must be at most "
            f"{WIDEST_BEAM // (1 + ends)}, got {beam_size}"
        )


def _integers(name: str, value: int | Sequence[int], least: int, most: int) -> list[int]:
    """One integer or a list of them, as a list."""
    if not isinstance(value, Sequence) or isinstance(value, str):
        check_count(name, value, least, most)
        return [value if isinstance(value, torch.SymInt) else int(value)]
    for i, item in enumerate(value):
        check_count(f"{name}[{i}]", item, least, most)
    return [int(item) for item in value]


def _ended(trail: Any, ending: int, score: float, width: int, ends: Sequence[int]) -> Hypothesis:
    code, place = divmod(ending, 1 << TOKEN_SHIFT)
    tokens = _trace(trail, *divmod(place, width))
    if code == 0 or code - 1 in ends:
        return Hypothesis(tokens, score, True)
    return Hypothesis([*tokens, code - 1], score, False)


def _trace(trail: Any, length: int, slot: int) -> list[int]:
    """The tokens of `slot` after `length` steps. `trail` alternates tokens and parents."""
    tokens = []
    for row in range(2 * length - 2, -1, -2):
        tokens.append(trail.item(row, slot))
        slot = trail.item(row + 1, slot)
    return tokens[::-1]
