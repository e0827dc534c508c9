"""Without our kernel a layer runs on torch's fused op, and failing that on the reference."""

import copy
import warnings
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.testing import assert_close

import fastrnn
from fastrnn import LSTM, Ragged, _backend
from fastrnn._comparison import placed, results_and_gradients, tensors_in, verify
from tests.support.backends import DEVICE, HAS_GPU
from tests.support.cases import all_cases
from tests.support.libraries import without_kernels
from tests.support.modules import KINDS, each, each_layer, random_input, random_state

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
CASES = {
    name: case for name, case in all_cases().items() if name.startswith(("lstm-", "gru-", "rnn-"))
}
FORMS = ["dense", "unbatched", "lengths", "packed", "ragged"]
DOUBLE = {"device": DEVICE, "dtype": torch.float64}


@pytest.fixture
def torch_op(monkeypatch):
    """Counts the calls of torch's ops."""
    spy = Mock(wraps=lambda function, *args: function(*args))

    def through_spy(op):
        return lambda *args: spy(op, *args)  # Dynamo refuses a mock in the place of an op.

    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        monkeypatch.setattr(torch, name, through_spy(getattr(torch, name)))
    return spy


@pytest.fixture
def no_kernels():
    with without_kernels():
        yield


def arguments(module, form, lengths=(3, 0, 4, 1, 3)):
    """For `run`: the input, its lengths and a state. Padding holds NaN."""
    lengths = torch.tensor(lengths).clamp(min=int(form == "packed"))
    x = torch.randn(int(lengths.max()) + 1, len(lengths), 3)
    state = random_state(module, len(lengths))
    if form == "unbatched":
        return x[:, 0], None, random_state(module)
    if form != "dense":
        x[torch.arange(len(x))[:, None] >= lengths] = torch.nan
    if form == "packed":
        return [*pack_padded_sequence(x, lengths, enforce_sorted=False)], None, state
    if form == "ragged":
        return Ragged.from_padded(x.transpose(0, 1), lengths), None, state
    x = x.transpose(0, int(module.batch_first))
    return x, lengths if form == "lengths" else None, state


def run(module, x, lengths, state):
    if isinstance(x, list):  # A PackedSequence refuses the batch sizes that `placed` moves.
        x = PackedSequence(x[0], x[1].cpu(), *x[2:])
    out, final = module(x, state, lengths=lengths)
    return tensors_in(out)[0], final


def outcome(module, args, function=None):
    """Results, and the gradients of the arguments and the parameters."""
    weight = module.weight_ih_l0
    args = (*placed(args, weight.dtype, weight.device), list(module.parameters()))
    return results_and_gradients(
        lambda *args: run(module if function is None else function, *args[:3]), args, weight.dtype
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "options",
    [
        {"num_layers": 2, "bidirectional": True, "batch_first": True},
        {"num_layers": 2, "reverse": True, "bias": False, "dropout": 0.5},
    ],
    ids=str,
)
@each_layer
def test_float64_runs_all_layers_in_one_call_of_torchs_op(kind, torch_op, options, form):
    module = kind(3, 5, **options, **DOUBLE).eval()  # cuDNN's own module has no gradient in eval.
    args = arguments(module, form)
    with fastrnn.backend("reference"):
        expected = outcome(module, args)
    assert not torch_op.called
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "RNN module weights are not part")
        assert_close(outcome(module, args), expected, rtol=1e-10, atol=1e-10)
    assert torch_op.call_count == 1


@pytest.mark.filterwarnings("ignore:RNN module weights are not part")
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.large])
def test_the_table_of_cases_in_float64(name):
    assert verify(CASES[name].function, CASES[name].args(), torch.float64, DEVICE) <= 1e-10


@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({"peepholes": True}, {}),
        ({"recurrent_dropout": 0.5}, {}),
        ({}, {"return_cells": True}),
        ({}, {"resets": torch.ones(4, 2, dtype=torch.bool)}),
        ({}, {"lengths": [0, 0]}),
    ],
    ids=["peepholes", "recurrent_dropout", "return_cells", "resets", "no tokens"],
)
def test_what_torchs_op_cannot_do_runs_on_the_reference(torch_op, options, call):
    out = LSTM(3, 5, **options, **DOUBLE)(torch.randn(4, 2, 3, **DOUBLE), **call)[0]
    assert out.shape == (4, 2, 5) and not torch_op.called


def test_dropout_is_nn_lstms_own():
    stock, x = nn.LSTM(3, 5, 2, dropout=0.5).double(), torch.randn(4, 2, 3).double()
    found = []
    for module in (stock, fastrnn.convert(copy.deepcopy(stock))):
        torch.manual_seed(1)
        with torch.no_grad():
            found.append(module(x))
    assert_close(*found, rtol=0, atol=0)


def test_one_place_sends_a_call_to_torchs_op(monkeypatch, torch_op):
    module = LSTM(3, 5, 2, bidirectional=True, device=DEVICE)
    args = arguments(module, "lengths")
    expected = outcome(module, args)
    assert not torch_op.called
    monkeypatch.setattr(_backend, "prefers_torch", lambda *args, **kwargs: True)
    module.flatten_parameters()
    assert_close(outcome(module, args), expected)
    assert torch_op.call_count == 1


@pytest.mark.filterwarnings("ignore:RNN module weights are not part")
@pytest.mark.parametrize("form", ["dense", "lengths"])
@each("lstm", "gru")
def test_autocast_without_kernels(kind, no_kernels, torch_op, form):
    module = kind(3, 5, 2, device=DEVICE)
    args, dtype = arguments(module, form), torch.float16 if HAS_GPU else torch.bfloat16
    expected = outcome(module, args)
    with torch.autocast(DEVICE.type, dtype):
        found = outcome(module, args)
    assert torch_op.call_count == 2
    assert {value.dtype for name, value in found.items() if "result" in name} == {dtype}
    assert_close(found, expected, check_dtype=False, rtol=3e-2, atol=3e-2)


@pytest.mark.filterwarnings("ignore:RNN module weights are not part")
@each("projected", "tanh")
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.compile)])
def test_what_only_the_cpu_has_a_kernel_for(kind, compiled, kernel_backend, torch_op):
    torch.compiler.reset()
    module = kind(3, 5, device=kernel_backend.device)
    args = arguments(module, "lengths")
    with fastrnn.backend("reference"):
        expected = outcome(module, args)
    function = torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else None
    assert_close(outcome(module, args, function), expected)
    assert torch_op.called != kernel_backend.name.startswith("cpu")


def test_weights_are_flat_only_where_cudnn_reads_them():
    def storages(module):
        return len({weight.untyped_storage().data_ptr() for weight in module.parameters()})

    module, flat = LSTM(3, 5, 2, device=DEVICE), 1 if HAS_GPU else 8
    module.flatten_parameters()
    assert storages(module) == 8
    assert storages(module.double()) == flat
    assert storages(fastrnn.revert(module.float())) == flat


def test_second_derivatives_need_the_reference_only_on_cudnn(monkeypatch):
    module, x = LSTM(3, 5, **DOUBLE), torch.randn(4, 2, 3, **DOUBLE, requires_grad=True)

    def curvature():
        (slope,) = torch.autograd.grad(module(x)[0].sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    with fastrnn.backend("reference"):
        expected = curvature()
    if HAS_GPU:
        with pytest.raises(RuntimeError, match=r"(?i)cudnn"):
            curvature()
        monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    assert_close(curvature(), expected)


@pytest.mark.compile
@pytest.mark.filterwarnings("ignore:RNN module weights are not part")
@pytest.mark.parametrize(
    ("name", "form", "options"),
    [
        ("projected", "dense", {}),
        ("gru", "lengths", {"bidirectional": True}),
        ("lstm", "ragged", {"peepholes": True}),
    ],
)
def test_one_compiled_graph_serves_any_size_without_kernels(torch_op, name, form, options):
    torch.compiler.reset()
    module = KINDS[name](3, 5, **options, **DOUBLE)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, lengths in (("default", [8, 2, 0, 4, 1, 1]), ("fail_on_recompile", [6, 1, 2, 3])):
        args = arguments(module, form, lengths)
        expected = outcome(module, args)
        torch_op.reset_mock()
        with torch.compiler.set_stance(stance):
            assert_close(outcome(module, args, compiled), expected)
        assert torch_op.call_count == (0 if "peepholes" in options else 2)  # Once for each pass.


@pytest.mark.compile
@pytest.mark.filterwarnings("ignore:RNN module weights are not part")
@each("lstm", "gru", "lstm_cell", "gru_cell")
def test_an_exported_program_runs_where_there_are_no_kernels(kind, request, torch_op):
    module = kind(3, 5, device=DEVICE)
    x = random_input(module)
    program = torch.export.export(module, (x,)).module()

    def results():
        out = tensors_in(program(x))[0]
        return out, torch.autograd.grad(out.sin().sum(), list(program.parameters()))

    expected = results()
    request.getfixturevalue("no_kernels")
    assert_close(results(), expected)
    assert torch_op.call_count == 2
