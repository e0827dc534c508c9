from functools import partial

import torch

import fastrnn
from tests.support.cases import Case
from tests.support.layers import MIXED, layer_case, masked_case, spread, step_case

tanh_case, relu_case = partial(layer_case, "rnn_tanh"), partial(layer_case, "rnn_relu")


def growing():
    """Positive weights and inputs, so that h grows at each step, to about 1000."""
    weights = [torch.rand(6, 3), torch.rand(6, 6) / 2 + 0.1]
    return torch.rand(10, 3, 3), [weights], torch.tensor([10, 0, 7])


def relu_rnn(x, weights, lengths):
    return fastrnn.rnn(x, weights, lengths=lengths, nonlinearity="relu")


CASES = [
    tanh_case("lengths", 3, 4, [2, 0, 3], resets=True, core=True),
    tanh_case("packed", 2, 3, [2, 3, 1], "packed", layers=2, state=False),
    tanh_case("single-step", 33, 40, [1], "dense", directions=1, bias=False),
    tanh_case("all-empty", 3, 5, [0, 0]),
    tanh_case("reverse", 4, 17, MIXED, "ragged", directions=1, reverse=True, resets=True),
    tanh_case("hidden-65", 65, 65, spread(17, 3), batch_first=True),
    tanh_case("preprojected", 38, 19, MIXED, preprojected=True),
    tanh_case("large-state", 4, 9, MIXED, state_scale=8),
    tanh_case("many-short", 50, 64, spread(700, 9), "ragged", resets=True, large=True),
    tanh_case("hidden-520", 70, 520, spread(37, 40), layers=2, large=True),
    masked_case("rnn_tanh", "state-mask"),
    step_case("rnn_tanh", "step", 17, 33, 9),
    # Few units, since one that rounding moves across zero gets quite another gradient.
    relu_case("relu", 3, 4, [2, 0, 3], "ragged", core=True),
    relu_case("relu-large-state", 4, 5, MIXED, resets=True, state_scale=100),
    step_case("rnn_relu", "relu-step", 3, 5, 2),
    Case("relu-growth", relu_rnn, growing),
]
