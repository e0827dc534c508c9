import pytest
import torch
from torch import inf, nan
from torch.testing import assert_close

from fastrnn import Ragged, masked_softmax
from fastrnn._backend import KERNEL_DTYPES
from fastrnn._comparison import verify
from tests.support.golden import assert_golden, golden_cases


def weights_and_gradient(scores, upstream, **padding):
    scores = scores.clone().requires_grad_()
    weights = masked_softmax(scores, **padding)
    return weights.detach(), torch.autograd.grad(weights, scores, upstream)[0]


@golden_cases("softmax_pool")
def test_golden(backend, case):
    scores, x, upstream = (
        torch.tensor(case[name], device=backend.device) for name in ("scores", "x", "grad_out")
    )
    weights = masked_softmax(Ragged(scores.requires_grad_(), case["row_offsets"]))
    terms = weights.with_values(weights.values[:, None] * x.requires_grad_())
    pooled = terms.to_padded().sum(1)
    pooled.backward(upstream)
    assert_golden(weights.values, case["weights"])
    assert_golden(pooled, case["out"])
    assert_golden(scores.grad, case["grad_scores"])
    assert_golden(x.grad, case["grad_x"])


@pytest.mark.parametrize("mask_shape", [(1, 1, 1, 7), (3, 1, 1, 7), (1, 2, 4, 7), (3, 2, 4, 7)])
def test_agrees_with_torch_softmax(backend, mask_shape):
    scores, mask = torch.randn(3, 2, 4, 7), torch.rand(mask_shape) < 0.5
    mask[..., 3] = False
    filled = scores.masked_fill(mask, -inf)
    weights = masked_softmax(scores.to(backend.device), padding_mask=mask)
    assert_close(weights.cpu(), filled.softmax(-1))


@pytest.mark.parametrize(
    ("score", "padding"),
    [(0.0, {"lengths": [0]}), (0.0, {"padding_mask": torch.ones(1, 3).bool()}), (-inf, {})],
)
def test_row_with_nothing_valid_gives_zeros(backend, score, padding):
    scores = torch.full((1, 3), score, device=backend.device)
    for result in weights_and_gradient(scores, torch.randn_like(scores), **padding):
        assert result.tolist() == [[0, 0, 0]]


@pytest.mark.parametrize("poison", [nan, inf, -inf])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_padding_never_leaks(backend, dtype, poison):
    scores, upstream = torch.randn(2, 4, 37).to(backend.device, dtype)
    padding = {"lengths": torch.tensor([37, 0, 17, 5]), "padding_mask": torch.rand(4, 37) < 0.3}
    absent = padding["padding_mask"] | (torch.arange(37) >= padding["lengths"][:, None])
    absent = absent.to(backend.device)
    clean = weights_and_gradient(scores, upstream, **padding)
    dirty = (x.masked_fill(absent, poison) for x in (scores, upstream))
    assert_close(weights_and_gradient(*dirty, **padding), clean, rtol=0, atol=0)
    assert not any(result[absent].any() for result in clean)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("poison", [nan, inf])
def test_real_nan_stays_in_its_row(backend, poison):
    scores = torch.randn(3, 5, device=backend.device)
    scores[1, 1] = poison
    for result in weights_and_gradient(scores, torch.randn_like(scores), lengths=[5, 3, 4]):
        assert result[1, :3].isnan().all()
        assert not result[1, 3:].any()
        assert result[::2].isfinite().all()


def test_extreme_scores(backend):
    scores = torch.tensor([[3e38, 3e38, 0], [-3e38, -inf, -3e38], [-1e4, 0, -1e4]])
    weights = masked_softmax(scores.to(backend.device))
    assert weights.tolist() == [[0.5, 0.5, 0], [0.5, 0, 0.5], [0, 1, 0]]


@pytest.mark.parametrize("dtype", [*KERNEL_DTYPES, torch.float64])
def test_keeps_form_and_dtype(backend, dtype):
    scores = torch.randn(5, 1).to(backend.device, dtype)
    nested = Ragged.from_lengths(Ragged.from_lengths(scores, [2, 3]), [0, 2])
    weights = masked_softmax(nested)
    assert (weights.dtype, weights.values.values.shape) == (dtype, (5, 1))
    assert (weights.lengths.tolist(), weights.values.lengths.tolist()) == ([0, 2], [2, 3])


@pytest.mark.parametrize("trial", range(20))
def test_random_shapes_and_padding(kernel_backend, trial):
    torch.manual_seed(trial)
    shape = [*torch.randint(1, 5, (trial % 3 + 1,)).tolist(), int(torch.randint(1, 90, ()))]
    lengths = torch.randint(shape[-1] + 1, shape[: int(torch.randint(1, len(shape), ()))])
    mask = torch.rand([size if torch.rand(()) < 0.6 else 1 for size in shape]) < 0.3
    verify(
        lambda scores: masked_softmax(scores, lengths=lengths, padding_mask=mask),
        (torch.randn(shape),),
        torch.float32,
        kernel_backend.device,
    )


SCORES = torch.zeros(2, 3, 4)


@pytest.mark.parametrize(
    ("scores", "padding", "error", "message"),
    [
        ([1.0], {}, TypeError, "scores must be a tensor"),
        (SCORES.long(), {}, TypeError, "scores must have a floating-point dtype"),
        (torch.tensor(1.0), {}, ValueError, "scores must have shape"),
        (SCORES, {"lengths": [5, 2]}, ValueError, r"lengths\[0\] is 5, outside 0 to 4"),
        (SCORES, {"lengths": [[1, 1, 1], [1, -1, 1]]}, ValueError, r"lengths\[1, 1\] is -1"),
        (SCORES, {"lengths": [3.9, 1.2]}, TypeError, "lengths must hold integers"),
        (SCORES, {"lengths": [1]}, ValueError, r"lengths must have shape \[2\]"),
        (SCORES, {"padding_mask": torch.zeros(2, 1, 4)}, TypeError, "padding_mask must have dtype"),
        (SCORES, {"padding_mask": [[True]]}, TypeError, "padding_mask must be a tensor"),
        (SCORES, {"padding_mask": torch.zeros(3, 1, 4).bool()}, ValueError, "must broadcast"),
        (SCORES, {"padding_mask": torch.zeros(2, 4).bool()}, ValueError, r"mask\[:, None\]"),
        (SCORES, {"padding_mask": torch.zeros(4).bool()}, ValueError, "as many axes"),
        (SCORES, {"padding_mask": torch.zeros(1, 2, 3, 4).bool()}, ValueError, "as many axes"),
        (Ragged(torch.zeros(3), [0, 3]), {"lengths": [1]}, ValueError, "must be None"),
        (Ragged(torch.zeros(3, 2), [0, 3]), {}, ValueError, "scores.values must have shape"),
        (Ragged(torch.zeros(3), [1, 3]), {}, ValueError, r"scores.offsets\[0\] is 1"),
        (Ragged(torch.zeros(3), [0, 2**62, 3]), {}, ValueError, "row 1 a negative length"),
        (Ragged(torch.zeros(3), [0, 2]), {}, ValueError, "the last offset must be 3"),
        (Ragged(torch.zeros(3), [0]), {}, ValueError, "the last offset must be 3"),
    ],
)
def test_bad_input(host_backend, scores, padding, error, message):
    with pytest.raises(error, match=message):
        masked_softmax(scores, **padding)


def test_backward_op_checks_its_arguments(host_backend):
    backward = torch.ops.fastrnn.masked_softmax_backward
    with pytest.raises(ValueError, match="grad must have shape"):
        backward(SCORES, SCORES[:1], None, None)
    with pytest.raises(ValueError, match=r"lengths\[1\] is 9"):
        backward(SCORES, SCORES, None, torch.tensor([1, 9]))
