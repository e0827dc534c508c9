"""What the GPU path asks of the host. The counts come from the emulators."""

import pytest
import torch

from benchmarks import gpu_host
from fastrnn import Ragged, attention_decoder
from fastrnn.models.clipping import clipped_step
from tests.support.backends import HAS_GPU
from tests.support.cases.attention_decoder import decoder
from tests.support.translators import random_model

pytestmark = pytest.mark.skipif(HAS_GPU, reason="Triton is not interpreted where there is a GPU")

# The selection ops wait for their output's size, and the reader also for its scores.
WAITS = {"sub_nested_seq": 1, "seq_slice": 1, "reader": 3}
# The most launches of ours, launches of torch's, and allocations.
LIMITS = {
    "lstm, 25 units": (14, 1, 16),
    "beam_step": (2, 1, 7),
    "cross_entropy_over_beam": (7, 9, 21),
    "vocab_cross_entropy": (5, 14, 13),
    "translator, 20 steps": (153, 41, 75),
    "reader": (72, 134, 215),
}


@pytest.fixture(scope="module")
def counts():
    return {name: gpu_host.count(job) for name, job in gpu_host.jobs().items() if "200" not in name}


def test_what_waits_for_the_device(counts):
    assert {name: found["waits"] for name, found in counts.items() if found["waits"]} == WAITS


@pytest.mark.parametrize("name", LIMITS)
def test_launches_and_allocations(counts, name):
    for column, most in zip(gpu_host.COLUMNS, LIMITS[name], strict=False):
        assert counts[name][column] <= most, column


def test_the_translators_whole_training_step_never_waits():
    model = random_model(dropout_rate=0.3, embedding_dropout=0.1, encoder_dropout=0.1)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    rows = Ragged.from_lengths(torch.randint(3, 9, (5,)), [2, 3])
    before = model.h_projection.weight.clone()

    def step():
        model.loss(rows, rows, 0.1).backward()
        clipped_step(optimizer, 1.0, len(rows))

    assert gpu_host.count(step)["waits"] == 0
    assert not model.h_projection.weight.equal(before)


def test_the_decoder_reads_an_unknown_max_length_once():
    bounded, *rest = decoder(2, 3, [2, 3], [3, 2])()
    inputs = Ragged(bounded.values.requires_grad_(), bounded.offsets)

    def step():
        attention_decoder(inputs, *rest).values.sum().backward()

    assert [gpu_host.count(step)["waits"] for _ in range(2)] == [1, 0]
