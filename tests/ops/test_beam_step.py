"""The rules of beam search: order, ties, the length penalty, stopping and limits."""

from math import inf, isnan, log, nan

import numpy as np
import pytest
import torch
from pytest import approx

import fastrnn
from fastrnn import Beams, Ragged, beam_step
from fastrnn.beams import WIDEST_BEAM
from tests.support.backends import HAS_GPU, Backend
from tests.support.emulator import GPUS, emulate

END, A, B = range(3)


def run(model, device, width, max_length, **options):
    """One search. `model` takes a tuple of tokens and gives the next one's probabilities."""
    beams = Beams.start(1, width, end=END, max_length=max_length, device=device, **options)
    prefixes = [()]
    while not beams.done():
        logits = torch.tensor([model(prefix) for prefix in prefixes], device=device).log()
        beams = beam_step(Ragged.from_lengths(logits, [len(logits)]), beams)
        pairs = zip(beams.parents[0].tolist(), beams.tokens[0].tolist(), strict=True)
        prefixes = [(*prefixes[parent], token) for parent, token in pairs if token >= 0]
    return beams.hypotheses()[0], beams.length


def step(logits, scores, device, dtype=torch.float32, end=END, **options):
    """One step of one search whose slots have these scores."""
    beams = Beams.start(1, len(scores), end=end, max_length=9, device=device)
    beams = beams._replace(scores=torch.tensor([scores], dtype=torch.float32, device=device))
    return beam_step(torch.as_tensor(logits, dtype=dtype, device=device)[None], beams, **options)


def choices(beams):
    pairs = zip(beams.parents[0].tolist(), beams.tokens[0].tolist(), strict=True)
    return [pair for pair in pairs if pair != (-1, -1)]


def test_a_later_ending_wins_by_its_mean(backend):
    table = {(): [0.5, 0.45, 0.05], (A,): [0.99, 0.005, 0.005]}
    found, _ = run(table.get, backend.device, 2, 2)
    assert found == [([A], approx(-0.404, abs=1e-3), True), ([], approx(log(0.5)), True)]
    found, steps = run(table.get, backend.device, 2, 2, length_penalty=0.0, n_best=1)
    assert (found, steps) == ([([], approx(log(0.5)), True)], 1)


def test_search_stops_exactly_when_nothing_live_can_win(backend):
    def model(prefix):
        return {0: [0.99, 0.01], 6: [1.0, 0.0]}.get(len(prefix), [0.0, 1.0])

    # log(0.01) / 7 loses to log(0.99), and would win only if the length could reach 459.
    assert run(model, backend.device, 2, 458, n_best=1)[1] == 1
    found, steps = run(model, backend.device, 2, 459, n_best=1)
    assert (found[0].tokens, steps) == ([], 7)


def test_width_one_is_greedy_and_has_a_score(backend):
    table = {(): [0.3, 0.3, 0.4], (B,): [0.51, 0.49, 0.0], (B, A): [1.0, 0.0, 0.0]}
    found, _ = run(table.get, backend.device, 1, 9)
    assert found == [([B], approx(log(0.4 * 0.51) / 2), True)]


def test_a_beam_wider_than_the_vocabulary_has_spare_slots_and_no_duplicates(backend):
    beams = step([[1.0, 2.0, 3.0]] * 5, [0, -inf, -inf, -inf, -inf], backend.device)
    assert beams.tokens.tolist() == [[B, A, -1, -1, -1]]
    assert beams.parents.tolist() == [[0, 0, -1, -1, -1]]
    assert beams.scores[0, 2:].tolist() == [-inf] * 3
    found, _ = run(lambda prefix: [0.2, 0.3, 0.5], backend.device, 5, 2)
    assert [h.tokens for h in found] == [[B], []]  # "A end" is the sixth of six.


def test_an_end_token_that_never_wins_stops_at_the_limit_flagged(backend):
    found, steps = run(lambda prefix: [0.01, 0.6, 0.39], backend.device, 2, 4)
    assert steps == 4 and [h.finished for h in found] == [False, False]
    assert found[0] == ([A] * 4, approx(log(0.6)), False)


@pytest.mark.parametrize("bad", [[nan, nan, nan], [1.0, nan, 0.5], [0.5, inf, 0.5]])
def test_nan_stops_at_the_limit_flagged_and_never_ends(backend, bad):
    found, steps = run(lambda prefix: bad, backend.device, 2, 3)
    assert steps == 3 and [h.tokens for h in found] == [[A, A, A], [A, A, B]]
    assert all(isnan(h.score) and not h.finished for h in found)


def test_nan_ranks_below_every_number_and_spare_logits_are_ignored(backend):
    logits = [[0, nan, 0], [-inf, -9e9, 0], [nan] * 3, [inf] * 3]
    beams = step(logits, [0, -1, -inf, -inf], backend.device)
    assert choices(beams) == [(1, B), (1, A), (0, A), (0, B)]


def test_a_dead_end_has_no_extension(backend):
    assert choices(step([[-inf] * 3, [-inf, 0, -inf]], [0, -1], backend.device)) == [(1, A)]
    assert run(lambda prefix: [0.0] * 3, backend.device, 2, 5) == ([], 1)


def test_ties_go_to_the_earlier_slot_then_the_higher_logit_then_the_lower_token(backend):
    level = step([[-inf, -0.0, 0.0]] * 3, [-1, -1, -1], backend.device)
    assert choices(level) == [(0, A), (0, B), (1, A)]
    rounded = step([[-inf, 0, 1]] * 2, [-1e30, -1e30], backend.device)
    assert choices(rounded) == [(0, B), (0, A)]


def test_of_equal_finished_hypotheses_the_shorter_comes_first(backend):
    def model(prefix):
        return [1.0, 0.0, 0.0] if prefix else [0.5, 0.5, 0.0]

    found, _ = run(model, backend.device, 2, 5, length_penalty=0.0)
    assert [h.tokens for h in found] == [[], [A]] and found[0].score == found[1].score


def test_banned_tokens_keep_their_probability(backend):
    banned = torch.tensor([True, False, True], device=backend.device)
    beams = step([[0, 0, 0]] * 2, [0, -inf], backend.device, banned=banned)
    assert choices(beams) == [(0, A)] and beams.scores[0, 0].item() == approx(-log(3))
    assert beams.endings.tolist() == [[-1, -1]]


def test_totals_are_summed_in_float32(backend):
    logits = torch.tensor([[0.0, 3.5]], dtype=torch.bfloat16)  # A log-probability of -0.0298.
    beams = step(logits, [-16], backend.device, torch.bfloat16)
    assert beams.scores.dtype == torch.float32 and beams.scores.item() == approx(-16.03, abs=1e-3)


def test_any_end_token_finishes(backend):
    table = {(): [0.2, 0.5, 0.3], (A,): [0.1, 0.2, 0.7]}
    beams = Beams.start(1, 3, end=[END, B], max_length=2, length_penalty=0.0, device=backend.device)
    for prefix in table:
        beams = beam_step(torch.tensor([[table[prefix]] * 3], device=backend.device).log(), beams)
    scores = [approx(log(chance)) for chance in (0.35, 0.3, 0.2)]
    assert beams.hypotheses() == [list(zip([[A], [], []], scores, [True] * 3, strict=True))]


@pytest.mark.parametrize("rule", [None, True, False, "never"])
@pytest.mark.parametrize("poisoned", [False, True])
def test_own_limits_give_what_each_search_gives_alone(backend, rule, poisoned):
    limits, logits = [1, 5, 3, 2, 4, 5], 2 * torch.randn(5, 6, 2, 4, device=backend.device)
    logits[:, ::2, :, END] -= 9  # These are cut.
    logits[1, 2] += nan if poisoned else 0

    def search(logits, max_length):
        options = {"max_length": max_length, "early_stopping": rule, "device": backend.device}
        beams = Beams.start(logits.shape[1], 2, end=END, **options)
        while not beams.done():
            beams = beam_step(logits[beams.length], beams)
        found = beams.hypotheses()
        return [[(h.tokens, f"{h.score:.4f}", h.finished) for h in row] for row in found]

    alone = [search(logits[:, i : i + 1], limit)[0] for i, limit in enumerate(limits)]
    assert search(logits, limits) == alone and all(alone)


def test_a_hypothesis_hopes_only_for_its_own_limit(backend):
    """log 0.1 over 100 tokens would beat log 0.9 over one, but over 3 it would not."""
    beams = Beams.start(2, 2, end=END, max_length=[3, 100], n_best=1, device=backend.device)
    logits = torch.tensor([0.9, 0.1, 0.0], device=backend.device).log().repeat(2, 2, 1)
    assert beam_step(logits, beams).live.any(1).tolist() == [False, True]


def test_numpy_integers_serve_as_settings():
    beams = Beams.start(1, 1, end=np.int64(1), max_length=np.int64(2))
    assert beam_step(torch.tensor([[[0.0, 9.0]]]), beams).hypotheses()[0][0].finished


def test_stopping_ignores_the_default_dtype(backend, request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    beams = Beams.start(1, 1, end=END, max_length=257, device=backend.device)
    beams.finished_scores.fill_(log(0.5) / 256.5)
    logits = torch.tensor([[[-inf, 0.0, 0.0]]], device=backend.device)
    torch.set_default_dtype(torch.bfloat16)  # Which holds no 257.
    assert beam_step(logits, beams).live.all()


def test_a_cut_hypothesis_may_end_in_a_token_that_later_steps_lack():
    beams = Beams.start(2, 1, end=0, max_length=[1, 3])
    logits = torch.arange(4.0).repeat(2, 1, 1).requires_grad_()
    beams = beam_step(logits, beam_step(torch.arange(9.0).repeat(2, 1, 1), beams))
    beams.scores[1].sum().backward()
    torch.testing.assert_close(logits.grad[1, 0], torch.eye(4)[3] - logits[1, 0].softmax(0))


def test_each_slot_has_its_own_banned_tokens(backend):
    banned = torch.tensor([[[True, True, False], [True, False, True]]], device=backend.device)
    beams = step([[0, 0, 0]] * 2, [0, -1], backend.device, banned=banned)
    assert choices(beams) == [(0, B), (1, A)]


def test_generate_refills_the_beam_and_finishes_only_the_best(backend):
    def first_step(chances):
        beams = Beams.start(
            1, 2, end=END, max_length=9, early_stopping=False, device=backend.device
        )
        return beam_step(torch.tensor([[chances] * 2], device=backend.device).log(), beams)

    ended, third = first_step([0.5, 0.3, 0.2]), first_step([0.2, 0.5, 0.3])
    assert choices(ended) == choices(third) == [(0, A), (0, B)]
    assert (ended.endings.tolist(), third.endings.tolist()) == ([[0, -1]], [[-1, -1]])


@pytest.mark.parametrize(("rule", "steps"), [(True, 2), (False, 3), ("never", 20)])
def test_the_three_stopping_rules_of_generate(backend, rule, steps):
    def model(prefix):
        return {0: [0.3, 0.7, 0.0], 1: [0.4, 0.6, 0.0], 2: [0.9, 0.1, 0.0]}.get(
            len(prefix), [0, 1.0, 0]
        )

    # The list is full after two steps. After three, the live mean is below both of its scores.
    found, taken = run(model, backend.device, 2, 20, early_stopping=rule)
    assert taken == steps
    best = {True: ([A], True), False: ([A, A], True), "never": ([A] * 20, False)}[rule]
    assert (found[0].tokens, found[0].finished) == best


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("penalty", [0.0, 1.0, -0.5])
def test_fewer_results_are_the_first_of_more_and_stopping_loses_none(seed, penalty):
    def model(prefix):
        generator = torch.Generator().manual_seed(hash((seed, *prefix)) % 2**32)
        return (2 * torch.randn(4, generator=generator)).softmax(0).tolist()

    # A list that never fills never stops a search.
    every, _ = run(model, "cpu", 3, 12, length_penalty=penalty, n_best=100)
    for n_best in (1, 3):
        assert run(model, "cpu", 3, 12, length_penalty=penalty, n_best=n_best)[0] == every[:n_best]


@pytest.mark.parametrize(("width", "words"), [(40, 3), (300, 9), (3, 5000)])
def test_crowds_of_ties_agree_with_the_reference(kernel_backend, width, words):
    logits = torch.randint(3, (words,)).float().expand(width, words)
    scores = torch.randint(-3, 0, (width,)).mul(7).sort(descending=True)[0].tolist()
    with fastrnn.backend("reference"):
        expected = step(logits, scores, "cpu")
    actual = step(logits, scores, kernel_backend.device)
    torch.testing.assert_close(actual[:5], expected[:5], check_device=False)


@pytest.mark.skipif(HAS_GPU, reason="the emulator is for machines without one")
@pytest.mark.parametrize("gpu", GPUS)
def test_the_widest_beam_fits_every_gpu(gpu):
    logits, scores = torch.randn(WIDEST_BEAM, 3), [0.0] * 4 + [-inf] * (WIDEST_BEAM - 4)
    expected = step(logits, scores, "cpu")
    beams = Beams.start(1, WIDEST_BEAM, end=END, max_length=9)._replace(
        scores=torch.tensor([scores])
    )
    with Backend("emulated").active(), emulate(gpu):
        actual = beam_step(Ragged(logits[:4], [0, 4]), beams)
    torch.testing.assert_close(actual[:5], expected[:5])


def test_the_widest_beam_on_any_number_of_threads(threads):
    logits, scores = torch.randn(WIDEST_BEAM, 2100), [0.0] * WIDEST_BEAM
    results = []
    for count in (1, 3):
        threads(count)
        results.append(step(logits, scores, "cpu", banned=torch.arange(2100) == END)[:5])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    expected = logits.log_softmax(1)[:, 1:].flatten().topk(WIDEST_BEAM)[0]
    torch.testing.assert_close(results[0][0][0], expected)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"beam_size": 0}, ValueError, "beam_size must be from 1 to 2048, got 0"),
        ({"beam_size": 2.0}, TypeError, "beam_size must be an integer, got float"),
        ({"n_best": 2049}, ValueError, "n_best must be from 1 to 2048"),
        ({"max_length": 0}, ValueError, "max_length must be from 1 to 16384"),
        ({"batch": -1}, ValueError, "batch must be from 0"),
        ({"end": -1}, ValueError, "end must be from 0"),
        ({"end": []}, ValueError, "end must hold from 1 to 64 tokens, got 0"),
        ({"end": [1, 2.0]}, TypeError, r"end\[1\] must be an integer, got float"),
        ({"max_length": [3, 4]}, ValueError, "max_length has 2 entries, but batch is 1"),
        ({"max_length": [0]}, ValueError, r"max_length\[0\] must be from 1"),
        ({"early_stopping": 1}, ValueError, "early_stopping must be None, True, False or"),
        ({"early_stopping": True, "n_best": 1}, ValueError, "n_best must be beam_size, 2, got 1"),
        ({"early_stopping": True, "beam_size": 1025}, ValueError, "at most 1024, got 1025"),
        ({"length_penalty": nan}, ValueError, "length_penalty must be from -8 to 8, got nan"),
        ({"length_penalty": "1"}, TypeError, "length_penalty must be a number"),
    ],
)
def test_bad_settings_name_their_cause(options, error, cause):
    with pytest.raises(error, match=cause):
        Beams.start(**{"batch": 1, "beam_size": 2, "end": 0, "max_length": 5} | options)


@pytest.mark.parametrize(
    ("logits", "banned", "error", "cause"),
    [
        (torch.zeros(6, 4), None, ValueError, r"logits must have shape \[2, 3, \*\], got \[6, 4\]"),
        (torch.zeros(2, 3, 4).long(), None, TypeError, "logits must have a floating-point dtype"),
        (torch.zeros(2, 3, 2), None, ValueError, "end token is 2, but the logits have 2 tokens"),
        (torch.zeros(2, 3, 4), torch.zeros(3).bool(), ValueError, r"banned must have shape \[4\]"),
        (torch.zeros(2, 3, 4), torch.tensor([1]), TypeError, "banned must have dtype torch.bool"),
        (torch.zeros(2, 3, 4), torch.zeros(2, 4).bool(), ValueError, r"shape \[2, 3, 4\]"),
        (torch.zeros(2, 3, 4), [1], TypeError, "banned must be a tensor"),
        (Ragged(torch.zeros(2), [0, 1, 2]), None, ValueError, r"shape \[hypotheses, V\]"),
        (Ragged(torch.zeros(2, 4), [0, 2]), None, ValueError, r"offsets must have shape \[3\]"),
        (Ragged(torch.zeros(2, 4), [0, 3, 2]), None, ValueError, "row 1 a negative length"),
        (Ragged(torch.zeros(3, 4), [0, 1, 2]), None, ValueError, "the last offset must be 3"),
        (Ragged(torch.zeros(5, 4), [0, 1, 5]), None, ValueError, "4 hypotheses in row 1, but"),
    ],
)
def test_bad_logits_name_their_cause(host_backend, logits, banned, error, cause):
    with pytest.raises(error, match=cause):
        beam_step(logits, Beams.start(2, 3, end=2, max_length=5), banned=banned)


def test_a_step_past_the_limit_is_refused():
    logits = torch.zeros(1, 1, 2)
    beams = beam_step(logits, Beams.start(1, 1, end=1, max_length=1))
    with pytest.raises(ValueError, match="has taken 1 steps, and max_length is 1"):
        beam_step(logits, beams)
    with pytest.raises(TypeError, match="beams must be a Beams"):
        beam_step(logits, None)
