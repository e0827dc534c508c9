"""The translator's training step in a CUDA graph, whose buffers have fixed sizes."""

from copy import deepcopy

import pytest
import torch
from torch.testing import assert_close

from fastrnn import Ragged
from fastrnn.models.clipping import clipped_step
from fastrnn.models.vocab import PAD
from tests.support.backends import DEVICE, HAS_GPU
from tests.support.translators import random_model

needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")

# The lengths of the sources and targets of batches with equally many rows and tokens.
BATCHES = [([3, 5, 2], [4, 2, 6]), ([6, 0, 4], [1, 6, 5]), ([1, 3, 6], [6, 3, 3])]
LONGEST = 6


def batch(lengths):
    rows = [Ragged.from_lengths(torch.randint(3, 9, (sum(side),)), side) for side in lengths]
    return [Ragged(side.values.to(DEVICE), side.offsets, LONGEST) for side in rows]


def training_step(model, rate):
    # With Adam's usual eps, rounding in a gradient near zero would move a weight by the whole rate.
    optimizer = torch.optim.AdamW(model.parameters(), rate, eps=1e-2, fused=True, capturable=True)

    def step(source, target):
        optimizer.zero_grad()
        loss = model.loss(source, target, 0.1)
        loss.backward()
        clipped_step(optimizer, 1.0, len(source))
        return loss.detach()

    return step


def captured(step, buffers):
    """Takes one step. The result then takes another on any batch of the buffers' sizes."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(*buffers)  # Compiles the Triton kernels, and makes the optimiser's state.
    with torch.cuda.graph(graph, stream=stream):
        loss = step(*buffers)

    def replay(*sides):
        for buffer, side in zip(buffers, sides, strict=True):
            buffer.values.copy_(side.values)
            buffer.offsets.copy_(side.offsets)
        graph.replay()
        return loss.clone()

    return replay


@needs_gpu
def test_a_cuda_graph_trains_on_new_ids_and_offsets():
    model = random_model()
    twin, first = deepcopy(model), batch(BATCHES[0])
    eager = training_step(twin, 0.01)
    eager(*first)
    replay = captured(training_step(model, 0.01), first)
    for lengths in BATCHES[::-1]:
        sides = batch(lengths)
        assert_close(replay(*sides), eager(*sides), rtol=1e-4, atol=0)
    assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)


@needs_gpu
@pytest.mark.parametrize("option", ["dropout_rate", "embedding_dropout", "encoder_dropout"])
def test_each_replay_draws_its_dropout_from_the_generator(option):
    step = training_step(random_model(**{option: 0.5}), 0.0)
    replay, sides = captured(step, batch(BATCHES[0])), batch(BATCHES[2])
    losses = []
    for _ in range(2):
        torch.manual_seed(1)
        losses.append([replay(*sides).item() for _ in range(2)])
    assert losses[0] == losses[1]
    assert losses[0][0] != losses[0][1]


def test_rows_of_padding_fill_the_buffers_and_change_nothing():
    model, (source, target) = random_model(), batch(BATCHES[0])

    def filled(side, lengths):
        return Ragged.from_list(side.to_list() + [side.values.new_full([n], PAD) for n in lengths])

    def results(*sides):
        loss = model.loss(*sides, 0.1)
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    found = results(filled(source, [4, 0]), filled(target, [1, 5]))
    assert_close(found, results(source, target), rtol=1e-4, atol=1e-5)


def test_clipping_needs_a_fused_optimizer():
    with pytest.raises(ValueError, match="optimizer must be made with fused=True"):
        clipped_step(torch.optim.AdamW(random_model().parameters()), 1.0, 1)
