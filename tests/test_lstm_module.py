"""What programs do with an nn.LSTM besides calling it."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastrnn
from fastrnn import LSTM, Ragged
from tests.conftest import DEVICE

X = torch.randn(4, 2, 3, generator=torch.Generator().manual_seed(0))


def parameter_gradients(module, out):
    return torch.autograd.grad(out.sin().sum(), list(module.parameters()))


@pytest.mark.parametrize("options", [{}, {"bidirectional": True, "proj_size": 2, "bias": False}])
def test_same_seed_gives_nn_lstms_parameters_and_attributes(options):
    modules = []
    for kind in (LSTM, nn.LSTM):
        torch.manual_seed(1)
        modules.append(kind(3, 5, 2, dropout=0.1, **options))
    ours, stock = modules
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert_close(ours.all_weights, stock.all_weights, rtol=0, atol=0)
    assert repr(ours) == repr(stock)
    assert [name for name in dir(stock) if not hasattr(ours, name)] == ["_flat_weight_refs"]
    stock.load_state_dict(ours.state_dict())


def test_is_an_rnn_base_that_caches_no_weights():
    module = LSTM(3, 5).to(torch.float64)
    module.flatten_parameters()
    assert isinstance(module, nn.RNNBase)
    assert not isinstance(module, nn.LSTM)
    assert not {"_flat_weights", "_flat_weight_refs"} & vars(module).keys()
    assert len({p.untyped_storage().data_ptr() for p in module.parameters()}) == 4


def test_an_edit_through_data_takes_effect(backend):
    module, x = LSTM(3, 5, device=backend.device), X.to(backend.device)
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


def test_frozen_parameters_and_eval_mode_backward():
    module = LSTM(3, 5, 2, bidirectional=True)
    expected = parameter_gradients(module, module(X)[0])
    for parameter in list(module.parameters())[::3]:
        parameter.requires_grad_(False)
    module.eval()(X)[0].sin().sum().backward()
    wanted = [None if i % 3 == 0 else grad for i, grad in enumerate(expected)]
    assert_close([parameter.grad for parameter in module.parameters()], wanted)


def test_copies_are_independent_and_equal():
    module = LSTM(3, 5, peepholes=True, reverse=True)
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


def test_built_on_the_meta_device():
    module = LSTM(3, 5, 2, device="meta")
    assert module(X.to("meta"), lengths=[4, 1])[0].shape == (4, 2, 5)
    module.to_empty(device="cpu").reset_parameters()
    assert module(X)[0].isfinite().all()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(reentrant):
    module = LSTM(3, 5, 2, dropout=0.5, recurrent_dropout=0.5, device=DEVICE)
    found = []
    for run in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        module.zero_grad()
        run(lambda x: module(x)[0], X.to(DEVICE, copy=True).requires_grad_()).sum().backward()
        found.append([parameter.grad for parameter in module.parameters()])
    assert_close(*found, rtol=0, atol=0)


def test_per_sample_gradients():
    module, lengths = LSTM(3, 5, bidirectional=True), torch.tensor([4, 2])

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


def test_autocast_gives_narrow_outputs_and_wide_gradients():
    module = LSTM(3, 5, 2, device=DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out, state = module(X.to(DEVICE), tuple(torch.zeros(2, 2, 2, 5, device=DEVICE)))
    assert {out.dtype, state[0].dtype, state[1].dtype} == {torch.bfloat16}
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
    ("form", "proj_size"),
    [("dense", 0), ("lengths", 0), ("packed", 0), ("ragged", 0), ("dense", 2)],
)
def test_one_compiled_graph_serves_any_batch_and_length(form, proj_size):
    torch.compiler.reset()
    module = LSTM(3, 5, 2, bidirectional=True, proj_size=proj_size, device=DEVICE)
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    assert_same_run(compiled, module, *batch_of(form, [4, 2, 6, 3, 1, 1, 2]))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_run(compiled, module, *batch_of(form, [9, 8, 2, 7]))


@pytest.mark.compile
@pytest.mark.parametrize("form", ["dense", "lengths", "ragged"])
def test_export_at_one_size_runs_at_another(form):
    module, free = LSTM(3, 5, 2, bidirectional=True, device=DEVICE), torch.export.Dim.DYNAMIC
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


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.LSTM(3, 4, 2, bidirectional=True), nn.Linear(8, 2)])

    def forward(self, x):
        return self.layers[1](self.layers[0](x)[0])


def test_convert_and_revert_share_parameters_with_the_optimiser():
    model, twin = Tagger(), Tagger()
    twin.load_state_dict(model.state_dict())
    optimisers = [torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (model, twin)]
    for swap, kind in ((fastrnn.convert, LSTM), (fastrnn.revert, nn.LSTM)):
        assert swap(model) is model
        assert type(model.layers[0]) is kind
        for m, optimiser in zip((model, twin), optimisers, strict=True):
            optimiser.zero_grad()
            m(X).square().sum().backward()
            optimiser.step()
        assert_close(model.state_dict(), twin.state_dict())


def test_convert_keeps_mode_hooks_and_sharing():
    stock, calls = nn.LSTM(3, 5).eval(), []
    stock.register_forward_hook(lambda module, *_: calls.append(type(module)))
    model = fastrnn.convert(nn.ModuleDict({"a": stock, "b": nn.Sequential(stock)}))
    assert model.a is model.b[0]
    assert not model.a.training
    assert_close(model.a(X), stock(X))
    assert calls == [LSTM, nn.LSTM]
    assert fastrnn.convert(stock).weight_ih_l0 is stock.weight_ih_l0


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("normalise", [parametrizations.weight_norm, nn.utils.weight_norm])
def test_convert_keeps_reparametrised_weights(normalise):
    stock = normalise(nn.LSTM(3, 5), "weight_hh_l0")
    expected = parameter_gradients(stock, stock(X)[0])
    ours = fastrnn.convert(stock)
    assert isinstance(ours, LSTM)
    assert_close(parameter_gradients(ours, ours(X)[0]), expected)
    assert_close(fastrnn.revert(ours)(X), ours(X))
    if parametrize.is_parametrized(ours):
        assert type(parametrize.remove_parametrizations(ours, "weight_hh_l0")) is LSTM


def test_what_cannot_be_swapped_is_left_and_reported():
    class Flipped(nn.LSTM):
        def forward(self, x):
            return super().forward(x.flip(0))

    class Preset(nn.LSTM):
        def __init__(self):
            super().__init__(3, 5)

    model = nn.ModuleDict(
        {"own": Flipped(3, 5), "preset": Preset(), "back": LSTM(3, 5, reverse=True)}
    )
    with pytest.warns(UserWarning, match=r"left own \(Flipped\).*lose its forward"):
        fastrnn.convert(model)
    assert [type(module) for module in model.values()] == [Flipped, LSTM, LSTM]
    with pytest.warns(UserWarning, match="left back.*lose its reverse"):
        fastrnn.revert(model)
    assert [type(module) for module in model.values()] == [Flipped, nn.LSTM, LSTM]


@pytest.mark.filterwarnings("ignore")
class TestRevertLeadsTo:
    @pytest.fixture
    def models(self):
        model = Tagger().eval()
        model.layers[0] = LSTM(3, 4, 2, bidirectional=True).eval()
        return fastrnn.revert(copy.deepcopy(model)), model(X)

    def test_a_program_that_needs_no_fastrnn(self, models):
        if hasattr(torch.jit, "script"):
            program = torch.jit.script(models[0])
            graph = program.inlined_graph
        else:  # The manual says which torch has no TorchScript, and offers this instead.
            program = torch.export.export(models[0], (X,)).module()
            graph = program.graph
        assert "aten::lstm" in str(graph) or "aten.lstm" in str(graph)
        assert_close(program(X), models[1])

    def test_dynamic_quantisation(self, models):
        quantised = torch.ao.quantization.quantize_dynamic(models[0], {nn.LSTM})
        assert isinstance(quantised.layers[0], torch.ao.nn.quantized.dynamic.LSTM)
        assert_close(quantised(X), models[1], rtol=0, atol=0.02)

    def test_onnx(self, models):
        evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator
        file = io.BytesIO()
        torch.onnx.export(models[0], (X,), file, input_names=["x"], dynamo=False)
        (out,) = evaluator(file.getvalue()).run(None, {"x": X.numpy()})
        assert_close(torch.from_numpy(out), models[1])
