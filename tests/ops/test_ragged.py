import pickle

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.testing import assert_close
from torch.utils import _pytree as pytree

from fastrnn import Ragged
from tests.support.backends import DEVICE


def rows_of(*lengths):
    return [torch.randn(length, 3, device=DEVICE) for length in lengths]


def test_constructors_agree():
    rows = rows_of(2, 0, 4, 1)
    padded = pad_sequence(rows, batch_first=True, padding_value=9)
    for ragged in (
        Ragged(torch.cat(rows), [0, 2, 2, 6, 7]),
        Ragged(torch.cat(rows), torch.tensor([0, 2, 2, 6, 7], dtype=torch.int32, device=DEVICE)),
        Ragged.from_list(rows),
        Ragged.from_lengths(torch.cat(rows), [2, 0, 4, 1]),
        Ragged.from_padded(padded, torch.tensor([2, 0, 4, 1], device=DEVICE)),
        Ragged.from_nested(torch.nested.nested_tensor(rows, layout=torch.jagged)),
    ):
        assert (len(ragged), ragged.max_length, ragged.lengths.tolist()) == (4, 4, [2, 0, 4, 1])
        assert_close(ragged.to_list(), rows)
        assert_close(ragged.to_padded(9), padded)
        assert_close(ragged.to_nested().unbind(), rows)


@pytest.mark.parametrize("lengths", [(2, 4, 1, 4), (3, 2, 2)])
def test_packed_round_trip(lengths):
    rows = rows_of(*lengths)
    packed = pack_sequence(rows, enforce_sorted=list(lengths) == sorted(lengths, reverse=True))
    assert_close(Ragged.from_packed(packed).to_list(), rows)
    ours = Ragged.from_list(rows).to_packed()
    assert_close(torch.nn.utils.rnn.unpack_sequence(ours), rows)


def test_jagged_tensor_with_holes():
    padded, lengths = torch.randn(2, 5, 3), torch.tensor([3, 1])
    nested = torch.nested.narrow(padded, 1, 0, lengths, layout=torch.jagged)
    assert_close(Ragged.from_nested(nested).to_list(), [padded[0, :3], padded[1, :1]])


def test_nested():
    groups = [rows_of(2, 1), [], rows_of(3)]
    nested = Ragged.from_list(groups)
    assert nested.offsets.tolist() == [0, 2, 2, 3]
    assert nested.values.offsets.tolist() == [0, 2, 3, 6]
    assert_close(nested.to_list(), groups)
    padded = nested.to_padded()
    assert padded.shape == (3, 2, 3, 3)
    assert_close(padded[0, 1, :1], groups[0][1])
    assert padded.count_nonzero() == 18
    assert nested.to(torch.float16).innermost.values.dtype == torch.float16


def test_no_rows():
    ragged = Ragged.from_lengths(torch.zeros(0, 3), [])
    assert ragged.to_padded().shape == (0, 0, 3)
    assert ragged.to_list() == []


def test_gradients_flow_through_conversions():
    def convert(x):
        ragged = Ragged.from_packed(Ragged.from_padded(x, [2, 3]).to_packed())
        return ragged.to_padded()

    assert torch.autograd.gradcheck(convert, torch.randn(2, 4, 2).double().requires_grad_())


def test_is_a_pytree_and_pickles():
    nested = Ragged.from_list([rows_of(2, 1), rows_of(3)])
    assert len(pytree.tree_leaves(nested)) == 3
    for duplicate in (pytree.tree_map(torch.clone, nested), pickle.loads(pickle.dumps(nested))):
        assert_close(duplicate.to_list(), nested.to_list())


@pytest.mark.compile
def test_is_built_and_padded_inside_a_full_graph():
    def pad_rows(values, lengths):
        offsets = Ragged.from_lengths(values, lengths).offsets
        return Ragged(values * 2, offsets, 4).to_padded()

    args = (torch.randn(5, 2), torch.tensor([3, 0, 2]))
    compiled = torch.compile(pad_rows, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*args), pad_rows(*args))


VALUES = torch.zeros(4, 2)
BAD_INPUT = {
    "values must be a tensor or a Ragged": lambda: Ragged([1.0], [0, 1]),
    "got a scalar": lambda: Ragged(torch.tensor(1.0), [0, 1]),
    "offsets must hold integers": lambda: Ragged(VALUES, [0.0, 4.0]),
    "offsets must be a tensor or a list": lambda: Ragged(VALUES, "04"),
    r"offsets must have shape \[\*\]": lambda: Ragged(VALUES, [[0, 4]]),
    "one entry more than there are rows": lambda: Ragged(VALUES, []),
    "max_length must not be negative": lambda: Ragged(VALUES, [0, 4], -1),
    r"offsets\[0\] is 1": lambda: Ragged(VALUES, [1, 4]).to_padded(),
    "gives row 1 a negative length": lambda: Ragged(VALUES, [0, 3, 2, 4]).to_list(),
    "above max_length 2": lambda: Ragged(VALUES, [0, 3, 4], 2).to_padded(),
    r"lengths\[1\] is -1": lambda: Ragged.from_lengths(VALUES, [4, -1, 1]),
    "lengths sum to 3, but values has 4": lambda: Ragged.from_lengths(VALUES, [1, 2]),
    r"lengths\[2\] is 3, outside 0 to 2": lambda: Ragged.from_padded(VALUES, [1, 2, 3, 0]),
    r"lengths must have shape \[4\]": lambda: Ragged.from_padded(VALUES, [1, 2]),
    "at least one tensor": lambda: Ragged.from_list([]),
    "row 1 is empty": lambda: Ragged(VALUES, [0, 4, 4]).to_packed(),
    "this Ragged is nested": lambda: Ragged(Ragged(VALUES, [0, 4]), [0, 1]).to_nested(),
    r"values must have shape \[4, 2\]": lambda: Ragged(VALUES, [0, 4]).with_values(VALUES[:3]),
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_names_its_cause(message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD_INPUT[message]()


@pytest.mark.compile
def test_from_padded_pads_to_the_longest_row_eager_and_compiled():
    def round_trip(x, lengths):
        return Ragged.from_padded(x, lengths).to_padded()

    args = (torch.randn(2, 6, device=DEVICE), torch.tensor([3, 2], device=DEVICE))
    assert round_trip(*args).shape == (2, 3)
    for fullgraph in (False, True):
        torch.compiler.reset()
        compiled = torch.compile(round_trip, fullgraph=fullgraph, backend="aot_eager")
        assert_close(compiled(*args), round_trip(*args))


@pytest.mark.parametrize("device", ["meta", DEVICE])
def test_a_given_bound_survives_a_move(device):
    assert Ragged(torch.ones(5), [0, 2, 5], max_length=8).to(device).max_length == 8
    assert Ragged(torch.ones(5), [0, 2, 5]).to(device).max_length == 3
