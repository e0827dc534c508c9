from itertools import product

import pytest
import torch
from torch import inf, nan
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from fastrnn import Ragged, masked_attention
from fastrnn._backend import KERNEL_DTYPES
from fastrnn._comparison import placed, verify
from tests.support.cases.masked_attention import (
    attend,
    padded,
    ragged,
    to_itself,
    weighted,
    without_value,
)
from tests.support.golden import assert_golden, golden_cases

one_and_many = pytest.mark.parametrize("queries", [1, 6])


def results_and_gradients(tokens, upstream, *padding):
    tokens = [x.clone().requires_grad_() for x in tokens]
    results = weighted(*tokens, *padding)
    return *results, *torch.autograd.grad(results, tokens, upstream)


def problem(queries, lengths, device, dtype=torch.float32, slots=None):
    tokens = [x.to(device, dtype) for x in padded(queries, lengths, 5, 19, slots)()[:3]]
    sizes = (19, tokens[1].shape[1])
    return tokens, [torch.randn(len(lengths), queries, n).to(device, dtype) for n in sizes]


@golden_cases("softmax_pool")
def test_golden(backend, case):
    scores, x, upstream = (
        torch.tensor(case[name], device=backend.device) for name in ("scores", "x", "grad_out")
    )
    key = Ragged(scores.requires_grad_()[:, None], case["row_offsets"])
    query, value = scores.new_ones(len(key), 1), key.with_values(x.requires_grad_())
    pooled, weights = masked_attention(query, key, value, return_weights=True)
    pooled.backward(upstream)
    assert_golden(weights.values, case["weights"])
    assert_golden(pooled, case["out"])
    assert_golden(scores.grad, case["grad_scores"])
    assert_golden(x.grad, case["grad_x"])


@one_and_many
def test_every_form_agrees_with_torch(backend, queries):
    query, key, value, lengths, _ = padded(queries, [7, 2, 4], 5, 3)()
    real = torch.arange(7) < lengths[:, None]
    expected = scaled_dot_product_attention(query, key, value, real[:, None], scale=0.7)
    query, key, value = (x.to(backend.device) for x in (query, key, value))
    rows = [Ragged.from_padded(x, lengths) for x in (key, value)]
    for context in (
        attend(query, key, value, lengths),
        attend(query, key, value, None, ~real),
        attend(query, *rows),
        attend(Ragged.from_padded(query, [queries] * 3), *rows).to_padded(),
        torch.stack([attend(one, *rows) for one in query.unbind(1)], 1),
    ):
        assert_close(context.cpu(), expected)


@one_and_many
@pytest.mark.parametrize("padding", [([0],), (None, torch.ones(1, 3).bool())])
def test_row_with_nothing_valid_gives_zeros(backend, queries, padding):
    tokens, upstream = problem(queries, [3], backend.device)
    tokens, upstream = ([x * nan for x in group] for group in (tokens, upstream))
    assert not any(x.any() for x in results_and_gradients(tokens, upstream, *padding))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@one_and_many
def test_scores_of_minus_infinity_give_zeros(backend, queries):
    query = torch.ones(1, queries, 1, device=backend.device)
    key = torch.full((1, 3, 1), -inf, device=backend.device)
    assert not any(x.any() for x in weighted(query, key, torch.ones_like(key)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@one_and_many
@pytest.mark.parametrize(("dtype", "poison"), [*zip(KERNEL_DTYPES, [nan, inf, nan], strict=True)])
def test_padding_never_leaks(backend, queries, dtype, poison):
    lengths, mask = torch.tensor([37, 0, 5]), torch.rand(3, 37) < 0.3
    absent = (mask | (torch.arange(37) >= lengths[:, None])).to(backend.device)
    tokens, upstream = problem(queries, [37] * 3, backend.device, dtype)
    clean = results_and_gradients(tokens, upstream, lengths, mask)
    tokens[1][absent] = tokens[2][absent] = upstream[1].mT[absent] = poison
    assert_close(results_and_gradients(tokens, upstream, lengths, mask), clean, rtol=0, atol=0)
    _, weights, _, grad_key, grad_value = clean
    assert not any(x[absent].any() for x in (weights.mT, grad_key, grad_value))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@one_and_many
def test_real_nan_stays_in_its_row(backend, queries):
    tokens, upstream = problem(queries, [5] * 3, backend.device)
    tokens[0][1, 0, 2] = upstream[0][1, 0, 0] = nan
    results = results_and_gradients(tokens, upstream, [5, 3, 4])
    context, weights, _, grad_key, grad_value = results
    assert context[1, 0].isnan().all()
    assert context[1, 1:].isfinite().all()
    assert all(x[::2].isfinite().all() for x in results)
    assert not any(x[1, 3:].any() for x in (weights.mT, grad_key, grad_value))


@one_and_many
@pytest.mark.parametrize("needs", list(product([False, True], repeat=3))[1:-1])
def test_some_gradients_alone(kernel_backend, queries, needs):
    tokens, upstream = problem(queries, [40, 3], kernel_backend.device)
    expected = results_and_gradients(tokens, upstream, [40, 3])[2:]
    tokens = [x.requires_grad_(needed) for x, needed in zip(tokens, needs, strict=True)]
    torch.autograd.backward(weighted(*tokens, [40, 3]), upstream)
    for x, grad in zip(tokens, expected, strict=True):
        assert_close(x.grad, grad if x.requires_grad else None, rtol=0, atol=0)


def test_backward_keeps_only_the_inputs(kernel_backend):
    args = placed(padded(70, [40], 2, 2)()[:3], torch.float32, kernel_backend.device)
    context = attend(*args)
    kept = [x.data_ptr() for x in context.grad_fn.saved_tensors if x is not None]
    assert kept == [x.data_ptr() for x in args]


@pytest.mark.parametrize("threads", [1, 3, 7])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_threads_share_rows(threads, dtype):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        verify(weighted, padded([300, 0, 7, 90], [90, 9, 0, 80], 20, 9, holes=True)(), dtype, "cpu")
        verify(to_itself, without_value(ragged(400, [70], 24, 24))(), dtype, "cpu")
    finally:
        torch.set_num_threads(before)


@one_and_many
def test_autocast_casts_like_a_matmul(backend, queries):
    query, key, value = placed(padded(queries, [4, 4], 5, 3)()[:3], torch.float32, backend.device)
    with torch.autocast(backend.device.type, torch.bfloat16):
        results = weighted(query, key.half(), value)
    expected = weighted(query.bfloat16(), key.half().bfloat16(), value.bfloat16())
    assert_close(results, expected, rtol=0, atol=0)
    results[0].sum().backward()
    assert (results[0].dtype, query.grad.dtype) == (torch.bfloat16, torch.float32)


def test_shapes_of_the_weights(backend):
    def weights(build):
        return weighted(*placed(build(), torch.float32, backend.device))[1]

    assert weights(padded(None, [4, 2], 3, 2, slots=5)).shape == (2, 5)
    assert weights(ragged(3, [4, 2], 3, 2)).shape == (2, 3, 4)
    assert weights(ragged(None, [4, 2], 3, 2)).lengths.tolist() == [4, 2]
    assert weights(ragged([1, 2], [4, 2], 3, 2)).values.shape == (3, 4)


@pytest.mark.parametrize("trial", range(18))
def test_random_shapes(kernel_backend, trial):
    torch.manual_seed(trial)
    counts, lengths, widths = torch.randint(80, (3, 2)).tolist()
    counts, widths = [None, counts[0], counts][trial % 3], [width + 1 for width in widths]
    build = ragged if trial % 2 else lambda *sizes: padded(*sizes, holes=True)
    verify(weighted, build(counts, lengths, *widths)(), torch.float32, kernel_backend.device)


class Attend(torch.nn.Module):
    def forward(self, query, key, value, lengths):
        return weighted(query, key, value, lengths)


def test_export_with_dynamic_sizes():
    rows, queries, keys = torch.export.dims("rows", "queries", "keys")
    sizes = ({0: rows, 1: queries}, {0: rows, 1: keys}, {0: rows, 1: keys}, {0: rows})
    program = torch.export.export(Attend(), padded(3, [4, 2], 5, 6)()[:4], dynamic_shapes=sizes)
    args = padded(9, [7, 0, 3], 5, 6)()[:4]
    assert_close(program.module()(*args), weighted(*args))


TOKENS = torch.zeros(5, 3)
ROWS = Ragged(TOKENS, [0, 2, 5])
GOOD = {"query": torch.zeros(2, 6, 3), "key": torch.zeros(2, 4, 3), "value": torch.zeros(2, 4, 5)}


def keys(offsets, max_length=None):
    return dict.fromkeys(["key", "value"], Ragged(TOKENS, offsets, max_length))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": [1.0]}, TypeError, "query must be a tensor"),
        ({"query": torch.zeros(3)}, ValueError, r"query must have shape \[B, D\] or"),
        ({"key": torch.zeros(2, 4, 2)}, ValueError, r"key must have shape \[2, \*, 3\]"),
        ({"key": torch.zeros(3), "lengths": [1, 1]}, ValueError, "key must have shape"),
        ({"key": GOOD["key"].half()}, TypeError, "key must have dtype torch.float32"),
        ({"value": torch.zeros(2, 3, 5)}, ValueError, r"value must have shape \[2, 4, \*\]"),
        ({"value": None}, TypeError, "value must be a tensor"),
        ({"scale": torch.tensor(1.0)}, TypeError, "scale must be a number"),
        ({"lengths": [6, 2]}, ValueError, r"lengths\[0\] is 6, outside 0 to 4"),
        ({"lengths": [1, -1], "query": torch.zeros(2, 3)}, ValueError, r"lengths\[1\] is -1"),
        ({"lengths": [3.9, 1.2]}, TypeError, "lengths must hold integers"),
        ({"lengths": [1]}, ValueError, r"lengths must have shape \[2\]"),
        ({"padding_mask": torch.zeros(2, 4)}, TypeError, "padding_mask must have dtype"),
        ({"padding_mask": torch.zeros(2, 5).bool()}, ValueError, "padding_mask must have shape"),
        ({"key": ROWS}, TypeError, "both be tensors or both be Ragged"),
        ({"key": ROWS, "value": Ragged(TOKENS, [0, 3, 5])}, ValueError, r"value.offsets\[1\] is 3"),
        ({"key": Ragged(ROWS, [0, 1, 2])}, ValueError, "key must have one level of rows"),
        (keys([0, 2, 5]) | {"lengths": [1, 1]}, ValueError, "must be None"),
        (keys([0, 5]), ValueError, r"key.offsets must have shape \[3\]"),
        (keys([0, 9, 5]), ValueError, "row 1 a negative length"),
        (keys([0, 2, 6]), ValueError, "the last offset must be 5"),
        (keys([0, 2, 5], 2) | {"return_weights": True}, ValueError, "above max_length 2"),
        ({"query": Ragged(TOKENS, [0, -(2**62), 5])}, ValueError, r"query.offsets\[1\]"),
        ({"query": Ragged(TOKENS, [0, 2**62, 5])}, ValueError, r"query.offsets\[2\]"),
    ],
)
def test_bad_input(host_backend, change, error, message):
    with pytest.raises(error, match=message):
        masked_attention(**GOOD | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grad_context": torch.zeros(2, 6, 4)}, "grad_context must have shape"),
        ({"grad_weights": torch.zeros(2, 6, 3)}, "grad_weights must have shape"),
        ({"needs": [True]}, "needs must have an entry"),
        ({"lengths": torch.tensor([1, 9])}, r"lengths\[1\] is 9"),
    ],
)
def test_backward_op_checks_its_arguments(host_backend, change, message):
    absent = ["grad_weights", "query_offsets", "key_offsets", "lengths", "padding_mask"]
    good = {"grad_context": torch.zeros(2, 6, 5), "needs": [True] * 3, "scale": 1.0}
    with pytest.raises(ValueError, match=message):
        torch.ops.fastrnn.masked_attention_backward(**GOOD | dict.fromkeys(absent) | good | change)
