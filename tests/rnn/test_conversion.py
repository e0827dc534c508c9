"""`convert` and `revert`, and the tools that `revert` leads to."""

import abc
import copy
import functools
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

import fastrnn
from fastrnn import LSTM
from fastrnn._comparison import tensors_in
from tests.support.modules import each_class, random_input

X = torch.randn(4, 2, 3, generator=torch.Generator().manual_seed(0))


def on_our_kernels(out):
    return "_layer" in out.grad_fn.name()


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.LSTM(3, 4, 2, bidirectional=True), nn.Linear(8, 2)])

    def forward(self, x):
        return self.layers[1](self.layers[0](x)[0])


def test_an_optimiser_still_holds():
    model = Tagger()
    twin = copy.deepcopy(model)
    optimisers = [torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (model, twin)]
    for swap, kind in ((fastrnn.convert, LSTM), (fastrnn.revert, nn.LSTM)):
        assert swap(model) is model
        assert type(model.layers[0]) is kind
        for m, optimiser in zip((model, twin), optimisers, strict=True):
            optimiser.zero_grad()
            m(X).square().sum().backward()
            optimiser.step()
        assert_close(model.state_dict(), twin.state_dict())


def test_every_reference_and_hook_sees_the_converted_module():
    layer, calls = nn.LSTM(3, 5, 2, dropout=0.5), []
    handle = layer.register_forward_hook(lambda module, *_: calls.append(type(module)))
    model = nn.ModuleDict({"a": layer, "b": nn.Sequential(layer)})
    model.plain = [layer]
    fastrnn.convert(model).eval()
    assert model.a is model.b[0] is model.plain[0] is layer
    out = model.plain[0](X)[0]
    handle.remove()
    assert on_our_kernels(out)
    assert torch.equal(out, layer(X)[0])
    assert calls == [LSTM]


@each_class
def test_revert_leaves_no_trace(kind):
    stock = kind.stock(3, 5)
    names = set(vars(stock))
    assert set(vars(fastrnn.revert(fastrnn.convert(stock)))) == names
    assert set(vars(fastrnn.revert(kind(3, 5)))) == names


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("normalise", [parametrizations.weight_norm, nn.utils.weight_norm])
def test_reparametrised_weights(normalise):
    module = normalise(nn.LSTM(3, 5), "weight_hh_l0")

    def gradients():
        return torch.autograd.grad(module(X)[0].sin().sum(), list(module.parameters()))

    expected = gradients()
    assert on_our_kernels(fastrnn.convert(module)(X)[0])
    assert_close(gradients(), expected)
    assert not isinstance(fastrnn.revert(module), LSTM)
    assert_close(gradients(), expected)
    if parametrize.is_parametrized(fastrnn.convert(module)):
        assert type(parametrize.remove_parametrizations(module, "weight_hh_l0")) is LSTM


class Reversing(abc.ABC, nn.RNNBase):
    """A mixin in front of torch's class, with names of its own that are also our options'."""

    @abc.abstractmethod
    def describe(self): ...

    def forward(self, x):
        return super().forward(x.flip(0) if self.reverse else x)[0]


class Own(Reversing, nn.LSTM):
    peepholes = "the user's"

    def __init__(self, size):
        super().__init__(size, 5)
        self.reverse, self.recurrent_dropout = True, nn.Dropout(0.5)

    def describe(self):
        return self.peepholes, self.recurrent_dropout.p


class Reduced(Own):
    def __reduce__(self):
        return type(self), (3,), self.__getstate__()


@pytest.mark.parametrize("kind", [Own, Reduced])
def test_a_subclass_keeps_what_is_its_own(kind):
    module = kind(3)
    expected, text = module(X), repr(module)
    fastrnn.convert(module)
    rebuilt = type(module)(3)
    rebuilt.load_state_dict(module.state_dict())
    pickles = [pickle.loads(pickle.dumps(module, protocol)) for protocol in (1, 2, 5)]
    for twin in (copy.deepcopy(module), *pickles, rebuilt, module):
        assert type(twin) is type(module)
        assert isinstance(twin, kind) and isinstance(twin, LSTM)
        assert on_our_kernels(twin(X))
        assert_close(twin(X), expected)
        assert (repr(twin), twin.describe()) == (text, ("the user's", 0.5))
    assert type(fastrnn.revert(module)) is kind
    assert_close(module(X), expected)


class Doubling:
    def forward(self, x):
        return tensors_in(super().forward(2 * x))[0]


# In this module under their own names, so that they pickle.
for _name in ("LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"):
    globals()[f"My{_name}"] = type(f"My{_name}", (Doubling, getattr(nn, _name)), {})


@each_class
@pytest.mark.parametrize("own", [False, True], ids=["torchs", "subclass"])
def test_each_class_converts_pickles_and_reverts(kind, own):
    original = globals()[f"My{kind.name}"] if own else getattr(nn, kind.name)
    module = original(3, 5, **kind.options)
    x = random_input(module)
    expected = module(x)
    with warnings.catch_warnings(action="error"):
        fastrnn.convert(module)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), module):
        assert isinstance(twin, original) and isinstance(twin, getattr(fastrnn, kind.name))
        assert on_our_kernels(tensors_in(twin(x))[0])
        assert_close(twin(x), expected)
        assert type(fastrnn.revert(twin)) is original
        assert_close(twin(x), expected, rtol=0, atol=0)


def test_a_parametrized_subclass():
    module = parametrizations.weight_norm(Own(3), "weight_hh_l0")
    twin = copy.deepcopy(fastrnn.convert(module))
    assert on_our_kernels(module(X))
    assert_close(copy.deepcopy(module)(X), fastrnn.revert(twin)(X))
    assert type(parametrize.remove_parametrizations(twin, "weight_hh_l0")) is Own


def test_a_cell_may_have_a_method_that_only_a_layer_would_call():
    class Checking(nn.GRUCell):
        def check_input(self, x): ...

    assert isinstance(fastrnn.convert(Checking(3, 5)), fastrnn.GRUCell)


def test_a_users_attribute_is_not_taken_for_our_option():
    module = nn.LSTM(3, 5)
    module.reverse, expected = True, module(X)
    fastrnn.convert(module).recurrent_dropout = 1.0
    assert_close(pickle.loads(pickle.dumps(module))(X), expected)
    assert type(fastrnn.revert(module)) is nn.LSTM
    assert module.reverse is True


class Bypassing(nn.LSTM):
    def forward(self, x):
        return nn.LSTM.forward(self, x)


class Permuting(nn.LSTM):
    def permute_hidden(self, hx, permutation):
        return hx


class Final(nn.LSTM):
    def __init_subclass__(cls):
        raise TypeError("it is final")


def wrapped():
    module = nn.LSTM(3, 5)
    module.forward = functools.partial(module.forward)
    return module


def traced():
    return torch.jit._trace.trace(nn.LSTM(3, 5), X)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Bypassing(3, 5), r"\(Bypassing\).*never calls super"),
        (lambda: Permuting(3, 5), "would not call its permute_hidden"),
        (lambda: Final(3, 5), r"cannot be subclassed \(it is final\)"),
        (wrapped, "its forward was replaced"),
        (traced, r"\(LSTM\).*TorchScript"),
        (lambda: torch.ao.nn.quantized.dynamic.LSTM(3, 5), "it is quantised"),
        (lambda: torch.ao.nn.quantized.dynamic.GRUCell(3, 5), r"\(GRUCell\).*it is quantised"),
        (lambda: nn.RNNCellBase(3, 5, True, 2), r"\(RNNCellBase\).*no such module"),
    ],
)
def test_what_is_left_is_reported(build, reason):
    with warnings.catch_warnings(action="ignore"):
        model = nn.ModuleDict({"odd": build(), "plain": nn.LSTM(3, 5)})
    kind = type(model.odd)
    with pytest.warns(UserWarning, match=f"left odd .*{reason}") as caught:
        fastrnn.convert(model)
    assert [warning.filename for warning in caught] == [__file__]
    assert [type(module) for module in model.values()] == [kind, LSTM]


def test_nothing_to_convert_is_reported_but_a_second_conversion_is_not():
    with pytest.warns(UserWarning, match="nothing to convert: no module of this Linear"):
        fastrnn.convert(nn.Linear(2, 2))
    with warnings.catch_warnings(action="error"):
        assert type(fastrnn.convert(fastrnn.convert(nn.LSTM(3, 5)))) is LSTM
    with pytest.raises(TypeError, match=r"model must be an nn\.Module, got list"):
        fastrnn.convert([nn.LSTM(3, 5)])


def test_what_cannot_be_reverted_is_reported():
    class Written(LSTM):
        pass

    with pytest.warns(UserWarning, match="left the model.*lose its reverse"):
        assert fastrnn.revert(LSTM(3, 5, reverse=True)).reverse
    with pytest.warns(UserWarning, match="written as a subclass of fastrnn's"):
        assert type(fastrnn.revert(Written(3, 5))) is Written


@pytest.mark.filterwarnings("ignore")
class TestRevertLeadsTo:
    @pytest.fixture
    def model(self):
        return fastrnn.convert(Tagger().eval())

    def test_a_program_that_needs_no_fastrnn(self, model):
        expected = model(X)
        if hasattr(torch.jit, "script"):
            with pytest.raises(TypeError, match=r"call fastrnn\.revert"):
                torch.jit.script(model)
            program = torch.jit.script(fastrnn.revert(model))
            graph = program.inlined_graph
        else:  # The manual says which torch has no TorchScript, and offers this instead.
            assert "fastrnn.lstm_layer" in str(torch.export.export(model, (X,)).graph)
            program = torch.export.export(fastrnn.revert(model), (X,)).module()
            graph = program.graph
        assert "aten::lstm" in str(graph) or "aten.lstm" in str(graph)
        assert_close(program(X), expected)

    def test_dynamic_quantisation(self, model):
        quantise = functools.partial(torch.ao.quantization.quantize_dynamic, model, {nn.LSTM})
        expected = model(X)
        assert type(quantise().layers[0]) is LSTM
        fastrnn.revert(model)
        assert isinstance(quantise().layers[0], torch.ao.nn.quantized.dynamic.LSTM)
        assert_close(quantise()(X), expected, rtol=0, atol=0.02)
