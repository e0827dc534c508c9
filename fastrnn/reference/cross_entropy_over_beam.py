"""The beam's cross-entropy in plain PyTorch. Each list has an entry for each step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastrnn._torch_internals import assume
from fastrnn.reference._precision import widened


class Frontier(NamedTuple):
    """The rows of a step. Those of the next step are its valid candidates, in row-major order."""

    example: Tensor  # Of each row.
    live: Tensor  # The examples whose gold has not fallen off.
    gold_row: Tensor  # Of each of those.

    @classmethod
    def start(cls, gold: Tensor) -> "Frontier":
        examples = torch.arange(gold.shape[0], device=gold.device)
        return cls(examples, examples, examples)

    def advance(self, candidates: Tensor, gold: Tensor) -> "Frontier":
        valid = candidates != -1
        number = valid.flatten().cumsum(0).view_as(valid) - 1
        is_gold = candidates[self.gold_row] == gold[self.live, None]
        survivor, column = (is_gold & (is_gold.cumsum(1) == 1)).nonzero(as_tuple=True)
        parent = valid.nonzero()[:, 0]
        gold_row = number[self.gold_row[survivor], column]
        return Frontier(self.example[parent], self.live[survivor], gold_row)


def cross_entropy_over_beam(
    scores: Sequence[Tensor],
    offsets: Sequence[Tensor],
    groups: Sequence[Tensor | None],
    candidates: Sequence[Tensor],
    gold: Sequence[Tensor],
    reduction: str,
) -> tuple[Tensor]:
    dtype, examples = scores[0].dtype, gold[0].shape[0]
    scores = [widened(step) for step in scores]
    rows = Frontier.start(gold[0])
    prefix = gold_score = scores[0].new_zeros(examples)
    path_scores, path_examples = [], []
    for step, step_scores in enumerate(scores):
        gold_token = offsets[step][rows.gold_row] + gold[step][rows.live]
        gold_score = gold_score.index_add(0, rows.live, step_scores[gold_token])
        parent, column = (candidates[step] != -1).nonzero(as_tuple=True)
        token = offsets[step][parent] + candidates[step][parent, column]
        prefix = prefix[parent] + step_scores[token]

        following = rows.advance(candidates[step], gold[step])
        was_live = _members(rows.live, examples)
        fell_off = was_live & ~_members(following.live, examples)
        ends_here = was_live if step == len(scores) - 1 else fell_off
        # `advance` numbers the same candidates, but a compiler cannot know that.
        if torch.compiler.is_compiling():
            assume(following.example.shape[0] == parent.shape[0])
        ending, fallen = ends_here[following.example].nonzero()[:, 0], fell_off.nonzero()[:, 0]
        path_scores += [prefix[ending], gold_score[fallen]]
        path_examples += [following.example[ending], fallen]
        rows = following

    paths, example = torch.cat(path_scores), torch.cat(path_examples)
    best = paths.new_full((examples,), -torch.inf).scatter_reduce(
        0, example, paths.detach(), "amax"
    )
    total = paths.new_zeros(examples).index_add(0, example, (paths - best[example]).exp())
    loss = (best - gold_score) + total.log()
    if reduction != "none":
        loss = loss.sum() if reduction == "sum" else loss.mean()
    return (loss.to(dtype),)


def _members(examples: Tensor, count: int) -> Tensor:
    return examples.new_zeros(count, dtype=torch.bool).index_fill(0, examples, 1)
