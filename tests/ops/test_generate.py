"""The manual's loop around `beam_step` against transformers' `generate`, on a pretrained T5.

`make release` runs these: they need transformers, download the model, and take minutes.
"""

import os
import re

import pytest
import torch

import fastrnn
from benchmarks.generate import SENTENCES, load
from tests.support import ROOT

pytestmark = pytest.mark.skipif(
    not os.environ.get("FASTRNN_TEST_PRETRAINED"), reason="set FASTRNN_TEST_PRETRAINED=1"
)
# Over this vocabulary, torch's float32 `log_softmax` is itself up to 1.1e-5 from float64's.
ERROR_A_TOKEN = 2e-5


@pytest.fixture(scope="module")
def t5():
    model, tokenizer = load()
    return model, tokenizer(SENTENCES, return_tensors="pt", padding=True)


def the_manuals_loop():
    page = (ROOT / "docs/search.md").read_text()
    names = {"torch": torch, "fastrnn": fastrnn}
    exec(re.search(r"(def generate.*?)```", page, re.DOTALL)[1], names)
    return names["generate"]


@pytest.mark.parametrize(
    ("width", "penalty", "rule", "limit", "ends"),
    [
        (4, 1.0, False, 30, [1]),
        (2, 0.0, True, 30, [1]),
        (3, 2.0, "never", 20, [1]),
        (5, 0.6, False, 12, [1]),  # Most are cut.
        (3, -0.5, "never", 30, [1, 5]),  # Token 5 is a full stop.
        (1, 1.0, "never", 30, [1]),
    ],
)
@torch.no_grad()
def test_the_same_hypotheses_and_scores(t5, monkeypatch, width, penalty, rule, limit, ends):
    model, inputs = t5
    monkeypatch.setattr(model.generation_config, "eos_token_id", ends)
    rules = {"length_penalty": penalty, "early_stopping": rule}
    found = the_manuals_loop()(model, inputs, width, max_length=limit, **rules)
    sizes = {"num_beams": width, "num_return_sequences": width, "max_new_tokens": limit}
    theirs = model.generate(
        **inputs, **sizes, **rules, return_dict_in_generate=True, output_scores=True
    )

    def until_an_end(tokens):
        return tokens[: min([tokens.index(end) for end in ends if end in tokens], default=None)]

    expected = [until_an_end(row[1:]) for row in theirs.sequences.tolist()]
    ours = [hypothesis for search in found for hypothesis in search]
    assert len(ours) == len(expected) == 100 * width
    if width == 1:  # Greedy search reports no scores.
        assert [hypothesis.tokens for hypothesis in ours] == expected
        return
    near = ERROR_A_TOKEN * max(limit ** (1 - penalty), 1)
    scores = theirs.sequences_scores.view(-1, width)
    assert [h.score for h in ours] == pytest.approx(scores.flatten().tolist(), abs=near)
    tied = ((scores[:, None] - scores[..., None]).abs() < near).sum(2).flatten() > 1
    for hypothesis, tokens, near_tie in zip(ours, expected, tied, strict=True):
        assert hypothesis.tokens == tokens or near_tie
