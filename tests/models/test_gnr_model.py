"""The reader's network, search and Python calls."""

import copy
import math
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

import fastrnn
from fastrnn.models import GNR, InputError
from fastrnn.models.gnr import text
from fastrnn.models.gnr.batch import collate
from fastrnn.models.gnr.network import _repeated
from fastrnn.models.gnr.options import Search
from tests.support import CHECKPOINTS
from tests.support.backends import DEVICE, GPU_BACKEND, Backend
from tests.support.readers import PAIRS, random_reader


@pytest.fixture
def model():
    return random_reader().to(DEVICE)


def batch_of(model, pairs):
    return collate(list(model.encode(pairs))).to(model.device)


@torch.no_grad()
def plain_search(model, pair, width, prune):
    """Each step's paths and their scores, with loops and one `nn.LSTM` run for each suffix."""
    network = model.network
    batch = batch_of(model, [pair])
    question, states = network.encode(batch)
    passage = batch.passages.with_values(states)
    for_sentence, for_start, *for_end = network.scorers(question[0]).split(network.scorer_sizes)
    sentences, span_encoder = passage.to_list()[0], fastrnn.revert(copy.copy(network.span_encoder))

    def scores(path):
        if not path:
            edges = [torch.cat([s[-1].chunk(2)[0], s[0].chunk(2)[1]]) for s in sentences]
            return torch.stack(edges) @ for_sentence
        if len(path) == 1:
            return sentences[path[0]] @ for_start
        states = span_encoder(sentences[path[0]][path[1] :])[0]
        return states[: model.config.max_answer_words] @ torch.cat(for_end)

    def best(paths):
        return sorted(paths, key=lambda item: -item[1])[:width]

    steps = [{(): 0.0}]
    for _ in range(3):
        found = []
        for path, total in steps[-1].items():
            found += best(((*path, i), total + s) for i, s in enumerate(scores(path).tolist()))
        steps.append(dict(best(found) if prune else found))
    return steps[1:]


@pytest.mark.parametrize(("width", "prune"), [(1, True), (3, True), (3, False), (300, True)])
def test_the_batched_search_equals_a_plain_one(model, width, prune):
    pairs = [*PAIRS[:3], ("What?", "Salt"), ("Who", "Oslo. Tea. A ship left. No.")]
    steps = model.network(batch_of(model, pairs), Search(width, prune))
    for example, pair in enumerate(pairs):
        for step, expected in zip(steps, plain_search(model, pair, width, prune), strict=True):
            own = step.paths().example == example
            paths = map(tuple, step.paths().positions[own].tolist())
            found = dict(zip(paths, step.paths().score[own].tolist(), strict=True))
            assert found == pytest.approx(expected, abs=1e-4)


def test_the_loss_is_the_negative_log_of_the_answers_probability(model):
    ((_, passage),) = model.encode(PAIRS[:1])
    first = passage.sentences[1] + 2
    place = passage.characters(first, first + 1)
    (answer,) = [a for a in model.answer(*PAIRS[0], 1024) if (a.start, a.end) == place]
    loss = model(batch_of(model, PAIRS[:1]), torch.tensor([[1, 2, 1]]), 1024)
    assert loss.item() == pytest.approx(-math.log(answer.probability), abs=1e-4)


def loss_and_gradients(model, pairs, width=20):
    gold = torch.tensor([[i % 2, i % 5, i % 3] for i in range(len(pairs))])
    loss = model(batch_of(model, pairs), gold, width)
    return loss, *torch.autograd.grad(loss.sum(), list(model.parameters()))


def test_every_parameter_learns(model):
    assert all(gradient.any() for gradient in loss_and_gradients(model.train(), PAIRS[:8]))


def test_fused_and_reference_ops_train_alike():
    def losses():
        torch.manual_seed(0)
        model = random_reader().to(DEVICE)
        optimizer, found = torch.optim.SGD(model.parameters(), 0.002), []
        for _ in range(4):
            loss, *gradients = loss_and_gradients(model, PAIRS[:4])
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient
            optimizer.step()
            found.append(loss.detach())
        return torch.stack(found)

    with fastrnn.backend("reference"):
        expected = losses()
    assert_close(losses(), expected, rtol=1e-3, atol=1e-4)
    assert expected[-1].sum() < expected[0].sum()


def test_the_gpu_kernels_give_the_same_loss_and_gradients():
    model = random_reader(passage_layers=1)
    pairs = [("What went?", "Tea went. Salt and wool came."), ("Who", "A ship left. Oslo got it.")]
    expected = loss_and_gradients(model, pairs, 5)
    with Backend(GPU_BACKEND).active() as gpu:
        found = loss_and_gradients(model.to(gpu.device), pairs, 5)
    assert_close(found, expected, rtol=1e-3, atol=1e-4, check_device=False)


def test_training_under_autocast(model):
    expected = loss_and_gradients(model, PAIRS[:4], 1024)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        loss, *gradients = loss_and_gradients(model, PAIRS[:4], 1024)
    assert_close(loss, expected[0], rtol=3e-2, atol=0)
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_the_gradients_of_a_long_passage_add_up_in_bfloat16():
    vector = torch.ones(1, 2, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    spread = _repeated(vector, torch.zeros(1024, dtype=torch.int64, device=DEVICE))
    spread.sum().backward()
    assert spread.dtype == torch.bfloat16 and vector.grad.tolist() == [[1024, 1024]]


def test_the_passage_encoder_is_told_the_longest_passage(model):
    seen = []
    model.network.passage_encoder.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    model.answer_all([("Who?", "Tea went. Salt went."), ("Who?", "A ship left.")])
    assert seen[0].known_max_length == 6


def test_an_answer_does_not_depend_on_its_batch(model):
    with patch("fastrnn.models.gnr.model._BATCH_WORDS", 500):
        together = model.answer_all(PAIRS[:12], 5)
    for pair, found in zip(PAIRS, together, strict=False):
        alone = model.answer(*pair, 5)
        assert [answer[:3] for answer in found] == [answer[:3] for answer in alone]
        assert [a.probability for a in found] == pytest.approx([a[3] for a in alone], abs=1e-4)
    assert len(together) == 12
    assert model.answer_all([]) == []


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_word_that_is_not_finite_affects_only_its_own_example(model, value):
    pairs = [("Who?", "A ship left."), ("What?", "Tea went. Salt went."), ("When?", "In Oslo.")]
    expected = model.answer_all(pairs, 4)
    model.network.vectors.weight.data[model.vocab["tea"]] = value
    found = model.answer_all(pairs, 4)
    # The poisoned example keeps other paths, and a GPU chooses its kernels by the number of rows.
    rounding = 0 if DEVICE.type == "cpu" else 1e-4
    for answer, wanted in zip(found[0] + found[2], expected[0] + expected[2], strict=True):
        assert answer[:3] == wanted[:3]
        assert abs(answer.probability - wanted.probability) <= rounding
    assert math.isnan(found[1][0].probability)


def test_alignment_depends_on_the_passage_word(model):
    with patch("fastrnn.models.gnr.network.masked_attention") as attention:
        attention.side_effect = fastrnn.masked_attention
        model.answer(*PAIRS[0])
    aligned = fastrnn.masked_attention(*attention.call_args.args).values
    assert (aligned[0] - aligned[2]).abs().max() > 1e-3


@pytest.mark.parametrize(
    "passage",
    [
        "  Tea\twent.\r\n\r\nThe  U.S. got 1,000.5 tons. ",
        "黑豹队只丢了 308分。同时也以24次拦截领先。",
        "मैं घर जाता हूँ। वह पढ़ती है।",
        "ذهب الولد إلى المدرسة. هل عاد؟",
        "Cafe\u0301 👩\u200d🔬 opened. \ud83d Then\x00 it shut.",
        "é漢1No.。No.- A\u00a0. 🇩🇪",
        "?",
    ],
    ids=ascii,
)
def test_answers_are_ranked_pieces_of_the_passage(model, passage):
    steps = model.explain("谁 went?", passage)
    assert steps.answers == model.answer("谁 went?", passage)
    for kept in steps:
        assert all(a.text == passage[a.start : a.end] == a.text.strip() != "" for a in kept)
        probabilities = [answer.probability for answer in kept]
        assert probabilities == sorted(probabilities, reverse=True)
        assert sum(probabilities) == pytest.approx(1)
    assert {a.start for a in steps.answers} <= {a.start for a in steps.starts}


@pytest.mark.parametrize("unit", ['A ship (the "Oslo") left. ', "tea and salt went to Oslo and "])
def test_a_passage_of_50000_words(model, unit):
    """No part of the work may grow with the square of a sentence or of the passage."""
    passage, sentencex = unit * (50_000 // len(text.split_words(unit))), text.require("sentencex")
    with patch.object(
        sentencex, "get_sentence_boundaries", wraps=sentencex.get_sentence_boundaries
    ) as split:
        batch = batch_of(model, [("What left?", passage)])
    sizes = [len(call.args[1]) for call in split.call_args_list]
    assert max(sizes) < 5000 and sum(sizes) <= 2 * len(passage)
    assert len(batch.passages.values) == max(passage.count("."), 1)
    with torch.no_grad():
        ends = model.network(batch, Search(32))[-1]
    assert len(ends.paths().score) == 32
    assert len(ends.scores) <= 32 * model.config.max_answer_words


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("", "Tea."), "the question is empty"),
        (("Who?", " \n\u200b"), "the passage is empty"),
        (("a" * 2001, "Tea."), "the question has 2,001 characters; the limit is 2,000"),
        (("Who?", "a " * 10**6 + "a"), "the passage has 2,000,001 characters"),
        (("Who?", "Tea.", 0), "beam_size must be from 1 to 1024, got 0"),
        (("Who?", "Tea.", 1025), "beam_size must be from 1 to 1024, got 1025"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(model, arguments, cause):
    with pytest.raises(InputError, match=cause):
        model.answer(*arguments)


def test_an_unpruned_beam_has_a_lower_limit(model):
    with pytest.raises(InputError, match="at most 64, got 65"):
        model.answer(*PAIRS[0], 65, prune=False)


def test_answering_uses_no_dropout_and_keeps_the_mode(model):
    expected = model.answer(*PAIRS[0])
    assert model.train().answer(*PAIRS[0]) == expected
    assert all(module.training for module in model.modules())


def test_saving_keeps_answers_and_frozen_vectors(model, tmp_path):
    vectors = torch.randn(len(model.vocab), 7)
    model = GNR(model.vocab, model.config, vectors=vectors, language="de")
    model.save(tmp_path)
    loaded = GNR.load(tmp_path)
    assert loaded.describe() == model.describe()
    assert loaded.answer(*PAIRS[0]) == model.answer(*PAIRS[0])
    assert torch.equal(loaded.network.vectors.weight, vectors)
    assert not loaded.network.vectors.weight.requires_grad


def test_a_checkpoint_of_the_first_release_gives_its_answers():
    """Splitting and features are part of the format: a change to them shows here."""
    model = GNR.load(CHECKPOINTS / "gnr")
    passage = "Salt went to Oslo. In 1901, the U.S. shipped 250 tons of tea to Oslo."
    found = model.answer("When did the U.S. ship tea?", passage)[:3]
    assert [answer.text for answer in found] == [",", ", the", ", the U.S."]
    assert [a.probability for a in found] == pytest.approx([0.0449, 0.04257, 0.041782], abs=2e-6)
