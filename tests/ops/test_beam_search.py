"""The beam-search ops together, where the sizes of later steps depend on data."""

import re

import pytest
import torch

from fastrnn import Beam, Ragged, cross_entropy_over_beam, kmax_seq_score, seq_slice, sub_nested_seq
from fastrnn._comparison import verify
from tests.support import ROOT


class Search(torch.nn.Module):
    def forward(self, words, word_offsets, sentence_offsets, gold):
        text = Ragged(Ragged(words, word_offsets), sentence_offsets)
        sentence_scores = Ragged(words[word_offsets[:-1], 0], sentence_offsets)
        sentences = kmax_seq_score(sentence_scores, 2)[1]
        kept = sub_nested_seq(text, sentences)
        start_scores = kept.with_values(kept.innermost.values[:, 1])
        starts = kmax_seq_score(start_scores, 3)[1]
        spans = seq_slice(kept, starts)
        end_scores = spans.with_values(spans.innermost.values[:, 2:])
        beams = [
            Beam(sentence_scores, sentences, gold[0]),
            Beam(start_scores, starts, gold[1]),
            Beam(end_scores, kmax_seq_score(end_scores, 2)[1], gold[2]),
        ]
        return cross_entropy_over_beam(beams)


def batch(*examples, dtype=torch.float32):
    text = Ragged.from_list(
        [[torch.randn(n, 3, dtype=dtype) for n in lengths] for lengths in examples]
    )
    gold = torch.zeros(3, len(examples), dtype=torch.long)
    return text.values.values.requires_grad_(), text.values.offsets, text.offsets, gold


def assert_same_loss_and_gradient(traced, args):
    def answers(function):
        loss = function(*args)
        return loss, torch.autograd.grad(loss, args[0])

    torch.testing.assert_close(answers(traced), answers(Search()))


def test_matches_reference(backend):
    verify(Search(), batch([3, 5, 1], [2], [4, 4]), torch.float32, backend.device)


@pytest.mark.compile
@pytest.mark.parametrize(
    ("compiler", "dtype"), [("inductor", torch.float32), ("aot_eager", torch.float64)]
)
@pytest.mark.slow("inductor")
def test_compiles_whole(compiler, dtype):
    compiled = torch.compile(Search(), fullgraph=True, dynamic=True, backend=compiler)
    for examples in ([[3, 5, 1], [2], [4, 4], [6]], [[1, 1], [9, 2, 2, 7]]):
        assert_same_loss_and_gradient(compiled, batch(*examples, dtype=dtype))


@pytest.mark.compile
def test_exports():
    free = torch.export.Dim.DYNAMIC
    shapes = [{0: free}, {0: free}, {0: free}, {1: free}]
    exported = torch.export.export(Search(), batch([3, 5, 1], [2]), dynamic_shapes=shapes)
    assert_same_loss_and_gradient(exported.module(), batch([1, 1], [9, 2, 2, 7], [3]))


def test_documented_search_learns():
    page = (ROOT / "docs" / "beam.md").read_text()
    scope = {}
    exec(re.findall(r"```python\n(import .*?)```", page, re.DOTALL)[0], scope)
    assert scope["losses"][-1] < scope["losses"][0] / 10
