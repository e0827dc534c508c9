"""The functional forms of the recurrent layers."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastrnn._validation import Indices
from fastrnn.ops.rnn.forms import Sequences, State
from fastrnn.ops.rnn.stack import Weights, run_stack
from fastrnn.reference.cells import GRU, LSTM, rnn_cell


def lstm(
    input: Sequences,
    weights: Weights,
    hx: State | None = None,
    *,
    lengths: Indices | None = None,
    resets: Sequences | None = None,
    batch_first: bool = False,
    bidirectional: bool = False,
    reverse: bool = False,
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    training: bool = True,
    peepholes: Sequence[Tensor] | None = None,
    return_cells: bool = False,
) -> tuple[Any, ...]:
    """Run an LSTM, as `fastrnn.LSTM` does, with the given weights.

    Args:
        input: `[T, B, I]` (`[B, T, I]` if `batch_first`), unbatched `[T, I]`, a `PackedSequence`,
            or a `Ragged`, whose innermost rows are the sequences.
        weights: as `nn.LSTM.all_weights`. For each layer and then each direction, `weight_ih` and
            `weight_hh`, optionally `bias_ih` and `bias_hh`, and optionally `weight_hr`.
            `[None, weight_hh]` takes input that is already projected: each direction's 4H gate
            inputs, biases included, side by side.
        hx: `(h_0, c_0)`, each `[layers * directions, B, H]`. The default is zeros.
        lengths: `[B]` integers from 0 to T, in any order, for padded input. Padding is never read
            and gives zeros. An empty sequence passes its state through.
        resets: booleans shaped like the input without its last axis. True zeroes the state before
            that step. A reverse direction is cut at the same place. A `Ragged` or `PackedSequence`
            must have the input's rows.
        reverse: run the only direction from each sequence's end to its start.
        dropout: in training, the probability of zeroing an output of any layer but the last.
        recurrent_dropout: in training, the probability of zeroing a unit of h on its way into the
            recurrent matmul. A sequence keeps one mask for all its steps.
        peepholes: `[3, H]` for each entry of `weights`: how the input, forget and output gates see
            the cell state.
        return_cells: also return the last layer's cell state at every step.

    Returns:
        `output, (h_n, c_n)`, and then `cells` if asked. `output` and `cells` have the input's form.
    """
    options = (batch_first, bidirectional, reverse, dropout, recurrent_dropout, training)
    return run_stack(LSTM, input, weights, hx, lengths, resets, *options, peepholes, return_cells)


def gru(
    input: Sequences,
    weights: Weights,
    hx: Tensor | None = None,
    *,
    lengths: Indices | None = None,
    resets: Sequences | None = None,
    batch_first: bool = False,
    bidirectional: bool = False,
    reverse: bool = False,
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    training: bool = True,
) -> tuple[Any, ...]:
    """Run a GRU, as `fastrnn.GRU` does, with the given weights. Returns `output, h_n`.

    The arguments are those of `lstm`, but `hx` is h_0 alone and there is no `weight_hr`. Input that
    is already projected has 3H gate inputs for each direction, and leaves no place for the
    candidate gate's `bias_hh`. Recurrent dropout spares the h that the update gate carries over.
    """
    options = (batch_first, bidirectional, reverse, dropout, recurrent_dropout, training)
    return run_stack(GRU, input, weights, hx, lengths, resets, *options)


def rnn(
    input: Sequences,
    weights: Weights,
    hx: Tensor | None = None,
    *,
    nonlinearity: str = "tanh",
    lengths: Indices | None = None,
    resets: Sequences | None = None,
    batch_first: bool = False,
    bidirectional: bool = False,
    reverse: bool = False,
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    training: bool = True,
) -> tuple[Any, ...]:
    """Run an Elman RNN, as `fastrnn.RNN` does, with the given weights. Returns `output, h_n`.

    `nonlinearity` is "tanh" or "relu". The other arguments are those of `lstm`, but `hx` is h_0
    alone and there is no `weight_hr`.
    """
    options = (batch_first, bidirectional, reverse, dropout, recurrent_dropout, training)
    return run_stack(rnn_cell(nonlinearity), input, weights, hx, lengths, resets, *options)
