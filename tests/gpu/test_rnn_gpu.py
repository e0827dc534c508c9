"""Each variant of the recurrent kernels, on a GPU or in the emulator: values and addressing."""

from functools import partial
from itertools import cycle
from unittest.mock import patch

import pytest
import torch

import fastrnn
from fastrnn import Ragged, _backend, _selftest
from fastrnn._comparison import placed, relative_error, results_and_gradients, tensors_in
from fastrnn.kernels import rnn as kernels
from fastrnn.ops.rnn.layer import run_layer
from fastrnn.reference import cells
from fastrnn.reference.rnn import Layer
from tests.support.backends import HAS_GPU
from tests.support.emulator import GpuSpec, emulate
from tests.support.emulator.build import native
from tests.support.gpu import CELLS, VARIANTS, assert_within, described, expected_of, schedule
from tests.support.layers import FUNCTIONS, layer_case, make_weights, spread

# Too small for more than one group, so that the jobs take several launches.
SMALL_GPU = GpuSpec(80, 3, 163 * 1024)

lstm_case = partial(layer_case, "lstm")


def case_with_everything(cell, *sizes, **options):
    lstm_only = {"peepholes": True, "return_cells": True} if cell == "lstm" else {"state_scale": 3}
    return layer_case(cell, "", *sizes, resets=True, **lstm_only, **options)


@pytest.mark.core
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("cell", CELLS)
def test_schedules(gpu, force, cell, variant, seed):
    dtype, bound = force(variant, ("strict", "tf32")[seed // 2])
    case = case_with_everything(cell, 5, 41, [*spread(10, 5), *[0] * 8])
    with schedule(seed, SMALL_GPU if variant == "group" else "H100"):
        assert_within(bound, case.function, case.args(), dtype, gpu.device)


# Either side of a unit group, an M tile, a K tile, a block, and of what the registers hold. The
# cells share all that, so they take turns.
@pytest.mark.parametrize(
    ("variant", "precision", "sizes"),
    [
        ("step", "strict", [1, 9, 31, 33, 130]),
        ("step", "tf32", [8, 17, 32, 127, 257]),
        ("block", "strict", [1, 7, 16, 17, 25, 63, 64]),
        ("block", "tf32", [8, 9, 33, 64, 65, 96, 97, 127, 128]),
        ("cluster", "strict", [1, 65, 96, 97, 129, 256]),
        ("cluster", "tf32", [64, 65, 255, 257, 300, 385, 512]),
        ("group", "strict", [1, 65, 97, 129, 300]),
        ("group", "tf32", [63, 256, 257, 513]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_hidden_sizes(gpu, force, variant, precision, sizes):
    dtype, bound = force(variant, precision)
    for hidden, cell in zip(sizes, cycle(CELLS)):
        if HAS_GPU and not kernels.can_run(variant, hidden, dtype, gpu.device):
            continue
        case = layer_case(cell, "", 3, hidden, [3, 1], "ragged", directions=1)
        with schedule(hidden):
            assert_within(bound, case.function, case.args(), dtype, gpu.device)


@pytest.mark.parametrize("variant", VARIANTS)
def test_batch_sizes(gpu, force, variant):
    dtype, bound = force(variant, "tf32")
    for batch, cell in zip((1, 7, 8, 9, 33, 65), cycle(CELLS)):
        case = layer_case(cell, "", 2, 9, spread(batch, 3, 1), "packed")
        with schedule(batch):
            assert_within(bound, case.function, case.args(), dtype, gpu.device)


@pytest.mark.parametrize("precision", ["strict", "tf32"])
@pytest.mark.parametrize("arrangement", [1, 2, 3, 4])
def test_every_arrangement_of_the_step_kernel(gpu, force, arrangement, precision):
    dtype, bound = force("step", precision, arrangement)
    for cell, hidden, batch in (("lstm", 260, 9), ("gru", 70, 63)):
        case = layer_case(cell, "", 3, hidden, spread(batch, 2), "ragged", directions=1)
        with schedule(1):
            if kernels.can_run("step", hidden, dtype, gpu.device):
                assert_within(bound, case.function, case.args(), dtype, gpu.device)


@pytest.mark.parametrize("warps", [4, 8])
@pytest.mark.parametrize("variant", ["cluster", "group"])
def test_blocks_of_four_and_eight_warps(gpu, force, variant, warps):
    dtype, bound = force(variant, "tf32", warps)
    case = lstm_case("", 3, 250 + 6 * warps * (variant == "group"), [2, 3], "ragged", directions=1)
    with schedule(1):
        assert kernels.plan(250, 2, 3, dtype=dtype, device=gpu.device).warps == warps
        assert_within(bound, case.function, case.args(), dtype, gpu.device)


# One tile, two, and two with a third alone; weights in registers, and in shared memory too.
@pytest.mark.parametrize(
    ("hidden", "batch", "directions"),
    [(1, 3, 1), pytest.param(70, 19, 2, marks=pytest.mark.core), (33, 16, 1), (545, 9, 1)],
)
@pytest.mark.parametrize("cell", CELLS)
def test_groups_with_two_tiles(gpu, force, cell, hidden, batch, directions):
    dtype, bound = force("group", "tf32", 16)
    case = case_with_everything(cell, 3, hidden, spread(batch, 3), directions=directions)
    with schedule(hidden + batch, "H100" if hidden > 100 else GpuSpec(80, 7, 163 * 1024)):
        assert kernels.plan(hidden, batch, 3, dtype=dtype, device=gpu.device).tiles == 2
        assert_within(bound, case.function, case.args(), dtype, gpu.device)


@described
def test_a_refused_group_falls_back_to_the_step_kernel(gpu, force):
    dtype, bound = force("group", "tf32")
    case = lstm_case("", 3, 40, spread(9, 3))
    with emulate(GpuSpec(80, 108, 163 * 1024, refuses_cooperation=True)) as emulator:
        assert_within(bound, case.function, case.args(), dtype, gpu.device)
    assert any(site.startswith("block_tile.cuh") for site in emulator.sites.values())


def cached_layer(device, lengths, cached_tokens):
    x, weights = torch.randn(4, 3, 2, device=device), [w.to(device) for w in make_weights(2, 5)[0]]
    lengths = lengths and torch.tensor(lengths, device=device)
    tensors = (x, None, None, None, weights, lengths, None, None, None, None)
    return Layer(*tensors, 3, 4, False, 1, False, cached_tokens=cached_tokens)


@pytest.mark.parametrize("cached_tokens", [5, 12, 15])
def test_the_whole_cache_is_written(gpu, cached_tokens):
    assert (
        run_layer(cells.LSTM, cached_layer(gpu.device, [4, 0, 1], cached_tokens))[-1]
        .isfinite()
        .all()
    )


@described
@pytest.mark.parametrize("lengths", [[4, 0, 2], None])
def test_a_false_bound_on_the_tokens_is_refused(gpu, lengths):
    with pytest.raises((IndexError, ValueError)):
        run_layer(cells.LSTM, cached_layer(gpu.device, lengths, cached_tokens=5))


def test_a_loose_bound_on_the_tokens_changes_only_rounding(gpu):
    def gradients(cached_tokens):
        def function(x, weights, lengths):
            tensors = (x, None, None, None, weights, lengths, None, None, None, None)
            return run_layer(
                cells.LSTM, Layer(*tensors, 60, 20, False, 1, False, False, cached_tokens)
            )[0]

        return results_and_gradients(function, args, torch.float32)

    args = (torch.randn(20, 60, 2), make_weights(2, 3)[0], torch.full((60,), 9))
    args = placed(args, torch.float32, gpu.device)
    tight, loose = gradients(540), gradients(1200)
    assert max(relative_error(loose[name], tight[name]) for name in tight) < 1e-5


def test_a_misaligned_cache_is_accepted(gpu):
    layer = cached_layer(gpu.device, None, cached_tokens=12)
    out, *_, cache = run_layer(cells.LSTM, layer)
    shifted = cache.new_empty(cache.numel() + 1)[1:].view_as(cache).copy_(cache)
    rest = (out, None, None, None, [True] + [False] * 7)
    found = [torch.ops.fastrnn.lstm_layer_backward(*layer, c, *rest) for c in (cache, shifted)]
    torch.testing.assert_close(*found, rtol=0, atol=0)


@described
def test_more_rows_than_32_bits_number_are_refused(gpu, tmp_path):
    """Neither the input, a sparse file, nor the output is touched, so they take no memory."""
    rows = 2**31 - 2**24 + 1
    x = torch.from_file(str(tmp_path / "x"), shared=True, size=rows, dtype=torch.float16)
    weights = [[weight.half() for weight in make_weights(1, 1)[0]]]
    _backend.native().configure(True, False)  # The fixture turns the filling with NaN back on.
    with pytest.raises(ValueError, match=f"at most {rows - 1} tokens and rows, got {rows}"):
        FUNCTIONS["lstm"](x.view(-1, 1, 1), weights)


@pytest.mark.parametrize("form", ["lengths", "ragged", "packed"])
def test_more_sequences_than_one_sort_takes(gpu, form):
    case = lstm_case("", 2, 3, spread(521, 2, form == "packed"), form, directions=1, resets=True)
    assert_within(1e-5, case.function, case.args(), torch.float32, gpu.device)


def test_more_packed_steps_than_one_upload_takes(gpu):
    case = lstm_case("", 1, 1, [1003, 998], "packed", directions=1)
    assert_within(1e-5, case.function, case.args(), torch.float32, gpu.device)


def in_spans(case, args, inference_bytes):
    """The results with this much room, and how many spans the emulator saw."""
    gemms = (lambda _: 0) if HAS_GPU else native().emulator_gemms
    before = gemms({})
    with torch.no_grad(), patch.object(kernels, "INFERENCE_BYTES", inference_bytes):
        results = tensors_in(case.function(*args))
    return results, (gemms({}) - before) / len(args[1])  # Each direction has one in each span.


@pytest.mark.parametrize("form", ["dense", "lengths", "ragged", "packed"])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("cell", CELLS)
def test_inference_in_spans_of_time(gpu, force, cell, variant, form):
    dtype, bound = force(variant, "strict")
    lengths = [7] * 3 if form == "dense" else [7, form == "packed", 3, 4]
    case = case_with_everything(cell, 3, 10, lengths, form)
    args = placed(case.args(), dtype, gpu.device)
    actual, spans = in_spans(case, args, 3 * len(lengths) * (2 * 10 * 16 + 3 * 4))
    assert HAS_GPU or spans == (3 if form in ("dense", "lengths") else 2)
    expected = expected_of(case.function, args, dtype)
    for i, result in enumerate(actual):
        assert relative_error(result, expected[f"result {i}"]) < bound


@pytest.mark.parametrize("form", ["lengths", "ragged"])
@pytest.mark.parametrize(("cell", "gates"), [("lstm", 4), ("gru", 3)])
def test_preprojected_input_in_spans_of_time(gpu, force, cell, gates, form):
    dtype, bound = force("auto", "strict")
    case = layer_case(cell, "", 2 * gates * 10, 10, [7, 0, 3, 4], form, preprojected=True)
    args = placed(case.args(), dtype, gpu.device)
    (out, *_), _ = in_spans(case, args, 3 * 4 * 2 * 10 * 16)
    assert relative_error(out, expected_of(case.function, args, dtype)["result 0"]) < bound


def test_wide_inputs_count_against_the_memory_of_inference(gpu, force):
    dtype, bound = force("auto", "strict")
    case = lstm_case("", 400, 1, [8, 5], directions=1)
    args = placed(case.args(), dtype, gpu.device)
    (out, *_), spans = in_spans(case, args, 3 * 2 * (16 + 400 * 4))
    assert HAS_GPU or spans == 3
    assert relative_error(out, expected_of(case.function, args, dtype)["result 0"]) < bound


@pytest.mark.parametrize("form", ["ragged", "packed"])
def test_one_long_sequence_takes_few_spans(gpu, force, form):
    dtype, bound = force("auto", "strict")
    case = lstm_case("", 3, 10, [1] * 19 + [60], form, directions=1)
    args = placed(case.args(), dtype, gpu.device)
    (out, *_), spans = in_spans(case, args, 40 * (10 * 16 + 3 * 4))  # Two steps' worth.
    assert HAS_GPU or 1 < spans < 10
    assert relative_error(out, expected_of(case.function, args, dtype)["result 0"]) < bound


@described
@pytest.mark.parametrize("steps", [-1, 0, 2])
def test_a_false_bound_on_the_steps_is_refused(gpu, steps):
    layer = cached_layer(gpu.device, None, cached_tokens=0)
    ragged = {"x": layer.x.view(12, 2), "offsets": torch.tensor([0, 10, 11, 12]), "steps": steps}
    with pytest.raises(ValueError):
        run_layer(cells.LSTM, layer._replace(**ragged))


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize("name", ["lengths", "ragged"])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("cell", CELLS)
def test_a_cuda_graph_replays_new_lengths(gpu, force, cell, variant, name):
    dtype, bound = force(variant, "strict")
    layer, weights = FUNCTIONS[cell], make_weights(5, 40, 1, 2, cell=cell)
    x, weights = placed((torch.randn(9, 5), weights), dtype, gpu.device)
    first, second = ([3, 1, 2], [0, 3, 3]) if name == "lengths" else ([0, 2, 6, 9], [0, 4, 5, 9])
    rows = torch.tensor(first, device=gpu.device)

    def step():
        if name == "lengths":
            out = layer(x.view(3, 3, 5), weights, lengths=rows, bidirectional=True)[0]
        else:
            out = layer(Ragged(x, rows, 4), weights, bidirectional=True)[0].values
        return out.detach(), *torch.autograd.grad(out.square().sum(), [x, weights[0][1]])

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # cuBLAS makes its handle.
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    rows.copy_(torch.tensor(second))
    graph.replay()
    for actual, expected in zip(replayed, step(), strict=True):
        assert relative_error(actual, expected) < bound


@described
@pytest.mark.parametrize("kind", [fastrnn.LSTM, fastrnn.GRU])
def test_the_check_runs_every_variant(gpu, kind):
    samples = list(_selftest._gpu_variant_samples("layer", kind, gpu.device))
    assert [sample.tf32 for sample in samples] == [False, True] * len(VARIANTS)
    for variant, sample in zip(VARIANTS, samples[::2], strict=True):
        with sample.setting():
            assert kernels.plan(25, 1, 1, dtype=torch.float32, device=gpu.device).variant == variant
