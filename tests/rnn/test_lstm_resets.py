"""`resets` in a container must have the rows of the input."""

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close

import fastrnn
from fastrnn import Ragged

FORMS = {
    "ragged": Ragged.from_list,
    "packed": lambda rows: pack_sequence(rows, enforce_sorted=False),
}


def tokens(*lengths):
    return [torch.randn(length, 2) for length in lengths]


def flags(*lengths):
    return [torch.arange(length) == 1 for length in lengths]


@pytest.mark.parametrize("form", FORMS)
def test_the_same_rows_equal_padded_input(form):
    lstm, rows, pad = fastrnn.LSTM(2, 3), tokens(3, 2), torch.nn.utils.rnn.pad_sequence
    expected = lstm(pad(rows), lengths=[3, 2], resets=pad(flags(3, 2)))[1]
    assert_close(lstm(FORMS[form](rows), resets=FORMS[form](flags(3, 2)))[1], expected)
    if form == "packed":  # Sorted already, so without an order of its own.
        assert_close(lstm(FORMS[form](rows), resets=pack_sequence(flags(3, 2)))[1], expected)


@pytest.mark.parametrize("lengths", [(2, 3), (4, 1), (5,)])
@pytest.mark.parametrize("form", FORMS)
def test_other_rows_are_refused(form, lengths):
    with pytest.raises(ValueError, match=r"resets\.(offsets|batch_sizes|sorted_indices)"):
        fastrnn.LSTM(2, 3)(FORMS[form](tokens(3, 2)), resets=FORMS[form](flags(*lengths)))


def test_another_form_is_refused():
    with pytest.raises(TypeError, match="resets is a Ragged, but input is a PackedSequence"):
        fastrnn.LSTM(2, 3)(pack_sequence(tokens(3, 2)), resets=Ragged.from_list(flags(3, 2)))
