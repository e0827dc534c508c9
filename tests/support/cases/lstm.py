from functools import partial

import torch

import fastrnn
from tests.support.cases import Case
from tests.support.layers import (
    MIXED,
    layer_case,
    make_weights,
    masked_case,
    slow_decay_case,
    spread,
    step_case,
)

lstm_case = partial(layer_case, "lstm")


def strided(x, weights, h0, c0):
    """A transposed input, an expanded state, transposed weights and a summed loss."""
    weights = [[weight.t().contiguous().t() for weight in group] for group in weights]
    hx = (h0.expand(2, 3, 6), c0.expand(2, 3, 6))
    return fastrnn.lstm(x.transpose(0, 1)[..., ::2], weights, hx, bidirectional=True)[0].sum(0)


def final_state_only(x, weights, lengths):
    return fastrnn.lstm(x, weights, lengths=lengths, bidirectional=True)[1][0]


EXTRAS = {"resets": True, "peepholes": True, "return_cells": True, "batch_first": True}

CASES = [
    lstm_case("lengths", 3, 4, [2, 0, 3], core=True),
    lstm_case("ragged", 3, 2, [1, 3, 0, 2], "ragged", layers=2, state=False, core=True),
    lstm_case("packed", 2, 3, [2, 3, 1], "packed", core=True),
    lstm_case("extras", 2, 3, [3, 2], resets=True, peepholes=True, return_cells=True, core=True),
    lstm_case("dense", 5, 8, [4] * 3, "dense", directions=1, state=False),
    lstm_case("batch-first", 7, 9, MIXED, batch_first=True, layers=2),
    lstm_case("no-bias", 16, 16, MIXED, bias=False, directions=1),
    lstm_case("one-of-each", 1, 1, [1], "dense", directions=1),
    lstm_case("single-step", 33, 40, [1], "dense", directions=1, layers=2),
    lstm_case("single-step-batch", 20, 35, [1] * 9, "dense"),
    lstm_case("all-empty", 3, 5, [0, 0]),
    lstm_case("no-steps", 3, 5, [0, 0], "dense"),
    lstm_case("no-batch", 3, 5, []),
    lstm_case("no-tokens", 3, 5, [0, 0, 0], "ragged"),
    lstm_case("reverse", 4, 17, MIXED, "ragged", directions=1, reverse=True, resets=True),
    lstm_case("resets", 4, 6, spread(5, 8, 1), "packed", resets=True, layers=2),
    lstm_case("peepholes", 6, 25, MIXED, peepholes=True, return_cells=True, batch_first=True),
    lstm_case("hidden-15", 17, 15, spread(7, 3)),
    lstm_case("hidden-33", 15, 33, spread(17, 3), "ragged"),
    lstm_case("hidden-65", 65, 65, spread(9, 3, 1), "packed", state=False),
    lstm_case("batch-33", 3, 8, spread(33, 4), directions=1),
    lstm_case("preprojected", 16, 2, [2, 0, 3], preprojected=True, core=True),
    lstm_case("preprojected-ragged", 76, 19, MIXED, "ragged", directions=1, preprojected=True),
    lstm_case("preprojected-packed", 40, 5, spread(5, 8, 1), "packed", preprojected=True),
    lstm_case("preprojected-empty", 40, 5, [0, 0], preprojected=True),
    lstm_case("preprojected-wide", 2080, 260, spread(3, 300), preprojected=True, large=True),
    lstm_case("many-short", 50, 64, spread(700, 9), "ragged", resets=True, large=True),
    lstm_case("long", 8, 32, [1500, 900], peepholes=True, resets=True, large=True),
    lstm_case("wide-input", 1100, 48, spread(40, 30, 1), "packed", large=True),
    lstm_case("hidden-300", 70, 300, spread(37, 40), layers=2, large=True),
    lstm_case("hidden-520", 130, 520, [90] * 7, "dense", directions=1, peepholes=True, large=True),
    lstm_case("hidden-1040", 24, 1040, spread(5, 6), "ragged", return_cells=True, large=True),
    Case(
        "strided",
        strided,
        lambda: (torch.randn(3, 4, 10), make_weights(5, 6, 1, 2), *torch.randn(2, 2, 1, 6)),
    ),
    masked_case("lstm", "state-mask"),
    slow_decay_case("lstm", "slow-decay"),
    slow_decay_case("lstm", "projected-slow-decay", projection=5),
    step_case("lstm", "step", 3, 2, 2, core=True),
    step_case("lstm", "step-from-zero", 17, 33, 9, bias=False, state_scale=0),
    step_case("lstm", "step-no-batch", 3, 5, 0),
    lstm_case("projected", 3, 4, [2, 0, 3], projection=2, core=True),
    lstm_case("projected-dense", 5, 8, [4] * 3, "dense", projection=1, directions=1, state=False),
    lstm_case("projected-step", 33, 40, [1], "dense", projection=17, directions=1, layers=2),
    lstm_case("projected-packed", 4, 35, spread(9, 4, 1), "packed", projection=33, bias=False),
    lstm_case("projected-large-state", 4, 6, MIXED, "ragged", projection=5, state_scale=20),
    lstm_case("projected-empty", 3, 5, [0, 0], projection=3),
    lstm_case("projected-extras", 6, 25, MIXED, projection=7, **EXTRAS),
    lstm_case("projected-wide", 70, 520, spread(19, 20), projection=130, layers=2, large=True),
    masked_case("lstm", "projected-state-mask", projection=6),
    Case(
        "final-state-only",
        final_state_only,
        lambda: (torch.randn(5, 7, 3), make_weights(3, 6, 2, 2), torch.tensor(MIXED)),
    ),
]
