"""`NMT.translate`, against the course's results, rescoring and exhaustive search."""

from itertools import product
from unittest.mock import Mock, patch

import pytest
import torch
from pytest import approx

import fastrnn
from benchmarks import translate
from benchmarks.course_nmt import CourseNMT
from fastrnn.models import NMT, Vocab, VocabEntry
from fastrnn.models.nmt import search, stepping
from fastrnn.models.tokenizer import Tokenizer
from tests.support.golden import assert_golden, golden_cases
from tests.support.translators import golden_model, random_model, random_sentences, words


def rescore(model, source, tokens, finished, penalty):
    targets = [["<s>", *sentence, *["</s>"] * finished] for sentence in tokens]
    totals = model([source] * len(targets), targets).tolist()
    return [total / (len(t) - 1) ** penalty for total, t in zip(totals, targets, strict=True)]


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert [(h.tokens, h.finished) for h in ours] == [(h.tokens, h.finished) for h in theirs]
        assert [h.score for h in ours] == approx([h.score for h in theirs], abs=1e-4)


@golden_cases("nmt_model")
def test_golden_search(case):
    model, source = golden_model(case), words(case["source"])
    for run in case["beam_search"]:
        found = model.translate(source, run["beam_size"], run["max_length"], 0.0, allow_empty=True)
        for (ours, *_), (theirs, *_) in zip(found, run["hypotheses"], strict=True):
            if run["beam_size"] == 1:
                assert [ours.tokens] == words([theirs["tokens"]])
                assert ours.score == approx(theirs["score"], abs=1e-4)
                assert ours.finished == (len(ours.tokens) < run["max_length"])
            assert ours.score >= theirs["score"] - 1e-4


@golden_cases("nmt_model")
def test_the_benchmarks_baseline_gives_the_courses_results(case):
    course, source = CourseNMT(golden_model(case)), words(case["source"])
    assert_golden(course(source, words(case["target"])), case["log_likelihood"])
    for run in case["beam_search"]:
        for sentence, expected in zip(source, run["hypotheses"], strict=True):
            found = course.beam_search(sentence, run["beam_size"], run["max_length"])
            assert [h.tokens for h in found] == words(h["tokens"] for h in expected)
            assert [h.score for h in found] == approx([h["score"] for h in expected], abs=1e-4)


def test_the_benchmark_of_a_checkpoint(tmp_path, capsys):
    random_model().save(tmp_path / "model")
    (tmp_path / "text").write_text("4 5\n\n6\n")
    translate.main([str(tmp_path / "model"), str(tmp_path / "text"), "--beam-size", "1"])
    report = capsys.readouterr().out
    assert report.startswith("2 sentences") and report.count("100.0%") == 6
    with pytest.raises(SystemExit):
        translate.main([str(tmp_path / "model"), str(tmp_path / "absent")])
    assert "absent" in capsys.readouterr().err


@pytest.mark.parametrize("empty", [False, True])
@pytest.mark.parametrize("penalty", [0.0, 0.6, 1.0, 2.0, -0.5])
def test_a_wide_beam_finds_what_exhaustive_search_does(penalty, empty):
    model = random_model(target_words=6, seed=3)
    sources = random_sentences([3, 0, 5])
    every = [list(t) for n in range(not empty, 5) for t in product(["<unk>", "4", "5"], repeat=n)]
    for source, found in zip(
        sources,
        model.translate(sources, 4 * 3**4, 5, penalty, n_best=4, allow_empty=empty),
        strict=True,
    ):
        ranked = sorted(zip(rescore(model, source, every, True, penalty), every, strict=True))[::-1]
        assert [h.tokens for h in found] == [tokens for _, tokens in ranked[:4]]
        assert [h.score for h in found] == approx([score for score, _ in ranked[:4]], abs=1e-4)


@pytest.mark.parametrize("beam_size", [1, 4])
def test_a_sentence_gives_the_same_alone_and_batched_and_its_score_is_its_rescoring(beam_size):
    model = random_model(seed=1)
    sources = random_sentences([4, 0, 9, 1, 2, 6, 3])
    together = model.translate(sources, beam_size, 12)
    assert_same(together, [model.translate([source], beam_size, 12)[0] for source in sources])
    for source, found in zip(sources, together, strict=True):
        scores = [h.score for h in found]
        assert scores == sorted(scores, reverse=True)
        tokens = [h.tokens for h in found]
        assert scores == approx(rescore(model, source, tokens, found[0].finished, 1.0), abs=1e-4)
        assert not {"<pad>", "<s>", "</s>"} & {word for sentence in tokens for word in sentence}


def test_batches_are_bounded_and_results_keep_their_order():
    model = random_model(seed=1).cpu()
    sources = random_sentences([4, 0, 40, 1, 2, 30, 3, 3])
    expected = model.translate(sources, 2, 8)
    with patch.object(search, "_CPU_BATCH", (100, 6 * 9, 20)):
        lengths = list(map(len, sources))
        batches = list(search.batches(lengths, 2, 9, model.device))
        assert batches == [[1, 3, 4], [6, 7, 0], [5], [2]]
        assert_same(model.translate(iter(sources), 2, 8), expected)
    assert model.translate([]) == []


@pytest.mark.parametrize(("embed", "hidden", "count"), [(5, 8, 1), (33, 41, 3), (16, 100, 7)])
def test_every_backend_agrees_with_the_reference(backend, threads, embed, hidden, count):
    if backend.name == "emulated" and hidden > 8:
        pytest.skip("too large to emulate")
    threads(count)
    model = random_model(embed, target_words=5 * hidden, hidden_size=hidden).to(backend.device)
    sources = random_sentences([4, 0, 19, 1])
    with fastrnn.backend("reference"):
        expected = model.translate(sources, 6, 4)
    assert_same(model.translate(sources, 6, 4), expected)


def test_the_gpu_schedule_gives_the_same_and_seldom_waits():
    model = random_model(seed=1).cpu()
    sources = random_sentences([4, 0, 9, 1, 2, 6, 3])
    expected = model.translate(sources, 3, 30, 0.5)
    with (
        fastrnn.backend("reference"),
        patch.object(stepping, "_backend", Mock(on_gpu=lambda tensor: True)),
        patch.object(search, "beam_step", wraps=search.beam_step) as steps,
        patch.object(stepping, "slots_and_offsets", wraps=stepping.slots_and_offsets) as waits,
    ):
        assert_same(model.translate(sources, 3, 30, 0.5), expected)
    assert 1 <= waits.call_count <= steps.call_count // 8


def test_a_replaced_weight_of_the_wrong_shape_is_refused():
    model = random_model().cpu()
    model.target_vocab_projection = torch.nn.Linear(8, 20, bias=False)
    with pytest.raises(ValueError, match=r"weight_vocab must have shape \[9, 8\], got \[20, 8\]"):
        model.translate([["4"]])


def test_the_cpu_step_refuses_a_freed_weight():
    model = random_model().cpu()
    model.decoder.weight_hh.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage of weight_hh was freed"):
        model.translate([["4"]])


def test_a_translation_is_never_a_bare_space():
    """The model likes the end token best, then the subword that is a space, then "a"."""
    words = VocabEntry.from_corpus([["\u2581", "a"]], 2, 1)
    model = NMT(2, 2, Vocab(words, words, Tokenizer.learn(["a a"], 20)))
    logits = torch.tensor([0.0, 0, 9, 0, 6, 3])

    class Fixed(stepping.Stepper):
        def advance(self, parents, tokens):
            found = super().advance(parents, tokens)
            return found and found.with_values(logits.expand(len(found.values), -1).contiguous())

    with patch("fastrnn.models.nmt.model.Stepper", Fixed):
        assert model.translate([["a"]], 3, 5, 0, allow_empty=True)[0][0].tokens == []
        for width in (1, 3):
            (found,) = model.translate([["a"]], width, 5, 0)
            assert found[0].tokens == ["a"]
            assert all(model.vocab.tokenizer.join(h.tokens) for h in found)


def test_an_end_token_that_never_wins_gives_flagged_hypotheses_at_the_limit():
    model = random_model(target_words=40)
    model.target_vocab_projection.weight.data[2] = 0  # Some of the other logits are higher.
    for found in model.translate(random_sentences([3, 5]), 2, 6):
        assert [(len(h.tokens), h.finished) for h in found] == [(6, False)] * 2


def test_nan_stops_at_the_limit_and_stays_in_its_sentence():
    model = random_model(seed=1)
    sources = [["4", "5"], ["4", "10", "6"], ["7"]]
    expected = model.translate(sources[::2], 3, 10)
    model.model_embeddings.source.weight.data[10] = torch.nan
    found = model.translate(sources, 3, 10)
    assert_same(found[::2], expected)
    assert [(len(h.tokens), h.finished) for h in found[1]] == [(10, False)] * 3
    assert all(h.score != h.score and "</s>" not in h.tokens for h in found[1])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, "autocast"])
def test_other_precisions_score_their_own_results_rightly(dtype):
    model, sources = random_model(seed=1), random_sentences([4, 2])
    with torch.autocast(model.device.type, torch.bfloat16, enabled=dtype == "autocast"):
        found = (model if dtype == "autocast" else random_model(seed=1).to(dtype)).translate(
            sources, 3, 6
        )
    for source, (best, *_) in zip(sources, found, strict=True):
        assert [best.score] == approx(rescore(model, source, [best.tokens], best.finished, 1), 0.05)
