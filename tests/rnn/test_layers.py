"""The layers' results: torch's own, and those on the inputs that trip other implementations."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_map

from fastrnn import Ragged
from fastrnn._comparison import tensors_in
from tests.support.modules import each, each_layer, random_state

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:RNN module weights")


def gradients(results, leaves):
    return torch.autograd.grad(sum(y.sin().sum() for y in tensors_in(results)), leaves)


@each_layer
@pytest.mark.parametrize("form", ["dense", "unbatched", "packed", "lengths"])
@pytest.mark.parametrize(
    "options",
    [{"bias": False}, {"num_layers": 2, "bidirectional": True, "batch_first": True}],
    ids=["one", "stack"],
)
def test_equals_torchs_module(kind, kernel_backend, options, form):
    ours, stock = kind.pair(4, 6, device=kernel_backend.device, **options)
    batch, lengths = () if form == "unbatched" else (4,), [3, 4, 1, 2]
    x = torch.randn(4, *batch, 4, device=kernel_backend.device, requires_grad=True)
    hx = random_state(stock, *batch)

    def run(module):
        if form in ("dense", "unbatched"):
            return module(x, hx)
        if form == "lengths" and module is ours:
            return module(x, hx, lengths=lengths)
        out, state = module(pack_padded_sequence(x, lengths, stock.batch_first, False), hx)
        return pad_packed_sequence(out, stock.batch_first)[0], state

    actual, expected = run(ours), run(stock)
    assert_close(actual, expected)
    assert_close(
        gradients(actual, [x, *tensors_in(hx), *ours.parameters()]),
        gradients(expected, [x, *tensors_in(hx), *stock.parameters()]),
    )


@each_layer
@pytest.mark.parametrize(("steps", "lengths"), [(4, [4, 0]), (0, None)])
def test_empty_rows_pass_their_state_through(kind, backend, steps, lengths):
    module = kind(3, 5, bidirectional=True, device=backend.device)
    hx = random_state(module, 2)
    out, final = module(torch.randn(steps, 2, 3, device=backend.device), hx, lengths=lengths)
    first, final = tensors_in(hx), tensors_in(final)
    assert out.shape == (steps, 2, 2 * first[0].shape[2])
    assert not out[:, 1].any()
    upstream = [torch.randn_like(tensor) for tensor in final]
    grads = torch.autograd.grad(final, first, upstream)
    for actual, expected in zip((*final, *grads), (*first, *upstream), strict=True):
        assert torch.equal(actual[:, 1], expected[:, 1])


@each("lstm", "gru")
def test_hand_built_packed_sequence(kind):
    ours, stock = kind.pair(3, 5, bidirectional=True)
    packed = PackedSequence(torch.randn(6, 3), torch.tensor([3, 2, 1]))
    assert_close(ours(packed), stock(packed))


@each_layer
def test_output_keeps_its_steps_and_reverse_starts_at_each_end(kind, backend):
    ours, stock = kind.pair(3, 5, bidirectional=True, device=backend.device)
    x = torch.randn(4, 2, 3, device=backend.device)
    out = ours(x, lengths=[3, 2])[0]
    assert out.shape[:2] == (4, 2)
    for row, length in enumerate([3, 2]):
        assert_close(out[:length, row], stock(x[:length, row])[0])
        assert not out[length:, row].any()


@each_layer
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_padding_is_never_read(kind, backend, poison):
    module = kind(3, 5, 2, bidirectional=True, device=backend.device)
    padding = (torch.arange(4)[:, None] >= torch.tensor([3, 0, 2]))[..., None].to(backend.device)
    clean = torch.randn(4, 3, 3, device=backend.device)

    def run(filler):
        x = clean.masked_fill(padding, filler).requires_grad_()
        out = module(x, lengths=[3, 0, 2])[0]
        upstream = torch.ones_like(out).masked_fill(padding, filler)
        return out, *torch.autograd.grad(out, [x, *module.parameters()], upstream)

    results = run(poison)
    assert_close(results, run(0.0), rtol=0, atol=0)
    assert not results[1].masked_select(padding).any()


@each_layer
def test_nan_stays_in_its_sequence(kind, backend):
    module = kind(3, 5, bidirectional=True, device=backend.device)
    x = torch.randn(4, 3, 3, device=backend.device)
    expected = module(x)[0]
    x[1, 1] = torch.nan
    out = module(x)[0]
    assert out[1, 1].isnan().all()
    assert_close(out[:, ::2], expected[:, ::2])


@each("lstm", "gru", "tanh")
def test_saturated_and_tiny_inputs(kind):
    ours, stock = kind.pair(3, 20, bias=False)
    for scale in (1e4, 1e-12):
        x = scale * torch.randn(5, 2, 3)
        assert_close(ours(x)[0], stock(x)[0], rtol=1e-4, atol=1e-6 * min(scale, 1))


@each_layer
def test_reset_equals_two_separate_runs(kind, backend):
    module = kind(3, 5, 2, bidirectional=True, device=backend.device)
    x = torch.randn(4, 2, 3, device=backend.device, requires_grad=True)
    resets = torch.tensor([False, False, True, False])[:, None].expand(4, 2)
    out = module(x, resets=resets)[0]
    assert_close(out, torch.cat([module(x[:2])[0], module(x[2:])[0]]))
    assert not torch.autograd.grad(out[2:].sum(), x, retain_graph=True)[0][:2].any()
    assert not torch.autograd.grad(out[:2].sum(), x)[0][2:].any()


@each_layer
def test_reset_at_the_first_step_discards_the_state(kind, backend):
    module = kind(3, 5, device=backend.device)
    x = torch.randn(3, 2, 3, device=backend.device)
    state = tree_map(lambda state: state * torch.nan, random_state(module, 2))
    resets = torch.tensor([True, False, False])[:, None].expand(3, 2)
    assert_close(module(x, state, resets=resets), module(x))


@each_layer
def test_reverse_only_equals_a_flipped_run(kind, backend):
    forward, backward = kind(3, 5, 2), kind(3, 5, 2, reverse=True)
    backward.load_state_dict(forward.state_dict())
    x = torch.randn(4, 2, 3, device=backend.device)
    out, state = forward.to(backend.device)(x.flip(0))
    assert_close(backward.to(backend.device)(x), (out.flip(0), state))


@each("lstm", "projected", "gru", "tanh")
def test_recurrent_dropout_keeps_one_mask_for_a_sequence(kind, backend):
    if "proj_size" in kind.options:
        kind = kind._replace(options={"proj_size": 12})
    module = kind(3, 16, recurrent_dropout=0.5, device=backend.device)
    x = torch.randn(5, 1, 3, device=backend.device)
    torch.manual_seed(1)
    out = module(x)[0]
    dropped = torch.autograd.grad(out.sum(), module.weight_hh_l0)[0].eq(0).all(0)
    assert 0 < dropped.sum() < len(dropped)
    w_ih, w_hh, *others = module.all_weights[0]
    assert_close(out, kind.function(x, [[w_ih, w_hh * 2 * ~dropped, *others]])[0])
    assert_close(module.eval()(x), kind.function(x, module.all_weights))


@each("projected", "gru", "relu")
def test_dropout_is_between_layers_and_follows_the_seed(kind):
    module = kind(3, 8, 2, dropout=0.5)
    x = torch.randn(4, 2, 3)
    torch.manual_seed(1)
    out = module(x)[0]
    torch.manual_seed(1)
    between = nn.functional.dropout(kind.function(x, module.all_weights[:1])[0], 0.5)
    assert torch.equal(out, kind.function(between, module.all_weights[1:])[0])
    assert torch.equal(module.eval()(x)[0], kind.function(x, module.all_weights)[0])


@each("lstm", "gru")
def test_nested_input_runs_its_innermost_rows(kind):
    module = kind(3, 5)
    rows = [[torch.randn(2, 3), torch.randn(1, 3)], [], [torch.randn(4, 3)]]
    out = module(Ragged.from_list(rows))[0]
    assert_close(out.to_list(), [[module(row)[0] for row in group] for group in rows])


@each_layer
def test_output_may_be_changed_in_place(kind, kernel_backend):
    module = kind(3, 5, device=kernel_backend.device)
    x = torch.randn(4, 2, 3, device=kernel_backend.device, requires_grad=True)
    expected = torch.autograd.grad(module(x)[0].relu().sum(), x)
    assert_close(torch.autograd.grad(module(x)[0].relu_().sum(), x), expected)
