"""Bad input to a layer or a cell gets an error that names its cause, whichever code would run."""

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence

import fastrnn
from fastrnn import GRU, LSTM, RNN, GRUCell, LSTMCell, Ragged, RNNCell
from tests.support.backends import HOST_KERNELS, Backend
from tests.support.libraries import without_kernels
from tests.support.modules import KINDS

ANY_LAYER = {
    r"lengths\[0\] is 6, outside 0 to 4": lambda m, x: m(x, lengths=[6, 2]),
    r"lengths\[1\] is -1": lambda m, x: m(x, lengths=[4, -1]),
    r"lengths\[0\] is 9223372036854775807": lambda m, x: m(x, lengths=[2**63 - 1, 2]),
    "lengths must hold integers": lambda m, x: m(x, lengths=[3.9, 1.2]),
    r"lengths must have shape \[2\], got \[1\]": lambda m, x: m(x, lengths=[4]),
    "lengths is for padded input": lambda m, x: m(Ragged(x[0], [0, 2]), lengths=[2]),
    r"input must have shape \[4, 2, 3\], got \[4, 2, 2\]": lambda m, x: m(x[..., :2]),
    "input must have 2 or 3 axes": lambda m, x: m(x[None]),
    "input must be a tensor, got list": lambda m, x: m([x]),
    "input must have a floating-point dtype": lambda m, x: m(x.long()),
    "input is torch.float64 on cpu, but the weights": lambda m, x: m(x.double()),
    "resets must have dtype torch.bool": lambda m, x: m(x, resets=torch.zeros(4, 2)),
    r"resets must have shape \[4, 2\]": lambda m, x: m(x, resets=torch.zeros(2, 4).bool()),
    r"offsets\[0\] is -1": lambda m, x: m(Ragged(x[:, 0], [-1, 4])),
    r"offsets\[2\] is 1, below the 3": lambda m, x: m(Ragged(x[:, 0], [0, 3, 1, 4])),
    r"offsets\[2\] is 9, but the last": lambda m, x: m(Ragged(x[:, 0], [0, 2, 9])),
    "row 1 length 3, above max_length 2": lambda m, x: m(Ragged(x[:, 0], [0, 1, 4], 2)),
    r"batch_sizes\[1\] is 3": lambda m, x: m(PackedSequence(x[:, 0], torch.tensor([1, 3]))),
    "batch_sizes sum to 5": lambda m, x: m(PackedSequence(x[:, 0], torch.tensor([3, 2]))),
}
LSTM_ONLY = {
    "hx must be a pair": lambda m, x: m(x, torch.zeros(1, 2, 5)),
    r"h_0 must have shape \[1, 2, \*\]": lambda m, x: m(x, tuple(torch.zeros(2, 1, 3, 5))),
    r"c_0 must have shape \[1, 2, 5\]": lambda m, x: m(x, (torch.zeros(1, 2, 5), x[:1])),
    "weights must have 2 entries": lambda m, x: fastrnn.lstm(x, m.all_weights, bidirectional=True),
    "weights must be equal lists": lambda m, x: fastrnn.lstm(x, m.all_weights[0]),
    r"weight_hh must have shape \[20, 5\]": lambda m, x: fastrnn.lstm(
        x, [[m.weight_ih_l0, torch.ones(24, 6)]]
    ),
    "recurrent_dropout must be from 0 to 1": lambda m, x: LSTM(3, 5, recurrent_dropout=2),
    "recurrent_dropout must be a number, got bool": lambda m, x: LSTM(3, 5, recurrent_dropout=True),
    "reverse must be True or False, got 'no'": lambda m, x: LSTM(3, 5, reverse="no"),
    "peepholes must be a list of tensors, got bool": lambda m, x: fastrnn.lstm(
        x, m.all_weights, peepholes=True
    ),
    "weight_ih is empty": lambda m, x: fastrnn.lstm(
        x.new_ones(4, 2, 20), [[x.new_ones(20, 0), m.weight_hh_l0]]
    ),
    "only weight_ih may be None": lambda m, x: fastrnn.lstm(
        x, [[m.weight_ih_l0, m.weight_hh_l0, None, None]]
    ),
    "reverse=True is for one": lambda m, x: LSTM(3, 5, bidirectional=True, reverse=True),
}
PROJECTED = {
    r"h_0 must have shape \[1, 2, 2\]": lambda m, x: m(x, tuple(torch.zeros(2, 1, 2, 5))),
    r"weight_hr must have shape \[., 5\]": lambda m, x: fastrnn.lstm(
        x, [[*m.all_weights[0][:4], torch.ones(2, 4)]]
    ),
    "only an LSTM has weight_hr": lambda m, x: fastrnn.rnn(x, m.all_weights),
}
GRU_ONLY = {
    "h_0 must be a tensor, got tuple": lambda m, x: m(x, tuple(torch.zeros(2, 1, 2, 5))),
    r"h_0 must have shape \[1, 2, 5\]": lambda m, x: m(x, torch.zeros(1, 2, 4)),
    "h_0 must have dtype torch.float32": lambda m, x: m(x, torch.zeros(1, 2, 5).double()),
    r"weight_ih must have shape \[3 \* hidden": lambda m, x: fastrnn.gru(x, LSTM(3, 5).all_weights),
    r"weight_hh must have shape \[15, 15\]": lambda m, x: fastrnn.rnn(x, m.all_weights),
    "nonlinearity must be": lambda m, x: fastrnn.rnn(x, m.all_weights, nonlinearity="gelu"),
    "Unknown nonlinearity 'gelu'": lambda m, x: RNN(3, 5, nonlinearity="gelu"),
    "proj_size": lambda m, x: GRU(3, 5, proj_size=2),
    "reverse=True is for one": lambda m, x: GRU(3, 5, bidirectional=True, reverse=True),
}
ANY_CELL = {
    r"input must have shape \[2, 3\], got \[2, 2\]": lambda m, x: m(x[0, :, :2]),
    "input must have 1 or 2 axes": lambda m, x: m(x),
    "input must be a tensor, got list": lambda m, x: m([x]),
    "input must have a floating-point dtype": lambda m, x: m(x[0].long()),
    "input is torch.float64 on cpu, but the weights": lambda m, x: m(x[0].double()),
}
LSTM_CELL = {
    "hx must be a pair": lambda m, x: m(x[0], torch.zeros(2, 5)),
    r"c_0 must have shape \[2, 5\], got \[2, 3\]": lambda m, x: m(x[0], (torch.zeros(2, 5), x[0])),
    "c_0 must have dtype": lambda m, x: m(x[0], (torch.zeros(2, 5), torch.zeros(2, 5).double())),
    r"input must have shape \[2, 0\]": lambda m, x: LSTMCell(0, 1, False)(torch.ones(2, 4)),
}
GRU_CELL = {
    r"h_0 must have shape \[2, 5\], got \[1, 2, 5\]": lambda m, x: m(x[0], torch.zeros(1, 2, 5)),
    r"h_0 must have shape \[2, 5\], got \[1, 5\]": lambda m, x: m(x[0], torch.zeros(1, 5)),
    r"h_0 must have shape \[\*\], got \[1, 5\]": lambda m, x: m(x[0, 0], torch.zeros(1, 5)),
    "h_0 must be a tensor, got tuple": lambda m, x: GRUCell(3, 5)(x[0], (x, x)),
    "nonlinearity must be": lambda m, x: RNNCell(3, 5, nonlinearity="gelu")(x[0]),
}
CALLS = {
    "lstm": ANY_LAYER | LSTM_ONLY,
    "projected": PROJECTED,
    "gru": ANY_LAYER | GRU_ONLY,
    "relu": ANY_LAYER,
    "lstm_cell": ANY_CELL | LSTM_CELL,
    "gru_cell": ANY_CELL | GRU_CELL,
    "tanh_cell": ANY_CELL,
}


@pytest.mark.parametrize("route", ["reference", *HOST_KERNELS, "torch"])
@pytest.mark.parametrize("name", CALLS)
def test_bad_input_names_its_cause(subtests, name, route):
    with without_kernels() if route == "torch" else Backend(route).active():
        for message, call in CALLS[name].items():
            with subtests.test(message), pytest.raises((ValueError, TypeError), match=message):
                call(KINDS[name](3, 5), torch.randn(4, 2, 3))
