"""Plain `torch.onnx.export` writes standard nodes, which ONNX Runtime runs at any size."""

import io
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import fastrnn
from fastrnn import LSTM, Ragged
from fastrnn._comparison import tensors_in
from tests.support.modules import KINDS, random_state

if sys.version_info >= (3, 15):
    pytest.skip("left out: ONNX Runtime has no build for Python 3.15", allow_module_level=True)
onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

pytestmark = [pytest.mark.compile, pytest.mark.filterwarnings("ignore")]
both_exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["default", "torchscript"])


class Model(nn.Module):
    """`call(layer, *args)`, with its results in one flat tuple."""

    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, *args):
        return tuple(torch.utils._pytree.tree_leaves(self.call(self.layer, *args)))


def export(model, args, axes, dynamo):
    """The file's bytes. `axes` names each argument's free axes."""
    names = [f"input{i}" for i in range(len(args))]
    if dynamo:
        shapes = (tuple(dict.fromkeys(free, torch.export.Dim.DYNAMIC) for free in axes),)
        program = torch.onnx.export(model, args, input_names=names, dynamic_shapes=shapes)
        return program.model_proto.SerializeToString()
    file, free = io.BytesIO(), dict(zip(names, axes, strict=True))
    torch.onnx.export(model, args, file, input_names=names, dynamic_axes=free, dynamo=False)
    return file.getvalue()


def assert_runs_alike(file, model, args):
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    found = session.run(None, {f"input{i}": arg.numpy() for i, arg in enumerate(args)})
    assert_close(tuple(map(torch.from_numpy, found)), model(*args))


def nodes(file, kind="LSTM"):
    model = onnx.load_from_string(file)
    onnx.checker.check_model(model)
    assert {node.domain for node in model.graph.node} == {""}
    return [node for node in model.graph.node if node.op_type == kind]


@pytest.mark.parametrize(
    ("name", "dynamo"),
    [("lstm", True), ("tanh", True), ("lstm", False), ("projected", False), ("gru", False)],
)
def test_a_converted_model_exports(name, dynamo):
    layer = KINDS[name].stock(3, 5, 2, dropout=0.5)
    model = fastrnn.convert(Model(layer, lambda layer, x: layer(x))).eval()
    file = export(model, (torch.randn(4, 2, 3),), [[0, 1]], dynamo)
    assert len(nodes(file, KINDS[name].name)) == 2
    for steps, batch in ((7, 3), (1, 1)):
        assert_runs_alike(file, model, (torch.randn(steps, batch, 3),))


@both_exporters
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("lstm", {"reverse": True, "peepholes": True, "bias": False, "recurrent_dropout": 0.5}),
        ("projected", {"bidirectional": True}),
        ("gru", {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        ("relu", {"bidirectional": True}),
    ],
)
def test_lengths_become_sequence_lens(name, options, dynamo):
    def call(layer, x, lengths, *states):
        return layer(x, states if len(states) == 2 else states[0], lengths=lengths)

    def batch(steps, lengths):
        x = torch.randn(steps, len(lengths), 3).transpose(0, int(layer.batch_first)).contiguous()
        states = [state.detach() for state in tensors_in(random_state(layer, len(lengths)))]
        return x, torch.tensor(lengths), *states

    layer = KINDS[name](3, 5, **options)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.4)
    model, args = Model(layer, call).eval(), batch(4, [4, 2, 3])
    file = export(model, args, [[0, 1], [0], [1], [1]][: len(args)], dynamo)
    found = nodes(file, KINDS[name].name)
    assert [bool(node.input[4]) for node in found] == [True] * layer.num_layers
    for steps, lengths in ((7, [2, 0, 6, 5, 1]), (1, [1]), (3, [0, 0])):
        assert_runs_alike(file, model, batch(steps, lengths))


@both_exporters
def test_cells_export(dynamo):
    def call(cells, x):
        return [cell(x, cell(x)) for cell in cells]

    cells = nn.ModuleList(KINDS[name](3, 5) for name in ("lstm_cell", "gru_cell", "relu_cell"))
    model = Model(cells, call).eval()
    file = export(model, (torch.randn(2, 3),), [[0]], dynamo)
    assert_runs_alike(file, model, (torch.randn(5, 3),))


def test_unbatched_input_and_a_bare_module():
    lstm, x = LSTM(3, 5).eval(), torch.randn(4, 3)
    program = torch.onnx.export(lstm, (x,), input_names=["input0"])
    model = Model(lstm, lambda lstm, x: lstm(x))
    assert_runs_alike(program.model_proto.SerializeToString(), model, (x,))


def test_code_that_packs_exports_as_it_does_with_nn_lstm():
    def call(lstm, x, lengths):
        return pad_packed_sequence(lstm(pack_padded_sequence(x, lengths))[0])[0]

    model = fastrnn.convert(Model(nn.LSTM(3, 5, 2, bidirectional=True), call)).eval()
    file = export(model, (torch.randn(4, 2, 3), torch.tensor([4, 2])), [[0, 1], [0]], False)
    assert [bool(node.input[4]) for node in nodes(file)] == [True] * 2
    assert_runs_alike(file, model, (torch.randn(6, 3, 3), torch.tensor([6, 5, 1])))


@both_exporters
@pytest.mark.parametrize(
    ("named", "call"),
    [
        ("resets", lambda lstm, x: lstm(x, resets=x[..., 0] > 0)),
        ("return_cells", lambda lstm, x: lstm(x, return_cells=True)),
        ("Ragged", lambda lstm, x: lstm(Ragged(x[0], [0, 2]))[0].values),
        (
            "recurrent_dropout",
            lambda lstm, x: fastrnn.lstm(x, lstm.all_weights, recurrent_dropout=0.5),
        ),
    ],
)
def test_an_option_without_an_onnx_form_is_named(named, call, dynamo):
    with pytest.raises(RuntimeError, match=f"ONNX has no recurrent node with {named}"):
        export(Model(LSTM(3, 5), call).eval(), (torch.randn(4, 2, 3),), [[0]], dynamo)


def test_attention_after_an_lstm_exports_through_its_reference():
    def call(lstm, x, lengths):
        out, (h, _) = lstm(x, lengths=lengths)
        return fastrnn.masked_attention(h[0], out, out, lengths=lengths)

    model = Model(LSTM(3, 5, batch_first=True), call).eval()
    file = export(model, (torch.randn(2, 4, 3), torch.tensor([4, 2])), [[0, 1], [0]], True)
    assert_runs_alike(file, model, (torch.randn(3, 6, 3), torch.tensor([1, 6, 0])))
