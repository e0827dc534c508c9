"""int8 against the float32 module, on the inputs and weights that ruin simpler schemes."""

import pytest
import torch
from torch import nn

import fastrnn
from fastrnn.reference.formats import STORAGE, pack, packed_shape, round_rows, unpack


def error(module, x, **options):
    """The mean error of the frozen module's output, over the output's mean size."""
    with torch.no_grad():
        expected = module(x)[0]
    found = fastrnn.freeze(module, torch.int8)(x, **options)[0]
    return ((found - expected).abs().mean() / expected.abs().mean()).item()


def formats(module):
    frozen = fastrnn.freeze(module, torch.int8)
    return [buffer.dtype for name, buffer in frozen.named_buffers() if name.startswith("packed")]


@pytest.mark.parametrize("format", STORAGE, ids=str)
@pytest.mark.parametrize(("shape", "gates"), [((1, 1), 1), ((51, 7), 3), ((64, 32), 4)])
def test_packing_keeps_a_weight_to_half_a_step(format, shape, gates):
    weight = torch.randn(shape) * torch.logspace(-8, 8, shape[0])[:, None]
    packed = pack(weight, format, gates)
    assert (packed.shape, packed.dtype) == (packed_shape(format, shape, gates), STORAGE[format])
    if format == torch.int8:
        steps = weight.abs().amax(1, keepdim=True) / 127
        assert ((unpack(packed, shape, gates) - weight).abs() <= 0.5001 * steps).all()
    else:
        assert unpack(packed, shape, gates).equal(weight.to(format).float())


def test_a_row_of_wide_range_gets_a_second_term():
    x = torch.randn(3, 256)
    x[1, 0], x[2, 32:] = 500, 0  # Zeros do not widen a range.
    errors = (round_rows(x, torch.int8) - x).abs().amax(1) / x.abs().amax(1)
    assert all(1 / 300 < error <= 1 / 254 for error in errors[::2])
    assert errors[1] <= 1.01 / 254**2


def test_usual_weights_are_held_in_int8_except_for_narrow_input():
    assert formats(nn.LSTM(128, 16, 2, proj_size=8)) == [torch.int8] * 6
    assert formats(nn.GRU(40, 16, 2)) == [torch.int16, torch.int8, torch.int8, torch.int8]


def test_features_whose_sizes_the_weights_undo():
    module, sizes = nn.LSTM(128, 32), torch.ones(128)
    sizes[:8] = 1e4
    module.weight_ih_l0.data /= sizes
    assert formats(module) == [torch.int16, torch.int8]
    assert error(module, torch.randn(20, 4, 128) * sizes) < 0.01


def test_a_loud_feature_that_the_weights_ignore():
    module, x = nn.GRU(128, 32), torch.randn(20, 4, 128)
    module.weight_ih_l0.data[:, 0], x[..., 0] = 0, 1e7
    assert error(module, x) < 0.01


def test_a_loud_feature_that_most_units_ignore():
    module, x = nn.GRU(128, 32), torch.randn(20, 4, 128)
    module.weight_ih_l0.data[1:, 0], x[..., 0] = 0, 200
    module.weight_ih_l0.data[0, 0] = 0.15
    assert formats(module) == [torch.int8] * 2
    assert error(module, x) < 0.01


@pytest.mark.parametrize("name", ["weight_ih_l0", "weight_hh_l0"])
def test_outlying_weights(name):
    module, x = nn.LSTM(128, 32), torch.randn(20, 4, 128)
    # Unit 0 never opens and feature 0 is never set, so only the erased weights would show.
    module.bias_ih_l0.data[96], x[..., 0] = -1e4, 0
    getattr(module, name).data[:, 0] = 100
    assert error(module, x) < 0.01


def test_zero_rows_and_pruned_weights_stay_in_int8():
    module, x = nn.GRU(128, 32), torch.randn(20, 4, 128)
    module.weight_hh_l0.data[::3], x[:, 0] = 0, 0
    module.weight_ih_l0.data *= torch.rand(96, 128) < 0.5
    assert formats(module) == [torch.int8] * 2
    assert error(module, x) < 0.01


def test_errors_do_not_build_up_over_a_long_sequence():
    module = nn.LSTM(128, 16)
    module.bias_hh_l0.data[16:32] = 4  # A long memory.
    x = torch.randn(5000, 1, 128)
    assert error(module, x) < min(3 * error(module, x[:200]), 0.03)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_shows_in_its_own_sequence_alone(value):
    frozen, x = fastrnn.freeze(nn.LSTM(128, 32), torch.int8), torch.randn(4, 3, 128)
    expected = frozen(x)[0]
    x[2, 1, 5], expected[2:, 1] = value, torch.nan
    torch.testing.assert_close(frozen(x)[0], expected, rtol=0, atol=0, equal_nan=True)


def test_a_weight_that_is_nan_shows():
    module = nn.GRU(128, 8)
    module.weight_ih_l0.data[3, 3] = torch.nan
    assert fastrnn.freeze(module, torch.int8)(torch.randn(2, 1, 128))[0][-1].isnan().all()
