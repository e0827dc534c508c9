"""Cases of the recurrent layers, for any cell."""

from functools import partial

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import fastrnn
from fastrnn import Ragged
from fastrnn.ops.rnn.layer import run_layer
from fastrnn.ops.rnn.step import run_step
from fastrnn.reference.cells import CELLS
from fastrnn.reference.rnn import Layer
from tests.support.cases import Case

FUNCTIONS = {
    "lstm": fastrnn.lstm,
    "gru": fastrnn.gru,
    "rnn_tanh": fastrnn.rnn,
    "rnn_relu": partial(fastrnn.rnn, nonlinearity="relu"),
}
MIXED = [3, 0, 5, 1, 5, 2, 4]


def spread(batch, longest, shortest=0):
    return [shortest + (7 * row + 3) % (longest - shortest + 1) for row in range(batch)]


def make_weights(inputs, hidden, layers=1, directions=1, bias=True, projection=0, cell="lstm"):
    """Twice torch's initial values, except where that would make a recurrence chaotic."""
    sizes = {"bias": bias, "bidirectional": directions == 2, "proj_size": projection}
    module = torch.nn.RNNBase(cell.upper(), inputs, hidden, layers, **sizes)
    scale = 1 if cell.startswith("rnn") else 2
    return [[weight.detach() * scale for weight in group] for group in module.all_weights]


def make_state(cell, sequences, hidden, projection=0, scale=1):
    h, c = scale * torch.randn(2, *sequences, hidden)
    return (h[..., : projection or hidden].contiguous(), c) if cell == "lstm" else h


def layer_case(
    cell,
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
    projection=0,
    state_scale=1,
    recurrent_scale=1,
    core=False,
    large=False,
    **options,
):
    """`cell` is a key of `FUNCTIONS`.

    `form` is "dense", "lengths" (padded one step past the longest), "packed" or "ragged".
    """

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
        hx = make_state(cell, (groups, batch), hidden, projection, state_scale) if state else None
        weights = make_weights(inputs, hidden, layers, directions, bias, projection, cell)
        for group in weights:
            group[1] *= recurrent_scale
        return x, [[None, group[1]] for group in weights] if preprojected else weights, hx, where

    def function(x, weights, hx, where):
        where = dict(where)
        if form == "packed":
            batch_sizes, *order = where.pop("packing")
            x = PackedSequence(x, batch_sizes.cpu(), *order)
        out, *rest = FUNCTIONS[cell](
            x, weights, hx, bidirectional=directions == 2, **where, **options
        )
        return (out.data if form == "packed" else out), rest

    return Case(name, function, build, core=core, large=large)


def masked_case(cell, name, projection=0):
    """Recurrent dropout with a fixed mask, which only the one-layer op takes."""

    def build():
        units = projection or 19
        weights = make_weights(3, 19, 1, 2, projection=projection, cell=cell)
        lengths, keep = torch.tensor([4, 2, 0, 1, 3]), torch.rand(2, 5, units) < 0.5
        return torch.randn(4, 5, 3), torch.randn(2, 5, units), weights, lengths, keep

    def function(x, h0, weights, lengths, keep):
        mask, flat = 2 * keep.to(x.dtype), [weight for group in weights for weight in group]
        layer = Layer(
            x, h0, None, None, flat, lengths, None, None, None, mask, 5, 4, False, 2, True
        )
        out, _, hn, cn, _ = run_layer(CELLS[cell.upper()], layer._replace(cached_tokens=20))
        return (out, hn, cn) if cell == "lstm" else (out, hn)

    return Case(name, function, build)


def slow_gates(hidden):
    """Biases under which a gate keeps all but 0.02% to 5% of a state.

    A state that is rounded to 16 bits at each step then stops decaying, and so does its gradient.
    """
    return -torch.logspace(-3.7, -1.3, hidden).logit()


def slow_decay_case(cell, name, projection=0):
    """The carried state after 64 steps in which it only decays."""

    def build():
        (weights,) = make_weights(2, 16, projection=projection, cell=cell)
        weights[:4] = [weight / 100 for weight in weights[:4]]
        weights[2][16:32] = slow_gates(16)  # The LSTM's forget gate, and the GRU's update gate.
        if cell == "lstm":
            weights[2][:16] = -8
        return torch.randn(64, 3, 2), [weights], 1 + torch.rand(1, 3, 16) / 8

    def function(x, weights, state):
        if cell != "lstm":
            return FUNCTIONS[cell](x, weights, state)[1]
        return fastrnn.lstm(x, weights, (state.new_zeros(1, 3, projection or 16), state))[1][1]

    return Case(name, function, build)


def step_case(cell, name, inputs, hidden, batch, *, bias=True, state_scale=1, **marks):
    """Two steps of a cell, the second from the first's state. A `state_scale` of 0 passes none."""

    def build():
        hx = make_state(cell, (batch,), hidden, scale=state_scale) if state_scale else None
        (weights,) = make_weights(inputs, hidden, bias=bias, cell=cell)
        return torch.randn(batch, inputs), torch.randn(batch, inputs), weights, hx

    def function(first, second, weights, hx):
        between = run_step(CELLS[cell.upper()], first, weights, hx)
        return between, run_step(CELLS[cell.upper()], second, weights, between)

    return Case(name, function, build, **marks)
