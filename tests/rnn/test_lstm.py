"""The LSTM's results: golden values, nn.LSTM's results, and the inputs that trip other LSTMs."""

import os
import random
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import fastrnn
from fastrnn import LSTM, Ragged
from fastrnn._comparison import verify
from tests.support.cases.lstm import lstm_case, make_weights
from tests.support.golden import assert_golden, golden_cases


def pair(*args, device="cpu", **kwargs):
    stock = nn.LSTM(*args, device=device, **kwargs)
    ours = LSTM(*args, device=device, **kwargs)
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def gradients(results, leaves):
    out, (h, c) = results
    return torch.autograd.grad(out.sin().sum() + h.cos().sum() + c.sin().sum(), leaves)


@golden_cases("lstmemory")
def test_golden(backend, case):
    names = ("x", "weight", "bias", "peepholes")
    leaves = [torch.tensor(case[n], device=backend.device, requires_grad=True) for n in names]
    x, weight, bias, peepholes = leaves
    # The input is already projected, and the gates lie in the order g, i, f, o.
    order = torch.arange(len(bias), device=backend.device).view(4, -1)[[1, 2, 0, 3]].flatten()
    weights = [[None, weight.t()[order]]]
    rows = Ragged((x + bias)[:, order], case["row_offsets"])
    out = fastrnn.lstm(rows, weights, reverse=case["reverse"], peepholes=[peepholes])[0].values
    assert_golden(out, case["out"])
    upstream = torch.tensor(case["grad_out"], device=backend.device)
    for name, grad in zip(names, torch.autograd.grad(out, leaves, upstream), strict=True):
        assert_golden(grad, case[f"grad_{name}"])


def test_preprojected_input_has_the_gates_width_and_no_bias():
    w_hh, bias = torch.randn(8, 2), torch.randn(8)
    with pytest.raises(ValueError, match=r"input must have shape \[3, 1, 16\], got \[3, 1, 8\]"):
        fastrnn.lstm(torch.randn(3, 1, 8), [[None, w_hh]] * 2, bidirectional=True)
    with pytest.raises(ValueError, match="takes weight_hh alone"):
        fastrnn.lstm(torch.randn(3, 1, 8), [[None, w_hh, bias, bias]])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("form", ["dense", "unbatched", "packed", "lengths"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_layers": 2, "bidirectional": True, "batch_first": True},
        {"bias": False, "num_layers": 2},
        {"proj_size": 3, "num_layers": 2, "bidirectional": True},
        {"proj_size": 2, "bias": False, "batch_first": True},
    ],
    ids=str,
)
def test_equals_nn_lstm(kernel_backend, options, form):
    ours, stock = pair(4, 6, device=kernel_backend.device, **options)
    count, lengths = len(stock.all_weights), [3, 4, 1, 2]
    batch = () if form == "unbatched" else (4,)
    x, h0, c0 = leaves = [
        torch.randn(shape, device=kernel_backend.device, requires_grad=True)
        for shape in [(4, *batch, 4), (count, *batch, stock.proj_size or 6), (count, *batch, 6)]
    ]

    def run(module):
        if form in ("dense", "unbatched"):
            return module(x, (h0, c0))
        if form == "lengths" and module is ours:
            return module(x, (h0, c0), lengths=lengths)
        out, state = module(pack_padded_sequence(x, lengths, stock.batch_first, False), (h0, c0))
        return pad_packed_sequence(out, stock.batch_first)[0], state

    actual, expected = run(ours), run(stock)
    assert_close(actual, expected)
    assert_close(
        gradients(actual, [*leaves, *ours.parameters()]),
        gradients(expected, [*leaves, *stock.parameters()]),
    )


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_projection_with_the_other_options():
    ours, stock = pair(3, 6, proj_size=2, bidirectional=True)
    x, state = torch.randn(4, 2, 3), (torch.randn(2, 2, 2), torch.randn(2, 2, 6))
    out, final, cells = ours(x, state, lengths=[4, 0], return_cells=True)
    expected, (h, c) = stock(x[:, 0], (state[0][:, 0], state[1][:, 0]))
    assert_close((out[:, 0], final[0][:, 0], cells[-1, 0, :6]), (expected, h, c[0]))
    assert_close([tensor[:, 1] for tensor in final], [tensor[:, 1] for tensor in state])
    resets = torch.tensor([False, False, True, False])[:, None].expand(4, 2)
    assert_close(ours(x, resets=resets)[0], torch.cat([stock(x[:2])[0], stock(x[2:])[0]]))
    ours.recurrent_dropout = 1.0
    stock.weight_hh_l0.data.zero_()
    stock.weight_hh_l0_reverse.data.zero_()
    assert_close(ours(x, state), stock(x, state))


def test_hand_built_packed_sequence():
    ours, stock = pair(3, 5, bidirectional=True)
    packed = PackedSequence(torch.randn(6, 3), torch.tensor([3, 2, 1]))
    assert_close(ours(packed), stock(packed))


@pytest.mark.parametrize(("steps", "lengths"), [(4, [4, 0]), (0, None)])
def test_empty_rows_pass_their_state_through(backend, steps, lengths):
    module = LSTM(3, 5, bidirectional=True, device=backend.device)
    state = tuple(torch.randn(2, 2, 5, device=backend.device, requires_grad=True) for _ in "hc")
    out, final = module(torch.randn(steps, 2, 3, device=backend.device), state, lengths=lengths)
    assert out.shape == (steps, 2, 10)
    assert not out[:, 1].any()
    upstream = [torch.randn_like(tensor) for tensor in final]
    grads = torch.autograd.grad(final, state, upstream)
    for actual, expected in zip((*final, *grads), (*state, *upstream), strict=True):
        assert torch.equal(actual[:, 1], expected[:, 1])


def test_output_keeps_its_steps_and_reverse_starts_at_each_end(backend):
    ours, stock = pair(3, 5, bidirectional=True, device=backend.device)
    x = torch.randn(4, 2, 3, device=backend.device)
    out = ours(x, lengths=[3, 2])[0]
    assert out.shape == (4, 2, 10)
    for row, length in enumerate([3, 2]):
        assert_close(out[:length, row], stock(x[:length, row])[0])
        assert not out[length:, row].any()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_padding_is_never_read(backend, poison):
    module = LSTM(3, 5, 2, bidirectional=True, device=backend.device)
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


def test_nan_stays_in_its_sequence(backend):
    module = LSTM(3, 5, bidirectional=True, device=backend.device)
    x = torch.randn(4, 3, 3, device=backend.device)
    expected = module(x)[0]
    x[1, 1] = torch.nan
    out = module(x)[0]
    assert out[1, 1].isnan().all()
    assert_close(out[:, ::2], expected[:, ::2])


def test_saturated_and_tiny_inputs():
    ours, stock = pair(3, 20, bias=False)
    for scale in (1e4, 1e-12):
        x = scale * torch.randn(5, 2, 3)
        assert_close(ours(x)[0], stock(x)[0], rtol=1e-4, atol=1e-6 * min(scale, 1))


def test_reset_equals_two_separate_runs(backend):
    module = LSTM(3, 5, 2, bidirectional=True, device=backend.device)
    x = torch.randn(4, 2, 3, device=backend.device, requires_grad=True)
    resets = torch.tensor([False, False, True, False])[:, None].expand(4, 2)
    out = module(x, resets=resets)[0]
    assert_close(out, torch.cat([module(x[:2])[0], module(x[2:])[0]]))
    assert not torch.autograd.grad(out[2:].sum(), x, retain_graph=True)[0][:2].any()
    assert not torch.autograd.grad(out[:2].sum(), x)[0][2:].any()


def test_reset_at_the_first_step_discards_the_state(backend):
    module = LSTM(3, 5, device=backend.device)
    x = torch.randn(3, 2, 3, device=backend.device)
    state = tuple(torch.full((2, 1, 2, 5), torch.nan, device=backend.device))
    resets = torch.tensor([True, False, False])[:, None].expand(3, 2)
    assert_close(module(x, state, resets=resets), module(x))


def test_reverse_only_equals_a_flipped_run(backend):
    forward, backward = LSTM(3, 5, 2), LSTM(3, 5, 2, reverse=True)
    backward.load_state_dict(forward.state_dict())
    x = torch.randn(4, 2, 3, device=backend.device)
    out, state = forward.to(backend.device)(x.flip(0))
    assert_close(backward.to(backend.device)(x), (out.flip(0), state))


def test_cells_are_each_steps_cell_state(backend):
    ours, stock = pair(3, 5, 2, device=backend.device)
    x = torch.randn(3, 2, 3, device=backend.device)
    expected = torch.stack([stock(x[: step + 1])[1][1][-1] for step in range(3)])
    assert_close(ours(x, return_cells=True)[2], expected)


def test_recurrent_dropout_keeps_one_mask_for_a_sequence(backend):
    module = LSTM(3, 16, recurrent_dropout=0.5, device=backend.device)
    x = torch.randn(5, 1, 3, device=backend.device)
    torch.manual_seed(1)
    out = module(x)[0]
    dropped = torch.autograd.grad(out.sum(), module.weight_hh_l0)[0].eq(0).all(0)
    assert 0 < dropped.sum() < 16
    w_ih, w_hh, *biases = module.all_weights[0]
    assert_close(out, fastrnn.lstm(x, [[w_ih, w_hh * 2 * ~dropped, *biases]])[0])
    assert_close(module.eval()(x), fastrnn.lstm(x, module.all_weights))


def test_dropout_is_between_layers_and_follows_the_seed():
    module = LSTM(3, 8, 2, dropout=0.5)
    x = torch.randn(4, 2, 3)
    torch.manual_seed(1)
    out = module(x)[0]
    torch.manual_seed(1)
    between = nn.functional.dropout(fastrnn.lstm(x, module.all_weights[:1])[0], 0.5)
    assert torch.equal(out, fastrnn.lstm(between, module.all_weights[1:])[0])
    assert torch.equal(module.eval()(x)[0], fastrnn.lstm(x, module.all_weights)[0])


def test_nested_input_runs_its_innermost_rows():
    module = LSTM(3, 5)
    rows = [[torch.randn(2, 3), torch.randn(1, 3)], [], [torch.randn(4, 3)]]
    out = module(Ragged.from_list(rows))[0]
    assert_close(out.to_list(), [[module(row)[0] for row in group] for group in rows])


def test_output_may_be_changed_in_place(kernel_backend):
    module = LSTM(3, 5, device=kernel_backend.device)
    x = torch.randn(4, 2, 3, device=kernel_backend.device, requires_grad=True)
    expected = torch.autograd.grad(module(x)[0].relu().sum(), x)
    assert_close(torch.autograd.grad(module(x)[0].relu_().sum(), x), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("seed", range(40))
def test_random_layers_on_any_thread_count(seed, dtype, threads):
    draw = random.Random(seed)
    form = draw.choice(["dense", "lengths", "packed", "ragged"])
    batch, longest = draw.choice([(1, 500), (3, 150), (20, 30), (160, 5), (2, 3), (9, 1)])
    shortest = {"dense": longest, "packed": 1}.get(form, 0)
    options = ("bias", "state", "resets", "peepholes", "return_cells", "batch_first")
    case = lstm_case(
        "random",
        draw.choice([1, 7, 33, 130]),
        draw.choice([1, 12, 50, 130, 270]),
        [draw.randint(shortest, longest) for _ in range(batch)],
        form,
        directions=draw.choice([1, 2]),
        **{name: draw.random() < 0.5 for name in options},
    )
    threads(draw.choice([1, 2, 3, 4, 7]))
    verify(case.function, case.args(), dtype, "cpu")


@pytest.mark.parametrize(("batch", "steps"), [(1, 1), (3, 2), (5, 1), (7, 3), (37, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_products_of_odd_depth_and_several_layers(batch, steps, dtype):
    case = lstm_case("deep", 1031, 261, [steps] * batch, "dense", state=True)
    verify(case.function, case.args(), dtype, "cpu")


def test_when_openmp_grants_fewer_threads_than_torch_asks():
    code = (
        "import torch; from tests.support.cases import all_cases; "
        "torch.set_num_threads(4); case = all_cases()['lstm-many-short']; args = case.args(); "
        "found = case.function(*args)[0].values; torch.set_num_threads(1); "
        "torch.testing.assert_close(found, case.function(*args)[0].values)"
    )
    environment = os.environ | {"OMP_THREAD_LIMIT": "3"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True, timeout=120)


BAD_INPUT = {
    r"lengths\[0\] is 6, outside 0 to 4": lambda m, x: m(x, lengths=[6, 2]),
    r"lengths\[1\] is -1": lambda m, x: m(x, lengths=[4, -1]),
    r"lengths\[0\] is 9223372036854775807": lambda m, x: m(x, lengths=[2**63 - 1, 2]),
    "lengths must hold integers": lambda m, x: m(x, lengths=[3.9, 1.2]),
    r"lengths must have shape \[2\], got \[1\]": lambda m, x: m(x, lengths=[4]),
    "lengths is for padded input": lambda m, x: m(Ragged(x[0], [0, 2]), lengths=[2]),
    r"input must have shape \[4, 2, 3\], got \[4, 2, 2\]": lambda m, x: m(x[..., :2]),
    "input must have 2 or 3 axes": lambda m, x: m(x[None]),
    "input must be a tensor, got list": lambda m, x: m([x]),
    "input must have a floating-point dtype": lambda m, x: m(x.long()),
    "input is torch.float64 on cpu, but the weights": lambda m, x: m(x.double()),
    "hx must be a pair": lambda m, x: m(x, torch.zeros(1, 2, 5)),
    r"h_0 must have shape \[1, 2, \*\]": lambda m, x: m(x, tuple(torch.zeros(2, 1, 3, 5))),
    r"c_0 must have shape \[1, 2, 5\]": lambda m, x: m(x, (torch.zeros(1, 2, 5), x[:1])),
    "resets must have dtype torch.bool": lambda m, x: m(x, resets=torch.zeros(4, 2)),
    r"resets must have shape \[4, 2\]": lambda m, x: m(x, resets=torch.zeros(2, 4).bool()),
    r"offsets\[0\] is -1": lambda m, x: m(Ragged(x[:, 0], [-1, 4])),
    r"offsets\[2\] is 1, below the 3": lambda m, x: m(Ragged(x[:, 0], [0, 3, 1, 4])),
    r"offsets\[2\] is 9, but the last": lambda m, x: m(Ragged(x[:, 0], [0, 2, 9])),
    "row 1 length 3, above max_length 2": lambda m, x: m(Ragged(x[:, 0], [0, 1, 4], 2)),
    r"batch_sizes\[1\] is 3": lambda m, x: m(PackedSequence(x[:, 0], torch.tensor([1, 3]))),
    "batch_sizes sum to 5": lambda m, x: m(PackedSequence(x[:, 0], torch.tensor([3, 2]))),
    "weights must have 2 entries": lambda m, x: fastrnn.lstm(x, m.all_weights, bidirectional=True),
    "weights must be equal lists": lambda m, x: fastrnn.lstm(x, m.all_weights[0]),
    r"weight_hh must have shape \[20, 5\]": lambda m, x: fastrnn.lstm(
        x, [[m.weight_ih_l0, make_weights(3, 6)[0][1]]]
    ),
    "recurrent_dropout must be from 0 to 1": lambda m, x: LSTM(3, 5, recurrent_dropout=2),
    "recurrent_dropout must be a number, got bool": lambda m, x: LSTM(3, 5, recurrent_dropout=True),
    "reverse must be True or False, got 'no'": lambda m, x: LSTM(3, 5, reverse="no"),
    "peepholes must be a list of tensors, got bool": lambda m, x: fastrnn.lstm(
        x, m.all_weights, peepholes=True
    ),
    "weight_ih is empty": lambda m, x: fastrnn.lstm(
        x.new_ones(4, 2, 20), [[x.new_ones(20, 0), m.weight_hh_l0]]
    ),
    "only weight_ih may be None": lambda m, x: fastrnn.lstm(
        x, [[m.weight_ih_l0, m.weight_hh_l0, None, None]]
    ),
    "reverse=True is for one": lambda m, x: LSTM(3, 5, bidirectional=True, reverse=True),
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_names_its_cause(host_backend, message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD_INPUT[message](LSTM(3, 5), torch.randn(4, 2, 3))


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_names_its_cause_on_the_way_to_torchs_op(monkeypatch, message):
    monkeypatch.setattr(fastrnn._backend, "has_kernels", lambda *args: False)
    with pytest.raises((ValueError, TypeError), match=message):
        BAD_INPUT[message](LSTM(3, 5), torch.randn(4, 2, 3))
