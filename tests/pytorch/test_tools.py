"""The ops inside torch's tracers, counters and contexts."""

import subprocess
import sys
from functools import partial
from importlib import import_module

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastrnn
from fastrnn import LSTM, Ragged
from fastrnn._comparison import placed, results_and_gradients, tensors_in
from fastrnn._imports import when_imported
from tests.support.backends import DEVICE
from tests.support.calls import assert_agree
from tests.support.cases import first_of_each_op

CORE = first_of_each_op(lambda case: case.core)
each_op = pytest.mark.parametrize("case", CORE.values(), ids=CORE)
trace = torch.jit._trace.trace  # TensorBoard calls this, also where the public name is gone.


class Encoder(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.lstm = LSTM(3, 5, 2, **options, device=DEVICE)

    def forward(self, x, lengths=None):
        out, (h, _) = self.lstm(x, lengths=lengths)
        return out.sum(0) + h[-1]


def batch(steps, lengths):
    return torch.randn(steps, len(lengths), 3, device=DEVICE), torch.tensor(lengths, device=DEVICE)


def assert_same_run(traced, model, args):
    found = [module(*args) for module in (traced, model)]
    assert_close(*found)
    assert_close(*[torch.autograd.grad(y.sum(), list(model.parameters())) for y in found])


@pytest.mark.filterwarnings("ignore")
def test_tensorboard_draws_the_graph(tmp_path):
    pytest.importorskip("tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        writer.add_graph(Encoder(), batch(4, [4, 2])[0])
    assert b"aten::lstm" in next(tmp_path.iterdir()).read_bytes()


@pytest.mark.filterwarnings("ignore:RNN module weights", "ignore:.*torch.jit.trace")
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_a_trace_is_nn_lstms_and_runs_at_another_size():
    model = Encoder()
    assert_same_run(trace(model, batch(4, [4, 2])[0]), model, batch(6, [6] * 3)[:1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"peepholes": True}], ids=str)
def test_a_trace_with_lengths_serves_its_own_shape(options):
    model = Encoder(**options)
    traced = trace(model, batch(4, [4, 2]))
    assert_same_run(traced, model, batch(4, [0, 3]))
    with pytest.raises(RuntimeError, match=r"input must have shape \[4, 2, 3\]"):
        traced(*batch(5, [4, 2]))


@pytest.mark.filterwarnings("ignore")
@each_op
def test_every_op_passes_the_tracers_check(kernel_backend, case):
    args = placed(case.args(), torch.float32, kernel_backend.device)
    leaves, structure = torch.utils._pytree.tree_flatten(args)
    tensors = tuple(tensors_in(leaves))

    def function(*tensors):
        given = iter(tensors)
        rebuilt = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        return tuple(tensors_in(case.function(*structure.unflatten(rebuilt))))

    assert_agree(trace(function, tensors)(*tensors), function(*tensors))


def test_fx_records_one_call_of_the_module():
    model, args = Encoder(dropout=0.5), batch(4, [4, 2])
    traced = torch.fx.symbolic_trace(model)
    assert [node.target for node in traced.graph.find_nodes(op="call_module")] == ["lstm"]
    assert_close(traced.eval()(*args), model.eval()(*args))


def test_fx_says_what_to_do_where_it_cannot_trace():
    hooked = Encoder()
    hooked.lstm.register_forward_hook(lambda *args: None)
    for model in (hooked, nn.Sequential(hooked.lstm)):
        with pytest.raises(torch.fx.proxy.TraceError, match=r"call fastrnn\.revert"):
            torch.fx.symbolic_trace(model)
    with pytest.raises(TypeError, match=r"torch\.fx\.wrap"):
        torch.fx.symbolic_trace(lambda x: fastrnn.masked_attention(x, x, x))


def flops(function):
    """Of the forward pass, and of both."""
    with FlopCounterMode(display=False) as counter:
        out = tensors_in(function())[0]
        forward = counter.get_total_flops()
        out.sum().backward()
    return forward, counter.get_total_flops()


def test_the_lstms_flops_are_those_of_its_real_tokens():
    module, lengths = LSTM(6, 8, device=DEVICE), [5, 3, 2]
    x = torch.randn(5, 3, 6, device=DEVICE, requires_grad=True)
    assert flops(lambda: module(pack_padded_sequence(x, lengths))) == (8960, 3 * 8960)
    assert flops(lambda: module(x, lengths=lengths)) == (8960, 3 * 8960)
    assert flops(lambda: module(x.detach(), lengths=lengths))[1] == 3 * 8960 - 2 * 10 * 6 * 32


def test_nn_lstm_counts_no_flops_on_onednn():
    assert flops(lambda: nn.LSTM(6, 8)(torch.randn(5, 3, 6))) == (0, 0)


def test_the_other_ops_flops_are_those_of_their_references():
    def rand(*shape):
        return torch.randn(*shape, device=DEVICE, requires_grad=True)

    rows = [Ragged.from_lengths(rand(2 * n, 4), [n, n]) for n in (3, 5, 5)]
    weights = (rand(16, 8), rand(16, 4), None, None, rand(4, 4))
    for call in (
        partial(fastrnn.masked_attention, rand(2, 3, 4), rand(2, 5, 4), rand(2, 5, 6)),
        partial(fastrnn.masked_attention, *rows),
        partial(fastrnn.attention_decoder, *rows, None, *weights),
        partial(fastrnn.vocab_cross_entropy, rand(3, 4), rand(9, 4), [1, 2, 3]),
    ):
        with fastrnn.backend("reference"), FlopCounterMode(display=False) as counter:
            call()
        assert flops(call) == (counter.get_total_flops(), 3 * counter.get_total_flops())
    padded = partial(fastrnn.masked_attention, rand(2, 4), *rand(2, 2, 5, 4), lengths=[1, 3])
    assert flops(padded)[0] == 2 * 4 * (4 + 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@each_op
def test_another_default_device_changes_nothing(case, dtype):
    args = placed(case.args(), dtype, "cpu")
    expected = case.function(*args)
    with torch.device("meta"):
        found = case.function(*args)
    assert_close(tensors_in(found), tensors_in(expected))


def test_a_list_of_lengths_ignores_the_default_device():
    module, x = LSTM(3, 5), torch.randn(4, 2, 3)

    def results():
        rows = Ragged.from_padded(x.transpose(0, 1), [4, 2])
        nested = Ragged(Ragged.from_packed(rows.to_packed()), [0, 2])
        picked = fastrnn.sub_nested_seq(nested, [[1]]).to_padded()
        return module(x, lengths=[4, 2]), fastrnn.masked_softmax(x[0], lengths=[1, 2]), picked

    expected = results()
    with torch.device("meta"):
        found = results()
    assert_close(found, expected)


@pytest.mark.parametrize("names", [("reference", "auto"), ("auto", "reference")], ids="-".join)
@each_op
def test_a_checkpoint_recomputes_on_the_backend_of_its_forward_pass(case, names):
    def checkpointed(*args):
        with fastrnn.backend(names[0]):
            return checkpoint(lambda: case.function(*args), use_reentrant=False)

    args = placed(case.args(), torch.float32, DEVICE)
    with fastrnn.backend(names[0]):
        expected = results_and_gradients(case.function, args, torch.float32)
    with fastrnn.backend(names[1]):
        assert_close(results_and_gradients(checkpointed, args, torch.float32), expected)


@pytest.mark.compile
def test_a_program_exported_on_the_reference_holds_no_op_of_ours():
    model, args = Encoder(), batch(3, [3, 2])
    with fastrnn.backend("reference"):
        program = torch.export.export(model, args)
    assert not [node for node in program.graph.nodes if str(node.target).startswith("fastrnn")]
    assert_close(program.module()(*args), model(*args))


def test_a_callback_waits_for_its_module_and_cannot_stop_the_import(tmp_path, monkeypatch):
    (tmp_path / "arrives_later.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    when_imported("arrives_later")(lambda module: module.missing)
    when_imported("arrives_later")(lambda module: seen.append(module.value))
    assert not seen
    with pytest.warns(UserWarning, match="cannot extend this version of torch.*missing"):
        import_module("arrives_later")
    when_imported("arrives_later")(lambda module: seen.append(module.value + 1))
    assert seen == [1, 2]


def test_a_forked_child_finishes_after_its_parent_used_threads():
    code = """
import os, signal, torch, fastrnn
torch.set_num_threads(2)
lstm, x = fastrnn.LSTM(64, 256, bidirectional=True), torch.randn(20, 32, 64)
expected = lstm(x)[0]
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(not torch.equal(lstm(x)[0], expected))
print(os.waitpid(child, 0)[1], torch.equal(lstm(x)[0], expected), torch.get_num_threads())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "0 True 2\n"
