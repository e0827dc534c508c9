import torch

from fastrnn import Beam, Ragged, cross_entropy_over_beam
from tests.support.cases import Case
from tests.support.cases.selection import random_positions


def random_search(examples, widths, longest=6, skip=0.2, survive=0.75, nested=True):
    """Unsorted candidates with repeats and gaps. Gold after it has fallen off is out of range."""
    beams, counts = [], torch.ones(examples, dtype=torch.long)
    gold_rows = dict(enumerate(range(examples)))
    for k in widths:
        lengths = torch.randint(1, longest + 1, (int(counts.sum()),))
        rows = Ragged.from_lengths(torch.randn(int(lengths.sum())), lengths)
        candidates = random_positions(lengths, k, skip)
        valid = candidates != -1
        gold = torch.full((examples,), 10**6)
        for example, row in list(gold_rows.items()):
            kept = candidates[row][valid[row]].tolist()
            pool = kept if kept and torch.rand(()) < survive else range(lengths[row])
            gold[example] = position = pool[torch.randint(len(pool), ())]
            if position in kept:
                gold_rows[example] = int(valid[:row].sum()) + kept.index(position)
            else:
                del gold_rows[example]
        beams.append(Beam(Ragged.from_lengths(rows, counts) if nested else rows, candidates, gold))
        owner = torch.arange(examples).repeat_interleave(counts)
        counts = torch.zeros_like(counts).index_add(0, owner, valid.sum(1))
    return beams


def case(name, examples, widths, reduction="none", large=False, core=False, **options):
    return Case(
        name,
        lambda *beams: cross_entropy_over_beam(beams, reduction),
        lambda: tuple(random_search(examples, widths, **options)),
        large,
        core,
    )


def strided(*beams):
    def spread(tensor):
        return torch.stack([tensor, tensor], -1)[..., 0]

    def restride(scores, candidates, gold):
        rows = Ragged(spread(scores.values)[:, None], spread(scores.offsets))
        return Beam(rows, spread(candidates), spread(gold))

    return cross_entropy_over_beam([restride(*beam) for beam in beams], "none").sum()


CASES = [
    case("nested", 3, [2, 2], longest=4, survive=0.6, core=True),
    case("flat-mean", 3, [2, 1, 2], "mean", longest=3, nested=False, core=True),
    case("one-step", 5, [4], "sum"),
    case("five-steps", 4, [2, 3, 1, 2, 2], survive=0.9),
    case("around-tiles", 2, [17, 33], longest=50, skip=0.02, survive=1),
    case("wide", 2, [2, 600], longest=900),
    case("sparse", 6, [5, 5, 5], skip=0.7, nested=False),
    case("no-columns", 2, [2, 0, 3]),
    case("no-examples", 0, [2, 2], "sum"),
    case("large", 32, [8, 16, 32], "mean", longest=40, survive=0.9, large=True),
    Case("strided", strided, lambda: tuple(random_search(3, [3, 2], nested=False))),
]
