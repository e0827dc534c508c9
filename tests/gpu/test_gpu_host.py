"""What the GPU path asks of the host. The counts come from the emulators."""

import pytest
import torch

import fastrnn
from benchmarks import gpu_host
from fastrnn import Ragged, attention_decoder
from fastrnn._comparison import tensors_in
from fastrnn.models.clipping import clipped_step
from tests.support.backends import HAS_GPU
from tests.support.cases.attention_decoder import decoder
from tests.support.emulator.build import native
from tests.support.layers import make_weights
from tests.support.translators import random_model

pytestmark = pytest.mark.skipif(HAS_GPU, reason="Triton is not interpreted where there is a GPU")

# The selection ops read their output's size, and the reader also its scores.
SYNCHRONISATIONS = {"sub_nested_seq": 1, "seq_slice": 1, "reader": 3}
# The most launches of ours, launches of torch's, and allocations.
LIMITS = {
    "lstm": (14, 1, 16),
    "gru": (14, 1, 15),
    "attention_decoder": (71, 1, 18),
    "beam_step": (2, 1, 7),
    "cross_entropy_over_beam": (7, 9, 21),
    "vocab_cross_entropy": (5, 14, 14),
    "translator, 20 steps": (153, 41, 76),
    "reader": (72, 133, 215),
}


@pytest.fixture(scope="module")
def counts():
    return {name: gpu_host.count(job) for name, job in gpu_host.jobs().items()}


def test_what_synchronises(counts):
    found = {name: row["synchronisations"] for name, row in counts.items()}
    assert {name: count for name, count in found.items() if count} == SYNCHRONISATIONS


def test_the_count_sees_into_native_code():
    x, weights = torch.randn(2, 3, 4).transpose(0, 1), make_weights(4, 5)
    counts = gpu_host.count(lambda: fastrnn.lstm(x, weights))
    # A contiguous x, then out, h_n, c_n and the scratch memory.
    assert [counts[column] for column in gpu_host.COLUMNS] == [3, 1, 5, 0]


def test_timing_gives_back_the_kernels_results_without_running_them():
    scores, found = Ragged.from_lengths(torch.randn(9), [4, 5]), []

    def job():
        best = fastrnn.kmax_seq_score(scores, 2)
        weights = fastrnn.masked_softmax(scores).values
        found.append((native().emulator_launches({}), *tensors_in(best), weights))

    assert gpu_host.host_seconds(job, repeats=2) > 0
    first, recorded, *replayed = found
    assert first[0] < recorded[0] and len(replayed) == 2
    for results in replayed:
        torch.testing.assert_close(results, recorded, rtol=0, atol=0)


@pytest.mark.parametrize("name", LIMITS)
def test_launches_and_allocations(counts, name):
    for column, most in zip(gpu_host.COLUMNS, LIMITS[name], strict=False):
        assert counts[name][column] <= most, column


def test_the_translators_whole_training_step_never_synchronises():
    model = random_model(dropout_rate=0.3, embedding_dropout=0.1, encoder_dropout=0.1)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    rows = Ragged.from_lengths(torch.randint(3, 9, (5,)), [2, 3])
    before = model.h_projection.weight.clone()

    def step():
        model.loss(rows, rows, 0.1).backward()
        clipped_step(optimizer, 1.0, len(rows))

    assert gpu_host.count(step)["synchronisations"] == 0
    assert not model.h_projection.weight.equal(before)


def test_the_decoder_reads_an_unknown_max_length_once():
    bounded, *rest = decoder(2, 3, [2, 3], [3, 2])()
    inputs = Ragged(bounded.values.requires_grad_(), bounded.offsets)

    def step():
        attention_decoder(inputs, *rest).values.sum().backward()

    assert [gpu_host.count(step)["synchronisations"] for _ in range(2)] == [1, 0]
