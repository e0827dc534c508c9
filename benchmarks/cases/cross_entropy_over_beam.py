"""cross_entropy_over_beam on the reader's search: sentence, start word, end word."""

from collections.abc import Iterator
from functools import partial
from random import Random

import torch
from torch import Tensor

from benchmarks.cases import Case, Contender, Problem, sizes_within
from benchmarks.cases.selection import passages
from benchmarks.lengths import SQUAD_SENTENCE, Lengths, uniform
from fastrnn import Beam, Ragged, cross_entropy_over_beam, kmax_seq_score, seq_slice, sub_nested_seq
from fastrnn.reference.cross_entropy_over_beam import Frontier

GROUP = "Beam cross-entropy"
FALL_OFF_RATE = 0.1  # At each step.
LARGEST_TREE = 20_000_000  # Padded scores. Past this, that baseline is far behind the other.


def search(batch: int, lengths: Lengths, k: int, pruned: bool) -> list[Beam]:
    """A pruned search keeps an example's k best candidates; the other kind keeps each row's."""
    text, beams = passages(batch, lengths), []
    rows, frontier = Ragged(text.values.lengths, text.offsets), Frontier.start(text.lengths)
    for step in range(3):
        scores = rows.with_values(torch.randn(len(rows.values)))
        values, candidates = kmax_seq_score(scores, k)
        if pruned:
            per_example = Ragged.from_lengths(values.flatten(), frontier.example.bincount() * k)
            cut = kmax_seq_score(per_example, k)[0][frontier.example, -1:]
            candidates = candidates.masked_fill(values < cut, -1)
        best, last = candidates[frontier.gold_row, 0], rows.lengths[frontier.gold_row] - 1
        gold = torch.zeros(batch, dtype=torch.long)
        gold[frontier.live] = best.where(
            (best >= 0) & (torch.rand(len(best)) > FALL_OFF_RATE), last
        )
        beams.append(Beam(scores, candidates, gold))
        frontier = frontier.advance(candidates, gold)
        if step < 2:
            rows = seq_slice(rows, candidates) if step else sub_nested_seq(text, candidates).values
    return beams


def ragged_loss(*beams: Beam) -> Tensor:
    """Keeps only the rows that exist, and reduces them into their examples by scattering."""
    batch, device = len(beams[0].gold), beams[0].scores.device
    example = gold_row = torch.arange(batch, device=device)
    prefix = gold_score = loss = torch.zeros(batch, device=device)
    live = torch.ones(batch, dtype=torch.bool, device=device)
    for step, (scores, candidates, gold) in enumerate(beams):
        values, offsets, spare = scores.values.float(), scores.offsets, candidates < 0
        paths = values.take(offsets[:-1, None] + candidates) + prefix[:, None]
        paths = paths.masked_fill(spare, -torch.inf)
        gold_score = gold_score + values.take(offsets[gold_row] + gold)
        found, column = (candidates[gold_row] == gold[:, None]).max(1)
        best = gold_score.detach().scatter_reduce(0, example, paths.detach().amax(1), "amax")
        fallen = (gold_score - best).exp().masked_fill(found, 0)
        mass = fallen.index_add(0, example, (paths - best[example, None]).exp().sum(1))
        loss = torch.where(live, mass.log() + best - gold_score, loss)
        if step < len(beams) - 1:
            k, kept = candidates.shape[1], (~spare).flatten().nonzero()[:, 0]
            live = live & found
            gold_row = torch.searchsorted(kept, gold_row * k + column) * live
            prefix, example = paths.take(kept), example[kept // k]
    return loss.mean().to(scores.dtype)


def as_tree(*beams: Beam) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Each step as `[batch, all slots of the step before, ...]`, so that parents need no lookup."""
    batch, steps = len(beams[0].gold), []
    place, slots = torch.arange(batch, device=beams[0].scores.device), 1
    for scores, candidates, gold in beams:
        candidates = candidates[:, : int((candidates >= 0).any(0).nonzero().max()) + 1]
        k, rows = candidates.shape[1], scores.to_padded()
        rows = rows.new_zeros(batch * slots, rows.shape[1]).index_put((place,), rows)
        kept = candidates.new_full((batch * slots, k), -1).index_put((place,), candidates)
        steps.append((rows.view(batch, slots, -1), kept.view(batch, slots, k), gold))
        place, slots = (kept.flatten() >= 0).nonzero()[:, 0], slots * k
    return steps


def tree_loss(*steps: tuple[Tensor, ...]) -> Tensor:
    batch, device = len(steps[0][0]), steps[0][0].device
    example = torch.arange(batch, device=device)
    gold_row, live = torch.zeros_like(example), torch.ones_like(example, dtype=torch.bool)
    gold_score = loss = torch.zeros(batch, device=device)
    paths = loss[:, None]
    for scores, candidates, gold in steps:
        paths = paths[:, :, None] + scores.gather(2, candidates.clamp(min=0))
        paths = paths.masked_fill(candidates < 0, -torch.inf).flatten(1)
        gold_score = gold_score + scores[example, gold_row, gold]
        found, column = (candidates[example, gold_row] == gold[:, None]).max(1)
        total = paths.logsumexp(1).logaddexp(gold_score.masked_fill(found, -torch.inf))
        loss = torch.where(live, total - gold_score, loss)
        live, gold_row = live & found, column.add(gold_row, alpha=candidates.shape[2])
    return loss.mean().to(scores.dtype)


def build(
    batch: int, lengths: Lengths, k: int, pruned: bool, device: torch.device, dtype: torch.dtype
) -> Problem:
    beams = [
        Beam(scores.to(device, dtype), candidates.to(device), gold.to(device))
        for scores, candidates, gold in search(batch, lengths, k, pruned)
    ]
    baselines = {"gather and scatter, ragged": Contender(ragged_loss)}
    if batch * k * k * beams[-1].scores.max_length <= LARGEST_TREE:
        baselines["logsumexp, given a padded tree"] = Contender(tree_loss, as_tree)
    read = sum(len(beam.scores) * k * (8 + dtype.itemsize) for beam in beams)
    written = sum(beam.scores.values.nbytes for beam in beams)
    ours = Contender(lambda *beams: cross_entropy_over_beam(beams))
    return Problem(beams, ours, baselines, "copy", (read, 2 * read + written))


def case(batch: int, lengths: Lengths, k: int, pruned: bool, quick: bool = False) -> Case:
    name = f"{lengths.name}, B{batch}, beam {k} {'overall' if pruned else 'a row'}"
    return Case(GROUP, name, partial(build, batch, lengths, k, pruned), quick)


def on_text(lengths: Lengths) -> Iterator[Case]:
    yield case(32, lengths, 10, pruned=False)


def fixed() -> Iterator[Case]:
    yield case(32, SQUAD_SENTENCE, 4, pruned=False)
    yield case(32, SQUAD_SENTENCE, 32, pruned=True, quick=True)
    yield case(32, SQUAD_SENTENCE, 32, pruned=False, quick=True)
    yield case(256, SQUAD_SENTENCE, 16, pruned=False)


def drawn(draw: Random) -> Iterator[Case]:
    batch, length, k = sizes_within(draw, 1e5, (1, 200), (8, 100), (2, 24))
    yield case(batch, uniform(length // 4, length), k, pruned=draw.random() < 0.5)
