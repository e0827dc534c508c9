from functools import partial

from tests.support.layers import MIXED, layer_case, masked_case, slow_decay_case, spread, step_case

gru_case = partial(layer_case, "gru")

CASES = [
    gru_case("lengths", 3, 4, [2, 0, 3], resets=True, core=True),
    gru_case("packed", 2, 3, [2, 3, 1], "packed", core=True),
    gru_case("ragged", 3, 2, [1, 3, 0, 2], "ragged", layers=2, state=False),
    gru_case("dense", 5, 8, [4] * 3, "dense", directions=1, state=False),
    gru_case("no-bias", 16, 16, MIXED, bias=False, directions=1, batch_first=True),
    gru_case("single-step", 33, 40, [1], "dense", directions=1, layers=2),
    gru_case("all-empty", 3, 5, [0, 0]),
    gru_case("no-batch", 3, 5, []),
    gru_case("reverse", 4, 17, MIXED, "ragged", directions=1, reverse=True, resets=True),
    gru_case("hidden-33", 15, 33, spread(17, 3), "ragged"),
    gru_case("hidden-65", 65, 65, spread(9, 3, 1), "packed"),
    gru_case("preprojected", 114, 19, MIXED, preprojected=True),
    # The update gate carries such a state on, where an LSTM's h is within 1 after a step.
    gru_case("large-state", 4, 9, MIXED, state_scale=8),
    gru_case("huge-state", 4, 9, MIXED, state_scale=50, recurrent_scale=0.02),
    gru_case("nearly-empty-wave", 9, 17, [2] * 74 + [0] * 72, large=True),
    gru_case("many-short", 50, 64, spread(700, 9), "ragged", resets=True, large=True),
    gru_case("long", 8, 32, [1500, 900], large=True),
    gru_case("hidden-300", 70, 300, spread(37, 40), layers=2, large=True),
    gru_case("hidden-1040", 530, 1040, spread(5, 6), "ragged", directions=1, large=True),
    masked_case("gru", "state-mask"),
    slow_decay_case("gru", "slow-decay"),
    step_case("gru", "step", 3, 2, 2, core=True),
    step_case("gru", "step-from-zero", 17, 33, 9, bias=False, state_scale=0),
    step_case("gru", "step-large-state", 40, 70, 1, state_scale=8),
]
