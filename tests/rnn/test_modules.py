"""What programs do with a recurrent layer besides calling it."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastrnn
from fastrnn import LSTM, Ragged
from fastrnn._comparison import tensors_in
from tests.support.backends import DEVICE
from tests.support.modules import KINDS, each, each_layer, random_state

X = torch.randn(4, 2, 3, generator=torch.Generator().manual_seed(0))


def parameter_gradients(module, out):
    return torch.autograd.grad(out.sin().sum(), list(module.parameters()))


@each(*KINDS)
def test_same_seed_gives_torchs_parameters_and_attributes(kind):
    modules = []
    for build in (kind, kind.stock):
        torch.manual_seed(1)
        modules.append(build(3, 5) if kind.name.endswith("Cell") else build(3, 5, 2, dropout=0.1))
    ours, stock = modules
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert isinstance(ours, type(stock))
    assert pickle.dumps(type(ours), 0).startswith(f"cfastrnn.modules\n{kind.name}\n".encode())
    assert repr(ours) == repr(stock)
    assert [name for name in dir(stock) if not hasattr(ours, name)] == []
    stock.load_state_dict(ours.state_dict())


@each("lstm", "gru", "tanh")
def test_arguments_have_torchs_positions(kind):
    args = (3, 5, 2, *["relu"] * (kind.name == "RNN"), False, True, 0.5, True)
    ours, stock = kind(*args), kind.stock(*args)
    assert (repr(ours), ours.mode) == (repr(stock), stock.mode)


@each("lstm", "gru", "relu")
def test_a_layer_keeps_its_list_of_weights(kind):
    module = kind(3, 5, 2).to(torch.float64)
    module.weight_hh_l1 = nn.Parameter(module.weight_hh_l0.detach())
    listed = zip(module._flat_weights_names, module._flat_weights, strict=True)
    assert all(weight is getattr(module, name) for name, weight in listed)


def set_the_list(module):
    module._flat_weights = [2 * weight for weight in module._flat_weights]


def edit_the_list(module):
    module._flat_weights[1] = module.weight_hh_l0.flip(0)


def edit_the_parameters(module):
    module._parameters["weight_hh_l0"] = nn.Parameter(module.weight_hh_l0.detach().flip(0))


def edit_both(module):
    edit_the_parameters(module)
    module(X)
    set_the_list(module)


def load_by_assignment(module):
    module.load_state_dict({k: -v for k, v in module.state_dict().items()}, assign=True)


@pytest.mark.parametrize(
    "edit", [set_the_list, edit_the_list, edit_the_parameters, edit_both, load_by_assignment]
)
@each("lstm", "gru")
def test_weights_are_replaced_as_on_torchs_module(kind, edit):
    stock = kind.stock(3, 5, 2)
    ours, before = fastrnn.convert(copy.deepcopy(stock)), stock(X)[0]
    edit(stock)
    edit(ours)
    assert not torch.allclose(stock(X)[0], before)
    torch.compiler.reset()
    assert_close(torch.compile(ours, fullgraph=True, backend="eager")(X), stock(X))
    assert_close(ours(X), stock(X))


@each("lstm", "gru", "relu")
def test_an_edit_through_data_takes_effect(kind, backend):
    module, x = kind(3, 5, device=backend.device), X.to(backend.device)
    before = module(x)[0]
    module.bias_hh_l0.data += 1
    module.weight_hh_l0.data *= 2
    assert not torch.allclose(module(x)[0], before)
    assert torch.equal(module(x)[0], copy.deepcopy(module)(x)[0])


def test_a_weight_replaced_on_each_call_sends_its_gradient_to_its_source():
    found = []
    for kind in (LSTM, nn.LSTM):
        torch.manual_seed(1)
        module = kind(3, 5)
        source = module._parameters.pop("weight_hh_l0")
        for _ in range(2):
            module.weight_hh_l0 = nn.functional.dropout(source, 0.5)
            module(X)[0].sum().backward()
        found.append(source.grad)
    assert_close(*found)


@each_layer
def test_frozen_parameters_and_eval_mode_backward(kind):
    module = kind(3, 5, 2, bidirectional=True)
    expected = parameter_gradients(module, module(X)[0])
    for parameter in list(module.parameters())[::3]:
        parameter.requires_grad_(False)
    module.eval()(X)[0].sin().sum().backward()
    wanted = [None if i % 3 == 0 else grad for i, grad in enumerate(expected)]
    assert_close([parameter.grad for parameter in module.parameters()], wanted)


@each("lstm", "gru", "relu")
def test_copies_are_independent_and_equal(kind):
    module = kind(3, 5, reverse=True, **{"peepholes": True} if kind.name == "LSTM" else {})
    expected = module(X)
    copies = [copy.deepcopy(module), pickle.loads(pickle.dumps(module))]
    module.reset_parameters()
    for duplicate in copies:
        assert_close(duplicate(X), expected, rtol=0, atol=0)


def test_safetensors_round_trip():
    safetensors = pytest.importorskip("safetensors.torch")
    module, other = LSTM(3, 5, 2, device=DEVICE), LSTM(3, 5, 2)
    other.load_state_dict(safetensors.load(safetensors.save(module.state_dict())))
    assert_close(other.state_dict(), module.cpu().state_dict(), rtol=0, atol=0)


@each("lstm", "gru", "relu")
def test_built_on_the_meta_device(kind):
    module = kind(3, 5, 2, device="meta")
    assert module(X.to("meta"), lengths=[4, 1])[0].shape == (4, 2, 5)
    module.to_empty(device="cpu").reset_parameters()
    assert module(X)[0].isfinite().all()


@pytest.mark.parametrize("reentrant", [False, True])
@each("lstm", "gru")
def test_checkpointing_repeats_the_dropout(kind, reentrant):
    module = kind(3, 5, 2, dropout=0.5, recurrent_dropout=0.5, device=DEVICE)
    found = []
    for run in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        module.zero_grad()
        run(lambda x: module(x)[0], X.to(DEVICE, copy=True).requires_grad_()).sum().backward()
        found.append([parameter.grad for parameter in module.parameters()])
    assert_close(*found, rtol=0, atol=0)


@each("lstm", "gru", "relu")
def test_per_sample_gradients(kind):
    module, lengths = kind(3, 5, bidirectional=True), torch.tensor([4, 2])

    def loss(parameters, x, length):
        out = torch.func.functional_call(module, parameters, x, {"lengths": length[None]})[0]
        return out.sin().sum()

    found = torch.vmap(torch.func.grad(loss), (None, 1, 0))(module.state_dict(), X, lengths)
    for row, length in enumerate(lengths):
        expected = parameter_gradients(module, module(X[:length, row])[0])
        assert_close([grad[row] for grad in found.values()], expected)


def test_vectorized_jacobian():
    module, jacobian = LSTM(3, 5), torch.autograd.functional.jacobian
    expected = jacobian(lambda x: module(x)[0], X)
    assert_close(jacobian(lambda x: module(x)[0], X, vectorize=True), expected)
    assert_close(torch.func.jacrev(lambda x: module(x)[0])(X), expected)


@each_layer
def test_autocast_gives_narrow_outputs_and_wide_gradients(kind):
    module = kind(3, 5, 2, device=DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out, state = module(X.to(DEVICE), random_state(module, 2))
        out, state = module(X.to(DEVICE), state)
    assert {y.dtype for y in tensors_in((out, state))} == {torch.bfloat16}
    assert {grad.dtype for grad in parameter_gradients(module, out)} == {torch.float32}


def batch_of(form, lengths):
    x = torch.randn(max(lengths), len(lengths), 3, device=DEVICE)
    if form == "packed":
        return (pack_padded_sequence(x, lengths, enforce_sorted=False),), {}
    if form == "ragged":
        return (Ragged.from_padded(x.transpose(0, 1), lengths),), {}
    return (x,), {"lengths": torch.tensor(lengths)} if form == "lengths" else {}


def assert_same_run(candidate, module, args, kwargs, eager=None):
    def run(function):
        out, state = function(*args, **kwargs)
        out = out.values if isinstance(out, Ragged) else out[0] if isinstance(out, tuple) else out
        return out, state, parameter_gradients(module, out)

    assert_close(run(candidate), run(eager or module))


@pytest.mark.compile
@pytest.mark.parametrize(
    ("name", "form"),
    [("lstm", "lengths"), ("lstm", "ragged"), ("gru", "packed"), ("projected", "dense")],
)
def test_one_compiled_graph_serves_any_batch_and_length(name, form):
    torch.compiler.reset()
    module = KINDS[name](3, 5, 2, bidirectional=True, device=DEVICE)
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    assert_same_run(compiled, module, *batch_of(form, [4, 2, 6, 3, 1, 1, 2]))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_run(compiled, module, *batch_of(form, [9, 8, 2, 7]))


@pytest.mark.compile
@pytest.mark.parametrize(
    ("name", "form"),
    [("lstm", "ragged"), ("projected", "lengths"), ("gru", "lengths"), ("relu", "dense")],
)
def test_export_at_one_size_runs_at_another(name, form):
    module, free = KINDS[name](3, 5, 2, bidirectional=True, device=DEVICE), torch.export.Dim.DYNAMIC
    shapes = {"input": [{0: free}, {0: free}] if form == "ragged" else {0: free, 1: free}}
    if form == "lengths":
        shapes["lengths"] = {0: free}
    program = torch.export.export(module, *batch_of(form, [4, 2]), dynamic_shapes=shapes)
    assert_same_run(program.module(), module, *batch_of(form, [7, 3, 5]))


@pytest.mark.compile
def test_compiles_over_rows_whose_count_depends_on_data():
    torch.compiler.reset()
    module = LSTM(3, 5, bidirectional=True, device=DEVICE)

    def spans(rows, starts):
        return module(fastrnn.seq_slice(rows, starts))

    (rows,), _ = batch_of("ragged", [4, 2])
    args = (rows, torch.tensor([[2, 0], [1, -1]], device=DEVICE))
    assert_same_run(torch.compile(spans, fullgraph=True), module, args, {}, eager=spans)


@pytest.mark.compile
@each("lstm", "gru", "tanh")
def test_only_our_modules_are_let_into_a_graph(kind):
    class Flipped(getattr(nn, kind.name)):
        def forward(self, x):
            return super().forward(x.flip(0))[0]

    torch.compiler.reset()
    model = nn.Sequential(Flipped(3, 5), nn.Tanh())
    expected, compiled = model(X), torch.compile(model, fullgraph=True, backend="aot_eager")
    fastrnn.convert(model)
    assert_close(compiled(X), expected)
    assert not torch._dynamo.config.allow_rnn
    fastrnn.revert(model)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="RNN"):
        compiled(X)


@pytest.mark.compile
def test_one_graph_serves_two_modules_and_follows_a_replaced_weight():
    torch.compiler.reset()
    run = torch.compile(lambda module: module(X), fullgraph=True, backend="eager")
    run(LSTM(3, 5))
    module = LSTM(3, 5)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(run(module), module(X))
    edit_the_parameters(module)
    assert_close(run(module), module(X))


@pytest.mark.compile
def test_compiles_when_dynamo_is_imported_later():
    code = """
import torch, fastrnn
model = torch.nn.Sequential(fastrnn.LSTM(2, 3))
print(list(torch.compile(model, fullgraph=True, backend="eager")(torch.ones(4, 2))[0].shape))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[4, 3]\n"


@pytest.mark.compile
def test_a_list_of_lengths_that_changes_asks_for_a_tensor():
    def run(x, lengths):
        return module(x, lengths=lengths)

    torch.compiler.reset()
    module, x = LSTM(3, 5), torch.randn(6, 2, 3)
    assert_close(torch.compile(run, fullgraph=True, backend="eager")(x, [5, 3]), run(x, [5, 3]))
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="pass lengths as a tensor"):
        torch.compile(run, fullgraph=True, dynamic=True, backend="eager")(x, [5, 3])
    torch.compiler.reset()
    with_breaks = torch.compile(run, dynamic=True, backend="eager")
    for lengths in ([5, 3], [2, 4]):
        assert_close(with_breaks(x, lengths), run(x, lengths))


@pytest.mark.compile
def test_a_state_of_another_batch_is_refused_also_when_compiled():
    torch.compiler.reset()
    module, packed = LSTM(3, 5), pack_padded_sequence(X, [4, 2])
    state = tuple(torch.zeros(2, 1, 3, 5))
    with pytest.raises(ValueError, match=r"h_0 must have shape \[1, 2, \*\]"):
        module(packed, state)
    with pytest.raises(RuntimeError, match="hx must have the input's batch"):
        torch.compile(module, fullgraph=True, backend="aot_eager")(packed, state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@each_layer
def test_batch_first_output_is_contiguous_on_every_route(kind, dtype):
    x = X.to(DEVICE, dtype)
    assert kind(3, 5, batch_first=True).to(x)(x)[0].is_contiguous()
    assert kind.stock(3, 5, batch_first=True)(X)[0].transpose(0, 1).is_contiguous()


@each("lstm", "gru", "relu")
def test_bad_input_raises_value_error_where_torch_raises_runtime_error(kind):
    for build, error in ((kind.stock, RuntimeError), (kind, ValueError)):
        with pytest.raises(error):
            build(4, 5)(X)


def test_dropout_follows_the_seed():
    module, found = LSTM(3, 5, 2, dropout=0.5, device=DEVICE), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        found.append(module(X.to(DEVICE))[0])
    assert torch.equal(found[0], found[1])
    assert not torch.equal(found[0], found[2])
