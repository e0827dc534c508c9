from dataclasses import replace
from math import inf, isnan, nan

import pytest
import torch

import fastrnn
from fastrnn import Ragged, kmax_seq_score
from fastrnn._comparison import verify
from fastrnn.ops.kmax_seq_score import LARGEST_K, LONGEST_ROW
from tests.support.backends import HAS_GPU, Backend
from tests.support.cases.kmax_seq_score import rising, specials, striped
from tests.support.emulator import GPUS, emulate
from tests.support.golden import golden_cases, golden_ragged


def rows_of(rows, device):
    return Ragged.from_list([torch.tensor(row, dtype=torch.float32) for row in rows]).to(device)


def by_sorting(row, k):
    order = sorted(range(len(row)), key=lambda i: (0, 0) if isnan(row[i]) else (1, -row[i]))
    return (order + [-1] * k)[:k]


@golden_cases("kmax_seq_score")
def test_golden(backend, case):
    scores = golden_ragged(case, "scores", backend.device)
    values, indices = kmax_seq_score(scores, case["k"])
    expected = torch.tensor(case["ids"], device=backend.device)
    rows = scores.innermost
    wanted = rows.values[rows.offsets[:-1, None] + expected].masked_fill(expected < 0, -inf)
    assert torch.equal(values, wanted)
    assert case["has_ties"] or torch.equal(indices, expected)


@pytest.mark.parametrize(
    ("rows", "k", "expected"),
    [
        ([[0, 0, 0, 0]], 2, [[0, 1]]),
        ([[1, nan, inf, 3]], 2, [[1, 2]]),
        ([[-inf, 1], []], 3, [[1, 0, -1], [-1, -1, -1]]),
        ([[-0.0, 0.0, -0.0, 1e-45, -1e-45]], 5, [[3, 0, 1, 2, 4]]),
        ([[inf, -nan, nan, -nan]], 4, [[1, 2, 3, 0]]),
    ],
)
def test_order(backend, rows, k, expected):
    assert kmax_seq_score(rows_of(rows, backend.device), k)[1].tolist() == expected


@pytest.mark.parametrize("seed", range(6))
def test_agrees_with_sorting(backend, seed):
    torch.manual_seed(seed)
    k = [1, 3, 16, 33, 100, 700][seed]
    fills = [torch.randn, specials, lambda n: torch.randint(4, (n,)), lambda n: -rising(n)]
    rows = [fill(int(2 ** (11 * torch.rand(())))).tolist() for fill in fills * 2]
    indices = kmax_seq_score(rows_of(rows, backend.device), k)[1]
    assert indices.tolist() == [by_sorting(row, k) for row in rows]


@pytest.mark.parametrize("fill", [striped, torch.zeros])
def test_row_of_several_levels_of_tiles(kernel_backend, fill):
    scores = Ragged.from_lengths(fill(140_000), [300, 139_700]).to(kernel_backend.device)
    indices = kmax_seq_score(scores, 1024)[1][1]
    assert torch.equal(indices, scores.values[300:].argsort(descending=True, stable=True)[:1024])


@pytest.mark.parametrize("count", [1, 3, 7])
def test_any_thread_count(threads, count):
    threads(count)
    scores = Ragged.from_lengths(torch.randint(1000, (300_000,)).float(), [9] * 1000 + [291_000])
    assert verify(lambda x: kmax_seq_score(x, 50), [scores], torch.float32, "cpu") == 0


@pytest.mark.skipif(HAS_GPU, reason="the emulator stands in for a GPU")
@pytest.mark.parametrize("seed", range(3))
def test_blocks_that_own_several_rows_under_any_schedule(seed):
    scores = Ragged.from_lengths(striped(9000), [5, 300, 0, 128, 7000, 129, 700, 38, 700])
    expected = kmax_seq_score(scores, 120)[1]
    one_multiprocessor = replace(GPUS["A100"], multiprocessors=1)
    with Backend("emulated").active(), emulate(one_multiprocessor, seed):
        assert torch.equal(kmax_seq_score(scores, 120)[1], expected)


def test_spare_slots_carry_no_gradient(backend):
    scores = torch.tensor([1.0, 2.0, 3.0], device=backend.device, requires_grad=True)
    values, indices = kmax_seq_score(Ragged(scores, [0, 2, 3]), 2)
    values.backward(torch.tensor([[5.0, 6.0], [7.0, nan]], device=backend.device))
    assert scores.grad.tolist() == [6, 5, 7]
    assert not indices.requires_grad


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_result_dtypes(backend, dtype):
    scores = Ragged(torch.ones(3, 1, dtype=dtype, device=backend.device), [0, 3])
    values, indices = kmax_seq_score(scores, 4)
    assert (values.dtype, indices.dtype) == (dtype, torch.int64)
    assert values.tolist() == [[1, 1, 1, -inf]]


@pytest.mark.parametrize(
    ("scores", "k", "error", "message"),
    [
        (torch.zeros(3), 1, TypeError, "scores must be a Ragged"),
        (Ragged(torch.zeros(3).long(), [0, 3]), 1, TypeError, "scores must have a floating"),
        (Ragged(torch.zeros(3, 2), [0, 3]), 1, ValueError, r"\[tokens, 1\], got \[3, 2\]"),
        (Ragged(torch.zeros(3), [0, 3]), 2.0, TypeError, "k must be an integer"),
        (Ragged(torch.zeros(3), [0, 3]), True, TypeError, "k must be an integer"),
        (Ragged(torch.zeros(3), [0, 3]), -1, ValueError, "k must be from 0 to 2048, got -1"),
        (Ragged(torch.zeros(3), [0, 3]), LARGEST_K + 1, ValueError, "to 2048, got 2049"),
        (Ragged(torch.zeros(3), [1, 3]), 1, ValueError, r"scores.offsets\[0\] is 1"),
        (Ragged(torch.zeros(3), [0, 9, 3]), 1, ValueError, r"scores.offsets\[2\] is 3, below"),
        (Ragged(torch.zeros(3), [0, 4]), 1, ValueError, r"scores.offsets\[1\] is 4"),
        (Ragged(torch.zeros(3), [0]), 1, ValueError, "the last offset must be 3"),
    ],
)
def test_bad_input(host_backend, scores, k, error, message):
    with pytest.raises(error, match=message):
        kmax_seq_score(scores, k)


def test_row_past_the_limit():
    scores = Ragged(torch.zeros(1).expand(LONGEST_ROW + 1), [0, LONGEST_ROW + 1])
    with fastrnn.backend("reference"), pytest.raises(ValueError, match="the limit is 2147483647"):
        kmax_seq_score(scores, 1)


@pytest.mark.parametrize("index", [-2, 2, 2**62])
def test_backward_refuses_bad_indices(host_backend, index):
    args = torch.ones(1, 1), torch.tensor([[index]]), torch.tensor([0, 2]), 2
    with pytest.raises(ValueError, match=rf"indices\[0, 0\] is {index}"):
        torch.ops.fastrnn.kmax_seq_score_backward(*args)


def test_k_of_zero_gives_empty_results_as_topk_does(backend):
    scores = torch.randn(5, device=backend.device, requires_grad=True)
    values, indices = fastrnn.kmax_seq_score(Ragged(scores, [0, 2, 5]), 0)
    assert values.shape == indices.shape == (2, 0)
    assert torch.equal(torch.autograd.grad(values.sum(), scores)[0], torch.zeros_like(scores))
