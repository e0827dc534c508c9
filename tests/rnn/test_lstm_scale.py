"""The LSTM on long and huge inputs, and what a call costs the host."""

import os

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from fastrnn import LSTM, Ragged, masked_attention
from tests.support.backends import DEVICE, HAS_GPU

huge = pytest.mark.skipif(
    not os.environ.get("FASTRNN_TEST_HUGE"), reason="needs 16 GB; set FASTRNN_TEST_HUGE=1"
)


def test_65536_steps():
    ours, stock = LSTM(2, 4, bidirectional=True), torch.nn.LSTM(2, 4, bidirectional=True)
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(65_536, 1, 2, requires_grad=True)
    actual, expected = ours.to(DEVICE)(x.to(DEVICE))[0].cpu(), stock(x)[0]
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(out.sin().sum(), x) for out in (actual, expected)))


class Counter(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls += 1
        return op(*args, **(kwargs or {}))


def test_packed_training_takes_as_many_ops_at_any_length():
    """nn.LSTM takes some for each step, each touching all the tokens, which is quadratic."""
    module, counts = LSTM(3, 4, device=DEVICE), []
    for steps in (250, 1000):
        packed = pack_sequence([torch.randn(n, 3, device=DEVICE) for n in (steps, steps // 2)])
        with Counter() as counter:
            torch.autograd.grad(module(packed)[0].data.sum(), list(module.parameters()))
        counts.append(counter.calls)
    assert counts[0] == counts[1]


@pytest.mark.parametrize("form", [list, torch.tensor])
def test_lengths_on_the_host_keep_padding_out_of_the_cache(form):
    out = LSTM(3, 4, device=DEVICE)(torch.randn(9, 2, 3, device=DEVICE), lengths=form([5, 2]))[0]
    assert out.grad_fn.saved_tensors[-1].shape == (1, 7, 5, 4)


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_lengths_on_the_gpu_cause_no_wait():
    module, x = LSTM(3, 4, batch_first=True, device=DEVICE), torch.randn(2, 5, 3, device=DEVICE)
    lengths = torch.tensor([5, 2], device=DEVICE)
    rows = Ragged.from_padded(x, lengths)

    def step():
        states = module(x, lengths=lengths)[0]
        pooled = masked_attention(module(rows)[1][0][0], states, states, lengths=lengths)
        return torch.autograd.grad(pooled.sum(), module.weight_hh_l0)

    expected = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(actual, expected)


@huge
def test_an_output_past_2_to_the_31_elements():
    module, x = LSTM(1, 32, device=DEVICE), torch.randn(33_000, 2048, 1, device=DEVICE)
    with torch.no_grad():
        out = module(x)[0]
        assert out.numel() > 2**31
        assert_close(out[:, -3:], module(x[:, -3:])[0])


@huge
def test_a_cache_past_2_to_the_31_elements():
    module = LSTM(1, 32, bidirectional=True, device=DEVICE)
    x = torch.randn(3400, 2048, 1, device=DEVICE, requires_grad=True)
    assert x.numel() * 2 * 5 * 32 > 2**31
    whole, alone = (torch.autograd.grad(module(part)[0].sum(), x)[0] for part in (x, x[:, -3:]))
    assert_close(whole[:, -3:], alone[:, -3:])
