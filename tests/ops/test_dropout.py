"""The models' dropout."""

import pytest
import torch

from fastrnn.ops._dropout import Dropout


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rate", [0.0, 0.1, 0.5, 1.0])
def test_entries_are_dropped_independently_and_the_rest_scaled(rate, dtype):
    x = torch.ones(50_001, 7, dtype=dtype, requires_grad=True)
    out = Dropout(rate)(x)
    kept = out != 0
    torch.testing.assert_close(out, (kept / (1 - rate)).nan_to_num(0).to(dtype))
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)
    assert kept.float().mean(0).tolist() == pytest.approx([1 - rate] * 7, abs=0.01)
    neighbours = (kept[:, 1:] & kept[:, :-1]).float().mean()
    assert neighbours.item() == pytest.approx((1 - rate) ** 2, abs=0.01)


def test_the_seed_decides_the_draws_and_evaluation_has_none():
    x, module = torch.ones(100), Dropout(0.5)
    first, second = module(x), module(x)
    torch.manual_seed(0)
    assert torch.equal(module(x), first) and not torch.equal(first, second)
    assert torch.equal(module.eval()(x), x)
    assert module.train()(torch.ones(0, 3)).shape == (0, 3)
