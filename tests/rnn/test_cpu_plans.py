"""Each way of dividing a layer among CPU threads gives the right results, for each cell."""

import pytest
import torch

from fastrnn._backend import cpu_extension
from fastrnn._comparison import verify
from tests.support.layers import layer_case, masked_case, spread

LENGTHS = spread(15, 5)
LSTM_EXTRAS = {"resets": True, "peepholes": True, "return_cells": True}
CASES = {
    "lstm": layer_case("lstm", "", 40, 53, LENGTHS, **LSTM_EXTRAS),
    "projected": layer_case("lstm", "", 9, 53, LENGTHS, projection=21, **LSTM_EXTRAS),
    "projected-step": layer_case("lstm", "", 9, 53, [1, 1, 1], "dense", projection=35),
    "gru": layer_case("gru", "", 40, 53, LENGTHS, "ragged", resets=True),
    "gru-step": layer_case("gru", "", 40, 53, [1, 1], "dense", directions=1),
    "gru-preprojected": layer_case("gru", "", 2 * 3 * 53, 53, LENGTHS, preprojected=True),
    "rnn": layer_case("rnn_tanh", "", 2, 53, LENGTHS, state=False),
}
MASKED = {
    "gru": masked_case("gru", ""),
    "projected": masked_case("lstm", "", projection=18),
}


def force_plan(groups=0, teams=0, members=0):
    """Returns how many calls used the plan that was forced before."""
    return cpu_extension().rnn_force_plan({"groups": groups, "teams": teams, "members": members})


def verify_with_plan(threads, case, dtype, groups, teams, members):
    threads(teams * members)
    force_plan(groups, teams, members)
    try:
        verify(case.function, case.args(), dtype, "cpu")
    finally:
        uses = force_plan()
    assert uses >= 2  # Forward and backward.


@pytest.mark.parametrize("plan", [(1, 2, 1), (3, 3, 1), (1, 1, 2), (1, 1, 4), (2, 2, 2)], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_groups_teams_and_members(threads, name, plan):
    verify_with_plan(threads, CASES[name], torch.float32, *plan)


@pytest.mark.parametrize("name", CASES)
def test_members_in_bfloat16(threads, name):
    verify_with_plan(threads, CASES[name], torch.bfloat16, 1, 1, 3)


@pytest.mark.parametrize("name", MASKED)
def test_members_with_recurrent_dropout(threads, name):
    verify_with_plan(threads, MASKED[name], torch.float32, 1, 1, 2)
