import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import fastrnn
from fastrnn import Ragged
from fastrnn.ops.rnn.layer import lstm_layer
from fastrnn.reference.rnn import Layer
from tests.support.cases import Case


def make_weights(inputs, hidden, layers=1, directions=1, bias=True, projection=0):
    sizes = {"bias": bias, "bidirectional": directions == 2, "proj_size": projection}
    module = torch.nn.LSTM(inputs, hidden, layers, **sizes)
    return [[weight.detach() * 2 for weight in group] for group in module.all_weights]


def lstm_case(
    name,
    inputs,
    hidden,
    lengths,
    form="lengths",
    *,
    layers=1,
    directions=2,
    bias=True,
    state=True,
    resets=False,
    peepholes=False,
    preprojected=False,
    core=False,
    large=False,
    **options,
):
    """`form` is "dense", "lengths" (padded one step past the longest), "packed" or "ragged"."""

    def build():
        counts, batch = torch.tensor(lengths, dtype=torch.int64), len(lengths)
        steps = max(lengths, default=2) + (form == "lengths")
        x = torch.randn(batch, steps, inputs)
        if not core:
            x[torch.arange(steps) >= counts[:, None]] = torch.nan
        where = {}
        if form == "ragged":
            x = Ragged.from_padded(x, counts)
        elif form == "packed":
            x, *where["packing"] = pack_padded_sequence(x, counts, True, enforce_sorted=False)
        else:
            x = x if options.get("batch_first") else x.transpose(0, 1).contiguous()
            if form == "lengths":
                where["lengths"] = counts
        groups = layers * directions
        if resets:
            where["resets"] = torch.rand((x.values if form == "ragged" else x).shape[:-1]) < 0.3
        if peepholes:
            where["peepholes"] = list(torch.randn(groups, 3, hidden) / 2)
        hx = tuple(torch.randn(2, groups, batch, hidden)) if state else None
        weights = make_weights(inputs, hidden, layers, directions, bias)
        return x, [[None, group[1]] for group in weights] if preprojected else weights, hx, where

    def function(x, weights, hx, where):
        where = dict(where)
        if form == "packed":
            batch_sizes, *order = where.pop("packing")
            x = PackedSequence(x, batch_sizes.cpu(), *order)
        out, *rest = fastrnn.lstm(x, weights, hx, bidirectional=directions == 2, **where, **options)
        return (out.data if form == "packed" else out), rest

    return Case(name, function, build, core=core, large=large)


def strided(x, weights, h0, c0):
    """A transposed input, an expanded state, transposed weights and a summed loss."""
    weights = [[weight.t().contiguous().t() for weight in group] for group in weights]
    hx = (h0.expand(2, 3, 6), c0.expand(2, 3, 6))
    return fastrnn.lstm(x.transpose(0, 1)[..., ::2], weights, hx, bidirectional=True)[0].sum(0)


def masked_state(x, h0, weights, lengths, keep):
    """Recurrent dropout with a fixed mask, which only the one-layer op takes."""
    mask = 2 * keep.to(x.dtype)
    flat = [weight for group in weights for weight in group]
    layer = Layer(x, h0, None, None, flat, lengths, None, None, None, mask, 5, 4, False, 2, True)
    out, _, hn, cn, _ = lstm_layer(layer._replace(cached_tokens=20))
    return out, hn, cn


def final_state_only(x, weights, lengths):
    return fastrnn.lstm(x, weights, lengths=lengths, bidirectional=True)[1][0]


MIXED = [3, 0, 5, 1, 5, 2, 4]


def spread(batch, longest, shortest=0):
    return [shortest + (7 * row + 3) % (longest - shortest + 1) for row in range(batch)]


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
    Case(
        "state-mask",
        masked_state,
        lambda: (
            torch.randn(4, 5, 3),
            torch.randn(2, 5, 19),
            make_weights(3, 19, 1, 2),
            torch.tensor([4, 2, 0, 1, 3]),
            torch.rand(2, 5, 19) < 0.5,
        ),
    ),
    Case(
        "final-state-only",
        final_state_only,
        lambda: (torch.randn(5, 7, 3), make_weights(3, 6, 2, 2), torch.tensor(MIXED)),
    ),
]
