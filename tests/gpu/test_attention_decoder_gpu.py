"""The decoder's CUDA kernels, on a GPU or in the emulator: precision, layouts and barriers."""

from functools import partial

import pytest
import torch

from fastrnn import Ragged, attention_decoder
from fastrnn._comparison import placed, relative_error
from tests.support.backends import HAS_GPU
from tests.support.cases.attention_decoder import decoder, dropped, lengths, with_mask
from tests.support.emulator import GpuSpec, emulate
from tests.support.gpu import PRECISIONS, assert_within, described, schedule, sites_in


def without_source_gradients(*sizes):
    """A function and its arguments. Those gradients are Triton's, which is slow to interpret."""
    keep, inputs, keys, values, *rest = with_mask(decoder(*sizes))()
    # Eighths are exact in every dtype.
    sources = [rows.with_values((rows.values * 8).round() / 8) for rows in (keys, values)]

    def function(keep, inputs, *rest):
        where = inputs.device, inputs.dtype
        return dropped(keep, inputs, *(rows.to(*where) for rows in sources), *rest)

    return function, (keep, inputs, *rest)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_error_bounds(gpu, request, precision):
    switch = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, switch, "fp32_precision", switch.fp32_precision))
    switch.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    dtype, bound = PRECISIONS[precision]
    args = with_mask(decoder(16, 48, [20, 7], [13, 20]))()
    assert_within(bound, dropped, args, dtype, gpu.device)


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("spec", ["H100", "RTX 4090", GpuSpec(80, 1, 99 * 1024)], ids=str)
def test_schedules(gpu, spec, seed):
    case = without_source_gradients(3, 40, lengths(37, 2, 1), lengths(37, 4, 3))
    with schedule(seed, spec):
        assert_within(1e-5, *case, torch.float32, gpu.device)


def test_more_sentences_than_one_sort_takes(gpu):
    case = without_source_gradients(1, 2, [0] * 250 + lengths(20, 2, 1), lengths(270, 2, 2))
    assert_within(1e-5, *case, torch.float32, gpu.device)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_tiny_and_huge_gradients_keep_their_accuracy(gpu, scale):
    function, args = without_source_gradients(3, 9, [4, 2], [3, 5])
    assert_within(1e-5, lambda *args: function(*args) * scale, args, torch.float32, gpu.device)


def test_a_first_state_beyond_float16s_range(gpu):
    function, (keep, inputs, (h, c), w_ih, w_hh, *rest) = without_source_gradients(3, 9, [1], [3])
    args = (keep, inputs, (h * 1e5, c), w_ih, w_hh * 1e-5, *rest)
    assert_within(1e-5, function, args, torch.float32, gpu.device)


@described
def test_every_barrier_is_needed(gpu):
    args = decoder(1, 260, [1], [40])()  # More units than a warp loads at once.

    def run(omit=-1):
        with emulate(seed=1, omit=omit) as emulator:
            attention_decoder(*args)
        return emulator.sites

    wanted = sites_in("decoder/*")
    own = {number: site for number, site in run().items() if site in wanted}
    assert wanted and set(own.values()) == wanted
    for number in own:
        with pytest.raises(RuntimeError, match="race"):
            run(number)


def test_more_units_than_a_warp_loads_at_once(gpu):
    assert_within(1e-5, *without_source_gradients(1, 260, [2], [3]), torch.float32, gpu.device)


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_a_cuda_graph_replays_new_lengths(gpu):
    inputs, keys, values, *rest = placed(
        decoder(5, 40, [2, 4, 3], [3, 3, 1])(), torch.float32, "cuda"
    )
    inputs = Ragged(inputs.values, inputs.offsets, 5)

    def step():
        out = attention_decoder(inputs, keys, keys.with_values(values.values), *rest).values
        leaves = [inputs.values, keys.values, values.values, *rest[1:]]
        return out.detach(), *torch.autograd.grad(out.square().sum(), leaves)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # Compiles the Triton kernels.
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    inputs.offsets.copy_(torch.tensor([0, 4, 4, 9]))
    keys.offsets.copy_(torch.tensor([0, 1, 2, 7]))
    graph.replay()
    for actual, expected in zip(replayed, step(), strict=True):
        assert relative_error(actual, expected) < 1e-5
