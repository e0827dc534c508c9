"""What `freeze` promises of the modules that it returns."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import fastrnn

FORMATS = pytest.mark.parametrize("format", [torch.float32, torch.bfloat16, torch.int8], ids=str)
NAMES = ["LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"]


def same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def input_for(module):
    return torch.randn(*[4] * isinstance(module, nn.RNNBase), 3, module.input_size)


def reloaded(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


class Scaled(nn.GRU):
    def __init__(self):
        super().__init__(5, 6)
        self.reverse, self.scale = True, 3  # Not our option of that name.

    def forward(self, x):
        return super().forward(x * self.scale)

    def first_state(self):
        return next(self.parameters()).new_zeros(self.num_layers, self.hidden_size)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Linear(3, 128), nn.LSTM(128, 8, 2, bidirectional=True)
        self.cell = nn.GRUCell(16, 5)

    def forward(self, x):
        self.layers.flatten_parameters()
        return self.cell(self.layers(self.embed(x))[0][-1])


@pytest.mark.parametrize("library", [nn, fastrnn])
@pytest.mark.parametrize("name", NAMES)
def test_each_module_keeps_its_results_and_its_weights_once(library, name):
    module = getattr(library, name)(32, 16)
    before, x = copy.deepcopy(module.state_dict()), input_for(module)
    frozen = fastrnn.freeze(module)
    assert type(module) is getattr(library, name) and module.training
    assert isinstance(frozen, getattr(nn, name)) and not frozen.training
    same(module.state_dict(), before)
    same({key: getattr(frozen, key) for key in before}, dict(before))
    assert_close(frozen(x), module(x))
    assert_close(frozen(x[..., 0, :]), module(x[..., 0, :]))
    torch.save(frozen, file := io.BytesIO())
    assert len(file.getvalue()) < 4 * sum(map(torch.numel, before.values())) + 5000


def test_a_subclass_keeps_its_methods():
    module, x = Scaled(), torch.randn(4, 2, 5)
    for source in (module, fastrnn.convert(copy.deepcopy(module))):
        for frozen in (fastrnn.freeze(source), reloaded(fastrnn.freeze(source))):
            assert isinstance(frozen, Scaled) and "packed_ih_l0" in frozen.state_dict()
            assert_close(frozen(x), module(x))
            same(frozen.first_state(), module.first_state())


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda module, name: prune.l1_unstructured(module, name, 0.5),
    ],
)
def test_computed_weights_are_frozen_as_they_stand(wrap):
    module, x = wrap(nn.LSTM(5, 6), "weight_hh_l0").eval(), torch.randn(4, 2, 5)
    for parameter in module.parameters():
        parameter.data *= 1.5
    assert_close(reloaded(fastrnn.freeze(module))(x), module(x))


@FORMATS
def test_it_saves_loads_and_copies(format):
    frozen, x = fastrnn.freeze(Tagger(), format), torch.randn(4, 2, 3)
    other = fastrnn.freeze(Tagger(), format)
    other.load_state_dict(reloaded(frozen.state_dict()))
    for model in (other, reloaded(frozen), copy.deepcopy(frozen), fastrnn.freeze(frozen, format)):
        same(model(x), frozen(x))


@FORMATS
def test_an_ordinary_checkpoint_is_packed_as_it_loads(format):
    model, frozen, x = Tagger(), fastrnn.freeze(Tagger(), format), torch.randn(4, 2, 3)
    model.layers.weight_hh_l1.data[0, 0] = 1e3  # So that int8 must change this one's format.
    frozen.load_state_dict(model.state_dict())
    same(frozen(x), fastrnn.freeze(model, format)(x))


def test_other_formats_and_sizes_do_not_load():
    frozen = fastrnn.freeze(nn.GRU(5, 6))
    with pytest.raises(RuntimeError, match=r"packed_hh_l0 is packed as torch\.int8"):
        frozen.load_state_dict(fastrnn.freeze(nn.GRU(5, 6), torch.int8).state_dict())
    with pytest.raises(RuntimeError, match=r"weight_ih_l0: expected \[18, 5\], got \[18, 4\]"):
        frozen.load_state_dict(nn.GRU(4, 6).state_dict())


def test_its_weights_cannot_be_changed_unnoticed():
    frozen = fastrnn.freeze(nn.LSTM(5, 6))
    with pytest.raises(RuntimeError, match="frozen, so weight_hh_l0 cannot be set"):
        frozen.weight_hh_l0 = nn.Parameter(torch.zeros(24, 6))
    with pytest.raises(RuntimeError, match="frozen"):
        frozen.reset_parameters()
    for weight in (frozen.weight_hh_l0, frozen.all_weights[0][0]):
        with pytest.raises(RuntimeError, match="inference tensor"):
            weight.zero_()
    frozen.weight_hh_l0.data.zero_()  # No library can see this write. It reaches only the copy.
    assert frozen.weight_hh_l0.all()
    with pytest.warns(UserWarning, match="it is frozen"):
        fastrnn.revert(frozen)


@pytest.mark.parametrize("name", ["LSTM", "GRUCell"])
def test_it_refuses_gradients(name):
    frozen = fastrnn.freeze(getattr(nn, name)(5, 6))
    x = input_for(frozen)
    with pytest.raises(RuntimeError, match="no gradients"):
        frozen(x.clone().requires_grad_())
    with pytest.raises(RuntimeError, match="no gradients"):
        torch.func.jvp(frozen, (x,), (x,))
    with pytest.raises(RuntimeError, match="no gradients"):
        frozen.requires_grad_()(x)
    with torch.no_grad():
        frozen(x.requires_grad_())


def test_training_mode_adds_no_dropout():
    frozen, x = fastrnn.freeze(nn.GRU(5, 6, 2, dropout=0.5)), torch.randn(4, 2, 5)
    same(frozen(x), frozen.train()(x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_calls_keep_the_models_dtype(dtype):
    module, x = nn.LSTM(5, 6).to(dtype).float(), torch.randn(4, 2, 5).to(dtype)
    expected = module(x.float())[0]
    for frozen in (fastrnn.freeze(module).to(dtype), fastrnn.freeze(module.to(dtype))):
        output, state = frozen(x, frozen(x[:0])[1])
        assert {output.dtype, state[0].dtype, state[1].dtype, frozen.weight_ih_l0.dtype} == {dtype}
        assert_close(output.float(), expected, rtol=max(torch.finfo(dtype).eps, 1e-5), atol=1e-6)
        with pytest.raises(TypeError, match=f"input is torch.float32.*{dtype}"):
            frozen(x.float())


def test_under_autocast_it_runs_in_the_models_dtype():
    frozen, x = fastrnn.freeze(nn.LSTM(5, 6)), torch.randn(4, 2, 5).bfloat16()
    expected = frozen(x.float())
    with torch.autocast("cpu"):
        same(frozen(x), expected)


def test_many_threads_may_call_one():
    frozen, inputs = fastrnn.freeze(Tagger(), torch.int8), torch.randn(24, 30, 5, 3)
    with ThreadPoolExecutor(6) as pool:
        same(list(pool.map(frozen, inputs)), [frozen(x) for x in inputs])


def test_it_compiles_and_follows_loaded_weights():
    frozen, other = fastrnn.freeze(Tagger(), torch.int8), fastrnn.freeze(Tagger(), torch.int8)
    compiled = torch.compile(frozen, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (torch.randn(4, 2, 3), torch.randn(7, 5, 3)):
        same(compiled(x), frozen(x))
        frozen.load_state_dict(other.state_dict())


@pytest.mark.parametrize("strict", [False, True])
def test_it_exports(strict):
    frozen, x = fastrnn.freeze(Tagger(), torch.int8), torch.randn(7, 5, 3)
    sizes = [{0: torch.export.Dim("steps"), 1: torch.export.Dim("batch")}]
    program = torch.export.export(
        frozen, (torch.randn(4, 2, 3),), dynamic_shapes=sizes, strict=strict
    )
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    same(loaded(x), frozen(x))
    with pytest.raises(RuntimeError, match="no gradients"):
        loaded(x.requires_grad_()).sum().backward()


def test_fx_records_one_call():
    frozen, x = fastrnn.freeze(Tagger(), torch.int8), torch.randn(4, 2, 3)
    same(torch.fx.symbolic_trace(frozen)(x), frozen(x))


def test_it_counts_the_usual_flops():
    module, counts = fastrnn.LSTM(5, 6, 2, proj_size=3, bidirectional=True), []
    for model in (module, fastrnn.freeze(module, torch.int8)):
        with FlopCounterMode(display=False) as counter:
            model(torch.randn(4, 2, 5), lengths=[4, 1])
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_bad_calls_name_their_cause():
    with pytest.raises(ValueError, match=r"torch\.int8, got torch\.float16"):
        fastrnn.freeze(nn.GRU(5, 6), torch.float16)
    with pytest.raises(TypeError, match=r"nn\.Module, got dict"):
        fastrnn.freeze({})
    with pytest.warns(UserWarning, match="nothing to freeze"):
        fastrnn.freeze(nn.Linear(1, 1))
    frozen, x = fastrnn.freeze(nn.LSTM(5, 6), torch.int8), torch.randn(4, 2, 5)
    with pytest.raises(ValueError, match=r"input.*5.*\[4, 2, 6\]"):
        frozen(torch.randn(4, 2, 6))
    with pytest.raises(ValueError, match=r"c_0.*\[1, 2, 7\]"):
        frozen(x, (torch.zeros(1, 2, 6), torch.zeros(1, 2, 7)))
    with pytest.raises(ValueError, match=r"lengths\[1\] is 5"):
        frozen(x, lengths=torch.tensor([1, 5]))
    frozen.packed_hh_l0 = frozen.packed_hh_l0[1:]
    with pytest.raises(ValueError, match="weight_hh"):
        frozen(x)
