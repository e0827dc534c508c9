"""Without our kernel an LSTM runs on torch's fused op, and failing that on the reference."""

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

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
CASES = {name: case for name, case in all_cases().items() if name.startswith("lstm-")}
FORMS = ["dense", "unbatched", "lengths", "packed", "ragged"]
DOUBLE = {"device": DEVICE, "dtype": torch.float64}


@pytest.fixture
def torch_lstm(monkeypatch):
    """Counts the calls of torch's op."""
    spy = Mock(wraps=torch.lstm)
    monkeypatch.setattr(torch, "lstm", lambda *args: spy(*args))  # Dynamo refuses a mock there.
    return spy


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setattr(_backend, "_ready", lambda *args: False)


def arguments(module, form, lengths=(3, 0, 4, 1, 3)):
    """For `run`: the input, its lengths and a state. Padding holds NaN."""
    lengths = torch.tensor(lengths).clamp(min=int(form == "packed"))
    x, count = torch.randn(int(lengths.max()) + 1, len(lengths), 3), len(module.all_weights)
    state = [torch.randn(count, len(lengths), size) for size in (module.proj_size or 5, 5)]
    if form == "unbatched":
        return x[:, 0], None, tuple(part[:, 0] for part in state)
    if form != "dense":
        x[torch.arange(len(x))[:, None] >= lengths] = torch.nan
    if form == "packed":
        return [*pack_padded_sequence(x, lengths, enforce_sorted=False)], None, tuple(state)
    if form == "ragged":
        return Ragged.from_padded(x.transpose(0, 1), lengths), None, tuple(state)
    x = x.transpose(0, int(module.batch_first))
    return x, lengths if form == "lengths" else None, tuple(state)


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
        {"num_layers": 2, "reverse": True, "bias": False},
        {"num_layers": 2, "proj_size": 2, "dropout": 0.5},
    ],
    ids=str,
)
def test_float64_runs_all_layers_in_one_call_of_torchs_op(torch_lstm, options, form):
    module = LSTM(3, 5, **options, **DOUBLE).eval()  # cuDNN's own module has no gradient in eval.
    args = arguments(module, form)
    with fastrnn.backend("reference"):
        expected = outcome(module, args)
    assert not torch_lstm.called
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "RNN module weights are not part")
        assert_close(outcome(module, args), expected, rtol=1e-10, atol=1e-10)
    assert torch_lstm.call_count == 1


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
def test_what_torchs_op_cannot_do_runs_on_the_reference(torch_lstm, options, call):
    out = LSTM(3, 5, **options, **DOUBLE)(torch.randn(4, 2, 3, **DOUBLE), **call)[0]
    assert out.shape == (4, 2, 5) and not torch_lstm.called


def test_dropout_is_nn_lstms_own():
    stock, x = nn.LSTM(3, 5, 2, dropout=0.5).double(), torch.randn(4, 2, 3).double()
    found = []
    for module in (stock, fastrnn.convert(copy.deepcopy(stock))):
        torch.manual_seed(1)
        with torch.no_grad():
            found.append(module(x))
    assert_close(*found, rtol=0, atol=0)


def test_one_place_sends_a_call_to_torchs_op(monkeypatch, torch_lstm):
    module = LSTM(3, 5, 2, bidirectional=True, device=DEVICE)
    args = arguments(module, "lengths")
    expected = outcome(module, args)
    assert not torch_lstm.called
    monkeypatch.setattr(_backend, "prefers_torch", lambda *args, **kwargs: True)
    module.flatten_parameters()
    assert_close(outcome(module, args), expected)
    assert torch_lstm.call_count == 1


@pytest.mark.filterwarnings("ignore:RNN module weights are not part")
@pytest.mark.parametrize("form", ["dense", "lengths"])
def test_autocast_without_kernels(no_kernels, torch_lstm, form):
    module = LSTM(3, 5, 2, device=DEVICE)
    args, dtype = arguments(module, form), torch.float16 if HAS_GPU else torch.bfloat16
    expected = outcome(module, args)
    with torch.autocast(DEVICE.type, dtype):
        found = outcome(module, args)
    assert torch_lstm.call_count == 2
    assert {value.dtype for name, value in found.items() if "result" in name} == {dtype}
    assert_close(found, expected, check_dtype=False, rtol=3e-2, atol=3e-2)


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
    ("form", "options"),
    [("dense", {}), ("lengths", {"bidirectional": True}), ("ragged", {"peepholes": True})],
)
def test_one_compiled_graph_serves_any_size_without_kernels(torch_lstm, form, options):
    torch.compiler.reset()
    module = LSTM(3, 5, **options, **DOUBLE)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, lengths in (("default", [8, 2, 0, 4, 1, 1]), ("fail_on_recompile", [6, 1, 2, 3])):
        args = arguments(module, form, lengths)
        expected = outcome(module, args)
        torch_lstm.reset_mock()
        with torch.compiler.set_stance(stance):
            assert_close(outcome(module, args, compiled), expected)
        assert torch_lstm.call_count == (0 if module.peepholes else 2)  # Once for each pass.


@pytest.mark.compile
@pytest.mark.filterwarnings("ignore:RNN module weights are not part")
def test_an_exported_program_runs_where_there_are_no_kernels(request, torch_lstm):
    module, x = LSTM(3, 5, device=DEVICE), torch.randn(4, 2, 3, device=DEVICE)
    program = torch.export.export(module, (x,)).module()

    def results():
        out = program(x)[0]
        return out, torch.autograd.grad(out.sin().sum(), list(program.parameters()))

    expected = results()
    request.getfixturevalue("no_kernels")
    assert_close(results(), expected)
    assert torch_lstm.call_count == 2
