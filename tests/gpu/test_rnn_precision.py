"""The recurrent kernels multiply in float16. Its rounding and its range must not show."""

import pytest
import torch

import fastrnn
from fastrnn._comparison import placed, relative_error
from fastrnn.ops.rnn.layer import run_layer
from fastrnn.reference import cells
from fastrnn.reference.rnn import Layer
from tests.support.gpu import CELLS, PRECISIONS, VARIANTS, assert_within, errors, expected_of
from tests.support.layers import FUNCTIONS, layer_case, make_state, make_weights

pytestmark = pytest.mark.parametrize("variant", VARIANTS)
each_cell = pytest.mark.parametrize("cell", CELLS)
wide_precisions = pytest.mark.parametrize("precision", ["strict", "tf32", "bfloat16"])


@each_cell
@pytest.mark.parametrize("precision", PRECISIONS)
def test_error_bounds(gpu, force, variant, precision, cell):
    dtype, bound = force(variant, precision)
    case = layer_case(cell, "", 24, 48, [40, 23, 40], "ragged", directions=1)
    assert_within(bound, case.function, case.args(), dtype, gpu.device)


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, factor):
        ctx.factor = factor
        return tensor.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.as_tensor(ctx.factor).to(grad), None


@each_cell
@wide_precisions
def test_tiny_and_huge_gradients_keep_their_accuracy(gpu, force, variant, precision, cell):
    dtype, bound = force(variant, precision)

    def function(tiny, huge, weights):
        x = torch.stack([tiny, huge], dim=1)  # Neighbours in a tile, each judged on its own.
        return ScaleGradient.apply(FUNCTIONS[cell](x, weights)[0], [[1e-12], [1e12]])

    args = (*torch.randn(2, 6, 5), make_weights(5, 40, cell=cell))
    assert_within(bound, function, args, dtype, gpu.device)


@each_cell
@wide_precisions
def test_operands_beyond_float16s_range(gpu, force, variant, precision, cell):
    dtype, bound = force(variant, precision)

    def function(x, weights, hx):
        return FUNCTIONS[cell](x, weights, hx)[0]

    # The matmul stays near one, so that saturated gates cannot hide an error.
    for factor, steps in ((1e-12, 3), (1e12, 1)):
        weights, (h0, c0) = make_weights(5, 40, cell=cell), torch.randn(2, 1, 3, 40)
        weights[0][1] *= factor
        hx = (h0 / factor, c0) if cell == "lstm" else h0 / factor
        assert_within(bound, function, (torch.randn(steps, 3, 5), weights, hx), dtype, gpu.device)


@pytest.mark.parametrize("largest", [1.999, 2, 3.999, 4, 6e4])
def test_a_gru_carries_its_first_state_on(gpu, force, variant, largest):
    """Beside a small one in its tile, and through an update gate that lets go slowly."""
    dtype, bound = force(variant, "strict")

    def function(x, weights, large, small):
        return fastrnn.gru(x, weights, torch.stack([large, small], 1))[0].unbind(1)

    weights, (large, small) = make_weights(2, 9, cell="gru"), 2 * torch.rand(2, 1, 9) - 1
    weights[0][1] /= largest
    weights[0][2][9:18] += 4
    args = (torch.randn(4, 2, 2), weights, large / large.abs().max() * largest, small)
    assert_within(bound, function, args, dtype, gpu.device)


@pytest.mark.parametrize(("precision", "first"), [("strict", 1e6), ("tf32", 1e8)])
def test_a_gru_may_forget_a_large_first_state(gpu, force, variant, precision, first):
    """The small h that follows keeps the first one's scale. docs/gpu.md states these limits."""
    dtype, bound = force(variant, precision)
    x, weights = torch.randn(5, 2, 3), make_weights(3, 20, cell="gru")
    weights[0][1][20:40] = -weights[0][1][20:40].abs() / 4  # The update gate shuts at once.
    args = (x, weights, torch.full((1, 2, 20), first))
    assert fastrnn.gru(*placed(args, dtype, gpu.device))[0].abs().max() <= 1
    assert errors(fastrnn.gru, args, dtype, gpu.device)["result 0"] < bound


@pytest.mark.parametrize("first", [1e30, torch.inf])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_reset_ends_the_range_of_a_grus_first_state(gpu, force, variant, reverse, first):
    dtype, bound = force(variant, "strict")
    steps, at = 40, torch.tensor([1, 2, 3, 35, 0][: 4 if reverse else 5])
    resets = torch.arange(steps)[:, None] == (steps - at if reverse else at)
    after = torch.arange(steps)[:, None] >= at
    after = after.flip(0) if reverse else after

    def function(x, weights, h0, resets):
        return fastrnn.gru(x, weights, h0, resets=resets, reverse=reverse)[0]

    x, weights = torch.randn(steps, len(at), 2), make_weights(2, 9, cell="gru")
    args = placed((x, weights, torch.full((1, len(at), 9), first), resets), dtype, gpu.device)
    expected = expected_of(function, args, dtype)["result 0"]
    assert relative_error(function(*args).cpu()[after], expected[after]) < bound


@each_cell
def test_a_huge_state_mask_does_not_overflow(gpu, force, variant, cell):
    dtype, bound = force(variant, "strict")

    def function(x, h0, weights, keep):
        mask = 1e9 * keep.to(x.dtype)
        tensors = (x, h0, None, None, weights, None, None, None, None, mask)
        layer = Layer(*tensors, 2, 4, False, cached_tokens=8)
        return run_layer(cells.CELLS[cell.upper()], layer)[0]

    (weights,) = make_weights(3, 20, cell=cell)
    weights[1] *= 1e-9
    args = (torch.randn(4, 2, 3), 3 * torch.randn(1, 2, 20), weights, torch.rand(1, 2, 20) < 0.5)
    assert_within(bound, function, args, dtype, gpu.device)


@each_cell
def test_nan_ends_at_a_reset_and_infinite_input_saturates(gpu, force, variant, cell):
    dtype, bound = force(variant, "tf32")
    x, resets = torch.randn(4, 3, 2), torch.zeros(4, 3, dtype=torch.bool)
    x[0, 1], resets[2, 1], x[1, 2, 0] = torch.nan, True, torch.inf
    weights, hx = make_weights(2, 11, cell=cell), make_state(cell, (1, 3), 11)
    *args, resets = placed((x, weights, hx, resets), dtype, gpu.device)
    with torch.no_grad():
        actual = FUNCTIONS[cell](*args, resets=resets)[0]
        with fastrnn.backend("reference"):
            expected = FUNCTIONS[cell](*args, resets=resets)[0]
    assert actual.isnan().any(2).nonzero().tolist() == [[0, 1], [1, 1]]
    assert relative_error(actual, expected) < bound
