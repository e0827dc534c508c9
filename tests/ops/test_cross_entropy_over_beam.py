from math import inf, log, nan

import pytest
import torch
from torch.nn.functional import cross_entropy

from fastrnn import Beam, Ragged, cross_entropy_over_beam
from fastrnn._comparison import placed
from tests.support.cases.cross_entropy_over_beam import random_search
from tests.support.golden import assert_golden, golden_cases, golden_ragged


def one_row(scores, candidates, gold, device="cpu", dtype=torch.float32):
    values = torch.tensor(scores, dtype=dtype, device=device, requires_grad=True)
    return Beam(Ragged(values, [0, len(scores)]), [candidates], [gold])


def leaves(beams):
    return [beam.scores.innermost.values for beam in beams]


def by_listing_paths(beams, example):
    """One example's loss, from each path written out as the positions of its tokens."""
    paths, gold_path = [(0, ())], ()
    gold_row = 0
    for scores, candidates, gold in beams:
        first = int(scores.offsets[example])
        rows = scores.values.to_list()[first:]
        gold_path += (int(gold[example]),)
        gold_score = paths[gold_row][0] + rows[gold_row][gold_path[-1]]
        grown = [
            (row, score + rows[row][position], (*path, position))
            for row, (score, path) in enumerate(paths)
            for position in candidates[first + row].tolist()
            if position != -1
        ]
        paths = [(score, path) for _, score, path in grown]
        hits = [i for i, (row, _, path) in enumerate(grown) if (row, path) == (gold_row, gold_path)]
        if not hits:
            paths.append((gold_score, gold_path))
            break
        gold_row = hits[0]
    return torch.stack([score for score, _ in paths]).logsumexp(0) - gold_score


@golden_cases("cross_entropy_over_beam")
@pytest.mark.slow("emulated")
def test_golden(backend, case):
    beams = [
        Beam(golden_ragged(step, "scores", backend.device), step["ids"], step["gold"])
        for step in case["steps"]
    ]
    loss = cross_entropy_over_beam(beams, "none")
    assert_golden(loss, case["loss"])
    grads = torch.autograd.grad(loss.sum(), leaves(beams))
    for grad, expected in zip(grads, case["grads"], strict=True):
        assert_golden(grad, expected)


@pytest.mark.parametrize("seed", range(3))
def test_agrees_with_listing_paths(backend, seed):
    torch.manual_seed(seed)
    beams = placed(random_search(4, [3, 2, 3], survive=0.8), torch.float32, backend.device)
    expected = torch.stack([by_listing_paths(beams, example) for example in range(4)])
    flat = [beam._replace(scores=beam.scores.values) for beam in beams]
    loss, upstream = cross_entropy_over_beam(flat, "none"), torch.randn_like(expected)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        torch.autograd.grad(loss, leaves(beams), upstream),
        torch.autograd.grad(expected, leaves(beams), upstream, materialize_grads=True),
    )


@pytest.mark.parametrize(
    ("scores", "candidates", "gold", "loss", "grad"),
    [
        ([2, 1, 0], [0, 1], 2, 2.4076, [0.6652, 0.2447, -0.9100]),
        ([2, 1, 0], [0, 1], 0, 0.3133, [-0.2689, 0.2689, 0]),
        ([2, 1, nan], [-1, 0, -1, 1], 0, 0.3133, [-0.2689, 0.2689, 0]),
        ([0, 0], [1, 0, 1], 1, log(3), [1 / 3, -1 / 3]),
        ([nan, 5], [-1, -1], 1, 0, [0, 0]),
        ([1000, 0], [0], 1, 1000, [1, -1]),
        ([3e38, 3e38], [0, 1], 1, log(2), [0.5, -0.5]),
        ([-inf, 0, 0], [0, 1, 2], 1, log(2), [0, -0.5, 0.5]),
    ],
)
def test_one_step(backend, scores, candidates, gold, loss, grad):
    beam = one_row(scores, candidates, gold, backend.device)
    found = cross_entropy_over_beam([beam])
    found.backward()
    assert found.item() == pytest.approx(loss, abs=1e-4)
    assert beam.scores.values.grad.tolist() == pytest.approx(grad, abs=1e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter.
@pytest.mark.parametrize("scores", [[-inf, 0], [-inf, -inf], [0, inf], [inf, 0], [0, nan]])
def test_specials_match_torch_and_stay_in_their_example(backend, scores):
    values = torch.tensor([*scores, 1, 2], device=backend.device, requires_grad=True)
    gold = torch.tensor([0, 0], device=backend.device)
    loss = cross_entropy_over_beam([Beam(Ragged(values, [0, 2, 4]), [[0, 1]] * 2, gold)], "none")
    expected = cross_entropy(values.view(2, 2), gold, reduction="none")
    torch.testing.assert_close(loss, expected, equal_nan=True)
    grads = [torch.autograd.grad(result.sum(), values) for result in (loss, expected)]
    torch.testing.assert_close(*grads, equal_nan=True)


def test_steps_after_gold_falls_off_are_not_read(backend):
    beams = [one_row([1, 0], [0], 1, backend.device), one_row([nan], [0], -99, backend.device)]
    loss = cross_entropy_over_beam(beams)
    loss.backward()
    assert loss.item() == pytest.approx(1.3133, abs=1e-4)
    assert beams[1].scores.values.grad.tolist() == [0]


def test_empty_batch(backend):
    beams = placed(random_search(0, [2, 2]), torch.float32, backend.device)
    assert cross_entropy_over_beam(beams, "none").shape == (0,)
    assert cross_entropy_over_beam(beams, "sum") == 0
    mean = cross_entropy_over_beam(beams)
    assert mean.isnan()
    assert [grad.shape for grad in torch.autograd.grad(mean, leaves(beams))] == [(0,), (0,)]


def test_dtypes(backend):
    def step(dtype, score):
        return one_row([score, 0], [0], 0, backend.device, dtype)

    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        assert cross_entropy_over_beam([step(dtype, 1)]).dtype == dtype
    mixed = [step(torch.bfloat16, 1), step(torch.float32, 1)]
    with torch.autocast(backend.device.type, torch.bfloat16):
        loss = cross_entropy_over_beam(mixed)
    assert loss.dtype == torch.float32
    assert torch.autograd.grad(loss, leaves(mixed))[0].dtype == torch.bfloat16

    # In bfloat16, 1024 + 1 is 1024.
    last = one_row([1, 0], [0, 1], 0, backend.device, torch.bfloat16)
    loss = cross_entropy_over_beam([step(torch.bfloat16, 1024), last])
    assert loss.item() == pytest.approx(0.3133, abs=2e-3)


ROWS = Ragged(torch.zeros(5), [0, 2, 5])
START = Beam(ROWS, [[0, -1], [2, 1]], [0, 1])
NEXT = Beam(Ragged(torch.zeros(6), [0, 1, 3, 6]), [[0], [1], [2]], [0, 2])


@pytest.mark.parametrize(
    ("beams", "error", "message"),
    [
        ([], ValueError, "at least one step"),
        (START, TypeError, "beams must be a list"),
        ([tuple(START)], TypeError, r"beams\[0\] must be a Beam"),
        ([START._replace(scores=ROWS.values)], TypeError, r"beams\[0\].scores must be a Ragged"),
        ([START._replace(scores=ROWS.to(torch.long))], TypeError, "must have a floating-point"),
        ([START, NEXT._replace(scores=NEXT.scores.to(torch.half))], TypeError, r"\[1\].scores"),
        ([START._replace(gold=[0.0, 1.0])], TypeError, r"beams\[0\].gold must hold integers"),
        ([START._replace(gold=[0])], ValueError, r"gold must have shape \[2\], got \[1\]"),
        ([START, NEXT._replace(candidates=[[0]])], ValueError, r"\[1\].candidates must have shape"),
        ([START._replace(candidates=[[2], [0]])], ValueError, r"\[0, 0\] is 2, but row 0 has 2"),
        ([START._replace(candidates=[[0], [-2]])], ValueError, r"candidates\[1, 0\] is -2"),
        ([START._replace(gold=[0, 3])], ValueError, r"gold\[1\] is 3, but gold is in row 1"),
        ([START._replace(gold=[-1, 0])], ValueError, r"beams\[0\].gold\[0\] is -1"),
        ([START, NEXT._replace(gold=[0, 3])], ValueError, r"\[1\].gold\[1\] is 3, .* row 2"),
        ([START, START], ValueError, r"beams\[1\].scores has 2 rows, not 3"),
        ([START._replace(candidates=[[0], [1]]), NEXT], ValueError, "has 3 rows, not 2"),
        (
            [START, NEXT._replace(scores=Ragged(NEXT.scores, [0, 2, 3]))],
            ValueError,
            r"beams\[1\].scores has 2 rows for example 0, not 1",
        ),
        (
            [START._replace(gold=[1, 0]), NEXT._replace(candidates=[[1], [0], [0]])],
            ValueError,
            r"beams\[1\].candidates\[0, 0\] is 1",
        ),
        (
            [START._replace(scores=Ragged(ROWS.values, [0, 6, 5]))],
            ValueError,
            r"beams\[0\].scores.offsets\[2\] is 5",
        ),
        (
            [Beam(Ragged(ROWS.values, [0]), torch.zeros(0, 1).long(), [])],
            ValueError,
            "the last offset must be 5",
        ),
    ],
)
def test_bad_input(host_backend, beams, error, message):
    with pytest.raises(error, match=message):
        cross_entropy_over_beam(beams)


@pytest.mark.parametrize("position", [-2, 3])
def test_candidates_are_checked_as_they_leave_the_host(position):
    beam = Beam(ROWS.to("meta"), [[0], [position]], [0, 0])
    with pytest.raises(ValueError, match=rf"beams\[0\].candidates\[1, 0\] is {position}"):
        cross_entropy_over_beam([beam])


@pytest.mark.parametrize("reduction", ["average", None])
def test_bad_reduction(reduction):
    with pytest.raises(ValueError, match="reduction must be"):
        cross_entropy_over_beam([START], reduction)
