"""The translator's scores and gradients, and the course's interface."""

import json

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

import fastrnn
from fastrnn import Ragged
from fastrnn.models import NMT, Vocab, pad_sents
from tests.support import DATA
from tests.support.backends import DEVICE
from tests.support.golden import assert_golden, golden_cases
from tests.support.translators import golden_model, random_model, random_pairs, words

SANITY = DATA / "cs224n_sanity"


def ids(entry, sentences):
    rows = [torch.tensor(row, dtype=torch.int64) for row in entry.words2indices(sentences)]
    return Ragged.from_list(rows).to(DEVICE)


def row(*values):
    return Ragged.from_list([torch.tensor(values)])


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


@golden_cases("nmt_model")
def test_golden_likelihoods_and_gradients(backend, case):
    model = golden_model(case).to(backend.device)
    likelihoods = model(words(case["source"]), words(case["target"]))
    assert_golden(likelihoods, case["log_likelihood"])
    (-likelihoods.sum()).backward()
    for name, parameter in model.named_parameters():
        assert_golden(parameter.grad, case["grads_of_negative_sum"][name])


@pytest.mark.skipif(not SANITY.exists(), reason="needs the course's files")
def test_the_courses_sanity_checks():
    batch = json.loads((SANITY / "batch.json").read_text())
    given, weights = (
        {name: torch.from_numpy(array) for name, array in np.load(SANITY / file).items()}
        for file in ("expected.npz", "weights.npz")
    )
    model = NMT(3, 3, Vocab.load(SANITY / "vocab_sanity_check.json"), dropout_rate=0.0)
    model.load_state_dict(weights)
    state = given["dec_init_state.h"], given["dec_init_state.c"]
    hiddens, masks = given["enc_hiddens"], given["enc_masks"]
    lengths = [len(sentence) for sentence in batch["source"]]
    actual = (
        model.encode(model.vocab.src.to_input_tensor(batch["source"]), lengths),
        model.generate_sent_masks(hiddens, lengths),
        model.decode(hiddens, masks, state, given["target_padded"]),
        model.step(given["Ybar_t"], state, hiddens, given["enc_hiddens_proj"], masks),
    )
    stepped = (given["dec_state.h"], given["dec_state.c"]), given["o_t"], given["e_t"]
    expected = (hiddens, state), masks, given["combined_outputs"], stepped
    assert_close(actual, expected, rtol=1e-5, atol=1e-6)


def test_the_courses_methods_add_up_to_forward():
    model = random_model()
    source, target = random_pairs([3, 0, 6, 1], [2, 4, 0, 5])
    lengths = [len(sentence) for sentence in source]
    padded = model.vocab.tgt.to_input_tensor(target, DEVICE)
    hiddens, state = model.encode(model.vocab.src.to_input_tensor(source, DEVICE), lengths)
    masks = model.generate_sent_masks(hiddens, lengths)
    outputs = model.decode(hiddens, masks, state, padded)
    scores = model.target_vocab_projection(outputs).log_softmax(2).gather(2, padded[1:, :, None])
    assert_close((scores[..., 0] * (padded[1:] != 0)).sum(0), model(source, target))

    output, keys = torch.zeros_like(state[0]), model.att_projection(hiddens)
    for embedded, expected in zip(model.model_embeddings.target(padded), outputs, strict=False):
        state, output, e_t = model.step(
            torch.cat([embedded, output], 1), state, hiddens, keys, masks
        )
        assert_close(output, expected)
        assert torch.equal(e_t == -torch.inf, masks == 1)


def test_pad_sents_leaves_its_argument_alone():
    sentences = [["a"], [], ["b", "c"]]
    assert pad_sents(sentences, "-") == [["a", "-"], ["-", "-"], ["b", "c"]]
    assert sentences == [["a"], [], ["b", "c"]]
    assert pad_sents([], "-") == []


def test_a_sentence_scores_the_same_alone_and_in_any_order():
    model = random_model()
    source, target = random_pairs([2, 7, 0, 4], [5, 1, 3, 0])
    alone = torch.cat([model([s], [t]) for s, t in zip(source, target, strict=True)])
    assert_close(model(source, target), alone)
    assert_close(model(source[::-1], target[::-1]), alone.flip(0))
    assert model([], []).shape == (0,)


@pytest.mark.parametrize("tied", [False, True])
def test_loss_is_minus_the_summed_likelihood(tied):
    model = random_model(embed_size=8, tie_embeddings=tied)
    assert (model.model_embeddings.target.weight is model.target_vocab_projection.weight) == tied
    source, target = random_pairs([2, 7, 0, 4], [5, 1, 3, 0])
    loss = model.loss(ids(model.vocab.src, source), ids(model.vocab.tgt, target))
    expected = -model(source, target).sum()
    assert_close((loss, gradients(model, loss)), (expected, gradients(model, expected)))


def test_loss_reads_no_value_on_the_host():
    model = random_model(dropout_rate=0.3, embedding_dropout=0.1, encoder_dropout=0.1)
    source, target = random_pairs([2, 7], [5, 1])
    pair = ids(model.vocab.src, source), ids(model.vocab.tgt, target)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:  # Its tensors hold no values to read.
        fakes = [Ragged(mode.from_tensor(x.values), mode.from_tensor(x.offsets), 7) for x in pair]
        assert model.loss(*fakes, label_smoothing=0.1).shape == ()


def test_label_smoothing_mixes_in_every_word():
    model = random_model()
    every_word = [["<s>", word] for word in model.vocab.tgt.word2id]
    source = [["4", "5"]] * len(every_word)
    losses = -model(source, every_word)
    losses[0] = -(1 - (-losses[1:]).exp().sum()).log()  # <pad> is never scored as a target.
    pair = ids(model.vocab.src, source[:1]), ids(model.vocab.tgt, every_word[5:6])
    assert_close(model.loss(*pair, 0.2), 0.8 * losses[5] + 0.2 * losses.mean(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("option", ["dropout_rate", "embedding_dropout", "encoder_dropout"])
def test_dropout_acts_only_in_training_and_never_in_search(option):
    model = random_model(**{option: 0.5})
    source, target = random_pairs([4, 3], [3, 5])

    def results():
        return model.translate(source, max_length=4), model.attention(source[0], ["5"]).tolist()

    noisy, in_training = model(source, target), results()
    assert model.training
    assert results() == in_training and not torch.allclose(noisy, model.eval()(source, target))
    assert results() == in_training
    assert torch.equal(model(source, target), model(source, target))


def test_attention_has_a_row_for_each_token_and_the_end():
    model = random_model()
    source, target = ["4", "6", "5"], ["7", "4"]
    hiddens, state = model.encode(model.vocab.src.to_input_tensor([source], DEVICE), [3])
    fed = model.vocab.tgt.to_input_tensor([["<s>", *target]], DEVICE)
    output, keys, expected = torch.zeros_like(state[0]), model.att_projection(hiddens), []
    for embedded in model.model_embeddings.target(fed):
        state, output, e_t = model.step(
            torch.cat([embedded, output], 1), state, hiddens, keys, None
        )
        expected.append(e_t.softmax(1))
    assert_close(model.attention(source, target), torch.cat(expected))
    assert model.attention([], []).shape == (1, 0)


def test_brief_training_fused_and_unfused_gives_the_same_losses():
    source, target = random_pairs([2, 7, 3, 4, 5, 1], [5, 1, 3, 2, 6, 2])

    def losses(name):
        model, found = random_model(), []
        optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
        pair = ids(model.vocab.src, source), ids(model.vocab.tgt, target)
        for _ in range(25):
            with fastrnn.backend(name):
                found.append(model.loss(*pair, label_smoothing=0.1))
            optimizer.zero_grad()
            found[-1].backward()
            optimizer.step()
        return torch.stack(found)

    fused = losses("auto")
    assert_close(fused, losses("reference"), rtol=1e-3, atol=0)
    assert fused[-1] < fused[0] / 2


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda m: m([["4"]], []), ValueError, "source has 1 sentences, but target has 0"),
        (lambda m: m([["4"], []], [["<s>"], []]), ValueError, "target 1 is empty"),
        (lambda m: m(["4 5"], [["<s>", "</s>"]]), TypeError, "source: .* not a string"),
        (lambda m: m.loss(torch.ones(2, 2), None), TypeError, "source must be a Ragged"),
        (
            lambda m: m.cpu().loss(row(4), row(1, 9)),
            ValueError,
            r"values\[1\] is 9, outside 0 to 8",
        ),
        (lambda m: m.cpu().loss(row(4.0), row(1)), TypeError, "source.values must have dtype"),
        (lambda m: m.translate(["4 5"]), TypeError, "sentences: .* not a string"),
        (lambda m: m.translate([], beam_size=0), ValueError, "beam_size must be from 1 to 2048"),
        (lambda m: m.attention("4 5", []), TypeError, "source_tokens: .* not a string"),
        (lambda m: NMT(4, 0, m.vocab), ValueError, "hidden_size must be at least 1"),
        (lambda m: NMT(4, 4, m.vocab, 1.5), ValueError, "dropout_rate must be from 0 to 1"),
        (lambda m: NMT(4, 5, m.vocab, tie_embeddings=True), ValueError, "got 4 and 5"),
    ],
)
def test_bad_input_names_its_cause(call, error, cause):
    with pytest.raises(error, match=cause):
        call(random_model())
