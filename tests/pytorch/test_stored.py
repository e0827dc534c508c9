"""Pickles and exported programs of earlier releases load, and give the values that they gave."""

import pytest
import torch

import fastrnn
from tests.support import ROOT
from tests.support.backends import DEVICE
from tests.support.calls import assert_agree
from tests.support.stored import data_outcome, outcome
from tests.support.stored.make import family

STORED = ROOT / "tests/support/stored"
CONTAINERS = [fastrnn.Ragged, fastrnn.Beam, fastrnn.Beams, fastrnn.Hypothesis]


def each(*patterns):
    paths = sorted(path for pattern in patterns for path in STORED.glob(f"*/{pattern}"))
    return pytest.mark.parametrize(
        "path", paths, ids=lambda path: f"{path.parent.name}-{path.stem}"
    )


def values_of(path):
    return torch.load(path.with_name("values.pt"))[path.stem]


def load_program(path):
    with torch.serialization.safe_globals(CONTAINERS):  # For its example inputs.
        return torch.export.load(path)


@each("module.pt", "converted.pt")
def test_pickled_modules(path):
    module = torch.load(path, DEVICE, weights_only=False)
    args, expected = values_of(path)
    (layer,) = [part for part in module.modules() if type(part) is fastrnn.LSTM]
    assert [known() for known in layer._flat_weight_refs] == layer._flat_weights
    assert list(map(id, layer._flat_weights)) == [id(w) for ws in layer.all_weights for w in ws]
    assert_agree(outcome(module, tuple(arg.to(DEVICE) for arg in args)), expected)


@each("module_*.pt")
def test_pickles_of_the_other_classes(path):
    module = torch.load(path, DEVICE, weights_only=False)
    (x,), expected = values_of(path)
    assert type(module).__module__ == "fastrnn.modules"
    assert_agree(outcome(module, (x.to(DEVICE),)), expected)


@each("converted.pt")
def test_a_pickled_conversion_reverts(path):
    module = fastrnn.revert(torch.load(path, weights_only=False))
    args, expected = values_of(path)
    assert type(module[1]) is torch.nn.LSTM
    assert_agree(outcome(module, args), expected)


@each("data.pt")
def test_pickled_containers(path):
    with torch.serialization.safe_globals(CONTAINERS):
        data = torch.load(path, DEVICE)
    logits, expected = values_of(path)
    assert_agree(data_outcome(data, logits.to(DEVICE)), expected)


@pytest.mark.compile
@each("*.pt2")
def test_exported_programs(path):
    program = load_program(path)
    module, args = program.module(), program.example_inputs[0]
    has_gradients = "backward" not in path.stem and path.stem != "frozen"
    assert_agree(outcome(module, args) if has_gradients else module(*args), values_of(path))


@pytest.mark.compile
@each("frozen.pt")
def test_pickles_of_frozen_modules(path):
    args = load_program(path.with_suffix(".pt2")).example_inputs[0]
    assert_agree(family(*args, **torch.load(path, weights_only=False)), values_of(path))


@pytest.mark.compile
@each("lstm.pt2")
def test_a_dynamic_program_serves_other_sizes(path):
    module = load_program(path).module()
    lstm = fastrnn.LSTM(3, 2, bidirectional=True, peepholes=True)
    lstm.load_state_dict({name.split(".")[-1]: w for name, w in module.state_dict().items()})
    x, lengths, resets = torch.randn(6, 3, 3), torch.tensor([6, 0, 4]), torch.rand(6, 3) < 0.3
    tokens = fastrnn.Ragged.from_lengths(torch.randn(9, 3), [7, 2])
    expected = lstm(x, lengths=lengths, resets=resets, return_cells=True), lstm(tokens)
    assert_agree(module(x, lengths, resets, tokens), expected)


@pytest.mark.compile
def test_stored_programs_use_every_op():
    graphs = [load_program(path).graph for path in STORED.glob("*/*.pt2")]
    targets = {str(node.target) for graph in graphs for node in graph.nodes}
    used = {target.split(".")[1] for target in targets if target.startswith("fastrnn.")}
    names = torch._C._dispatch_get_all_op_names()
    assert used == {name.split("::")[1] for name in names if name.startswith("fastrnn::")}
