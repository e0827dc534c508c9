import torch

from fastrnn import Beams, Ragged, beam_step
from tests.support.cases import Case
from tests.support.cases.kmax_seq_score import rising

END = 1


def search(steps, banned, width, n_best, penalty, **rules):
    rules = {"end": END, "max_length": len(steps) + 1} | rules
    beams = Beams.start(
        steps[0].offsets.shape[0] - 1 if isinstance(steps[0], Ragged) else steps[0].shape[0],
        width,
        length_penalty=penalty,
        n_best=n_best,
        device=steps[0].device,
        **rules,
    )
    for logits in steps:
        beams = beam_step(logits, beams, banned=banned)
    return beams[:5]


def case(
    name, shape, fill=torch.randn, steps=3, ban=0.0, n_best=None, penalty=1.0, rules=(), **flags
):
    """With `rules`, which are for `Beams.start`, each slot has its own banned tokens."""
    batch, width, words = shape

    def build():
        logits = fill(steps * batch * width * words).view(steps, *shape)
        logits[..., END] = logits[..., : 8 * width].amax(-1) - torch.rand(steps, batch, width)
        return list(logits), torch.rand(shape if rules else words) < ban if ban else None

    return Case(
        name, lambda *args: search(*args, width, n_best, penalty, **dict(rules)), build, **flags
    )


def holes(count):
    return torch.randn(count).masked_fill(torch.rand(count) < 0.7, -torch.inf)


def ragged():
    lengths = [[1, 1, 0, 2], [3, 2, 3, 0], [3, 1, 2, 2]]
    return [Ragged.from_lengths(torch.randn(sum(n), 4), n) for n in lengths], None


def strided(layout):
    def function(logits):
        return search([layout(step) for step in logits], None, 3, 2, 0.0)

    return function


AROUND_BLOCKS = [2, 63, 64, 65, 127, 129, 255, 256, 257, 1023, 1025]

CASES = [
    case("two-steps", (2, 3, 5), steps=2, ban=0.2, n_best=2, core=True),
    case(
        "all-rules",
        (2, 2, 6),
        steps=2,
        ban=0.2,
        core=True,
        rules={"end": [END, 4], "max_length": [2, 1], "early_stopping": False},
    ),
    case("several-ends", (5, 3, 7), steps=4, ban=0.2, rules={"end": [5, END, 0]}),
    case("own-limits", (6, 3, 9), steps=4, ban=0.4, rules={"max_length": [1, 2, 3, 4, 9, 1]}),
    *(
        case(
            f"generate-{rule}-{penalty}",
            (6, 3, 8),
            steps=5,
            ban=0.1,
            penalty=penalty,
            rules={"end": [END, 3], "max_length": [5, 2, 9, 4, 5, 30], "early_stopping": rule},
        )
        for rule, penalty in ((True, 1.0), (False, 2.0), ("never", 1.0), ("never", -0.5))
    ),
    case("generate-wide", (2, 9, 300), rules={"max_length": 3, "early_stopping": False}),
    case("generate-few-words", (2, 5, 2), steps=4, rules={"early_stopping": "never"}),
    case("no-searches", (0, 3, 5)),
    case("greedy", (3, 1, 40)),
    case("wider-than-the-vocabulary", (2, 7, 3), steps=4, penalty=0.6),
    case("negative-penalty", (3, 3, 6), steps=4, n_best=1, penalty=-1.0),
    case("more-results-than-slots", (2, 2, 4), steps=5, n_best=5),
    case("mostly-banned", (2, 3, 300), ban=0.9),
    case("impossible-tokens", (4, 3, 6), holes),
    case("large-logits", (2, 3, 300), lambda count: 200 * torch.randn(count)),
    case("rising", (1, 2, 3000), rising, steps=1),
    *(case(f"{words}-tokens", (1, 2, words), steps=2) for words in AROUND_BLOCKS),
    Case("ragged", lambda *args: search(*args, 3, 2, 1.0), ragged),
    Case("rows-apart", strided(lambda x: x[..., :5]), lambda: (torch.randn(2, 2, 3, 9),)),
    Case("columns-apart", strided(lambda x: x[..., ::2]), lambda: (torch.randn(2, 2, 3, 9),)),
    case("many-searches", (100, 4, 30), large=True),
    case("large-vocabulary", (2, 5, 50_002), steps=2, ban=0.01, large=True),
]
