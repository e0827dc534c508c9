"""On a GPU a bad index ends the CUDA context, so each one is tried in a process of its own."""

import subprocess
import sys

import pytest

from tests.support.backends import HAS_GPU

SET_UP = """
import torch
from fastrnn import *
torch.set_default_device("cuda")
t = torch.tensor
rows = Ragged(torch.randn(4), t([0, 1, 4]))
"""

CALLS = [
    "LSTM(3, 4)(torch.randn(4, 2, 3), lengths=t([6, 2]))",
    "LSTM(3, 4)(Ragged(torch.randn(4, 3), t([0, 9, 4]), 4))",
    "masked_softmax(torch.randn(2, 4), lengths=t([5, 1]))",
    "masked_attention(torch.randn(2, 3), *torch.randn(2, 2, 4, 3), lengths=t([-1, 1]))",
    "attention_decoder(rows.with_values(torch.randn(4, 1)), *[Ragged(torch.randn(4, 1), "
    "t([0, 9, 4]))] * 2, None, torch.randn(4, 2), torch.randn(4, 1), None, None, t([[1.0]]))",
    "kmax_seq_score(Ragged(rows.values, t([0, 9, 4]), 4), 2)",
    "beam_step(Ragged(rows.values[:, None], t([0, 4])), Beams.start(1, 2, end=0, max_length=3))",
    "cross_entropy_over_beam([Beam(rows, t([[0], [7]]), t([0, 1]))])",
    "vocab_cross_entropy(torch.randn(2, 3), torch.randn(5, 3), t([0, 5]))",
]


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_bad_indices_on_the_device_assert():
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    children = {
        call: subprocess.Popen(
            [sys.executable, "-c", f"{SET_UP}{call}\ntorch.cuda.synchronize()"], **options
        )
        for call in CALLS
    }
    for call, child in children.items():
        assert "device-side assert" in child.communicate()[0], call
